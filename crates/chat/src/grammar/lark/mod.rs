//! Writes the Lark grammar of a reply: its calls in the model's syntax, or its JSON answer.

mod gemma;
mod rules;
mod xml;

use serde_json::Value;

use self::gemma::GemmaWriter;
use self::rules::{Rules, literal, one_of};
use super::schema;
use crate::conversation::{Conversation, Tool, ToolChoice};
use crate::reply_format::CallSyntax;
use crate::shape::{Shape, shapes};

/// The grammar starts after the first call's opening tag, unless the conversation forces the whole
/// answer.
pub(super) fn reply(syntax: CallSyntax, conversation: &Conversation, tools: &[Tool]) -> String {
    let mut writer = Writer {
        syntax,
        rules: Rules::default(),
        gemma: GemmaWriter::default(),
    };
    let mut options = Vec::new();
    if !tools.is_empty() {
        options.push(writer.calls(conversation, tools));
    }
    if let Some(answer_schema) = &conversation.answer_schema
        && conversation.calls.mode != ToolChoice::Required
    {
        options.push(writer.rules.add(&schema::answer(answer_schema)));
    }

    // Models put a blank line after their reasoning.
    let space = if conversation.is_forced() {
        r#"(" " | "\n" | "\n\n")?"#
    } else {
        ""
    };
    let start = format!("start: {space} ({})\n", options.join(" | "));
    let common_rules = match syntax {
        CallSyntax::JsonInTags | CallSyntax::Llama3 => String::new(),
        CallSyntax::Xml => xml::common_rules(),
        CallSyntax::Gemma4 => gemma::common_rules(),
    };
    [&start, writer.rules.text(), &common_rules].concat()
}

struct Writer {
    syntax: CallSyntax,
    rules: Rules,
    gemma: GemmaWriter,
}

impl Writer {
    /// An expression for all the calls of a turn.
    fn calls(&mut self, conversation: &Conversation, tools: &[Tool]) -> String {
        let markup = self.syntax.markup();
        let mut options = Vec::new();
        for tool in tools {
            let header = literal(&markup.header(&tool.name));
            let arguments = self.arguments(&tool.parameters);
            options.push(format!("{header} {arguments}"));
        }
        let any_tool = self.rules.add(&options.join(" | "));
        let call = format!("{any_tool} {}", literal(markup.close));

        let mut parts = Vec::new();
        if conversation.is_forced() {
            parts.push(literal(markup.open));
        }
        parts.push(call.clone());
        if let Some(between) = markup.between
            && !conversation.calls.at_most_one
        {
            let next_opening = literal(&[between, markup.open].concat());
            parts.push(format!("({next_opening} {call})*"));
        }
        parts.join(" ")
    }

    fn arguments(&mut self, parameters: &Value) -> String {
        let mut options = Vec::new();
        match self.syntax {
            CallSyntax::JsonInTags | CallSyntax::Llama3 => {
                let mut object = schema::to_object(parameters);
                object["type"] = "object".into();
                return self.rules.add(&schema::arguments(&object));
            }
            CallSyntax::Xml => {
                for object in object_schemas(parameters) {
                    options.push(xml::members(&mut self.rules, object, parameters));
                }
            }
            CallSyntax::Gemma4 => {
                for object in object_schemas(parameters) {
                    options.push(self.gemma.members(&mut self.rules, object, parameters));
                }
            }
        }
        one_of(options)
    }
}

/// The schemas of the objects that a tool takes. Null stands for any object.
fn object_schemas(parameters: &Value) -> impl Iterator<Item = &Value> {
    shapes(parameters, parameters)
        .into_iter()
        .map(|shape| match shape {
            Shape::Typed("object", object) => object,
            _ => &Value::Null,
        })
}
