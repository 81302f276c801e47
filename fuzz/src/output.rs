//! A model's output reads the same wherever its tokens end, in every syntax of calls.

use std::fs;
use std::sync::LazyLock;

use reflexd_chat::{Conversation, Parser, Piece, Prompter, ReplyText, Tool};
use serde_json::json;

use crate::tiny;

/// For each syntax: how a call opens, a reply in it, and what the server calls it.
const SYNTAXES: [(&str, &str, &str); 4] = [
    (
        "<tool_call>\n{\"name\": \"NAME\", \"arguments\": ",
        "<think>\nHm.\n</think>\n\nSo é.\n<tool_call>\n{\"name\": \"run\", \"arguments\": {\"line\": \"a\\\"}\\u00e9\", \"count\": [2]}}\n</tool_call>",
        "JSON in tags",
    ),
    (
        "<tool_call>\n<function=NAME>\n",
        "So.\n\n<tool_call>\n<function=run>\n<parameter=line>\n\"a\"\n</parameter>\n<parameter=count>\n2\n</parameter>\n</function>\n</tool_call>",
        "XML parameters",
    ),
    (
        "<|tool_call>call:NAME{",
        "So.<|tool_call>call:run{line:<|\"|>a\"}🦀<|\"|>,count:{on:[true,null]}}<tool_call|><|tool_call>call:run{}<tool_call|>",
        "Gemma 4's syntax",
    ),
    (
        "{\"name\": \"NAME\", \"parameters\": ",
        "{\"name\": \"run\", \"parameters\": {\"line\": \"a\", \"count\": 2}}",
        "Llama 3's bare JSON",
    ),
];

const TEMPLATE: &str = "{# <think> #}{{ tools | tojson }}{% for message in messages %}{{ message.content }}\
                        {% for call in message.tool_calls or [] %}OPENING{% endfor %}{% endfor %}";

static PARSERS: LazyLock<[Parser; 4]> = LazyLock::new(|| {
    let parameters =
        json!({"properties": {"line": {"type": "string"}, "count": {"type": "integer"}}});
    let tools = vec![Tool {
        parameters,
        ..Tool::taking_text("run".into(), String::new(), None)
    }];
    let (conversation, file) = (
        Conversation {
            tools,
            ..Conversation::default()
        },
        tempfile::NamedTempFile::new().unwrap(),
    );
    SYNTAXES.map(|(opening, _, name)| {
        let opening =
            format!("{{{{ {} }}}}", json!(opening)).replace("NAME", "\" ~ call.function.name ~ \"");
        fs::write(&file, TEMPLATE.replace("OPENING", &opening)).unwrap();
        let prompter = Prompter::load(&tiny("qwen3"), Some(file.path())).unwrap();
        assert_eq!(prompter.describe_calls(), Some(name));
        prompter.parser(&conversation, &[])
    })
});

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    SYNTAXES.map(|(_, reply, _)| reply.into()).into()
}

/// Neighbours of one kind are joined.
fn parse(mut parser: Parser, output: &[u8], token_bytes: usize, was_cut: bool) -> Vec<Piece> {
    let mut text = ReplyText::new(&["STOP".to_owned()]);
    let read = |token| {
        text.stopped_at()
            .is_none()
            .then(|| parser.push(&text.push(token)))
    };
    let mut pieces: Vec<Piece> = output
        .chunks(token_bytes)
        .map_while(read)
        .flatten()
        .collect();
    pieces.extend([parser.push(&text.finish()), parser.finish(was_cut)].concat());
    pieces.dedup_by(|next, last| match (last, next) {
        (Piece::Text(last), Piece::Text(next))
        | (Piece::Reasoning(last), Piece::Reasoning(next))
        | (Piece::Arguments(last), Piece::Arguments(next)) => (last.push_str(next), true).1,
        _ => false,
    });
    pieces
}

pub(crate) fn check(output: &[u8]) -> bool {
    let (token_bytes, was_cut) = (1 + output.len() % 5, output.len() % 2 == 1);
    let has_a_call = |parser: &Parser| {
        let pieces = parse(parser.clone(), output, usize::MAX, was_cut);
        assert_eq!(parse(parser.clone(), output, token_bytes, was_cut), pieces);
        let mut is_in_a_call = false;
        for piece in &pieces {
            assert_eq!(
                is_in_a_call,
                matches!(piece, Piece::Arguments(_) | Piece::CallEnd),
                "{pieces:?}"
            );
            is_in_a_call = matches!(piece, Piece::Call(_) | Piece::Arguments(_));
        }
        pieces.contains(&Piece::CallEnd)
    };
    PARSERS.each_ref().map(has_a_call).contains(&true)
}
