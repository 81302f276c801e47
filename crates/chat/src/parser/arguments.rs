//! Turns a call's arguments, in any syntax, into JSON as they arrive.

use std::mem::take;

use serde_json::Value;

use super::tag_start;
use crate::dialect::{CallSyntax, GEMMA_QUOTE, XML_AFTER_KEY, XML_AFTER_VALUE, XML_PARAMETER};
use crate::shape::{Shape, shapes};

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
                let parameters = parameters.cloned().unwrap_or_default();
                (
                    Self::Xml(XmlReader {
                        parameters,
                        value: None,
                        has_members: false,
                    }),
                    "{",
                )
            }
            CallSyntax::Gemma4 => (
                Self::Gemma(GemmaReader {
                    depth: 1,
                    in_string: false,
                }),
                "{",
            ),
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
#[derive(Clone)]
pub(crate) struct XmlReader {
    parameters: Value,
    /// The key whose value is being read, and whether that can only be a string.
    value: Option<(String, bool)>,
    has_members: bool,
}

impl XmlReader {
    fn shapes_of(&self, key: &str) -> Vec<Shape<'_>> {
        let root = &self.parameters;
        let property = |object| {
            if let Shape::Typed(_, object) = object {
                object["properties"].get(key)
            } else {
                None
            }
        };
        let found: Vec<_> = shapes(root, root)
            .into_iter()
            .filter_map(property)
            .flat_map(|schema| shapes(schema, root))
            .collect();
        if found.is_empty() {
            vec![Shape::Any]
        } else {
            found
        }
    }

    /// Text that reads as JSON of another type which the schema takes is that, and all else is a string.
    fn to_json(&self, key: &str, text: &str) -> String {
        let shapes = self.shapes_of(key);
        let is_taken =
            |value: Value| !value.is_string() && shapes.iter().any(|shape| shape.takes(&value));
        let must_be_json = !shapes
            .iter()
            .any(|shape| shape.is_string() || shape.takes_any_string());
        let json = match text {
            "True" => "true",
            "False" => "false",
            "None" if !shapes.contains(&Shape::Exactly(&text.into())) => "null",
            _ => text,
        };
        if must_be_json || serde_json::from_str(json).is_ok_and(is_taken) {
            json.to_owned()
        } else {
            quoted(text)
        }
    }

    fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        match &self.value {
            None if held == "</function>" => {
                held.clear();
                json.push('}');
                return true;
            }
            None => {
                let Some(key) = held
                    .strip_prefix(XML_PARAMETER)
                    .and_then(|rest| rest.strip_suffix(XML_AFTER_KEY))
                else {
                    return false;
                };
                let is_string = self.shapes_of(key).into_iter().all(Shape::is_string);
                let comma = if std::mem::replace(&mut self.has_members, true) {
                    ", "
                } else {
                    ""
                };
                json.extend([comma, &quoted(key), ": ", if is_string { "\"" } else { "" }]);
                self.value = Some((key.to_owned(), is_string));
                held.clear();
            }
            Some((_, true)) => {
                if copy_string(held, XML_AFTER_VALUE, json) {
                    self.value = None;
                }
            }
            Some((key, false)) => {
                if let Some(text) = held.strip_suffix(XML_AFTER_VALUE) {
                    *json = self.to_json(key, text);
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
        } else if let Some(punctuation) =
            held.chars().last().filter(|last| ":,{}[]".contains(*last))
        {
            let word = &held[..held.len() - 1];
            match punctuation {
                ':' => json.extend([&quoted(word), ": "]),
                ',' => json.extend([word, ", "]),
                _ => *json += held,
            }
            held.clear();
            self.depth = (self.depth + usize::from(punctuation == '{'))
                .saturating_sub(usize::from(punctuation == '}'));
        }
        self.depth == 0
    }
}
