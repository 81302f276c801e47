//! `reflexd improve`, with scripted models.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{Shop, TASK, asking, described, impose, lessons, scored_run, tutor};
use crate::assertions::assert_contains;
use crate::runs::{CHAT, FEEDBACK, listed, turn};
use crate::support::{MockResponse, Server, Upstream, chunk, eventually, merged, outcome};

const HARNESS: &str = concat!(
    "bash ",
    env!("CARGO_MANIFEST_DIR"),
    "/../../tests/runs/playbooks/harness.sh"
);

/// It packs in a crate only where `knows` says so of its request.
fn agent(knows: impl Fn(&str) -> bool + Send + Sync + 'static) -> Upstream {
    Upstream::start(move |request, _| {
        let packing = if knows(&request.text) {
            "A crate."
        } else {
            "A box."
        };
        turn(json!({"content": packing}), "stop")
    })
}

/// Its first lesson is useless, and its second is right.
fn learning_shop() -> Shop {
    let lesson = |before| lessons(&[["Smile.", "Use a crate."][usize::min(before, 1)]]);
    Shop::with(
        "",
        agent(|text| text.contains("Use a crate.")),
        tutor(lesson),
    )
}

fn improve(shop: &Shop, server: &Server, arguments: &[&str]) -> Command {
    let mut command = shop.setup.subcommand("improve");
    command.args(["shop", "--url", &format!("http://{}", server.address)]);
    command.args(arguments).current_dir(shop.setup.state_dir());
    command
}

/// Its 16 cases become 8 for training, 4 for validation and 4 that are held out.
fn search(shop: &Shop, server: &Server, eval: &str, arguments: &[&str]) -> Command {
    let cases: String = (10..26)
        .map(|order| format!("Ship order {order}.\r\n"))
        .collect();
    fs::write(shop.setup.state_dir().join("cases.txt"), cases).unwrap();
    let mut command = improve(shop, server, arguments);
    command.args([
        "--eval",
        eval,
        "--cases",
        "cases.txt",
        "--html",
        "report.html",
    ]);
    command
}

fn spent_usd(shop: &Shop) -> f64 {
    let rows = shop.setup.export("--jsonl");
    rows.iter()
        .map(|row| row["cost_usd"].as_f64().unwrap())
        .sum()
}

fn orders_sent_to(upstream: &Upstream) -> Vec<u32> {
    let sent: String = upstream
        .requests()
        .into_iter()
        .map(|request| request.text)
        .collect();
    (10..26)
        .filter(|order| sent.contains(&format!("order {order}.")))
        .collect()
}

#[test]
fn a_proposal_is_a_diff_with_reasons_and_waits_for_the_user() {
    let change = json!({"remove": ["use a box"]});
    let revising = tutor(move |_| merged(lessons(&["Use a \u{1b}crate."]), change.clone()));
    let shop = Shop::with("", Upstream::healthy(), revising);
    let server = shop.setup.start(&[]);
    impose(&server, json!({"instructions": "- Be kind.\n- Use a box."}));
    server.post_ok("/v1/tasks/shop/unpin", "");
    while scored_run(&server, "frontier", |_| false) != "imposed" {}

    let text = outcome(&mut improve(&shop, &server, &[])).unwrap();
    assert_contains(&text, "--- imposed@1\n+++ improve-1\n- Use a box.\n");
    assert_contains(&text, "crate.\n    because: It guessed.\n");
    assert!(!text.contains('\u{1b}'));
    assert_contains(&shop.tutor.requests()[0].text, "A secret note.");
    let proposal = described(&server, "improve-1");
    assert_eq!(
        (&proposal["status"], &proposal["share"]),
        (&json!("proposed"), &json!(0.0))
    );
    assert_contains(
        proposal["instructions"].as_str().unwrap(),
        "- Be kind.\n- Use a",
    );

    outcome(&mut improve(&shop, &server, &["--accept", "improve-1"])).unwrap();
    let candidate = described(&server, "improve-1");
    assert_eq!(
        (&candidate["status"], &candidate["runs"]),
        (&json!("candidate"), &json!(0))
    );
}

