//! Keeps the manual's table of settings the same as `reflexd serve --help`. After a change to the
//! settings, `UPDATE_DOCS=1 cargo test -p reflexd --bin reflexd` rewrites the table.

use std::fs;

use clap::Arg;

use super::Settings;

const PAGE: &str = "../../docs/settings.md";
const START: &str = "<!-- settings:start -->";
const END: &str = "<!-- settings:end -->";

/// `a_flag_gives_the_names_of_its_variable_and_its_key` holds every setting to this rule.
const NAMING_RULE: &str = "\
One rule gives the other two names: `--kv-memory` is also `REFLEXD_KV_MEMORY` and `kv_memory`, and
`MODEL` is `REFLEXD_MODEL` and `model`. Only `--config` has no key in the file.";

fn usage(flag: &Arg) -> String {
    let choices = flag.get_possible_values();
    let value = if choices.is_empty() {
        flag.get_value_names().unwrap()[0].to_string()
    } else {
        let names: Vec<&str> = choices.iter().map(|choice| choice.get_name()).collect();
        names.join("|")
    };
    match flag.get_long() {
        Some(long) if flag.is_require_equals_set() => format!("--{long}[={value}]"),
        Some(long) => format!("--{long} {value}"),
        None => value,
    }
}

/// Splits a setting's help into its sentence and its default. Clap does not know the defaults,
/// because one that it filled in would override the file.
fn meaning_and_default(flag: &Arg) -> (String, String) {
    let help = flag.get_help().unwrap().to_string();
    let Some((meaning, default)) = help.split_once(" [default: ") else {
        panic!("the help of {} names no default", flag.get_id());
    };
    let default = default.strip_suffix(']').unwrap();
    (meaning.to_owned(), default.to_owned())
}

fn render() -> String {
    let mut text = format!("\n\n{NAMING_RULE}\n");
    let mut last_heading = None;
    for flag in Settings::command().get_arguments() {
        let heading = flag.get_help_heading().unwrap_or("Model and server");
        if last_heading != Some(heading) {
            text += &format!("\n## {heading}\n\n| Setting | Default | Meaning |\n|---|---|---|\n");
            last_heading = Some(heading);
        }
        let usage = usage(flag).replace('|', "\\|");
        let (meaning, default) = meaning_and_default(flag);
        text += &format!("| `{usage}` | {default} | {meaning}. |\n");
    }
    text + "\n"
}

#[test]
fn the_manual_has_the_current_table_of_settings() {
    let current = render();
    let page = fs::read_to_string(PAGE).expect(PAGE);
    let (before, rest) = page.split_once(START).expect(START);
    let (table, after) = rest.split_once(END).expect(END);

    if std::env::var("UPDATE_DOCS").is_ok_and(|value| value == "1") {
        fs::write(PAGE, format!("{before}{START}{current}{END}{after}")).unwrap();
    } else {
        assert_eq!(table, current, "run this test with UPDATE_DOCS=1");
    }
}

#[test]
fn a_flag_gives_the_names_of_its_variable_and_its_key() {
    for flag in Settings::command().get_arguments() {
        let key = flag.get_long().unwrap_or("model").replace('-', "_");
        let variable = format!("REFLEXD_{}", key.to_uppercase());
        assert_eq!(flag.get_env(), Some(variable.as_ref()));

        // No setting takes a table, so a key that is known fails for another reason.
        let error = toml::from_str::<Settings>(&format!("{key} = {{}}")).err();
        let is_unknown = error.unwrap().message().starts_with("unknown field");
        assert_eq!(is_unknown, key == "config", "{key}");
    }
}

#[test]
fn the_help_names_the_real_default_model() {
    let command = Settings::command();
    let model = command.get_positionals().next().unwrap();
    let (_, default) = meaning_and_default(model);
    let settings: Settings = toml::from_str("").unwrap();
    assert_eq!(default, settings.model());
}
