//! Tells the kinds of workload file apart, by what they hold.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use reflexd_user_files::saved_requests::protocol_at;
use reflexd_user_files::text_file;
use serde_json::Value;

use super::{Task, Turn, chats, traces};

const MESSAGE_LISTS: [&str; 3] = ["messages", "traj", "conversation"];

fn is_message(value: &Value) -> bool {
    value["role"].is_string()
}

fn is_record(value: &Value) -> bool {
    value["path"].is_string()
}

/// Other routes, such as decisions, are left out.
fn recorded(records: &[Value]) -> anyhow::Result<Task> {
    let mut turns: Vec<Turn> = Vec::new();
    for (record, number) in records.iter().zip(1..) {
        let Ok(protocol) = protocol_at(record["path"].as_str().unwrap_or_default()) else {
            continue;
        };
        turns.extend(
            chats::recorded(protocol, &record["body"], &record["reply"])
                .with_context(|| format!("request {number}"))?,
        );
    }
    Ok(turns)
}

fn task(value: &Value, place: [usize; 2], tools: &Value) -> anyhow::Result<Task> {
    if let Some(messages) = value
        .as_array()
        .or_else(|| MESSAGE_LISTS.iter().find_map(|name| value[name].as_array()))
    {
        chats::conversation(messages, value.get("tools").unwrap_or(tools))
    } else if let Some(records) = value["turns"].as_array() {
        recorded(records)
    } else if traces::is_trace(value) {
        traces::task(value, place)
    } else if !value["latency_ms"].is_null() {
        bail!(
            "the rows of `journal --jsonl` have no prompts; serve with --store-trajectories, and use `journal --trajectories`"
        )
    } else {
        bail!("it has none of `messages`, `turns`, `requests` and `hash_ids`")
    }
}

/// `number` tells the file from the others. There is at least one task, and each has a turn.
pub(super) fn read(path: &Path, number: usize, tools: &Value) -> anyhow::Result<Vec<Task>> {
    let mut values = text_file::json_values(&text_file::read(path)?)?;
    if let [(_, Value::Array(items))] = &mut values[..]
        && !items.first().is_some_and(is_message)
    {
        values = std::mem::take(items)
            .into_iter()
            .map(|item| (0, item))
            .collect();
    }
    let (lines, values): (Vec<usize>, Vec<Value>) = values.into_iter().unzip();
    let mut tasks = match values.first() {
        Some(first) if is_message(first) => vec![chats::conversation(&values, tools)?],
        Some(first) if is_record(first) => vec![recorded(&values)?],
        _ => {
            let read = |(index, value): (usize, &Value)| {
                let place = || {
                    if lines[index] == 0 {
                        format!("item {}", index + 1)
                    } else {
                        format!("line {}", lines[index])
                    }
                };
                task(value, [number, index], tools).with_context(place)
            };
            values
                .iter()
                .enumerate()
                .map(read)
                .collect::<anyhow::Result<_>>()?
        }
    };
    tasks.retain(|task| !task.is_empty());
    ensure!(!tasks.is_empty(), "it holds no conversation");
    Ok(tasks)
}
