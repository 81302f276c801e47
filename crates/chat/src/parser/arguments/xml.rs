//! Reads arguments that are written as XML parameters. XML has no quotes, so only the schema tells
//! the string `1` from the number.

use serde_json::Value;

use super::{copy_raw_string, json_string};
use crate::reply_format::{XML_AFTER_KEY, XML_AFTER_VALUE, XML_PARAMETER};
use crate::shape::{Shape, shapes};

#[derive(Clone)]
pub(crate) struct XmlReader {
    parameters: Value,
    state: State,
    has_members: bool,
}

#[derive(Clone)]
enum State {
    BetweenParameters,
    /// The value can only be a string, so it is passed on as it arrives.
    InString,
    /// The value's type depends on its whole text, so it is held until it ends.
    InValue {
        key: String,
    },
}

impl XmlReader {
    pub(super) fn new(parameters: Value) -> Self {
        Self {
            parameters,
            state: State::BetweenParameters,
            has_members: false,
        }
    }

    pub(super) fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        match &self.state {
            State::BetweenParameters => {
                if held == "</function>" {
                    held.clear();
                    json.push('}');
                    return true;
                }
                if let Some(rest) = held.strip_prefix(XML_PARAMETER)
                    && let Some(key) = rest.strip_suffix(XML_AFTER_KEY)
                {
                    self.start_member(key, json);
                    held.clear();
                }
            }
            State::InString => {
                let has_ended = copy_raw_string(held, XML_AFTER_VALUE, json);
                if has_ended {
                    self.state = State::BetweenParameters;
                }
            }
            State::InValue { key } => {
                if let Some(text) = held.strip_suffix(XML_AFTER_VALUE) {
                    json.push_str(&self.value_to_json(key, text));
                    held.clear();
                    self.state = State::BetweenParameters;
                }
            }
        }
        false
    }

    fn start_member(&mut self, key: &str, json: &mut String) {
        if self.has_members {
            json.push_str(", ");
        }
        self.has_members = true;
        json.push_str(&json_string(key));
        json.push_str(": ");

        if self.shapes_of(key).into_iter().all(Shape::is_string) {
            json.push('"');
            self.state = State::InString;
        } else {
            self.state = State::InValue {
                key: key.to_owned(),
            };
        }
    }

    /// What the tool's schema allows for one parameter. The result is never empty.
    fn shapes_of(&self, key: &str) -> Vec<Shape<'_>> {
        let root = &self.parameters;
        let mut found = Vec::new();
        for shape in shapes(root, root) {
            if let Shape::Typed(_, object) = shape
                && let Some(property) = object["properties"].get(key)
            {
                found.extend(shapes(property, root));
            }
        }
        if found.is_empty() {
            found.push(Shape::Any);
        }
        found
    }

    /// A text that reads as JSON of another type is that JSON, if the schema takes it. Any other
    /// text is a string.
    fn value_to_json(&self, key: &str, text: &str) -> String {
        let shapes = self.shapes_of(key);
        // The templates write these as Python does, and so the models may.
        let json = match text {
            "True" => "true",
            "False" => "false",
            "None" if !shapes.contains(&Shape::Exactly(&text.into())) => "null",
            _ => text,
        };

        let may_be_string = shapes
            .iter()
            .any(|shape| shape.is_string() || shape.takes_any_string());
        if !may_be_string {
            return json.to_owned();
        }
        if let Ok(value) = serde_json::from_str::<Value>(json)
            && !value.is_string()
            && shapes.iter().any(|shape| shape.takes(&value))
        {
            return json.to_owned();
        }
        json_string(text)
    }
}
