use proptest::prelude::*;
use serde_json::json;

use super::{Parser, Piece};
use crate::dialect::{CallSyntax, Dialect, ReasoningMarkup};
use crate::{Conversation, ReplyText, Tool};

/// What each family's published template writes for a thought, a sentence and two calls. Llama 3 has only a call.
const OUTPUTS: [(CallSyntax, &str); 4] = [
    (
        CallSyntax::JsonInTags,
        "<think>\nUse <tool_call>?\n</think>\n\nI <3 é.\n<tool_call>\n{\"name\": \"run\", \"arguments\": {\"line\": \"a \\\"}\\\"\\n🦀\", \
         \"count\": 2, \"more\": {\"on\": [true, null]}, \"note\": \"7\"}}\n</tool_call>\n<tool_call>\n{\"name\": \"stop\", \"arguments\": {}}\n</tool_call>",
    ),
    (
        CallSyntax::Xml,
        "<think>\nUse <tool_call>?\n</think>\n\nI <3 é.\n\n<tool_call>\n<function=run>\n<parameter=line>\na \"}\"\n🦀\n</parameter>\n\
         <parameter=count>\n2\n</parameter>\n<parameter=more>\n{\"on\": [true, null]}\n</parameter>\n<parameter=note>\n7\n</parameter>\n\
         </function>\n</tool_call>\n<tool_call>\n<function=stop>\n</function>\n</tool_call>",
    ),
    (
        CallSyntax::Gemma4,
        "<|channel>thought\nUse <tool_call>?\n<channel|>I <3 é.<|tool_call>call:run{line:<|\"|>a \"}\"\n🦀<|\"|>,count:2,\
         more:{on:[true,null]},note:<|\"|>7<|\"|>}<tool_call|><|tool_call>call:stop{}<tool_call|>",
    ),
    (
        CallSyntax::Llama3,
        "{\"name\": \"run\", \"parameters\": {\"line\": \"a \\\"}\\\"\\n🦀\", \"count\": 2, \"more\": {\"on\": [true, null]}, \"note\": \"7\"}}",
    ),
];

fn parser(calls: CallSyntax) -> Parser {
    let properties = json!({"line": {"type": "string"}, "count": {"type": "integer"}, "note": {"type": ["string", "null"]}});
    let tool = |name: &str| Tool {
        parameters: json!({"properties": properties}),
        ..Tool::taking_text(name.into(), String::new(), None)
    };
    let reasoning = Some(ReasoningMarkup::ALL[usize::from(calls == CallSyntax::Gemma4)]);
    Parser::new(
        Dialect { calls, reasoning },
        &Conversation {
            tools: vec![tool("run"), tool("stop")],
            ..Conversation::default()
        },
        false,
    )
}

/// The pieces of a whole reply, with neighbours of one kind joined.
fn parse<'a>(
    calls: CallSyntax,
    tokens: impl IntoIterator<Item = &'a [u8]>,
    was_cut: bool,
) -> Vec<Piece> {
    let (mut parser, mut characters, mut joined) =
        (parser(calls), ReplyText::default(), Parser::plain());
    let mut pieces: Vec<Piece> = tokens
        .into_iter()
        .flat_map(|bytes| parser.push(&characters.push(bytes)))
        .collect();
    pieces.extend(parser.push(&characters.finish()));
    pieces
        .into_iter()
        .chain(parser.finish(was_cut))
        .for_each(|piece| joined.emit(piece));
    joined.pieces
}

#[test]
fn every_syntax_gives_the_same_pieces() {
    let arguments =
        r#"{"line": "a \"}\"\n🦀", "count": 2, "more": {"on": [true, null]}, "note": "7"}"#;
    let call = |name: &str, arguments: &str| {
        [
            Piece::Call(name.into()),
            Piece::Arguments(arguments.into()),
            Piece::CallEnd,
        ]
    };
    let prose = [
        Piece::Reasoning("Use <tool_call>?".into()),
        Piece::Text("I <3 é.".into()),
    ];
    let all = [&prose[..], &call("run", arguments), &call("stop", "{}")].concat();
    for (syntax, output) in OUTPUTS {
        let expected = if syntax == CallSyntax::Llama3 {
            &all[2..5]
        } else {
            &all
        };
        assert_eq!(
            parse(syntax, [output.as_bytes()], false),
            expected,
            "{syntax:?}"
        );
    }
}

#[test]
fn a_reply_cut_anywhere_shows_no_markup() {
    for (syntax, output) in OUTPUTS {
        for end in (0..output.len()).filter(|&end| output.is_char_boundary(end)) {
            for piece in parse(syntax, [&output.as_bytes()[..end]], true) {
                let Piece::Text(text) = piece else { continue };
                // One character is not yet markup.
                assert!(
                    "I <3 é.".starts_with(text.trim_end_matches(['<', '{', '\n'])),
                    "{syntax:?} shows {text:?}"
                );
            }
        }
    }
}

#[test]
fn text_that_only_resembles_markup_is_kept_whole() {
    for (syntax, text) in [
        (CallSyntax::Xml, " <thin <tool_cal> <think>\n\n<tool"),
        (CallSyntax::Llama3, "See {\"name\": \"run\"} "),
    ] {
        assert_eq!(
            parse(syntax, [text.as_bytes()], false),
            [Piece::Text(text.into())]
        );
    }
}

#[test]
fn endless_white_space_is_not_held_back() {
    assert!(
        matches!(&parser(CallSyntax::Xml).push(&" ".repeat(1000))[..], [Piece::Text(text)] if text.len() > 900)
    );
}

#[test]
fn xml_takes_pythons_literals_where_the_schema_allows_them() {
    let output = "<tool_call>\n<function=run>\n<parameter=line>\nNone\n</parameter>\n<parameter=note>\nNone\n</parameter>\n</function>";
    assert_eq!(
        parse(CallSyntax::Xml, [output.as_bytes()], false)[1],
        Piece::Arguments(r#"{"line": "None", "note": null}"#.into())
    );
}

proptest! {
    /// Damage makes sure that this also holds, without a panic, for output that no grammar would allow.
    #[test]
    fn splitting_at_any_bytes_changes_nothing(
        cuts in prop::collection::vec(1..9_usize, 1..20),
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(&b"<>{}\"\\\n:|\xf0"[..])), 0..3),
        was_cut: bool,
    ) {
        for (syntax, output) in OUTPUTS {
            let mut bytes = output.as_bytes().to_vec();
            damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
            let mut rest = &bytes[..];
            let tokens = cuts.iter().cycle().map_while(|&len| rest.split_off(..len.min(rest.len())).filter(|token| !token.is_empty()));
            prop_assert_eq!(parse(syntax, tokens, was_cut), parse(syntax, [&bytes[..]], was_cut));
        }
    }
}