#[test]
fn what_has_lost_is_shown_to_the_model_and_not_proposed_again() {
    let shop = Shop::with("", Upstream::healthy(), tutor(|_| lessons(&["Smile."])));
    let server = shop.setup.start(&[]);
    assert_contains(
        &outcome(&mut improve(&shop, &server, &[])).unwrap_err(),
        "no scored run",
    );
    scored_run(&server, "frontier", |_| false);
    outcome(&mut improve(&shop, &server, &[])).unwrap();
    outcome(&mut improve(&shop, &server, &["--reject", "improve-1"])).unwrap();

    assert_contains(
        &outcome(&mut improve(&shop, &server, &[])).unwrap(),
        "nothing new",
    );
    assert_contains(&shop.tutor.requests()[1].text, "did not help:\\n- Smile.");
}

#[test]
fn a_search_keeps_what_helps_and_enters_it_after_the_held_out_cases() {
    let shop = learning_shop();
    let server = shop.setup.start(&[]);
    let text = outcome(&mut search(
        &shop,
        &server,
        HARNESS,
        &["--rounds", "2", "--jobs", "3"],
    ))
    .unwrap();
    assert_contains(&text, "improve-2 beat plain on held-out cases");
    let effort = format!("2 rounds took 36 rollouts and ${:.4}", spent_usd(&shop));
    assert_contains(&text, &effort);
    assert_eq!(described(&server, "improve-1")["status"], "lost");
    let winner = described(&server, "improve-2");
    assert_eq!(
        (&winner["status"], &winner["runs"]),
        (&json!("candidate"), &json!(0))
    );
    assert_eq!(server.get_ok(TASK)["promoted"], Value::Null);

    assert_contains(&shop.tutor.requests()[0].text, "That takes a crate.");
    assert_eq!(orders_sent_to(&shop.tutor).len(), 8);
    assert_eq!(orders_sent_to(&shop.frontier).len(), 16);
    assert_eq!(listed(&shop.setup).len(), 16);
    let page = fs::read_to_string(shop.setup.state_dir().join("report.html")).unwrap();
    assert_contains(&page, "+ Use a crate.");
}

#[test]
fn a_playbook_that_wins_only_in_validation_is_rejected() {
    let calls = AtomicUsize::new(0);
    let lucky_at_first =
        agent(move |text| text.contains("Smile.") && calls.fetch_add(1, Ordering::Relaxed) < 4);
    let shop = Shop::with("", lucky_at_first, tutor(|_| lessons(&["Smile."])));
    let server = shop.setup.start(&[]);
    let text = outcome(&mut search(&shop, &server, HARNESS, &["--rounds", "1"])).unwrap();
    assert_contains(&text, "did not beat plain on held-out cases");
    assert_eq!(described(&server, "improve-1")["status"], "lost");
}

#[test]
fn a_search_stays_within_its_dollars() {
    for (budget, expected) in [
        (0.005, "does not cover another rollout"),
        (0.05, "1 round took"),
    ] {
        let shop = learning_shop();
        let server = shop.setup.start(&[]);
        let arguments = ["--budget-usd", &budget.to_string(), "--jobs", "8"];
        let (Ok(text) | Err(text)) = outcome(&mut search(&shop, &server, HARNESS, &arguments));
        assert_contains(&text, expected);
        assert!(spent_usd(&shop) <= budget, "{}", spent_usd(&shop));
    }
}

#[test]
fn a_broken_command_is_an_error_and_no_failed_case() {
    let shop = learning_shop();
    let server = shop.setup.start(&[]);
    for (eval, cause) in [
        ("no-such-program", "could not run --eval"),
        ("echo Hi", "has sent no request"),
    ] {
        assert_contains(
            &outcome(&mut search(&shop, &server, eval, &[])).unwrap_err(),
            cause,
        );
    }
    let mistyped = outcome(&mut search(&shop, &server, HARNESS, &["--model", "tooter"]));
    assert_contains(
        &mistyped.unwrap_err(),
        "neither an upstream nor a local model",
    );
    assert!(shop.frontier.requests().is_empty() && shop.tutor.requests().is_empty());
}

