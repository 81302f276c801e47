//! Signs that a conversation or a draft is going round in circles.

use reflexd_chat::{Call, Message, Role};
use reflexd_step::Token;
use serde_json::Value;

/// So many rounds in a row that fail, or that make the same calls, are a sign.
const ROUNDS_STUCK: usize = 3;

/// How far back a call counts as made already.
const ROUNDS_SEARCHED: usize = 8;

/// A result reports a failure near its start. Further in, these words are more likely a file's content.
const RESULT_HEAD_BYTES: usize = 200;
const FAILURE_WORDS: [&str; 7] = [
    "error",
    "traceback",
    "exception",
    "failed",
    "not found",
    "no such file",
    "permission denied",
];
const BEFORE_EXIT_STATUS: [&str; 4] = ["exit code", "exited with code", "exit_code", "returncode"];

/// Text loops once its end is so many copies of one short run, and so long.
const LOOP_COPIES: usize = 4;
const LOOP_TOKENS: usize = 48;
const MAX_LOOP_PERIOD: usize = 96;

/// A turn of calls, and their results.
struct Round<'a> {
    calls: &'a [Call],
    results: Vec<&'a str>,
}

/// The rounds since the user last spoke, newest first. Some harnesses add the user's text to results, as a reminder.
fn rounds(messages: &[Message]) -> Vec<Round<'_>> {
    let turns = messages
        .chunk_by(|_, next| next.role != Role::Assistant)
        .rev()
        .take(ROUNDS_SEARCHED);
    let rounds = turns.map(|turn| {
        let results = turn
            .iter()
            .filter(|message| message.role == Role::Tool)
            .map(|result| result.text.as_str());
        Round {
            calls: &turn[0].calls,
            results: results.collect(),
        }
    });
    rounds.take_while(|round| !round.calls.is_empty()).collect()
}

/// Clients minify arguments, so they are compared as values.
fn is_same(a: &Call, b: &Call) -> bool {
    let parse = |call: &Call| serde_json::from_str::<Value>(&call.arguments).ok();
    a.name == b.name
        && (a.arguments == b.arguments || parse(a).is_some_and(|value| Some(value) == parse(b)))
}

pub(super) fn are_same(a: &[Call], b: &[Call]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
}

fn is_failure(result: &str) -> bool {
    let head = result[..result.floor_char_boundary(RESULT_HEAD_BYTES)].to_lowercase();
    let status = BEFORE_EXIT_STATUS.into_iter().find_map(|mark| {
        head.split_once(mark)?
            .1
            .trim_start_matches([' ', ':', '"', '>', '=', '-'])
            .chars()
            .next()?
            .to_digit(10)
    });
    status.map_or_else(
        || FAILURE_WORDS.iter().any(|word| head.contains(word)),
        |first_digit| first_digit != 0,
    )
}

/// Whether the last rounds all failed, or all made the same calls to the same effect.
pub(super) fn is_stuck(messages: &[Message]) -> bool {
    let rounds = rounds(messages);
    let Some(last @ [newest, ..]) = rounds.get(..ROUNDS_STUCK) else {
        return false;
    };
    last.iter().all(|round| {
        !round.results.is_empty() && round.results.iter().all(|result| is_failure(result))
    }) || last
        .iter()
        .all(|round| are_same(round.calls, newest.calls) && round.results == newest.results)
}

/// Whether a draft makes a call twice, makes the last round's calls again, or makes for a third time calls that had the
/// same results twice. To run the tests again after an edit is none of these.
pub(super) fn repeats_calls(messages: &[Message], calls: &[Call]) -> bool {
    let rounds = rounds(messages);
    let mut before = rounds.iter().filter(|round| are_same(round.calls, calls));
    (1..calls.len()).any(|index| {
        calls[..index]
            .iter()
            .any(|earlier| is_same(earlier, &calls[index]))
    }) || rounds
        .first()
        .is_some_and(|last| are_same(last.calls, calls))
        || before
            .next()
            .zip(before.next())
            .is_some_and(|(newer, older)| newer.results == older.results)
}

pub(super) fn ends_in_a_loop(tokens: &[Token]) -> bool {
    (1..=MAX_LOOP_PERIOD).any(|period| {
        let start = tokens
            .len()
            .checked_sub(LOOP_TOKENS.max(LOOP_COPIES * period));
        start.is_some_and(|start| {
            tokens[start + period..]
                .iter()
                .zip(&tokens[start..])
                .all(|(a, b)| a == b)
        })
    })
}

#[cfg(test)]
mod tests {
    use reflexd_chat::{Call, Message, Role};
    use reflexd_step::Token;

    use super::{ends_in_a_loop, is_failure, is_stuck, repeats_calls};

    fn run(command: &str) -> Call {
        Call {
            id: String::new(),
            name: "run".into(),
            arguments: format!(r#"{{"command": "{command}"}}"#),
        }
    }

    fn history(rounds: &[(&str, &str)]) -> Vec<Message> {
        let round = |&(command, result): &(&str, &str)| {
            let minified = Call {
                arguments: run(command).arguments.replace(' ', ""),
                ..run(command)
            };
            [
                Message {
                    calls: vec![minified],
                    ..Message::new(Role::Assistant, "")
                },
                Message::tool_result(None, result.into()),
            ]
        };
        std::iter::once(Message::new(Role::User, "Go."))
            .chain(rounds.iter().flat_map(round))
            .collect()
    }

    #[test]
    fn three_failures_or_three_idle_repeats_are_stuck_until_the_user_speaks_again() {
        let failing = history(&[
            ("a", "Error: no"),
            ("b", "Exit code: 2"),
            ("c", "sh: c: not found"),
        ]);
        assert!(is_stuck(&failing) && is_stuck(&history(&[("ls", "x"); 3])));
        assert!(!is_stuck(&history(&[("a", "Error"), ("b", "Error")])));
        assert!(!is_stuck(&history(&[
            ("poll", "10%"),
            ("poll", "50%"),
            ("poll", "90%")
        ])));
        let answered = [
            Message::new(Role::Assistant, "I give up."),
            Message::new(Role::User, "Try this."),
        ];
        assert!(!is_stuck(&[failing, answered.into()].concat()));
    }

    #[test]
    fn an_exit_status_outweighs_words() {
        assert!(!is_failure(
            "Process exited with code 0\nOutput:\nsrc/error.rs"
        ));
        assert!(is_failure("<returncode>127</returncode>") && is_failure(r#"{"exit_code": -9}"#));
    }

    #[test]
    fn a_call_repeats_unless_something_has_changed() {
        assert!(repeats_calls(
            &history(&[("test", "1 bad")]),
            &[run("test")]
        ));
        assert!(repeats_calls(
            &history(&[]),
            &[run("a"), run("b"), run("a")]
        ));
        assert!(repeats_calls(
            &history(&[("test", "1 bad"), ("ls", ""), ("test", "1 bad"), ("ls", "")]),
            &[run("test")]
        ));
        assert!(!repeats_calls(
            &history(&[
                ("test", "2 bad"),
                ("edit", ""),
                ("test", "1 bad"),
                ("fix", "")
            ]),
            &[run("test")]
        ));
        assert!(!repeats_calls(&history(&[("test", "ok")]), &[]));
    }

    #[test]
    fn text_loops_at_its_fourth_copy() {
        let tokens = |count: u32| -> Vec<Token> {
            (100..110)
                .chain((0..count).map(|n| n % 20))
                .map(Token)
                .collect()
        };
        assert_eq!(
            [79, 80].map(|count| ends_in_a_loop(&tokens(count))),
            [false, true]
        );
    }
}
