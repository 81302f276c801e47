//! Turns a call's arguments, in any syntax, into JSON as they arrive.

mod gemma;
mod json;
mod xml;

use serde_json::Value;

use self::gemma::GemmaReader;
use self::json::JsonReader;
use self::xml::XmlReader;
use super::tag::partial_tag_start;
use crate::reply_format::CallSyntax;

#[derive(Clone)]
pub(crate) enum ArgumentReader {
    Json(JsonReader),
    Xml(XmlReader),
    Gemma(GemmaReader),
}

impl ArgumentReader {
    /// `parameters` is the schema of the tool that is called, if that tool is known.
    pub(super) fn new(syntax: CallSyntax, parameters: Option<&Value>) -> Self {
        match syntax {
            CallSyntax::JsonInTags | CallSyntax::Llama3 => Self::Json(JsonReader::default()),
            CallSyntax::Xml => Self::Xml(XmlReader::new(parameters.cloned().unwrap_or_default())),
            CallSyntax::Gemma4 => Self::Gemma(GemmaReader::new()),
        }
    }

    /// The JSON that comes before any input.
    pub(super) fn opening(&self) -> &'static str {
        match self {
            Self::Json(_) => "",
            Self::Xml(_) | Self::Gemma(_) => "{",
        }
    }

    /// Moves what it can from `held` to `json`, and returns whether the arguments have ended. It
    /// must be called after each character that is added to `held`.
    pub(super) fn push(&mut self, held: &mut String, json: &mut String) -> bool {
        match self {
            Self::Json(reader) => reader.push(held, json),
            Self::Xml(reader) => reader.push(held, json),
            Self::Gemma(reader) => reader.push(held, json),
        }
    }
}

fn json_string(text: &str) -> String {
    Value::from(text).to_string()
}

/// Moves more of a raw string, which ends at `end_tag`, into a JSON string that is already open.
/// Returns whether the string has ended.
fn copy_raw_string(held: &mut String, end_tag: &str, json: &mut String) -> bool {
    let text_len = partial_tag_start(held, end_tag);
    let quoted = json_string(held.drain(..text_len).as_str());
    json.push_str(&quoted[1..quoted.len() - 1]);

    let has_ended = held == end_tag;
    if has_ended {
        held.clear();
        json.push('"');
    }
    has_ended
}
