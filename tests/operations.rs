//! Stopping, the log and the metrics.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::support::{
    CALL_USD, Says, Server, Setup, State, Upstream, binary, chunk, eventually, one_question,
    outcome, probe, random_prompt, serve, tiny,
};

const CHAT: &str = "/v1/chat/completions";

fn turn(is_streamed: bool) -> Value {
    json!({"model": "frontier", "messages": [{"role": "user", "content": "Hi"}], "stream": is_streamed})
}

fn rest_of(mut connection: TcpStream) -> String {
    let mut text = String::new();
    connection.read_to_string(&mut text).map(|_| text).unwrap()
}

#[test]
fn sigterm_lets_requests_finish_takes_no_new_ones_and_exits_with_zero() {
    let gate = Arc::new(Mutex::new(()));
    let (shut, waited_for) = (gate.lock().unwrap(), Arc::clone(&gate));
    let upstream =
        Upstream::start(move |heard, _| (drop(waited_for.lock()), Says::properly(heard)).1);
    let setup = Setup::new(&upstream.tier("frontier", ""));
    let mut server = setup.start(&["--drain-seconds", "600"]);
    let (_idle, busy) = (
        TcpStream::connect(&server.address).unwrap(),
        [true, false].map(|stream| server.begin_post(CHAT, &turn(stream))),
    );
    eventually("both are under way", || upstream.heard().len() == 2);
    server.signal();
    eventually("the port is closed", || {
        TcpStream::connect(&server.address).is_err()
    });
    drop(shut);
    assert!(
        busy.map(rest_of)
            .iter()
            .all(|reply| reply.contains("above."))
    );
    assert_eq!(server.wait_for_exit(), Some(0));
    assert!(setup.journal(&[]).unwrap().contains("Spent: $0.0138"));
}

#[test]
fn requests_that_outlast_the_drain_or_a_second_signal_get_an_error_and_a_row() {
    for (seconds, signals) in [("0", 1), ("600", 2)] {
        let upstream = Upstream::always(Says::Stalls(vec![chunk("So")]));
        let setup = Setup::new(&upstream.tier("frontier", ""));
        let mut server = setup.start(&["--drain-seconds", seconds]);
        let busy = [true, false].map(|stream| server.begin_post(CHAT, &turn(stream)));
        eventually("both are under way", || {
            upstream.heard().len() == 2 && busy[0].peek(&mut [0]).is_ok()
        });
        for _ in 0..signals {
            server.signal();
            eventually("it is stopping", || server.later_log().contains("stopping"));
        }
        let [streamed, whole] = busy.map(rest_of);
        assert!(
            streamed.contains("\"So\"") && streamed.contains("shutting down"),
            "{streamed}"
        );
        assert!(
            whole.starts_with("HTTP/1.1 503") && whole.contains("retry-after"),
            "{whole}"
        );
        assert_eq!(
            (server.wait_for_exit(), setup.export("--jsonl").len()),
            (Some(0), 2)
        );
    }
}

#[test]
fn replicas_share_a_cache_folder_that_sigterm_leaves_complete() {
    let ([first, second, shared], prompt) =
        ([(); 3].map(|()| State::new()), random_prompt(1, 1000));
    let flags = [
        "--cache-dir",
        shared.path().to_str().unwrap(),
        "--context",
        "2048",
    ];
    let [mut first, second] = [&first, &second].map(|state| state.serve("llama", &flags));
    let (reply, _) = probe(&first, &prompt);
    assert_eq!(first.terminate(), Some(0));
    let (restored, cache) = probe(&second, &prompt);
    assert_eq!((restored, &cache["disk"]), (reply, &json!(992)));
    assert!(
        outcome(binary().arg("cache").args(&flags[..2]))
            .unwrap()
            .contains(" 992\n")
    );
}

#[test]
fn each_request_has_one_line_in_the_log_with_the_id_of_its_reply() {
    let upstream =
        Upstream::start(|_, before| [Says::Cut, Says::Stalls][before.min(1)](vec![chunk("So")]));
    let setup = Setup::new(&upstream.tier("frontier", ""));
    let mut server = Server::start(setup.command(&[]).env("REFLEXD_LOG_FORMAT", "json"));
    let id_of = |path: &str, body: Value| {
        let reply = server.send("POST", path, &[], body.to_string());
        (
            reply.headers()["x-request-id"].to_str().unwrap().to_owned(),
            reply.text(),
        )
            .0
    };
    let ids = [
        id_of(
            "/v1/completions",
            json!({"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": true, "stream": true}),
        ),
        id_of("/private", json!({})),
        id_of(CHAT, turn(true)),
    ];
    let left = server.begin_post(CHAT, &turn(true));
    left.peek(&mut [0])
        .and_then(|_| left.shutdown(std::net::Shutdown::Both))
        .unwrap();
    server.get("/health");
    assert_eq!(server.terminate(), Some(0));

    let log = server.stop();
    let lines = log
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let lines: Vec<Value> = lines.filter(|line| line["message"] == "request").collect();
    let line = |id: &String| lines.iter().find(|line| line["id"] == *id).expect(&log);
    let facts = ids.each_ref().map(line).map(|line| {
        json!([
            line["route"],
            line["status"],
            line["prompt_tokens"],
            line["output_tokens"]
        ])
    });
    assert_eq!(
        json!(facts),
        json!([
            ["/v1/completions", 200, 3, 2],
            ["other", 404, null, null],
            [CHAT, 502, null, null]
        ])
    );
    assert!(
        lines.len() == 4
            && lines.iter().any(|line| line["status"] == 499)
            && !log.contains("private"),
        "{log}"
    );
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
    let client = reqwest::blocking::Client::builder()
        .no_proxy()
        .build()
        .unwrap();
    let get = |path: &str| {
        client
            .get(format!("{url}{path}"))
            .send()
            .and_then(|reply| reply.text())
    };
    let metrics = (0..1000)
        .try_for_each(|_| get("/v1/models").map(drop))
        .and_then(|()| get("/metrics"));
    child.kill().and_then(|()| child.wait()).unwrap();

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
    let server = Setup::new(&format!(
        "threshold = 1\n{}",
        Upstream::proper().tier("frontier", "")
    ))
    .start(&[]);
    let [_, _] = [(); 2].map(|()| probe(&server, &random_prompt(1, 100)));
    server.decide(one_question("x"));
    server.post("/v1/completions", "{");
    let sample = |name: &str| server.sample("", &format!("reflexd_{}", name.replace('\'', "\"")));
    eventually("a page is on disk", || {
        sample("kv_bytes{model='served',tier='disk'}") > 0.0
    });
    for (name, expected) in [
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
            "routed_total{key='',kind='choice',tier='frontier',reason='doubtful',outcome='answered'}",
            1.0,
        ),
        ("spent_usd_total{key='',tier='frontier'}", CALL_USD),
        ("queue_places", 0.0),
        ("leased_pages{model='served'}", 0.0),
    ] {
        assert_eq!(sample(name), expected, "{name}");
    }
    assert!(
        (1.0..sample("kv_limit_bytes{model='served',tier='device'}"))
            .contains(&sample("kv_bytes{model='served',tier='device'}"))
    );
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = outcome(binary().args(["completions", "bash"])).unwrap();
    let ask = "COMP_WORDS=(reflexd serve --operator); COMP_CWORD=2; _reflexd reflexd --operator serve; echo $COMPREPLY";
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, script + ask).unwrap();
    assert_eq!(
        outcome(std::process::Command::new("bash").arg(file.path())).unwrap(),
        "--operator-key\n"
    );
}
