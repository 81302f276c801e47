//! Writes the Lark grammar of a reply: its calls in the model's syntax, or its JSON answer.

use std::collections::HashMap;
use std::fmt::Write;
use std::ptr;

use serde_json::{Value, json};

use super::schema;
use crate::dialect::{CallSyntax, GEMMA_QUOTE, XML_AFTER_KEY, XML_AFTER_VALUE, XML_PARAMETER};
use crate::shape::{Shape, properties, shapes};
use crate::{CallMode, Conversation, Tool};

/// References can nest schemas without limit, and the stack has one. Deeper values may be anything.
const MAX_DEPTH: usize = 32;

/// It starts after the first call's opening tag, unless the conversation forces the whole answer.
pub(super) fn reply(syntax: CallSyntax, conversation: &Conversation, tools: &[Tool]) -> String {
    let (mut writer, markup) = (Writer::default(), syntax.markup());
    let mut options = Vec::new();
    if !tools.is_empty() {
        let one = |tool: &Tool| {
            format!(
                "{} {}",
                literal(&markup.header(&tool.name)),
                writer.arguments(syntax, tool)
            )
        };
        let any = tools.iter().map(one).collect::<Vec<_>>().join(" | ");
        let call = format!("{} {}", writer.rule(&any), literal(markup.close));
        let between = markup.between.filter(|_| !conversation.calls.at_most_one);
        let more = between
            .map(|between| format!("({} {call})*", literal(&[between, markup.open].concat())));
        let open = if conversation.is_forced() {
            literal(markup.open)
        } else {
            String::new()
        };
        options.push(format!("{open} {call} {}", more.unwrap_or_default()));
    }
    if let Some(answer) = conversation
        .answer_schema
        .as_ref()
        .filter(|_| conversation.calls.mode != CallMode::Required)
    {
        options.push(writer.rule(&schema::answer(answer)));
    }
    // Models put a blank line after their reasoning.
    let space = if conversation.is_forced() {
        r#"(" " | "\n" | "\n\n")?"#
    } else {
        ""
    };
    let start = format!("start: {space} ({})\n", options.join(" | "));
    start + &writer.rules + &common_rules(syntax)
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
    named: HashMap<*const Value, String>,
    depth: usize,
}

impl Writer {
    /// Returns the new rule's name.
    fn rule(&mut self, body: &str) -> String {
        self.count += 1;
        writeln!(self.rules, "rule{}: {body}", self.count).ok();
        format!("rule{}", self.count)
    }

    fn arguments(&mut self, syntax: CallSyntax, tool: &Tool) -> String {
        let root = &tool.parameters;
        match syntax {
            CallSyntax::JsonInTags | CallSyntax::Llama3 => {
                let mut parameters = if root.is_object() {
                    root.clone()
                } else {
                    json!({})
                };
                parameters["type"] = "object".into();
                self.rule(&schema::arguments(&parameters))
            }
            CallSyntax::Xml => one_of(objects(root).map(|object| self.xml_members(object, root))),
            CallSyntax::Gemma4 => {
                one_of(objects(root).map(|object| self.gemma_members(object, root)))
            }
        }
    }

