//! The live test on a real server. Its statistics are simulated in the crate `experience`.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use serde_json::{Value, json};

use super::{PIN, Shop, TASK, add, asking, described, scored_run};
use crate::runs::{CHAT, FEEDBACK};
use crate::support::{CALL_USD, Server, eventually};

const ROLLBACK: &str = "/v1/tasks/shop/rollback";
const UNPIN: &str = "/v1/tasks/shop/unpin";

/// Makes runs in which only `winner` succeeds, until it is in force.
#[track_caller]
fn run_until_in_force(server: &Server, winner: Option<&str>) {
    let is_in_force = (0..60).any(|_| {
        for _ in 0..10 {
            scored_run(server, "frontier", |playbook| playbook == winner);
        }
        server.get_ok(TASK)["promoted"] == json!(winner)
    });
    assert!(is_in_force, "{}", server.get_ok(TASK));
}

#[test]
fn the_better_playbook_is_promoted_and_rolled_back_once_it_turns_bad() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    add(&server, "kind");
    add(&server, "rude");
    run_until_in_force(&server, Some("kind"));

    let kind = described(&server, "kind");
    assert_eq!(
        (&kind["status"], &kind["reward"]),
        (&json!("promoted"), &json!(1.0))
    );
    assert!(kind["gain_interval"][0].as_f64().unwrap() > 0.0, "{kind}");
    assert!((kind["cost_usd"].as_f64().unwrap() - CALL_USD).abs() < 1e-9);
    assert!(server.get_ok(TASK)["plain"]["share"].as_f64().unwrap() > 0.0);

    run_until_in_force(&server, None);
    assert_eq!(described(&server, "kind")["status"], "rolled_back");
}

#[test]
fn a_pin_holds_against_the_evidence_and_a_rollback_goes_back_one_step() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    for name in ["old", "new"] {
        add(&server, name);
        server.post_ok(PIN, json!({"playbook": name}));
    }
    for _ in 0..40 {
        assert_eq!(scored_run(&server, "frontier", |_| false), "new");
    }

    let task = server.post_ok(ROLLBACK, "");
    assert_eq!(
        (&task["promoted"], &task["pinned"]),
        (&json!("old"), &json!(true))
    );
    assert_eq!(scored_run(&server, "frontier", |_| true), "old");
    assert_eq!(server.post_ok(ROLLBACK, "")["promoted"], Value::Null);
    assert_eq!(server.post(ROLLBACK, "").0, 409);

    add(&server, "kind");
    assert_eq!(described(&server, "kind")["share"], 0.0);
    assert_eq!(server.post_ok(UNPIN, "")["pinned"], false);
    run_until_in_force(&server, Some("kind"));
}

#[test]
fn deleting_failed_runs_does_not_improve_a_playbook_s_record() {
    let shop = Shop::new("");
    let server = shop.setup.start(&[]);
    add(&server, "kind");
    server.post_ok(PIN, json!({"playbook": "kind"}));
    for (run, reward) in [("good", 1), ("bad", 1), ("bad", 0)] {
        server.post_ok(CHAT, asking("frontier", json!({"run": run})));
        server.post_ok(FEEDBACK, json!({"run": run, "reward": reward}));
    }
    assert_eq!(server.delete("/v1/runs/bad").0, 200);
    let kind = described(&server, "kind");
    assert_eq!((&kind["scored"], &kind["reward"]), (&json!(2), &json!(0.5)));
}

/// Returns the playbook of the run's turn, or `None` once the server is gone.
fn try_run(address: &str, run: usize) -> Option<Value> {
    let client = reqwest::blocking::Client::builder()
        .no_proxy()
        .build()
        .unwrap();
    let post = |path: &str, body: Value| -> Option<Value> {
        let response = client
            .post(format!("http://{address}{path}"))
            .json(&body)
            .send();
        response.ok()?.error_for_status().ok()?.json().ok()
    };
    let reply = post(CHAT, asking("frontier", json!({"run": run.to_string()})))?;
    let playbook = reply["reflexd"]["playbook"].clone();
    post(
        FEEDBACK,
        json!({"run": run.to_string(), "reward": u8::from(playbook == "kind")}),
    )?;
    Some(playbook)
}

#[test]
fn all_that_was_acknowledged_survives_kill_9() {
    let shop = Shop::new("");
    let mut server = shop.setup.start(&[]);
    add(&server, "kind");
    add(&server, "rude");
    let next_run = AtomicUsize::new(0);
    let mut acknowledged = Vec::new();
    while server.get_ok(TASK)["promoted"] != "kind" {
        let address = server.address.clone();
        let goal = next_run.load(Ordering::Relaxed) + 30;
        assert!(goal < 1000, "{}", server.get_ok(TASK));
        let client = || {
            let runs = std::iter::repeat_with(|| next_run.fetch_add(1, Ordering::Relaxed));
            runs.map_while(|run| Some((run, try_run(&address, run)?)))
                .collect::<Vec<_>>()
        };
        thread::scope(|scope| {
            let clients = [
                scope.spawn(client),
                scope.spawn(client),
                scope.spawn(client),
            ];
            eventually("runs are under way", || {
                next_run.load(Ordering::Relaxed) >= goal
            });
            server.stop();
            acknowledged.extend(clients.into_iter().flat_map(|each| each.join().unwrap()));
        });
        server = shop.setup.start(&[]);
    }

    let before = server.get_ok(TASK);
    server.stop();
    let server = shop.setup.start(&[]);
    assert_eq!(server.get_ok(TASK), before);
    let kind = acknowledged
        .iter()
        .filter(|(_, playbook)| playbook == "kind");
    assert!(described(&server, "kind")["scored"].as_u64().unwrap() >= kind.count() as u64);
    for (run, playbook) in acknowledged {
        let again = server.post_ok(CHAT, asking("frontier", json!({"run": run.to_string()})));
        assert_eq!(again["reflexd"]["playbook"], playbook);
    }
}
