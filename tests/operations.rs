//! Stopping, the log and the metrics.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{
    CALL_USD, MockResponse, Server, Setup, StateDir, Upstream, binary, chunk, eventually,
    one_question, outcome, probe, random_prompt, serve, tiny,
};

const CHAT: &str = "/v1/chat/completions";

fn turn(is_streamed: bool) -> Value {
    json!({
        "model": "frontier",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": is_streamed,
    })
}

fn rest_of(mut connection: TcpStream) -> String {
    let mut text = String::new();
    connection.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn sigterm_lets_requests_finish_takes_no_new_ones_and_exits_with_zero() {
    let gate = Arc::new(Mutex::new(()));
    let shut = gate.lock().unwrap();
    let upstream = Upstream::gated(&gate);
    let setup = Setup::new(&upstream.config("frontier", ""));
    let mut server = setup.start(&["--drain-seconds", "600"]);
    let _idle = TcpStream::connect(&server.address).unwrap();
    let busy = [true, false].map(|stream| server.begin_post(CHAT, &turn(stream)));
    eventually("both are under way", || upstream.requests().len() == 2);
    server.send_sigterm();
    eventually("the port is closed", || {
        TcpStream::connect(&server.address).is_err()
    });
    drop(shut);
    for connection in busy {
        assert_contains(&rest_of(connection), "above.");
    }
    assert_eq!(server.wait_for_exit(), Some(0));
    assert_contains(&setup.journal(&[]).unwrap(), "Spent: $0.0138");
}

#[test]
fn requests_that_outlast_the_drain_or_a_second_signal_get_an_error_and_a_row() {
    for (seconds, signals) in [("0", 1), ("600", 2)] {
        let upstream = Upstream::always(MockResponse::Stalls(vec![chunk("So")]));
        let setup = Setup::new(&upstream.config("frontier", ""));
        let mut server = setup.start(&["--drain-seconds", seconds]);
        let busy = [true, false].map(|stream| server.begin_post(CHAT, &turn(stream)));
        eventually("both are under way", || {
            upstream.requests().len() == 2 && busy[0].peek(&mut [0]).is_ok()
        });
        for _ in 0..signals {
            server.send_sigterm();
            eventually("it is stopping", || server.later_log().contains("stopping"));
        }

        let [streamed, whole] = busy.map(rest_of);
        assert_contains(&streamed, "\"So\"");
        assert_contains(&streamed, "shutting down");
        assert!(whole.starts_with("HTTP/1.1 503"), "{whole}");
        assert_contains(&whole, "retry-after");
        assert_eq!(server.wait_for_exit(), Some(0));
        assert_eq!(setup.export("--jsonl").len(), 2);
    }
}

#[test]
fn replicas_share_a_cache_folder_that_sigterm_leaves_complete() {
    let first_state = StateDir::new();
    let second_state = StateDir::new();
    let shared = StateDir::new();
    let prompt = random_prompt(1, 1000);
    let flags = [
        "--cache-dir",
        shared.path().to_str().unwrap(),
        "--context",
        "2048",
    ];
    let mut first = first_state.serve("llama", &flags);
    let second = second_state.serve("llama", &flags);

    let (reply, _) = probe(&first, &prompt);
    assert_eq!(first.terminate(), Some(0));
    let (restored, cache) = probe(&second, &prompt);
    assert_eq!(restored, reply);
    assert_eq!(cache["disk"], 992);
    assert_contains(
        &outcome(binary().arg("cache").args(&flags[..2])).unwrap(),
        " 992\n",
    );
}

#[test]
fn each_request_has_one_line_in_the_log_with_the_id_of_its_reply() {
    let upstream = Upstream::start(|_, before| {
        let events = vec![chunk("So")];
        if before == 0 {
            MockResponse::Cut(events)
        } else {
            MockResponse::Stalls(events)
        }
    });
    let setup = Setup::new(&upstream.config("frontier", ""));
    let mut server = Server::start(setup.command(&[]).env("REFLEXD_LOG_FORMAT", "json"));
    let id_of = |path: &str, body: Value| {
        let reply = server.send("POST", path, &[], body.to_string());
        let id = reply.headers()["x-request-id"].to_str().unwrap().to_owned();
        // The client must stay to the end, which is not a clean one if the upstream broke off.
        reply.text().ok();
        id
    };

    let ids = [
        id_of(
            "/v1/completions",
            json!({"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": true, "stream": true}),
        ),
        id_of("/private", json!({})),
        id_of(CHAT, turn(true)),
    ];

    // A fourth client leaves once its reply has begun.
    let leaving = server.begin_post(CHAT, &turn(true));
    leaving.peek(&mut [0]).unwrap();
    leaving.shutdown(std::net::Shutdown::Both).unwrap();
    server.get("/health");
    assert_eq!(server.terminate(), Some(0));

    let log = server.stop();
    let lines: Vec<Value> = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|line| line["message"] == "request")
        .collect();
    let expected = [
        json!(["/v1/completions", 200, 3, 2]),
        json!(["other", 404, null, null]),
        json!([CHAT, 502, null, null]),
    ];
    for (id, expected) in ids.into_iter().zip(expected) {
        let line = lines.iter().find(|line| line["id"] == id).expect(&log);
        let fields = ["route", "status", "prompt_tokens", "output_tokens"];
        assert_eq!(json!(fields.map(|field| &line[field])), expected);
    }
    assert_eq!(lines.len(), 4, "{log}");
    assert!(lines.iter().any(|line| line["status"] == 499), "{log}");
    assert!(!log.contains("private"), "{log}");
}

