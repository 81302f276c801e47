//! A model that picks at random among the allowed tokens must still write valid replies, in every syntax.

use std::path::Path;
use std::sync::Arc;

use reflexd_step::{Next, Token};
use serde_json::{Value, json};

use crate::dialect::{CallSyntax, Dialect, ReasoningMarkup};
use crate::{
    CallMode, CallPolicy, Conversation, Grammars, Piece, Prompt, Prompter, ReplyText, Tool,
};

const SIZE: u32 = 400;
const END: Token = Token(2);

struct Rig {
    prompter: Arc<Prompter>,
    grammars: Grammars,
}

#[derive(Debug, Default)]
struct Outcome {
    reasoning: String,
    text: String,
    calls: Vec<(String, Value)>,
}

impl Rig {
    fn new(calls: CallSyntax) -> Self {
        let dialect = Dialect {
            calls,
            reasoning: Some(ReasoningMarkup::ALL[0]),
        };
        let prompter = Arc::new(
            Prompter::load(Path::new("../../models/tiny/llama"), None)
                .unwrap()
                .speaking(dialect),
        );
        Self {
            grammars: Grammars::new(Arc::clone(&prompter), SIZE as usize, vec![END]),
            prompter,
        }
    }

    fn encode(&self, text: &str) -> Vec<Token> {
        self.prompter
            .encode(&Prompt::Text(text.into()), 1000)
            .unwrap()
    }

    /// The model writes `opening`, and goes on at random. It likes to end what it is writing, or it never would.
    fn reply(
        &self,
        conversation: &Conversation,
        prompt: &str,
        opening: &str,
        seed: u64,
    ) -> Outcome {
        let mut parser = self.prompter.parser(conversation, &self.encode(prompt));
        let mut guide = self
            .grammars
            .guide(crate::cache_scope(""), conversation, &parser)
            .unwrap()
            .unwrap()
            .0
            .fork();
        let (mut rng, mut script) = (fastrand::Rng::with_seed(seed), self.encode(opening));
        script.reverse();
        let (mut last, mut characters, mut pieces) = (None, ReplyText::default(), Vec::new());
        let endings = ["\n</parameter>\n", "<|\"|>", "\"", "}", "]", "\\n", "END"]
            .map(|text| self.encode(text));
        for _ in 0..20_000 {
            let allowed: Vec<Token> = match guide.after(last).unwrap() {
                Next::End => break,
                Next::Any => (0..SIZE).map(Token).collect(),
                Next::Among(bits) => (0..SIZE)
                    .filter(|id| bits[*id as usize / 32] >> (id % 32) & 1 == 1)
                    .map(Token)
                    .collect(),
            };
            if script.is_empty() && rng.u8(..3) == 0 {
                script = rng
                    .choice(&endings)
                    .unwrap()
                    .iter()
                    .rev()
                    .copied()
                    .collect();
            }
            let token = script
                .pop()
                .filter(|token| allowed.contains(token))
                .unwrap_or_else(|| *rng.choice(&allowed).unwrap());
            if token == END {
                break;
            }
            pieces.extend(parser.push(&characters.push(self.prompter.visible_bytes(token))));
            last = Some(token);
        }
        let (mut outcome, mut name, mut arguments) =
            (Outcome::default(), String::new(), String::new());
        for piece in pieces.into_iter().chain(parser.finish(false)) {
            match piece {
                Piece::Reasoning(text) => outcome.reasoning += &text,
                Piece::Text(text) => outcome.text += &text,
                Piece::Call(called) => (name, arguments) = (called, String::new()),
                Piece::Arguments(text) => arguments += &text,
                Piece::CallEnd => outcome.calls.push((
                    name.clone(),
                    serde_json::from_str(&arguments).expect(&arguments),
                )),
            }
        }
        outcome
    }
}

fn function(name: &str, parameters: Value) -> Tool {
    Tool {
        parameters,
        ..Tool::taking_text(name.into(), String::new(), None)
    }
}

fn requiring(tools: Vec<Tool>) -> Conversation {
    Conversation {
        tools,
        calls: CallPolicy {
            mode: CallMode::Required,
            ..CallPolicy::default()
        },
        ..Conversation::default()
    }
}

fn paint() -> Tool {
    let properties = json!({
        "name": {"type": "string", "maxLength": 500_000},
        "colour": {"enum": ["red", "deep red"]},
        "coats": {"type": "array", "items": {"type": "boolean"}},
    });
    function(
        "paint",
        json!({"type": "object", "properties": properties, "required": ["name", "colour"]}),
    )
}

