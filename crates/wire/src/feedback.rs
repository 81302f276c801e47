//! Decodes the bodies of `POST /v1/feedback` and of a request to pin a head.

use reflexd_chat::ApiError;
use serde_json::Value;

use crate::body::parse_object;
use crate::field::Field;
use crate::run_names::decode_name;

/// The name of the option that is JSON's null.
pub(crate) const NULL: &str = "null";

const MAX_NOTE_BYTES: usize = 16 << 10;

pub enum Feedback {
    Label(Label),
    Reward(Reward),
}

/// The score of a run.
pub struct Reward {
    /// The body may leave this to a header or the URL.
    pub run: Option<String>,
    pub reward: f64,
    pub note: Option<String>,
}

/// The right answer to a decision.
pub struct Label {
    /// The `id` in the member `reflexd` of the answer that this is about.
    pub decision: String,
    /// The name of the option that was right.
    pub outcome: String,
}

/// The name of the option that a value means: `yes` or `no`, a choice, or a level.
pub fn option_name(outcome: &Value) -> Option<String> {
    match outcome {
        Value::Bool(true) => Some("yes".to_owned()),
        Value::Bool(false) => Some("no".to_owned()),
        Value::String(name) => Some(name.clone()),
        other => other.as_i64().map(|level| level.to_string()),
    }
}

pub fn decode(body: &[u8]) -> Result<Feedback, ApiError> {
    let body = parse_object(body)?;
    let request = Field::root(&body);
    let is_label = request.get("id").is_some();
    if is_label && let Some(reward) = request.get("reward") {
        return Err(reward.error("scores a run, so it goes with `run` and not with `id`"));
    }
    if !is_label && request.get("run").or(request.get("reward")).is_some() {
        return decode_reward(&request).map(Feedback::Reward);
    }
    decode_label(&request).map(Feedback::Label)
}

fn decode_reward(request: &Field<'_>) -> Result<Reward, ApiError> {
    let reward_field = request.require("reward")?;
    let Some(reward) = reward_field.value.as_f64() else {
        return Err(reward_field.error("must be a number"));
    };
    Ok(Reward {
        run: request.optional("run", decode_name)?,
        reward,
        note: request.optional("note", decode_note)?,
    })
}

fn decode_note(field: &Field<'_>) -> Result<String, ApiError> {
    let note = field.string()?;
    if note.len() > MAX_NOTE_BYTES {
        return Err(field.error(&format!("may have at most {MAX_NOTE_BYTES} bytes")));
    }
    Ok(note.to_owned())
}

fn decode_label(request: &Field<'_>) -> Result<Label, ApiError> {
    let decision = request.require("id")?.string()?.to_owned();
    // Elsewhere a null counts as missing, but it can be an option of a turn's field.
    if request.value.get("outcome").is_some_and(Value::is_null) {
        let outcome = NULL.to_owned();
        return Ok(Label { decision, outcome });
    }
    let outcome_field = request.require("outcome")?;
    let Some(outcome) = option_name(outcome_field.value) else {
        return Err(outcome_field.error("must be true or false, a choice, or a level"));
    };
    Ok(Label { decision, outcome })
}

/// Returns the version of a head that a request would pin. An empty body names none.
pub fn decode_version(body: &[u8]) -> Result<Option<u32>, ApiError> {
    if body.is_empty() {
        return Ok(None);
    }
    let body = parse_object(body)?;
    let request = Field::root(&body);

    request.refuse_unknown(&["version"])?;
    request.optional("version", Field::u32)
}
