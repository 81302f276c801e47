//! Which run a request without a name joins.

use reflexd_chat::{Message, Role, ToolCall};

use super::{Rollout, Store, says};

#[test]
fn rollouts_that_are_alike_in_every_word_have_a_run_each() {
    let store = Store::new();
    let mut rollouts = vec![Rollout::default(); 4];
    for _ in 0..3 {
        for rollout in &mut rollouts {
            *rollout = rollout.clone().saying("Go.");
        }
        // All are under way before any is answered.
        let steps: Vec<_> = rollouts.iter().map(|each| store.begin(each)).collect();
        for (step, rollout) in steps.into_iter().zip(&mut rollouts) {
            store.finish(step, rollout, says("Done."));
        }
    }
    let steps: Vec<i64> = store.list().iter().map(|run| run.steps).collect();
    assert_eq!(steps, [3; 4]);
}

#[test]
fn a_rollout_stays_in_the_run_that_has_its_reply() {
    let store = Store::new();
    let mut rollouts = [Rollout::default(), Rollout::default()];
    let left = store.turn(&mut rollouts[0], "Go.", "Left.");
    let right = store.turn(&mut rollouts[1], "Go.", "Right.");
    assert_ne!(left, right);
    assert_eq!(store.turn(&mut rollouts[0], "On.", "Done."), left);
    assert_eq!(store.turn(&mut rollouts[1], "On.", "Done."), right);
}

#[test]
fn a_request_that_is_sent_again_stays_in_its_run() {
    let store = Store::new();
    let mut rollout = Rollout::opening("Go.");
    let run = store.cancel(&rollout);
    assert_eq!(store.answer(&mut rollout, "One."), run);

    let mut rollout = rollout.saying("On.");
    assert_eq!(store.cancel(&rollout), run);
    assert_eq!(store.answer(&mut rollout.clone(), "Lost."), run);
    assert_eq!(store.answer(&mut rollout, "Two."), run);
    assert_eq!(store.turn(&mut rollout, "End.", "Three."), run);
    assert_eq!(
        store.transcript(&run),
        ["Go.", "One.", "On.", "Two.", "End.", "Three."]
    );
}

#[test]
fn a_client_that_asked_twice_may_go_on_from_the_first_reply() {
    let store = Store::new();
    let mut rollout = Rollout::default();
    let run = store.turn(&mut rollout, "Go.", "One.");
    let mut second_try = rollout.clone();
    store.turn(&mut rollout, "On.", "Two.");
    store.turn(&mut second_try, "On.", "Unused.");
    assert_eq!(store.turn(&mut rollout, "End.", "Three."), run);
    assert_eq!(
        store.transcript(&run),
        ["Go.", "One.", "On.", "Two.", "End.", "Three."]
    );
}

#[test]
fn a_retry_does_not_leave_a_twin_without_its_first_turn() {
    let store = Store::new();
    let mut first = Rollout::default();
    let mut second = Rollout::default();
    store.turn(&mut first, "Go.", "Yes.");
    store.turn(&mut second, "Go.", "Yes.");

    store.turn(&mut first.clone(), "Left.", "Lost.");
    let left = store.turn(&mut first, "Left.", "L");
    let right = store.turn(&mut second, "Right.", "R");
    assert_eq!(store.turn(&mut first, "End.", "1"), left);
    assert_eq!(store.turn(&mut second, "End.", "2"), right);

    assert_eq!(store.list().len(), 2);
    assert_eq!(
        store.transcript(&left),
        ["Go.", "Yes.", "Left.", "L", "End.", "1"]
    );
    assert_eq!(
        store.transcript(&right),
        ["Go.", "Yes.", "Right.", "R", "End.", "2"]
    );
}

#[test]
fn a_branch_starts_a_run_and_takes_no_other_rollout_s() {
    let store = Store::new();
    let mut trunk = Rollout::default();
    let mut other = Rollout::default();
    let trunk_run = store.turn(&mut trunk, "Go.", "Left.");
    let other_run = store.turn(&mut other, "Go.", "Right.");
    let mut branch = trunk.clone();
    store.turn(&mut trunk, "On.", "Done.");

    let branch_run = store.turn(&mut branch, "Back.", "Done.");
    assert!(branch_run != trunk_run && branch_run != other_run);
    assert_eq!(
        store.transcript(&branch_run),
        ["Go.", "Left.", "Back.", "Done."]
    );
    assert_eq!(store.turn(&mut other, "On.", "Done."), other_run);
}

#[test]
fn a_history_is_known_as_harnesses_change_it() {
    let calling = |id: &str, arguments: &str| Message {
        calls: vec![ToolCall {
            id: id.into(),
            name: "read".into(),
            arguments: arguments.into(),
        }],
        ..says("I will read.")
    };
    let mine = r#"{"path": "a", "lines": 1}"#;
    let changes = [
        ("at 9:00", calling("mine", r#"{"lines":1,"path":"a"}"#)),
        ("at 9:01", calling("mine", mine)),
        ("at 9:01", calling("mine", r#"{"path": "a", "all": false}"#)),
        ("at 9:01", calling("renamed", mine)),
    ];
    for (system, sent_back) in changes {
        let store = Store::new();
        let mut rollout = Rollout::opening("Go.");
        let instructions = Message::new(Role::System, "at 9:00");
        rollout.chat.messages.insert(0, instructions);
        let mut twin = rollout.clone();
        let run = store.finish(store.begin(&rollout), &mut rollout, calling("mine", mine));
        store.finish(store.begin(&twin), &mut twin, calling("other", "{}"));

        rollout.chat.messages[0].text = system.into();
        rollout.chat.messages[2] = sent_back;
        assert_eq!(store.turn(&mut rollout, "Read.", "Done."), run);
    }
}

#[test]
fn a_harness_may_edit_the_replies() {
    let store = Store::new();
    let mut rollout = Rollout::default();
    let run = store.turn(&mut rollout, "Go.", "Thought: left. Action: left");
    for _ in 0..2 {
        *rollout.chat.messages.last_mut().unwrap() = says("left");
        assert_eq!(store.turn(&mut rollout, "On.", "Action: left"), run);
    }
}

#[test]
fn a_scored_run_is_joined_only_by_its_own_reply() {
    let store = Store::new();
    let mut rollout = Rollout::default();
    let run = store.turn(&mut rollout, "Hello", "Hi.");
    store.score(&run, "");

    let mut stranger = Rollout::opening("Hello");
    stranger.chat.messages.push(says("Something else."));
    assert_ne!(store.turn(&mut stranger, "On.", "Done."), run);
    assert_eq!(store.turn(&mut rollout, "Thanks.", "Done."), run);
}

#[test]
fn no_request_joins_a_run_of_another_key_or_task_or_one_with_a_name() {
    let store = Store::new();
    let mut rollout = Rollout::default();
    rollout.names.task = Some("maze".into());
    let run = store.turn(&mut rollout, "Go.", "Left.");
    let mut named = Rollout::default();
    named.names.run = Some("mine".into());
    store.turn(&mut named, "Go.", "Left.");

    let mut other_key = rollout.clone();
    other_key.key = "ben";
    let mut other_task = rollout.clone();
    other_task.names.task = Some("race".into());
    for mut stranger in [other_key, other_task] {
        let joined = store.turn(&mut stranger, "On.", "Done.");
        assert!(joined != run && joined != "mine");
    }
    rollout.names.task = None;
    assert_eq!(store.turn(&mut rollout, "On.", "Done."), run);
}