#[track_caller]
fn assert_valid(calls: &[(String, Value)]) {
    assert!(!calls.is_empty());
    for (name, arguments) in calls {
        let is_valid = |(key, value): (&String, &Value)| match key.as_str() {
            "name" => value.is_string(),
            "colour" => value == "red" || value == "deep red",
            "coats" => value
                .as_array()
                .is_some_and(|coats| coats.iter().all(Value::is_boolean)),
            _ => false,
        };
        let has_required = arguments.get("name").and(arguments.get("colour")).is_some();
        let is_paint =
            name == "paint" && has_required && arguments.as_object().unwrap().iter().all(is_valid);
        assert!(
            is_paint || (name == "pa" && *arguments == json!({})),
            "{name} {arguments}"
        );
    }
}

#[test]
fn required_calls_are_valid() {
    let conversation = requiring(vec![
        paint(),
        function("pa", json!({"type": "object", "properties": {}})),
    ]);
    for rig in CallSyntax::ALL.map(Rig::new) {
        let calls: Vec<_> = (0..20)
            .flat_map(|seed| rig.reply(&conversation, "", "", seed).calls)
            .collect();
        assert_valid(&calls);
        assert!(
            calls.len() >= 20
                && calls
                    .iter()
                    .any(|(_, arguments)| arguments.get("coats").is_some())
        );
    }
}

#[test]
fn references_and_alternatives_are_followed_as_pydantic_writes_them() {
    let node = json!({"type": "object", "required": ["colour", "only", "size"], "properties": {
        "colour": {"anyOf": [{"$ref": "#/$defs/Colour"}, {"type": "null"}]},
        "only": {"type": "string", "const": "7"},
        "size": {"type": ["boolean", "null"]},
        "next": {"$ref": "#/$defs/Node"},
    }});
    let parameters = json!({"$ref": "#/$defs/Node", "$defs": {"Node": node, "Colour": {"type": "string", "enum": ["red"]}}});
    for rig in CallSyntax::ALL.map(Rig::new) {
        let conversation = requiring(vec![function("f", parameters.clone())]);
        let calls: Vec<_> = (0..20)
            .flat_map(|seed| rig.reply(&conversation, "", "", seed).calls)
            .collect();
        for node in calls
            .iter()
            .flat_map(|(_, first)| std::iter::successors(Some(first), |node| node.get("next")))
        {
            let is_sized = node["size"].is_boolean() || node.get("size") == Some(&Value::Null);
            assert!(
                [json!("red"), Value::Null].contains(&node["colour"])
                    && node["only"] == "7"
                    && is_sized,
                "{node}"
            );
        }
        assert!(
            calls.iter().any(|(_, node)| node["colour"] == "red")
                && calls.iter().any(|(_, node)| node.get("next").is_some())
        );
    }
}

#[test]
fn a_call_that_the_model_opens_is_valid_and_reasoning_opens_none() {
    let conversation = Conversation {
        tools: vec![paint()],
        ..Conversation::default()
    };
    for syntax in CallSyntax::ALL {
        let (rig, open) = (Rig::new(syntax), syntax.markup().open);
        let outcome = rig.reply(
            &conversation,
            "",
            &format!("<think>Not {open} yet</think>\n{open}"),
            1,
        );
        assert_eq!(
            (outcome.reasoning, outcome.text),
            (format!("Not {open} yet"), String::new())
        );
        assert_valid(&outcome.calls);
    }
}

#[test]
fn a_named_call_comes_once_and_after_the_reasoning() {
    let mut conversation = requiring(vec![function("other", json!({})), paint()]);
    (conversation.calls.only, conversation.calls.at_most_one) =
        (Some(["paint".into()].into()), true);
    for seed in 0..10 {
        let outcome = Rig::new(CallSyntax::Xml).reply(
            &conversation,
            "assistant\n<think>\n",
            "Hm.\n</think>",
            seed,
        );
        assert_valid(&outcome.calls);
        assert_eq!(
            (outcome.reasoning.as_str(), outcome.calls.len()),
            ("Hm.", 1)
        );
    }
}

