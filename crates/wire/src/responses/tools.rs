//! Decodes functions, custom tools and namespaces into the one flat list of functions that a model
//! knows, and remembers how to name them to the client again.

use std::collections::{BTreeSet, HashMap};

use reflexd_chat::{ApiError, Conversation, Tool, regex_grammar};

use crate::field::Field;
use crate::tools::{
    decode_function, decode_tool_choice, decode_tool_name, force_tool, hosted_tool_warning,
};

/// A tool as the client knows it.
pub(super) struct ClientTool {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    /// A custom tool takes one text, not JSON arguments.
    pub(super) is_custom: bool,
}

/// The keys are the names that the model sees.
pub(super) type ClientTools = HashMap<String, ClientTool>;

#[derive(Default)]
pub(super) struct Tools {
    pub(super) functions: Vec<Tool>,
    pub(super) client_tools: ClientTools,
    pub(super) warnings: Vec<String>,
}

/// What goes before the names of a namespace's tools.
pub(super) fn namespace_prefix(namespace: Option<&str>) -> String {
    match namespace {
        Some(namespace) => format!("{namespace}__"),
        None => String::new(),
    }
}

pub(super) fn decode_tools(request: &Field<'_>) -> Result<Tools, ApiError> {
    let mut tools = Tools::default();
    tools.add_all(request, None)?;
    Ok(tools)
}

impl Tools {
    /// Adds the member `tools` of a request or of a namespace. Namespaces do not nest.
    fn add_all(&mut self, parent: &Field<'_>, namespace: Option<&str>) -> Result<(), ApiError> {
        let prefix = namespace_prefix(namespace);
        for field in parent.list("tools")? {
            let kind = field.require("type")?.string()?;
            let function = match kind {
                "function" => decode_function(&field, &prefix, "parameters")?,
                "custom" => decode_custom_tool(&field, &prefix)?,
                "namespace" if namespace.is_none() => {
                    let name = field.require("name")?.string()?;
                    self.add_all(&field, Some(name))?;
                    continue;
                }
                hosted => {
                    self.warnings.push(hosted_tool_warning(hosted));
                    continue;
                }
            };

            let client_tool = ClientTool {
                namespace: namespace.map(str::to_owned),
                name: field.require("name")?.string()?.to_owned(),
                is_custom: kind == "custom",
            };
            self.client_tools.insert(function.name.clone(), client_tool);
            self.functions.push(function);
        }
        Ok(())
    }
}

fn decode_custom_tool(tool: &Field<'_>, prefix: &str) -> Result<Tool, ApiError> {
    let grammar = tool.optional("format", decode_grammar)?.flatten();
    let name = decode_tool_name(tool, prefix)?;
    let description = tool.string_or_empty("description")?;
    Ok(Tool::taking_text(name, description, grammar))
}

/// Returns the Lark grammar of a custom tool's input, or `None` if it may be any text.
fn decode_grammar(format: &Field<'_>) -> Result<Option<String>, ApiError> {
    if format.require("type")?.string()? != "grammar" {
        return Ok(None);
    }
    let syntax = format.require("syntax")?;
    let definition = format.require("definition")?.string()?;
    match syntax.string()? {
        "lark" => Ok(Some(definition.to_owned())),
        "regex" => Ok(Some(regex_grammar(definition))),
        _ => Err(syntax.error("must be lark or regex")),
    }
}

pub(super) fn read_tool_choice(
    choice: &Field<'_>,
    conversation: &mut Conversation,
) -> Result<(), ApiError> {
    if !choice.value.is_object() {
        conversation.calls.mode = decode_tool_choice(choice)?;
        return Ok(());
    }
    match choice.require("type")?.string()? {
        "function" | "custom" => force_tool(qualified_name(choice)?, conversation),
        "allowed_tools" => {
            conversation.calls.mode = decode_tool_choice(&choice.require("mode")?)?;
            let mut names = BTreeSet::new();
            for tool in choice.list("tools")? {
                // Hosted tools have no name, and are skipped here as they are in `tools`.
                if tool.get("name").is_some() {
                    names.insert(qualified_name(&tool)?);
                }
            }
            conversation.calls.only = Some(names);
        }
        _ => return Err(choice.unsupported("this server runs no tools of its own")),
    }
    Ok(())
}

/// The name under which the model sees the tool that a choice refers to.
fn qualified_name(tool: &Field<'_>) -> Result<String, ApiError> {
    let namespace = tool.optional("namespace", Field::string)?;
    decode_tool_name(tool, &namespace_prefix(namespace))
}
