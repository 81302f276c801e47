//! Writes the Lark grammar of a reply: its calls in the model's syntax, or its JSON answer.

use std::fmt::Write;

use serde_json::{Value, json};

use super::schema;
use crate::dialect::{CallSyntax, GEMMA_QUOTE, XML_AFTER_KEY, XML_AFTER_VALUE, XML_PARAMETER};
use crate::parser::{XmlValue, xml_value};
use crate::{CallMode, Conversation, Tool};

/// The main grammar, and those of the tools' texts that it refers to as `@input0` and so on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Source {
    pub(super) main: String,
    pub(super) inputs: Vec<String>,
}

/// It starts after the first call's opening tag, unless the conversation forces the whole answer.
pub(super) fn reply(syntax: CallSyntax, conversation: &Conversation, tools: &[Tool]) -> Source {
    let (mut writer, markup) = (Writer::default(), syntax.markup());
    let mut options = Vec::new();
    if !tools.is_empty() {
        let one = |tool: &Tool| format!("{} {}", literal(&markup.header(&tool.name)), writer.arguments(syntax, tool));
        let any = tools.iter().map(one).collect::<Vec<_>>().join(" | ");
        let call = format!("{} {}", writer.rule(&any), literal(markup.close));
        let between = markup.between.filter(|_| !conversation.calls.at_most_one);
        let more = between.map(|between| format!("({} {call})*", literal(&[between, markup.open].concat())));
        let open = if conversation.is_forced() { literal(markup.open) } else { String::new() };
        options.push(format!("{open} {call} {}", more.unwrap_or_default()));
    }
    if let Some(answer) = conversation.answer_schema.as_ref().filter(|_| conversation.calls.mode != CallMode::Required)
    {
        options.push(writer.rule(&schema::answer(answer)));
    }
    // Models put a blank line after their reasoning.
    let space = if conversation.is_forced() { r#"(" " | "\n" | "\n\n")?"# } else { "" };
    let start = format!("start: {space} ({})\n", options.join(" | "));
    Source { main: start + &writer.rules + &common_rules(syntax), inputs: writer.inputs }
}

fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// `text` is any text up to and including the mark that ends it.
fn common_rules(syntax: CallSyntax) -> String {
    let [quote, after_value] = [GEMMA_QUOTE, XML_AFTER_VALUE].map(literal);
    match syntax {
        CallSyntax::JsonInTags | CallSyntax::Llama3 => String::new(),
        CallSyntax::Xml => format!(
            "text[lazy]: /(?s:.*)/ {after_value}\nmembers: ({} /[^<>\\n]+/ {} text)*\n",
            literal(XML_PARAMETER),
            literal(XML_AFTER_KEY)
        ),
        CallSyntax::Gemma4 => format!(
            r#"text[lazy]: /(?s:.*)/ {quote}
string: {quote} text
integer: /-?(0|[1-9][0-9]*)/
number: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
boolean: "true" | "false"
null: "null"
member: /[\w$.-]+/ ":" value
members: (member ("," member)*)? "}}"
value: string | number | boolean | null | "{{" members | "[" (value ("," value)*)? "]"
"#
        ),
    }
}

#[derive(Default)]
struct Writer {
    rules: String,
    count: usize,
    inputs: Vec<String>,
}

impl Writer {
    /// Returns the new rule's name.
    fn rule(&mut self, body: &str) -> String {
        self.count += 1;
        writeln!(self.rules, "rule{}: {body}", self.count).ok();
        format!("rule{}", self.count)
    }

    fn arguments(&mut self, syntax: CallSyntax, tool: &Tool) -> String {
        let mut around_input = |before: &[&str], after: &[&str], grammar: &String| {
            self.inputs.push(grammar.clone());
            format!("{} @input{} {}", literal(&before.concat()), self.inputs.len() - 1, literal(&after.concat()))
        };
        match (syntax, &tool.input_grammar) {
            (CallSyntax::JsonInTags | CallSyntax::Llama3, _) => {
                let mut parameters = if tool.parameters.is_object() { tool.parameters.clone() } else { json!({}) };
                parameters["type"] = "object".into();
                self.rule(&schema::arguments(&parameters))
            }
            (CallSyntax::Xml, Some(grammar)) => {
                around_input(&[XML_PARAMETER, Tool::INPUT, XML_AFTER_KEY], &[XML_AFTER_VALUE], grammar)
            }
            (CallSyntax::Gemma4, Some(grammar)) => {
                around_input(&[Tool::INPUT, ":", GEMMA_QUOTE], &[GEMMA_QUOTE, "}"], grammar)
            }
            (CallSyntax::Xml, None) => self.xml_members(&tool.parameters),
            (CallSyntax::Gemma4, None) => self.gemma_members(&tool.parameters),
        }
    }

    fn xml_members(&mut self, parameters: &Value) -> String {
        let Some(properties) = schema::properties(parameters) else { return "members".into() };
        let member = |(name, property, is_required): (&str, &Value, bool)| {
            let value = match (xml_value(property), string_options(property)) {
                (XmlValue::Json, _) => {
                    let json = self.rule(&schema::arguments(&schema::standalone(property, parameters)));
                    format!("{json} {}", literal(XML_AFTER_VALUE))
                }
                (_, Some(options)) => one_of(options.map(|option| [option, XML_AFTER_VALUE].concat())),
                (_, None) => "text".into(),
            };
            let key = literal(&[XML_PARAMETER, name, XML_AFTER_KEY].concat());
            format!("({key} {value}){}", if is_required { "" } else { "?" })
        };
        properties.into_iter().map(member).collect::<Vec<_>>().join(" ")
    }

    /// From after an object's opening brace. The model has learned to write keys in alphabetical order.
    fn gemma_members(&mut self, object: &Value) -> String {
        let Some(mut properties) = schema::properties(object) else { return "members".into() };
        // A key is bare, so one with punctuation in it could not be read back.
        properties.retain(|(name, ..)| !name.contains([':', ',', '{', '}', '[', ']']));
        properties.sort_by_key(|(name, ..)| name.to_lowercase());
        // What may come if no member has been written yet, and if one has.
        let (mut first, mut later) = (literal("}"), literal("}"));
        for (name, property, is_required) in properties.into_iter().rev() {
            let member = format!("{} {} {later}", literal(&format!("{name}:")), self.gemma_value(property));
            let or = |rest: &str| if is_required { String::new() } else { format!("| {rest}") };
            (first, later) =
                (self.rule(&format!("{member} {}", or(&first))), self.rule(&format!("\",\" {member} {}", or(&later))));
        }
        first
    }

    fn gemma_value(&mut self, schema: &Value) -> String {
        if let Some(options) = string_options(schema) {
            return one_of(options.map(|option| [GEMMA_QUOTE, option, GEMMA_QUOTE].concat()));
        }
        match schema["type"].as_str() {
            Some(kind @ ("string" | "integer" | "number" | "boolean" | "null")) => kind.to_owned(),
            Some("object") => format!("\"{{\" {}", self.gemma_members(schema)),
            Some("array") => {
                let item = self.gemma_value(&schema["items"]);
                let item = self.rule(&item);
                format!(r#""[" ({item} ("," {item})*)? "]""#)
            }
            _ => "value".into(),
        }
    }
}

fn string_options(schema: &Value) -> Option<impl Iterator<Item = &str>> {
    let options =
        schema["enum"].as_array().filter(|options| !options.is_empty() && options.iter().all(Value::is_string))?;
    Some(options.iter().filter_map(Value::as_str))
}

fn one_of(texts: impl Iterator<Item = String>) -> String {
    format!("({})", texts.map(|text| literal(&text)).collect::<Vec<_>>().join(" | "))
}
