//! The prefix cache and cancellation, as a client sees them.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use sysinfo::{Pid, ProcessesToUpdate, System};

use crate::support::{Expected, Server, with};

pub(crate) fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        .as_u64()
        .unwrap()
}

#[test]
fn a_warm_request_reports_its_hit_and_gives_the_same_reply() {
    let (server, expected) = (Server::tiny("qwen3", &[]), Expected::of("qwen3"));
    let body = json!({"messages": expected.messages, "temperature": 0, "max_tokens": 30, "logprobs": true});
    let (cold, warm) = (server.chat(body.clone()), server.chat(body));
    assert_eq!(
        (cached(&cold), cached(&warm)),
        (0, expected.prompt.len() as u64 - 1)
    );
    assert_eq!(
        (&cold["choices"], &warm["usage"]["prompt_tokens"]),
        (&warm["choices"], &json!(expected.prompt.len()))
    );

    let follow_up = [&expected.prompt[..], &expected.reply, &[9]].concat();
    assert_eq!(
        cached(&server.complete(json!({"prompt": follow_up}))),
        follow_up.len() as u64 - 1
    );
}

#[test]
fn clients_that_arrive_together_compute_their_trunk_once() {
    let (server, trunk) = (Server::tiny("llama", &[]), Expected::of("llama").tokens);
    let ask =
        |own: u32| cached(&server.complete(json!({"prompt": ([&trunk[..], &[own; 3]].concat())})));
    let mut hits = thread::scope(|scope| {
        [10, 11, 12, 13]
            .map(|own| scope.spawn(move || ask(own)))
            .map(|hit| hit.join().unwrap())
    });
    hits.sort_unstable();
    assert_eq!(hits, [0, 600, 600, 600]);
}

/// Waits until a whole interval in which the server did, or did not, use the CPU.
fn wait_until_busy_is(wanted: bool, server: &Server) {
    let (mut system, pid) = (System::new().unwrap(), Pid::from_u32(server.process_id()));
    let mut cpu_time = || {
        system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid).unwrap().accumulated_cpu_time()
    };
    let mut intervals = (0..100).map(|_| {
        let before = cpu_time();
        thread::sleep(Duration::from_millis(200));
        cpu_time() > before
    });
    // Twice, so that parsing the request is not mistaken for work on it.
    assert!(
        intervals
            .by_ref()
            .filter(|&busy| busy == wanted)
            .nth(1)
            .is_some(),
        "busy never became {wanted}"
    );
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
    for (token, (prompt_len, stream)) in
        (10..).zip([(1, true), (1, false), (200_000, true), (200_000, false)])
    {
        let endless = json!({"logit_bias": {token.to_string(): 100}, "max_tokens": 800_000, "stream": stream});
        let connection = server.begin_post(
            "/v1/completions",
            &with(json!({"prompt": vec![token; prompt_len]}), endless),
        );
        wait_until_busy_is(true, &server);
        // It blocks nobody, and each step of this request advances it too.
        server.complete(json!({"prompt": [9], "max_tokens": 80, "ignore_eos": true}));
        drop(connection);
        wait_until_busy_is(false, &server);
        let retry = server.complete(json!({"prompt": vec![token; 60], "max_tokens": 1}));
        assert_eq!(cached(&retry), 59);
    }
}
