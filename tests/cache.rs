//! The prefix cache and cancellation, as a client sees them.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use sysinfo::{Pid, ProcessesToUpdate, System};

use crate::support::{Expected, Server};

/// The number of a reply's prompt tokens that came from the cache.
pub(crate) fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        .as_u64()
        .unwrap()
}

#[test]
fn a_warm_request_reports_its_hit_and_gives_the_same_reply() {
    let server = Server::tiny("qwen3", &[]);
    let expected = Expected::of("qwen3");
    let body = json!({
        "messages": expected.messages,
        "temperature": 0,
        "max_tokens": 30,
        "logprobs": true,
    });
    let cold = server.chat(body.clone());
    let warm = server.chat(body);
    assert_eq!(cached(&cold), 0);
    assert_eq!(cached(&warm), expected.prompt.len() as u64 - 1);
    assert_eq!(cold["choices"], warm["choices"]);
    assert_eq!(warm["usage"]["prompt_tokens"], json!(expected.prompt.len()));

    let follow_up = [&expected.prompt[..], &expected.reply, &[9]].concat();
    let reply = server.complete(json!({"prompt": follow_up}));
    assert_eq!(cached(&reply), follow_up.len() as u64 - 1);
}

#[test]
fn clients_that_arrive_together_compute_their_trunk_once() {
    let server = Server::tiny("llama", &[]);
    let trunk = Expected::of("llama").tokens;
    let ask = |own: u32| {
        let prompt = [&trunk[..], &[own; 3]].concat();
        cached(&server.complete(json!({"prompt": prompt})))
    };

    let mut hits = thread::scope(|scope| {
        let clients = [10, 11, 12, 13].map(|own| scope.spawn(move || ask(own)));
        clients.map(|client| client.join().unwrap())
    });
    hits.sort_unstable();
    assert_eq!(hits, [0, 600, 600, 600]);
}

#[derive(Debug, PartialEq)]
enum Activity {
    Busy,
    Idle,
}

/// Waits until the server's use of the CPU has been as wanted in two intervals. With only one,
/// parsing a request could be mistaken for work on it.
fn wait_until(wanted: Activity, server: &Server) {
    let mut system = System::new().unwrap();
    let pid = Pid::from_u32(server.process_id());
    let mut cpu_time = || {
        system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid).unwrap().accumulated_cpu_time()
    };

    let mut matches = 0;
    for _ in 0..100 {
        let before = cpu_time();
        thread::sleep(Duration::from_millis(200));
        let activity = if cpu_time() > before {
            Activity::Busy
        } else {
            Activity::Idle
        };
        if activity == wanted {
            matches += 1;
        }
        if matches == 2 {
            return;
        }
    }
    panic!("the server never became {wanted:?}");
}

/// Left alone, each of these requests would run for hours.
#[test]
fn a_client_that_leaves_stops_the_work_and_what_was_done_stays_cached() {
    let server = Server::tiny(
        "llama",
        &[
            "--context",
            "1000000",
            "--kv-memory",
            "800MiB",
            "--threads",
            "1",
        ],
    );

    let cases = [
        (10, 1, true),
        (11, 1, false),
        (12, 200_000, true),
        (13, 200_000, false),
    ];
    for (token, prompt_len, stream) in cases {
        let endless = json!({
            "prompt": vec![token; prompt_len],
            "logit_bias": {token.to_string(): 100},
            "max_tokens": 800_000,
            "stream": stream,
        });
        let connection = server.begin_post("/v1/completions", &endless);
        wait_until(Activity::Busy, &server);

        // The endless request does not block this one, and advances with each of its steps.
        server.complete(json!({"prompt": [9], "max_tokens": 80, "ignore_eos": true}));
        drop(connection);
        wait_until(Activity::Idle, &server);

        let retry = server.complete(json!({"prompt": vec![token; 60], "max_tokens": 1}));
        assert_eq!(cached(&retry), 59);
    }
}