#[test]
fn a_proposal_that_is_missing_has_its_true_cause() {
    let too_long = "word ".repeat(100);
    for (reward, answer, cause) in [
        (1.0, lessons(&["Smile."]), "no model was asked"),
        (0.2, lessons(&["Smile."]), "+ Smile."),
        (0.0, json!("Sorry."), "was not the JSON"),
        (0.0, lessons(&[&too_long]), "too long"),
    ] {
        let shop = Shop::with("", Upstream::healthy(), tutor(move |_| answer.clone()));
        let server = shop.setup.start(&[]);
        server.post_ok(CHAT, asking("frontier", json!({"run": "r"})));
        server.post_ok(FEEDBACK, json!({"run": "r", "reward": reward}));
        assert_contains(&outcome(&mut improve(&shop, &server, &[])).unwrap(), cause);
    }
}

#[test]
fn a_call_that_its_timeout_cuts_short_counts_against_the_budget() {
    let stalling = Upstream::start(|_, before| match before {
        1 => MockResponse::Stalls(vec![chunk(&"word ".repeat(2000))]),
        _ => turn(json!({"content": "A box."}), "stop"),
    });
    let shop = Shop::with("", stalling, tutor(|_| lessons(&[])));
    let server = shop.setup.start(&[]);
    let arguments = ["--timeout", "3", "--rounds", "1", "--budget-usd", "10"];
    let text = outcome(&mut search(&shop, &server, HARNESS, &arguments)).unwrap();
    assert_contains(&text, "1 rollout ran into --timeout");
    assert!(spent_usd(&shop) > 0.1);
    assert_contains(&text, &format!("${:.4} of", spent_usd(&shop)));
}

#[test]
fn a_search_that_has_stopped_reports_and_can_go_on() {
    let shop = learning_shop();
    let server = shop.setup.start(&[]);
    // The 29th rollout is the first of the final test.
    let interrupting = format!(
        "{HARNESS}; s=$?; echo >> count; \
         [ $(wc -l < count) = 29 ] && kill -INT $PPID && sleep 600; exit $s"
    );
    let output = search(&shop, &server, &interrupting, &["--rounds", "2"])
        .output()
        .unwrap();
    assert!(!output.status.success());
    let text = String::from_utf8(output.stdout).unwrap();
    assert_contains(&text, "run it with --from improve-2");
    assert_contains(&text, &format!("${:.4} of", spent_usd(&shop)));
    assert_eq!(listed(&shop.setup).len(), 16);

    // One case that fails before any request does not end a search.
    let flaky = format!("echo >> count; [ $(wc -l < count) = 32 ] && exit 1; {HARNESS}");
    let text = outcome(&mut search(
        &shop,
        &server,
        &flaky,
        &["--from", "improve-2"],
    ))
    .unwrap();
    assert_contains(&text, "improve-2 beat plain on held-out cases");
    assert_contains(&text, "1 rollout got no answer");
    assert_contains(&text, "2 rounds took");
}

#[test]
fn neither_a_timeout_nor_an_interruption_leaves_a_command_running() {
    let shop = learning_shop();
    let server = shop.setup.start(&[]);
    let pid_file = shop.setup.state_dir().join("pid");
    let eval = "sleep 600 & echo $! > new; mv new pid; wait";
    for is_interrupted in [false, true] {
        let timeout = if is_interrupted { "600" } else { "1" };
        let mut child = search(&shop, &server, eval, &["--timeout", timeout])
            .spawn()
            .unwrap();
        eventually("the command runs", || pid_file.exists());
        if is_interrupted {
            let pid = Pid::from_child(&child);
            kill_process(pid, Signal::INT).unwrap();
        }
        assert!(!child.wait().unwrap().success());

        let state = format!(
            "/proc/{}/stat",
            fs::read_to_string(&pid_file).unwrap().trim()
        );
        let has_ended = || fs::read_to_string(&state).map_or(true, |state| state.contains(") Z "));
        eventually("its child has ended", has_ended);
        fs::remove_file(&pid_file).unwrap();
    }
}
