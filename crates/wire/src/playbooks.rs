//! Decodes the bodies of the routes under `/v1/tasks`.

use reflexd_chat::{ApiError, EFFORTS, Tool};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::body::parse_object;
use crate::field::Field;
use crate::routing::Policy;
use crate::run_names::decode_name;

/// Where a playbook is asked for by name, this means none.
pub const PLAIN: &str = "plain";

pub const MAX_INSTRUCTION_BYTES: usize = 16 << 10;
pub const MAX_HIDDEN_TOOLS: usize = 256;

/// This leaves room for a version in the 256 bytes of any name.
const MAX_NAME_BYTES: usize = 128;
const MAX_REASON_BYTES: usize = 1024;
const MAX_RUNS_TO_READ: usize = 1000;

/// A patch for the requests of one task. It is stored as JSON, so a field keeps its name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Playbook {
    pub instructions: String,
    pub hide_tools: Vec<String>,
    pub recall: Option<bool>,
    pub policy: Option<Policy>,
    pub reasoning_effort: Option<String>,
    /// Each run gets instructions of its own, for which those above are one source.
    pub just_in_time: bool,
}

pub struct NewPlaybook {
    pub name: String,
    pub playbook: Playbook,
}

/// A request to have a model change a playbook.
pub struct ProposalRequest {
    pub model: Option<String>,
    /// Without one, it is the playbook in force.
    pub base: Option<String>,
    /// Without any, they are the latest scored runs of the base.
    pub runs: Vec<String>,
}

pub fn decode_playbook(body: &[u8]) -> Result<NewPlaybook, ApiError> {
    let body = parse_object(body)?;
    let request = Field::root(&body);
    let known = [
        "name",
        "instructions",
        "hide_tools",
        "recall",
        "policy",
        "reasoning_effort",
        "just_in_time",
    ];
    request.refuse_unknown(&known)?;

    let name = decode_playbook_name(&request.require("name")?)?;
    let instructions = |field: &Field<'_>| decode_text(field, MAX_INSTRUCTION_BYTES);
    let instructions = request.optional("instructions", instructions)?;
    let hide_tools = request.optional("hide_tools", decode_tools)?;
    let playbook = Playbook {
        instructions: instructions.unwrap_or_default(),
        hide_tools: hide_tools.unwrap_or_default(),
        recall: request.optional("recall", Field::boolean)?,
        policy: request.optional("policy", decode_policy)?,
        reasoning_effort: request.optional("reasoning_effort", decode_effort)?,
        just_in_time: request.flag("just_in_time")?,
    };
    if playbook == Playbook::default() {
        let message = "This playbook would change nothing. Give it `instructions`.";
        return Err(ApiError::invalid("instructions", message));
    }
    Ok(NewPlaybook { name, playbook })
}

/// Returns the playbook that a request would pin. Without one, that is the playbook in force.
pub fn decode_pin(body: &[u8]) -> Result<Option<String>, ApiError> {
    let body = parse_optional(body)?;
    let request = Field::root(&body);
    request.refuse_unknown(&["playbook"])?;
    // A reply calls the plain harness null, so that means the same here.
    if body.get("playbook").is_some_and(Value::is_null) {
        return Ok(Some(PLAIN.to_owned()));
    }
    request.optional("playbook", decode_name)
}

/// Returns the reason for which a playbook is accepted or rejected, if the body gives one.
pub fn decode_reason(body: &[u8]) -> Result<Option<String>, ApiError> {
    let body = parse_optional(body)?;
    let request = Field::root(&body);
    request.refuse_unknown(&["reason"])?;
    request.optional("reason", |field| decode_text(field, MAX_REASON_BYTES))
}

pub fn decode_proposal_request(body: &[u8]) -> Result<ProposalRequest, ApiError> {
    let body = parse_optional(body)?;
    let request = Field::root(&body);
    request.refuse_unknown(&["model", "base", "runs"])?;
    let runs = |field: &Field<'_>| decode_list(field, MAX_RUNS_TO_READ, decode_name);
    Ok(ProposalRequest {
        model: request.optional("model", decode_name)?,
        base: request.optional("base", decode_name)?,
        runs: request.optional("runs", runs)?.unwrap_or_default(),
    })
}

fn parse_optional(body: &[u8]) -> Result<Value, ApiError> {
    if body.is_empty() {
        return Ok(json!({}));
    }
    parse_object(body)
}

fn decode_playbook_name(field: &Field<'_>) -> Result<String, ApiError> {
    if !(1..=MAX_NAME_BYTES).contains(&field.string()?.len()) {
        return Err(field.error(&format!("must have 1 to {MAX_NAME_BYTES} bytes")));
    }
    let name = decode_name(field)?;
    if name == PLAIN {
        return Err(field.error("cannot be `plain`, which means the harness without a playbook"));
    }
    if name.contains('@') {
        return Err(field.error("cannot have an @, which stands before a version"));
    }
    Ok(name)
}

fn decode_text(field: &Field<'_>, max_bytes: usize) -> Result<String, ApiError> {
    let text = field.string()?;
    if text.len() > max_bytes {
        return Err(field.error(&format!("may have at most {max_bytes} bytes")));
    }
    Ok(text.replace("\r\n", "\n").trim().to_owned())
}

fn decode_list(
    field: &Field<'_>,
    max_items: usize,
    decode: fn(&Field<'_>) -> Result<String, ApiError>,
) -> Result<Vec<String>, ApiError> {
    let mut items = Vec::new();
    for item in field.items()? {
        if items.len() == max_items {
            return Err(field.error(&format!("may have at most {max_items} items")));
        }
        items.push(decode(&item)?);
    }
    items.sort_unstable();
    items.dedup();
    Ok(items)
}

fn decode_tools(field: &Field<'_>) -> Result<Vec<String>, ApiError> {
    decode_list(field, MAX_HIDDEN_TOOLS, |item| match item.string()? {
        name if Tool::is_valid_name(name) => Ok(name.to_owned()),
        _ => Err(item.error("cannot be a tool's name")),
    })
}

fn decode_policy(field: &Field<'_>) -> Result<Policy, ApiError> {
    match field.string()?.parse() {
        Ok(Policy::Shadow) | Err(_) => Err(field.error("must be local, fast, balanced or quality")),
        Ok(policy) => Ok(policy),
    }
}

fn decode_effort(field: &Field<'_>) -> Result<String, ApiError> {
    match field.string()? {
        effort if EFFORTS.contains(&effort) => Ok(effort.to_owned()),
        _ => Err(field.error(&format!("must be one of {}", EFFORTS.join(", ")))),
    }
}