/// Makes more requests than a pipe holds lines of the log, and then fetches the metrics.
fn metrics_after_many_requests(url: &str) -> reqwest::Result<String> {
    let client = reqwest::blocking::Client::builder().no_proxy().build()?;
    for _ in 0..1000 {
        client.get(format!("{url}/v1/models")).send()?.text()?;
    }
    client.get(format!("{url}/metrics")).send()?.text()
}

#[test]
fn a_log_that_nobody_reads_stalls_no_request() {
    let mut child = serve(tiny("llama"), &[]).spawn().unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let url = log
        .find_map(|line| Some(line.split_once("listening on ")?.1.to_owned()))
        .unwrap();

    // The server must be ended even if a request has failed, so the result is unwrapped later.
    let metrics = metrics_after_many_requests(&url);
    child.kill().unwrap();
    child.wait().unwrap();

    let metrics = metrics.unwrap();
    let line = metrics
        .lines()
        .find(|line| line.starts_with("reflexd_dropped_log_lines_total"))
        .expect(&metrics);
    let (_, dropped) = line.rsplit_once(' ').unwrap();
    assert!(dropped.parse::<f64>().unwrap() > 0.0, "{line}");
}

#[test]
fn the_metrics_agree_with_the_replies() {
    let table = Upstream::healthy().config("frontier", "");
    let server = Setup::new(&format!("threshold = 1\n{table}")).start(&[]);
    for _ in 0..2 {
        probe(&server, &random_prompt(1, 100));
    }
    server.decide(one_question("x"));
    server.post("/v1/completions", "{");

    // Single quotes keep the labels below readable.
    let sample = |name: &str| server.sample("", &format!("reflexd_{}", name.replace('\'', "\"")));
    eventually("a page is on disk", || {
        sample("kv_bytes{model='served',tier='disk'}") > 0.0
    });

    let cases = [
        (
            "requests_total{key='',route='/v1/completions',status='200'}",
            2.0,
        ),
        (
            "requests_total{key='',route='/v1/completions',status='400'}",
            1.0,
        ),
        ("request_seconds_count{route='/v1/systemone'}", 1.0),
        ("first_token_seconds_count{route='/v1/completions'}", 2.0),
        ("token_seconds_count{route='/v1/completions'}", 2.0),
        ("prompt_tokens_total{key='',source='device'}", 99.0),
        ("prompt_tokens_total{key='',source='computed'}", 101.0),
        ("generated_tokens_total{model='served'}", 8.0),
        (
            "routed_total{key='',kind='choice',tier='frontier',\
             reason='doubtful',outcome='answered'}",
            1.0,
        ),
        ("spent_usd_total{key='',tier='frontier'}", CALL_USD),
        ("queue_places", 0.0),
        ("leased_pages{model='served'}", 0.0),
    ];
    for (name, expected) in cases {
        assert_eq!(sample(name), expected, "{name}");
    }

    let used = sample("kv_bytes{model='served',tier='device'}");
    let limit = sample("kv_limit_bytes{model='served',tier='device'}");
    assert!((1.0..limit).contains(&used), "{used} of {limit}");
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = outcome(binary().args(["completions", "bash"])).unwrap();
    let ask = "COMP_WORDS=(reflexd serve --operator); COMP_CWORD=2; \
               _reflexd reflexd --operator serve; echo $COMPREPLY";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script + ask).unwrap();
    assert_eq!(
        outcome(std::process::Command::new("bash").arg(file.path())).unwrap(),
        "--operator-key\n"
    );
}
