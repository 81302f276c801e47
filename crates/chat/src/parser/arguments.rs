//! Turns a call's arguments, in any syntax, into JSON as they arrive.

use std::mem::take;

use serde_json::Value;

use super::tag_start;
use crate::dialect::{CallSyntax, GEMMA_QUOTE, XML_AFTER_KEY, XML_AFTER_VALUE, XML_PARAMETER};

#[derive(Clone)]
pub(crate) enum ArgumentReader {
    Json(JsonReader),
    Xml(XmlReader),
    Gemma(GemmaReader),
}

impl ArgumentReader {
    /// Also returns the JSON that comes before any input.
    pub(super) fn new(syntax: CallSyntax, parameters: Option<&Value>) -> (Self, &'static str) {
        match syntax {
            CallSyntax::JsonInTags | CallSyntax::Llama3 => (Self::Json(JsonReader::default()), ""),
            CallSyntax::Xml => {
                let properties = parameters.map_or(Value::Null, |schema| schema["properties"].clone());
                (Self::Xml(XmlReader { properties, value: None, has_members: false }), "{")
            }
            CallSyntax::Gemma4 => (Self::Gemma(GemmaReader { depth: 1, in_string: false }), "{"),
        }
    }

    /// `held` has one more character than last time. Moves what it can of it to `json`, and says if that was the end.
    pub(super) fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        match self {
            Self::Json(reader) => reader.push(held, json),
            Self::Xml(reader) => reader.push(held, json),
            Self::Gemma(reader) => reader.push(held, json),
        }
    }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Copies a raw string that ends at `end` into a JSON one. Says if it has ended.
fn copy_string(held: &mut String, end: &str, json: &mut String) -> bool {
    let text = quoted(held.drain(..tag_start(held, end)).as_str());
    let is_over = held == end;
    *json += &text[1..text.len() - usize::from(!is_over)];
    if is_over {
        held.clear();
    }
    is_over
}

#[derive(Clone, Default)]
pub(crate) struct JsonReader {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl JsonReader {
    fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        *json = take(held);
        match json.as_str() {
            _ if take(&mut self.is_escaped) => {}
            "\\" => self.is_escaped = self.in_string,
            "\"" => self.in_string = !self.in_string,
            "{" if !self.in_string => self.depth += 1,
            "}" if !self.in_string => {
                self.depth = self.depth.saturating_sub(1);
                return self.depth == 0;
            }
            _ => {}
        }
        false
    }
}

/// XML has no quotes, so only the schema tells the string `1` from the number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum XmlValue {
    String,
    Json,
    /// JSON if it parses as something other than a string that the schema takes.
    Either,
}

pub(crate) fn xml_value(schema: &Value) -> XmlValue {
    let all_strings = |values: &Vec<Value>| values.iter().all(Value::is_string);
    match &schema["type"] {
        Value::String(kind) if kind == "string" => XmlValue::String,
        Value::String(_) => XmlValue::Json,
        _ if schema["enum"].as_array().is_some_and(all_strings) => XmlValue::String,
        _ if schema.get("$ref").is_some() => XmlValue::Either,
        _ if ["integer", "number", "boolean", "array", "object", "null"].iter().any(|kind| names(schema, kind))
            && !names(schema, "string") =>
        {
            XmlValue::Json
        }
        _ => XmlValue::Either,
    }
}

/// Whether the schema, or one of its alternatives, has this type.
fn names(schema: &Value, kind: &str) -> bool {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || list("type").any(|other| other == kind)
        || list("anyOf").chain(list("oneOf")).any(|option| names(option, kind))
}

fn either_to_json(text: &str, schema: &Value) -> String {
    let kinds: &[&str] = match serde_json::from_str(text) {
        Ok(Value::Null) => &["null"],
        Ok(Value::Bool(_)) => &["boolean"],
        Ok(Value::Number(number)) if number.is_f64() => &["number"],
        Ok(Value::Number(_)) => &["number", "integer"],
        Ok(Value::Array(_)) => &["array"],
        Ok(Value::Object(_)) => &["object"],
        Ok(Value::String(_)) | Err(_) => return quoted(text),
    };
    let is_taken = kinds.iter().any(|kind| names(schema, kind)) || !names(schema, "string");
    if is_taken { text.to_owned() } else { quoted(text) }
}

#[derive(Clone)]
pub(crate) struct XmlReader {
    properties: Value,
    /// The key whose value is being read.
    value: Option<(String, XmlValue)>,
    has_members: bool,
}

impl XmlReader {
    fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        match &self.value {
            None if held == "</function>" => {
                held.clear();
                json.push('}');
                return true;
            }
            None => {
                let Some(key) = held.strip_prefix(XML_PARAMETER).and_then(|rest| rest.strip_suffix(XML_AFTER_KEY))
                else {
                    return false;
                };
                let kind = xml_value(&self.properties[key]);
                let comma = if std::mem::replace(&mut self.has_members, true) { ", " } else { "" };
                json.extend([comma, &quoted(key), ": ", if kind == XmlValue::String { "\"" } else { "" }]);
                self.value = Some((key.to_owned(), kind));
                held.clear();
            }
            Some((_, XmlValue::String)) => {
                if copy_string(held, XML_AFTER_VALUE, json) {
                    self.value = None;
                }
            }
            Some((key, _)) => {
                if let Some(text) = held.strip_suffix(XML_AFTER_VALUE) {
                    *json = either_to_json(text, &self.properties[key]);
                    self.value = None;
                    held.clear();
                }
            }
        }
        false
    }
}

/// Gemma 4 writes JSON with bare keys and its own quotes.
#[derive(Clone)]
pub(crate) struct GemmaReader {
    depth: usize,
    in_string: bool,
}

impl GemmaReader {
    fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        if self.in_string {
            self.in_string = !copy_string(held, GEMMA_QUOTE, json);
        } else if held == GEMMA_QUOTE {
            held.clear();
            json.push('"');
            self.in_string = true;
        } else if let Some(punctuation) = held.chars().last().filter(|last| ":,{}[]".contains(*last)) {
            let word = &held[..held.len() - 1];
            match punctuation {
                ':' => json.extend([&quoted(word), ": "]),
                ',' => json.extend([word, ", "]),
                _ => *json += held,
            }
            held.clear();
            self.depth = (self.depth + usize::from(punctuation == '{')).saturating_sub(usize::from(punctuation == '}'));
        }
        self.depth == 0
    }
}
