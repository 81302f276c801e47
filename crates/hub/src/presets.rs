//! Short names for recommended models.

use bytesize::ByteSize;
use serde::Deserialize;

use crate::gguf::split_tag;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    pub name: String,
    pub model: String,
    pub role: String,
    pub memory: String,
}

/// How to serve a large preset on a card of one size.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Advice {
    pub card: String,
    /// The arguments of `reflexd serve`.
    pub serve: String,
    pub download: String,
    pub context: String,
}

/// A preset that is good for a coding agent.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Proposal {
    pub name: String,
    pub download: String,
    needs_gpu: bool,
}

#[derive(Deserialize)]
struct File {
    proposals: Vec<Proposal>,
    presets: Vec<Preset>,
    cards: Vec<Advice>,
}

pub fn all() -> Vec<Preset> {
    read().presets
}

pub fn for_cards() -> Vec<Advice> {
    read().cards
}

/// Returns the best preset for a coding agent whose memory is at most `free`.
pub fn propose(free: ByteSize, has_gpu: bool) -> Option<Proposal> {
    let file = read();
    file.proposals.into_iter().find(|proposal| {
        let preset = file.presets.iter().find(|row| row.name == proposal.name);
        let memory = preset.and_then(|preset| preset.memory.parse::<ByteSize>().ok());
        memory.is_some_and(|memory| memory <= free) && (has_gpu || !proposal.needs_gpu)
    })
}

/// Returns the hub id that a name stands for. A tag after the name replaces the preset's own.
pub fn resolve(model: &str) -> Option<String> {
    let (name, tag) = split_tag(model);
    let mut presets = all().into_iter();
    let preset = presets.find(|preset| preset.name.eq_ignore_ascii_case(name))?;
    Some(match tag {
        Some(tag) => format!("{}:{tag}", split_tag(&preset.model).0),
        None => preset.model,
    })
}

fn read() -> File {
    toml::from_str(include_str!("../presets.toml")).expect("a test reads this file")
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;

    #[test]
    fn the_proposal_is_the_best_that_fits_and_is_fast_enough() {
        let name = |gb, has_gpu| Some(super::propose(ByteSize::gb(gb), has_gpu)?.name);
        for (gb, on_gpu, on_cpu) in [
            (80, "qwen3.8-27b", "gpt-oss-20b"),
            (19, "gpt-oss-20b", "gpt-oss-20b"),
            (12, "qwen3.5-9b", "qwen3.5-4b"),
            (5, "qwen3.5-4b", "qwen3.5-4b"),
            (3, "granite-4.0-350m", "granite-4.0-350m"),
        ] {
            assert_eq!(name(gb, true).unwrap(), on_gpu);
            assert_eq!(name(gb, false).unwrap(), on_cpu);
        }
        assert_eq!(name(2, true), None);
    }

    #[test]
    fn the_manual_has_every_preset_as_it_is() {
        let manual = std::fs::read_to_string("../../docs/downloads.md").unwrap();
        let mut rows = Vec::new();
        for row in super::all() {
            let cells = [row.name, row.role, row.model, row.memory];
            let [name, role, model, memory] = cells;
            rows.push(format!("| `{name}` | {role} | `{model}` | {memory} |"));
        }
        for row in super::for_cards() {
            let cells = [row.card, row.serve, row.download, row.context];
            let [card, serve, download, context] = cells;
            rows.push(format!("| {card} | `{serve}` | {download} | {context} |"));
        }
        assert!(!rows.is_empty());
        for row in rows {
            assert!(manual.contains(&row), "{row}");
        }
    }
}