    fn xml_members(&mut self, object: &Value, root: &Value) -> String {
        let Some(properties) = properties(object) else {
            return "members".into();
        };
        let member = |(name, property, is_required): (&str, &Value, bool)| {
            let key = literal(&[XML_PARAMETER, name, XML_AFTER_KEY].concat());
            format!(
                "({key} {}){}",
                self.xml_value(property, root),
                if is_required { "" } else { "?" }
            )
        };
        properties
            .into_iter()
            .map(member)
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// With the tag that ends it.
    fn xml_value(&mut self, property: &Value, root: &Value) -> String {
        let (shapes, ended) = (shapes(property, root), |text: &str| {
            literal(&[text, XML_AFTER_VALUE].concat())
        });
        if shapes.iter().any(|shape| shape.takes_any_string()) {
            return "text".into();
        }
        one_of(shapes.into_iter().map(|shape| match shape {
            Shape::Exactly(Value::String(text)) => ended(text),
            Shape::Exactly(value) => ended(&value.to_string()),
            // The templates write these as Python does, and so the models may.
            Shape::Typed("boolean", _) => {
                one_of(["true", "false", "True", "False"].into_iter().map(ended))
            }
            Shape::Typed("null", _) => one_of(["null", "None"].into_iter().map(ended)),
            Shape::Typed(kind, schema) => {
                let mut schema = schema::standalone(schema, root);
                schema["type"] = kind.into();
                format!(
                    "{} {}",
                    self.rule(&schema::arguments(&schema)),
                    literal(XML_AFTER_VALUE)
                )
            }
            Shape::Any => "text".into(),
        }))
    }

    /// From after an object's opening brace. The model has learned to write keys in alphabetical order.
    fn gemma_members(&mut self, object: &Value, root: &Value) -> String {
        let Some(mut properties) = properties(object) else {
            return "members".into();
        };
        // A key is bare, so one with punctuation in it could not be read back.
        properties.retain(|(name, ..)| !name.contains([':', ',', '{', '}', '[', ']']));
        properties.sort_by_key(|(name, ..)| name.to_lowercase());
        // What may come if no member has been written yet, and if one has.
        let (mut first, mut later) = (literal("}"), literal("}"));
        for (name, property, is_required) in properties.into_iter().rev() {
            let member = format!(
                "{} {} {later}",
                literal(&format!("{name}:")),
                self.gemma_value(property, root)
            );
            let or = |rest: &str| {
                if is_required {
                    String::new()
                } else {
                    format!("| {rest}")
                }
            };
            (first, later) = (
                self.rule(&format!("{member} {}", or(&first))),
                self.rule(&format!("\",\" {member} {}", or(&later))),
            );
        }
        first
    }

    /// A schema gets one rule however often it is referred to, which also lets it refer to itself.
    fn gemma_value(&mut self, schema: &Value, root: &Value) -> String {
        if let Some(name) = self.named.get(&ptr::from_ref(schema)) {
            return name.clone();
        } else if self.depth == MAX_DEPTH {
            return "value".into();
        }
        let name = format!("shape{}", self.named.len());
        self.named.insert(ptr::from_ref(schema), name.clone());
        self.depth += 1;
        let body = one_of(shapes(schema, root).into_iter().map(|shape| match shape {
            Shape::Exactly(Value::String(text)) => {
                literal(&[GEMMA_QUOTE, text, GEMMA_QUOTE].concat())
            }
            Shape::Exactly(value) if !value.is_array() && !value.is_object() => {
                literal(&value.to_string())
            }
            Shape::Typed(kind @ ("string" | "integer" | "number" | "boolean" | "null"), _) => {
                kind.to_owned()
            }
            Shape::Typed("object", object) => {
                format!("\"{{\" {}", self.gemma_members(object, root))
            }
            Shape::Typed("array", array) => {
                let item = self.gemma_value(&array["items"], root);
                format!(r#""[" ({item} ("," {item})*)? "]""#)
            }
            _ => "value".into(),
        }));
        self.depth -= 1;
        writeln!(self.rules, "{name}: {body}").ok();
        name
    }
}

/// The schemas of the objects that a tool takes. Null stands for any object.
fn objects(parameters: &Value) -> impl Iterator<Item = &Value> {
    shapes(parameters, parameters).into_iter().map(|shape| {
        if let Shape::Typed("object", object) = shape {
            object
        } else {
            &Value::Null
        }
    })
}

fn one_of(options: impl Iterator<Item = String>) -> String {
    let options: Vec<String> = options
        .map(|option| {
            if option.is_empty() {
                literal("")
            } else {
                option
            }
        })
        .collect();
    format!("({})", options.join(" | "))
}
