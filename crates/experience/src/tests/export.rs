//! Which steps an export takes.

use rusqlite::Connection;
use serde_json::{Value, json};

use super::{Rollout, Store};
use crate::{ExportFormat, ExportTotals, RunFilter, Tiers};

fn lines(store: &Store, min_reward: Option<f64>) -> (Vec<Value>, ExportTotals) {
    let filter = RunFilter {
        min_reward,
        ..RunFilter::default()
    };
    let mut out = Vec::new();
    let reader = store.runs.reader().unwrap();
    let totals = reader.export(ExportFormat::Sft, &filter, &Tiers::default(), &mut out);
    let lines = serde_json::Deserializer::from_slice(&out).into_iter();
    (lines.map(Result::unwrap).collect(), totals.unwrap())
}

fn targets(store: &Store, min_reward: Option<f64>) -> Value {
    let (lines, _) = lines(store, min_reward);
    let target = |line: &Value| line["completion"][0]["content"].clone();
    lines.iter().map(target).collect()
}

fn named(run: &str) -> Rollout {
    let mut rollout = Rollout::default();
    rollout.names.run = Some(run.into());
    rollout
}

#[test]
fn a_reward_is_not_for_the_steps_that_come_after_it() {
    let store = Store::new();
    store.turn(&mut named("7"), "Go.", "Good.");
    store.score("7", "");
    store.turn(&mut named("7"), "Go again.", "Unscored.");
    assert_eq!(targets(&store, Some(1.0)), json!(["Good."]));
    assert_eq!(lines(&store, Some(1.0)).1.unscored_steps, 1);
    assert_eq!(targets(&store, None), json!(["Good.", "Unscored."]));

    store.score("7", "");
    assert_eq!(targets(&store, Some(1.0)), json!(["Good.", "Unscored."]));
}

#[test]
fn going_on_from_a_reply_rules_out_only_the_earlier_ones_to_its_prompt() {
    let store = Store::new();
    store.turn(&mut named("game"), "Move?", "Passed over.");
    let mut chosen = named("game");
    store.turn(&mut chosen, "Move?", "Chosen.");
    store.turn(&mut chosen, "Why?", "Because.");
    store.turn(&mut named("game"), "Move?", "Later.");
    let expected = json!(["Chosen.", "Because.", "Later."]);
    assert_eq!(targets(&store, None), expected);
    assert_eq!(lines(&store, None).1.replies_not_taken, 1);
}

#[test]
fn a_line_has_the_variables_of_the_template() {
    let store = Store::new();
    let mut rollout = Rollout::default();
    store.turn(&mut rollout.clone(), "Go.", "First.");
    rollout.chat.thinking = Some(false);
    let variables = &mut rollout.chat.template_variables;
    variables.insert("style".into(), "terse".into());
    store.turn(&mut rollout, "Go.", "Second.");
    let expected = json!({"style": "terse", "enable_thinking": false});
    assert_eq!(lines(&store, None).0[1]["chat_template_kwargs"], expected);
}

#[test]
fn a_damaged_run_is_named_holds_up_no_other_and_can_be_deleted() {
    let store = Store::new();
    store.turn(&mut named("bad"), "Go.", "Lost.");
    let file = Connection::open(store.folder.path().join("runs.sqlite")).unwrap();
    file.execute("UPDATE records SET data = x'00'", []).unwrap();
    store.turn(&mut named("good"), "Go.", "Kept.");
    assert_eq!(targets(&store, None), json!(["Kept."]));
    assert_eq!(lines(&store, None).1.damaged_runs, ["bad"]);

    let deletion = store.runs.delete(String::new(), "bad".into());
    assert!(store.runtime.block_on(deletion).unwrap());
    assert_eq!(store.list().len(), 1);
}
