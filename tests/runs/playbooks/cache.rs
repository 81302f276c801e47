//! What playbooks cost the prefix cache. With `--nocapture`, each test prints its figures.

use serde_json::{Value, json};

use super::{PLAYBOOKS, asking, impose};
use crate::runs::{CHAT, assistant, storing, user};
use crate::support::{Server, merged};

const RUNS: usize = 128;
const TURNS: usize = 3;

/// The tokens of a workload's prompts.
#[derive(Default)]
struct Prefill {
    sent: f64,
    computed: f64,
}

/// They have twelve lines, as one round of `improve` may add.
fn instructions(number: usize) -> String {
    let line = |line| format!("- {number}.{line}: Read the failing test before you edit.\n");
    (0..12).map(line).collect()
}

/// Each run has a few turns after a harness's long system prompt, and follows one of `playbooks`.
fn prefill(server: &Server, playbooks: &[Value]) -> Prefill {
    let rules: String = (0..48)
        .map(|rule| format!("Rule {rule}: keep each change small.\n"))
        .collect();
    let mut prefill = Prefill::default();
    for run in 0..RUNS {
        let names = json!({"run": run.to_string(), "playbook": playbooks[run % playbooks.len()]});
        let request = format!("{run} is the number of the test that fails. Please repair it.");
        let mut messages = vec![json!({"role": "system", "content": rules}), user(&request)];
        for turn in 0..TURNS {
            let body = merged(
                asking("local", names.clone()),
                json!({"messages": messages, "max_tokens": 1}),
            );
            let usage = &server.post_ok(CHAT, body)["usage"];
            let sent = usage["prompt_tokens"].as_f64().unwrap();
            prefill.sent += sent;
            prefill.computed += sent
                - usage["prompt_tokens_details"]["cached_tokens"]
                    .as_f64()
                    .unwrap();
            messages.push(assistant("Done."));
            messages.push(user(&format!(
                "Line {turn} of test {run} still fails, so look again."
            )));
        }
    }
    prefill
}

#[test]
fn eight_candidates_cost_at_most_a_fifth_more_prefill_than_one() {
    let [one, eight] = [1, 8].map(|count| {
        let server = storing("").start(&[]);
        let add = |number| {
            let playbook =
                json!({"name": format!("p{number}"), "instructions": instructions(number)});
            server.post_ok(PLAYBOOKS, playbook)["name"].clone()
        };
        prefill(&server, &(0..count).map(add).collect::<Vec<_>>()).computed
    });
    println!("eight candidates: {eight} tokens computed, against {one}");
    assert!(eight > one && eight <= 1.2 * one, "{eight} against {one}");
}

#[test]
fn a_promoted_playbook_lowers_the_hit_rate_by_under_a_point() {
    let [plain, promoted] = [false, true].map(|has_playbook| {
        let server = storing("").start(&[]);
        if has_playbook {
            impose(&server, json!({"instructions": instructions(0)}));
        }
        prefill(&server, &[Value::Null])
    });
    assert!(promoted.sent > plain.sent);
    let mean_prompt = |prefill: &Prefill| prefill.sent / (RUNS * TURNS) as f64;
    println!(
        "a prompt: {:.0} tokens, and {:.0} with a playbook",
        mean_prompt(&plain),
        mean_prompt(&promoted)
    );
    let [plain, promoted] = [plain, promoted].map(|each| 100.0 * (1.0 - each.computed / each.sent));
    println!("hit rate: {promoted:.2}% with a playbook, against {plain:.2}%");
    assert!(promoted > plain - 1.0, "{promoted} against {plain}");
}
