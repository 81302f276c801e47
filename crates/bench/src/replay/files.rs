//! Tells the kinds of workload file apart, by what they hold.

use std::fmt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use reflexd_user_files::text_file;
use serde_json::Value;

use super::blocks::TraceId;
use super::task::Task;
use super::{chats, records, traces};

/// The keys under which data sets keep a chat's messages.
const MESSAGE_KEYS: [&str; 3] = ["messages", "traj", "conversation"];

/// Where a value is in its file, for error messages. Both kinds count from one.
enum Location {
    Line(usize),
    Item(usize),
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(number) => write!(formatter, "line {number}"),
            Self::Item(number) => write!(formatter, "item {number}"),
        }
    }
}

pub(super) fn read_tools(path: &Path) -> anyhow::Result<Value> {
    let text = text_file::read(path)?;
    Ok(serde_json::from_str(&text)?)
}

/// Returns at least one task, and each has at least one turn. `tools` are for the chats that list
/// none.
pub(super) fn read_tasks(
    path: &Path,
    file_index: usize,
    tools: &Value,
) -> anyhow::Result<Vec<Task>> {
    let (locations, values) = read_values(path)?;

    // A file of bare messages or records is one task. In any other, each value is a task.
    let mut tasks = Vec::new();
    if values.first().is_some_and(chats::is_message) {
        tasks.push(chats::task(&values, tools)?);
    } else if values.first().is_some_and(records::is_record) {
        tasks.push(records::task(&values)?);
    } else {
        for (index, value) in values.iter().enumerate() {
            let task = parse_task(value, TraceId::new(file_index, index), tools)
                .with_context(|| locations[index].to_string())?;
            tasks.push(task);
        }
    }

    tasks.retain(|task| !task.is_empty());
    ensure!(!tasks.is_empty(), "it holds no conversation");
    Ok(tasks)
}

/// A file that is one array gives its items, unless they are the messages of one chat.
fn read_values(path: &Path) -> anyhow::Result<(Vec<Location>, Vec<Value>)> {
    let text = text_file::read(path)?;
    let mut values = text_file::json_values(&text)?;

    if let [(_, Value::Array(items))] = &mut values[..]
        && !items.first().is_some_and(chats::is_message)
    {
        let locations = (1..=items.len()).map(Location::Item).collect();
        return Ok((locations, std::mem::take(items)));
    }
    let located = values
        .into_iter()
        .map(|(line, value)| (Location::Line(line), value));
    Ok(located.unzip())
}

fn messages_in(value: &Value) -> Option<&Vec<Value>> {
    match value {
        Value::Array(messages) => Some(messages),
        _ => MESSAGE_KEYS.iter().find_map(|key| value[key].as_array()),
    }
}

fn parse_task(value: &Value, trace: TraceId, default_tools: &Value) -> anyhow::Result<Task> {
    if let Some(messages) = messages_in(value) {
        let tools = value.get("tools").unwrap_or(default_tools);
        chats::task(messages, tools)
    } else if let Some(records) = value["turns"].as_array() {
        records::task(records)
    } else if traces::is_trace(value) {
        traces::task(value, trace)
    } else if !value["latency_ms"].is_null() {
        bail!(
            "the rows of `journal --jsonl` have no prompts; \
             serve with --store-trajectories, and use `journal --trajectories`"
        )
    } else {
        bail!("it has none of `messages`, `turns`, `requests` and `hash_ids`")
    }
}
