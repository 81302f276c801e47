//! Functions, custom tools and namespaces as one flat list, and the way back from it.

use std::collections::HashMap;

use reflexd_chat::{ApiError, Conversation, Tool};

use crate::conversation::{self, string_or_empty, tool_name};
use crate::field::Field;

/// A tool as the client knows it.
pub(super) struct Origin {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) is_custom: bool,
}

#[derive(Default)]
pub(super) struct Tools {
    /// By the name that the model sees.
    pub(super) origins: HashMap<String, Origin>,
    pub(super) warnings: Vec<String>,
}

/// What goes before the names of a namespace's tools.
pub(super) fn prefix(namespace: Option<&str>) -> String {
    namespace
        .map(|namespace| format!("{namespace}__"))
        .unwrap_or_default()
}

pub(super) fn read(
    request: &Field<'_>,
    conversation: &mut Conversation,
) -> Result<Tools, ApiError> {
    let mut tools = Tools::default();
    tools.add_all(request, None, &mut conversation.tools)?;
    let Some(choice) = request.get("tool_choice") else {
        return Ok(tools);
    };
    let name =
        |tool: &Field<'_>| tool_name(tool, &prefix(tool.optional("namespace", Field::string)?));
    if !choice.value.is_object() {
        conversation.calls.mode = conversation::call_mode(&choice)?;
        return Ok(tools);
    }
    match choice.require("type")?.string()? {
        "function" | "custom" => conversation::require_call_of(name(&choice)?, conversation),
        "allowed_tools" => {
            conversation.calls.mode = conversation::call_mode(&choice.require("mode")?)?;
            let named = choice
                .list("tools")?
                .into_iter()
                .filter(|tool| tool.get("name").is_some());
            conversation.calls.only =
                Some(named.map(|tool| name(&tool)).collect::<Result<_, _>>()?);
        }
        _ => return Err(choice.unsupported("this server runs no tools of its own")),
    }
    Ok(tools)
}

impl Tools {
    fn add_all(
        &mut self,
        holder: &Field<'_>,
        namespace: Option<&str>,
        flat: &mut Vec<Tool>,
    ) -> Result<(), ApiError> {
        for field in holder.list("tools")? {
            let (kind, name) = (field.require("type")?.string()?, || {
                field.require("name")?.string()
            });
            let tool = match kind {
                "function" => conversation::function(&field, &prefix(namespace), "parameters")?,
                "custom" => {
                    let grammar = field.optional("format", grammar)?.flatten();
                    Tool::taking_text(
                        tool_name(&field, &prefix(namespace))?,
                        string_or_empty(&field, "description")?,
                        grammar,
                    )
                }
                "namespace" if namespace.is_none() => {
                    self.add_all(&field, Some(name()?), flat)?;
                    continue;
                }
                hosted => {
                    self.warnings.push(conversation::skipped_tool(hosted));
                    continue;
                }
            };
            let origin = Origin {
                namespace: namespace.map(str::to_owned),
                name: name()?.to_owned(),
                is_custom: kind == "custom",
            };
            self.origins.insert(tool.name.clone(), origin);
            flat.push(tool);
        }
        Ok(())
    }
}

fn grammar(format: &Field<'_>) -> Result<Option<String>, ApiError> {
    if format.require("type")?.string()? != "grammar" {
        return Ok(None);
    }
    let (syntax, definition) = (
        format.require("syntax")?,
        format.require("definition")?.string()?,
    );
    match syntax.string()? {
        "lark" => Ok(Some(definition.to_owned())),
        "regex" => Ok(Some(reflexd_chat::regex_grammar(definition))),
        _ => Err(syntax.error("must be lark or regex")),
    }
}