#[test]
fn a_tools_text_follows_its_own_grammar() {
    let grammar =
        "start: \"BEGIN\\n\" line+ \"END\"\nline: \"+\" /[a-c\"\\\\]{1,3}/ LF\n%import common.LF\n";
    let conversation = requiring(vec![Tool::taking_text(
        "patch".into(),
        String::new(),
        Some(grammar.into()),
    )]);
    for rig in CallSyntax::ALL.map(Rig::new) {
        let calls: Vec<_> = (0..10)
            .flat_map(|seed| rig.reply(&conversation, "", "", seed).calls)
            .collect();
        let inputs: Vec<&str> = calls
            .iter()
            .map(|(_, arguments)| arguments["input"].as_str().unwrap())
            .collect();
        for input in &inputs {
            let lines = input
                .strip_prefix("BEGIN\n")
                .and_then(|rest| rest.strip_suffix("\nEND"))
                .expect(input);
            let is_valid = |line: &str| {
                line.strip_prefix('+').is_some_and(|rest| {
                    (1..=3).contains(&rest.len()) && rest.chars().all(|c| "abc\"\\".contains(c))
                })
            };
            assert!(lines.split('\n').all(is_valid), "{input:?}");
        }
        assert!(
            inputs.len() >= 10 && inputs.concat().contains('"') && inputs.concat().contains('\\')
        );
    }
}

#[test]
fn a_text_whose_grammar_could_swallow_its_end_mark_still_ends() {
    for (rig, regex) in CallSyntax::ALL
        .into_iter()
        .flat_map(|syntax| ["[a\\n]+", "(?s:.+)"].map(|regex| (Rig::new(syntax), regex)))
    {
        let conversation = requiring(vec![Tool::taking_text(
            "say".into(),
            String::new(),
            Some(super::regex_grammar(regex)),
        )]);
        let calls = rig.reply(&conversation, "", "", 1).calls;
        assert!(
            calls[0].1["input"]
                .as_str()
                .is_some_and(|text| !text.is_empty()),
            "{regex} {calls:?}"
        );
    }
}

#[test]
fn long_chains_of_references_and_rules_overflow_no_stack() {
    let link = |n: usize| {
        (
            format!("d{n}"),
            json!({"items": {"items": {"$ref": format!("#/$defs/d{}", n + 1)}}}),
        )
    };
    let definitions: Value = (0..1500)
        .map(link)
        .chain([("d1500".into(), json!({}))])
        .collect();
    let schema = json!({"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": definitions});
    let rules: String = (0..5000).map(|n| format!("a{n}:a{}\n", n + 1)).collect();
    let text = Tool::taking_text(
        "text".into(),
        String::new(),
        Some(format!("start:a0\n{rules}a5000:\"x\"")),
    );
    let conversation = requiring(vec![function("f", schema), text]);
    let rig = Rig::new(CallSyntax::JsonInTags);
    let (guide, _) = rig
        .grammars
        .guide(
            crate::cache_scope(""),
            &conversation,
            &rig.prompter.parser(&conversation, &[]),
        )
        .unwrap()
        .unwrap();
    assert!(matches!(guide.fork().after(None), Ok(Next::Among(_))));
}

#[test]
fn what_cannot_be_compiled_is_loosened_but_an_answers_schema_is_refused() {
    let rig = Rig::new(CallSyntax::JsonInTags);
    let guide = |conversation: &Conversation| {
        rig.grammars.guide(
            crate::cache_scope(""),
            conversation,
            &rig.prompter.parser(conversation, &[]),
        )
    };
    let broken = json!({"properties": {"a": {"$ref": "#/nowhere"}}});
    let tools = vec![
        paint(),
        function("odd", broken.clone()),
        Tool::taking_text("text".into(), String::new(), Some("start: (".into())),
    ];
    assert_eq!(
        guide(&requiring(tools)).unwrap().unwrap().1,
        ["odd", "text"]
    );
    let mut picky = paint();
    picky.parameters["properties"]["name"]["pattern"] = "^(?!x)".into();
    assert_valid(&rig.reply(&requiring(vec![picky]), "", "", 1).calls);
    let refused = guide(&Conversation {
        answer_schema: Some(broken),
        ..Conversation::default()
    })
    .err()
    .unwrap();
    assert!(
        refused
            .to_string()
            .starts_with("The schema of the answer cannot be used")
    );
}

#[test]
fn an_answer_follows_its_schema_and_its_grammar_is_compiled_once() {
    let rig = Rig::new(CallSyntax::JsonInTags);
    let schema = json!({"type": "array", "items": {"enum": ["<tool_call>", 7]}, "minItems": 2, "maxItems": 2});
    let conversation = Conversation {
        answer_schema: Some(schema),
        tools: vec![paint()],
        ..Conversation::default()
    };
    for seed in 0..10 {
        let answer: Vec<Value> =
            serde_json::from_str(&rig.reply(&conversation, "", "[", seed).text).unwrap();
        assert!(answer.len() == 2 && answer.iter().all(|item| item == 7 || item == "<tool_call>"));
    }
    assert_valid(&rig.reply(&conversation, "", "<tool_call>", 1).calls);
    assert_eq!(rig.grammars.cache.lock().unwrap().len(), 1);
}
