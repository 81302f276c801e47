//! Short names for recommended models.

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    pub name: String,
    pub model: String,
    pub role: String,
    pub memory: String,
}

pub fn all() -> Vec<Preset> {
    #[derive(Deserialize)]
    struct File {
        presets: Vec<Preset>,
    }
    toml::from_str::<File>(include_str!("../presets.toml"))
        .expect("a test reads this file")
        .presets
}

/// Returns the hub id that a name stands for.
pub fn resolve(name: &str) -> Option<String> {
    all()
        .into_iter()
        .find(|preset| preset.name.eq_ignore_ascii_case(name))
        .map(|preset| preset.model)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_has_every_preset_as_it_is() {
        let manual = std::fs::read_to_string("../../docs/models.md").unwrap();
        assert!(!super::all().is_empty());
        for super::Preset {
            name,
            model,
            role,
            memory,
        } in super::all()
        {
            assert!(
                manual.contains(&format!("| `{name}` | {role} | `{model}` | {memory} |")),
                "{name}"
            );
        }
    }
}
