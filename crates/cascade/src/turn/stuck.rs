//! Signs that a conversation or a draft is going round in circles.

use reflexd_chat::{Message, Role, ToolCall, reports_failure};
use reflexd_step::Token;
use serde_json::Value;

/// A conversation is stuck after this many rounds in a row that fail, or that make the same calls.
const ROUNDS_UNTIL_STUCK: usize = 3;

/// A call counts as made already if it is in one of this many latest rounds.
const ROUNDS_SEARCHED: usize = 8;

/// Text loops once it ends in this many copies of one short run, and they take this many tokens.
const MIN_LOOP_COPIES: usize = 4;
const MIN_LOOP_TOKENS: usize = 48;
const MAX_LOOP_PERIOD: usize = 96;

/// The tool calls of one assistant message, and their results.
struct Round<'a> {
    calls: &'a [ToolCall],
    results: Vec<&'a str>,
}

impl Round<'_> {
    fn has_failed(&self) -> bool {
        !self.results.is_empty() && self.results.iter().all(|result| reports_failure(result))
    }
}

/// The rounds since the assistant last answered without a call, newest first. A user's message
/// does not end them, since some harnesses add one to the results as a reminder.
fn recent_rounds(messages: &[Message]) -> Vec<Round<'_>> {
    let turns = messages.chunk_by(|_, next| next.role != Role::Assistant);
    let mut rounds = Vec::new();
    for turn in turns.rev().take(ROUNDS_SEARCHED) {
        let calls = &turn[0].calls;
        if calls.is_empty() {
            break;
        }
        let results = turn
            .iter()
            .filter(|message| message.role == Role::Tool)
            .map(|result| result.text.as_str())
            .collect();
        rounds.push(Round { calls, results });
    }
    rounds
}

/// Clients minify arguments, so they are compared as JSON values.
fn is_same_call(a: &ToolCall, b: &ToolCall) -> bool {
    if a.name != b.name {
        return false;
    }
    if a.arguments == b.arguments {
        return true;
    }
    let parse = |call: &ToolCall| serde_json::from_str::<Value>(&call.arguments);
    match (parse(a), parse(b)) {
        (Ok(a), Ok(b)) => a == b,
        _ => false,
    }
}

pub(super) fn are_same_calls(a: &[ToolCall], b: &[ToolCall]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same_call(a, b))
}

/// Whether the last rounds all failed, or all made the same calls to the same effect.
pub(super) fn is_stuck(messages: &[Message]) -> bool {
    let rounds = recent_rounds(messages);
    let Some(last_rounds @ [newest, ..]) = rounds.get(..ROUNDS_UNTIL_STUCK) else {
        return false;
    };
    let all_failed = last_rounds.iter().all(Round::has_failed);
    let all_alike = last_rounds
        .iter()
        .all(|round| are_same_calls(round.calls, newest.calls) && round.results == newest.results);
    all_failed || all_alike
}

/// Whether a draft makes a call twice, makes the last round's calls again, or makes for a third
/// time calls that had the same results twice. To run the tests again after an edit is none of
/// these.
pub(super) fn repeats_calls(messages: &[Message], calls: &[ToolCall]) -> bool {
    for (index, call) in calls.iter().enumerate() {
        if calls[..index].iter().any(|other| is_same_call(other, call)) {
            return true;
        }
    }

    let rounds = recent_rounds(messages);
    if let Some(last) = rounds.first()
        && are_same_calls(last.calls, calls)
    {
        return true;
    }

    let mut alike = rounds
        .iter()
        .filter(|round| are_same_calls(round.calls, calls));
    match (alike.next(), alike.next()) {
        (Some(newer), Some(older)) => newer.results == older.results,
        _ => false,
    }
}

pub(super) fn ends_in_a_loop(tokens: &[Token]) -> bool {
    (1..=MAX_LOOP_PERIOD).any(|period| ends_with_period(tokens, period))
}

fn ends_with_period(tokens: &[Token], period: usize) -> bool {
    let length = MIN_LOOP_TOKENS.max(MIN_LOOP_COPIES * period);
    let Some(start) = tokens.len().checked_sub(length) else {
        return false;
    };
    let tail = &tokens[start..];
    tail[period..] == tail[..length - period]
}

#[cfg(test)]
mod tests {
    use reflexd_chat::{Message, Role, ToolCall};
    use reflexd_step::Token;

    use super::{ends_in_a_loop, is_stuck, repeats_calls};

    fn run(command: &str) -> ToolCall {
        ToolCall {
            id: String::new(),
            name: "run".into(),
            arguments: format!(r#"{{"command": "{command}"}}"#),
        }
    }

    /// Each round is a command and its result. The arguments are minified, as a client's are.
    fn history(rounds: &[(&str, &str)]) -> Vec<Message> {
        let mut messages = vec![Message::new(Role::User, "Go.")];
        for &(command, result) in rounds {
            let mut call = run(command);
            call.arguments = call.arguments.replace(' ', "");
            messages.push(Message {
                calls: vec![call],
                ..Message::new(Role::Assistant, "")
            });
            messages.push(Message::tool_result(None, result.into()));
        }
        messages
    }

    #[test]
    fn three_failures_or_three_idle_repeats_are_stuck_until_the_user_speaks_again() {
        let failing = history(&[
            ("a", "Error: no"),
            ("b", "Exit code: 2"),
            ("c", "sh: c: not found"),
        ]);
        assert!(is_stuck(&failing));
        assert!(is_stuck(&history(&[("ls", "x"); 3])));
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
        let mut tokens: Vec<Token> = (100..110).map(Token).collect();
        tokens.extend((0..79).map(|n| Token(n % 20)));
        assert!(!ends_in_a_loop(&tokens));

        tokens.push(Token(19));
        assert!(ends_in_a_loop(&tokens));
    }
}
