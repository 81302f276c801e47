//! The fields that a request can do without. Which ones an upstream takes depends on its model, so its refusals decide.

use serde_json::Value;

/// Paths in any of the protocols. A refusal is about one if it names its last word.
const OPTIONAL: [&[&str]; 18] = [
    &["temperature"],
    &["top_p"],
    &["presence_penalty"],
    &["frequency_penalty"],
    &["seed"],
    &["stop"],
    &["store"],
    &["stream_options"],
    &["parallel_tool_calls"],
    &["reasoning_effort"],
    &["reasoning"],
    &["thinking"],
    &["output_config", "effort"],
    &["cache_control"],
    &["response_format", "json_schema", "strict"],
    &["text", "format", "strict"],
    &[SALT],
    &[LIMIT],
];

const FORMATS: [&[&str]; 3] = [
    &["response_format"],
    &["text"],
    &["output_config", "format"],
];

const SALT: &str = "cache_salt";

/// Older servers know the length limit only by its old name.
const LIMIT: &str = "max_completion_tokens";
const OLD_LIMIT: &str = "max_tokens";

#[derive(Clone, Debug, PartialEq)]
pub struct Concession {
    path: &'static [&'static str],
    /// It may be only this value that is refused. `None` stands for any.
    value: Option<Value>,
}

fn lookup<'a>(body: &'a Value, path: &[&str]) -> Option<&'a Value> {
    path.iter().try_fold(body, |value, name| value.get(name))
}

impl Concession {
    /// The field of `body` that a complaint names.
    pub fn named_in(complaint: &str, body: &Value) -> Option<Self> {
        let words: Vec<&str> = complaint
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .collect();
        let mut named = OPTIONAL
            .into_iter()
            .filter(|path| path.last().is_some_and(|name| words.contains(name)));
        named.find_map(|path| {
            // Each caller has another salt, and the refusal is of them all.
            let value = Some(lookup(body, path)?.clone()).filter(|_| path != [SALT]);
            Some(Self { path, value })
        })
    }

    /// Gives up structured output, for a prompt that asks for its format in words too.
    pub fn of_format(body: &Value) -> Option<Self> {
        FORMATS
            .into_iter()
            .find(|path| lookup(body, path).is_some())
            .map(|path| Self { path, value: None })
    }

    pub fn is_of_format(&self) -> bool {
        FORMATS.contains(&self.path)
    }

    pub fn field(&self) -> String {
        self.path.join(".")
    }

    pub fn apply(&self, body: &mut Value) {
        if self
            .value
            .as_ref()
            .is_none_or(|value| lookup(body, self.path) == Some(value))
            && let Some(removed) = remove(body, self.path)
            && self.path == [LIMIT]
        {
            body[OLD_LIMIT] = removed;
        }
    }
}

/// An object that this leaves empty goes too.
fn remove(object: &mut Value, path: &[&str]) -> Option<Value> {
    let (members, (name, rest)) = (object.as_object_mut()?, path.split_first()?);
    if rest.is_empty() {
        return members.shift_remove(*name);
    }
    let removed = remove(members.get_mut(*name)?, rest);
    if members[*name]
        .as_object()
        .is_some_and(|inner| inner.is_empty())
    {
        members.shift_remove(*name);
    }
    removed
}
