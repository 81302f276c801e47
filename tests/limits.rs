//! Each limit just under and far over, on a server whose memory is capped.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Map, Value, json};

use crate::support::{
    Says, Server, Setup, Upstream, chunk, copy_of, eventually, one_question, serve, with,
};

const CHAT: &str = "/v1/chat/completions";
const MIB: usize = 1 << 20;

/// Beyond what it has set aside at the start, for the heap and the threads' stacks. An allocation past it ends the server.
const MEMORY_CAP: u64 = 3 << 29;

fn capped(server: Server) -> Server {
    capped_at(server, MEMORY_CAP)
}

fn capped_at(server: Server, bytes: u64) -> Server {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process_id())).unwrap();
    let at_start_kib: u64 = status
        .split("VmData:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let cap = Some(1024 * at_start_kib + bytes);
    prlimit(
        Pid::from_raw(server.process_id() as i32),
        Resource::Data,
        Rlimit {
            current: cap,
            maximum: cap,
        },
    )
    .unwrap();
    server
}

fn turn(more: Value) -> Value {
    with(
        json!({"model": "frontier", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
        more,
    )
}

#[track_caller]
fn assert_refused((status, body): (u16, Value), expected: u16, cause: &str) {
    assert!(
        status == expected && body.to_string().contains(cause),
        "{status} {body}"
    );
}

/// Makes a request of some size.
type Sized = fn(usize) -> String;

#[test]
fn a_request_at_each_limit_is_served_and_one_past_it_is_refused() {
    let server = capped(Setup::new(&Upstream::proper().tier("frontier", "")).start(&[]));
    let depth: Sized = |n| {
        format!(
            r#"{{"prompt": "a", "x": {}{}}}"#,
            "[".repeat(n - 1),
            "]".repeat(n - 1)
        )
    };
    let values: Sized = |n| format!(r#"{{"prompt": "a", "x": [{}0]}}"#, "0,".repeat(n - 3));
    let choices: Sized = |n| json!({"prompt": "a", "max_tokens": 1, "n": n}).to_string();
    let salt: Sized = |n| json!({"prompt": "a", "cache_salt": "s".repeat(n)}).to_string();
    let messages: Sized =
        |n| turn(json!({"messages": vec![json!({"role": "user", "content": "a"}); n]})).to_string();
    let tools: Sized = |n| {
        turn(json!({"tools": (0..n).map(|i| json!({"function": {"name": format!("t{i}")}})).collect::<Value>()}))
            .to_string()
    };
    let schema: Sized = |n| {
        turn(json!({"tools": [{"function": {"name": "t", "parameters": {"title": "a".repeat(n - 12)}}}]})).to_string()
    };
    let questions: Sized = |n| {
        let questions: Map<_, _> = (0..n)
            .map(|i| (i.to_string(), one_question("")["questions"]["q"].take()))
            .collect();
        json!({"model": "frontier", "state": "a", "questions": questions}).to_string()
    };
    for (path, request, limit, far, status, cause) in [
        (
            "/v1/completions",
            depth,
            127,
            500_000,
            400,
            "nested over 127",
        ),
        (
            "/v1/completions",
            values,
            2_000_000,
            15_000_000,
            413,
            "commas",
        ),
        (
            "/v1/completions",
            choices,
            128,
            1 << 40,
            400,
            "from 1 to 128",
        ),
        ("/v1/completions", salt, 1024, 20 * MIB, 400, "1024 bytes"),
        (CHAT, messages, 20_000, 200_000, 400, "the limit is 20000"),
        (CHAT, tools, 2048, 100_000, 400, "the limit is 2048"),
        (CHAT, schema, MIB / 2, 20 * MIB, 400, "over 512 KiB"),
        (
            "/v1/systemone",
            questions,
            400,
            50_000,
            422,
            "1 to 400 questions",
        ),
    ] {
        [limit + 1, far]
            .into_iter()
            .for_each(|size| assert_refused(server.post(path, request(size)), status, cause));
        let (status, body) = server.post(path, request(limit));
        assert!(status == 200 && body["error"].is_null(), "{cause}: {body}");
    }
}

#[test]
fn a_body_is_bounded_as_it_is_declared_sent_and_decompressed() {
    let server = capped(Server::tiny("llama", &[]));
    let padded = |bytes: usize| [&b"{\"tokens\": [5]}"[..], &vec![b' '; bytes - 15]].concat();
    let gzip = |plain: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder
            .write_all(plain)
            .and_then(|()| encoder.finish())
            .unwrap()
    };
    let zstd = |plain: &[u8]| zstd::encode_all(plain, 1).unwrap();
    for (name, pack) in [
        ("identity", <[u8]>::to_vec as fn(&[u8]) -> Vec<u8>),
        ("gzip", gzip),
        ("zstd", zstd),
    ] {
        let post = |body| server.post_with("/detokenize", &[("content-encoding", name)], body);
        assert_eq!(post(pack(&padded(32 * MIB))).0, 200);
        assert_refused(post(pack(&padded(32 * MIB + 1))), 413, "over 32 MiB");
        // Packed, this stands for 4 GiB.
        assert_refused(
            post(pack(&padded(MIB)).repeat(if name == "identity" { 100 } else { 4096 })),
            413,
            "over 32 MiB",
        );
    }
    let endless = reqwest::blocking::Body::new(std::io::repeat(b' ').take(100 * MIB as u64));
    assert_eq!(
        server.send("POST", "/detokenize", &[], endless).status(),
        413
    );
    assert_eq!(status_of(&mut announce(&server, 1 << 40)), "413");
}

/// The processor time after which the system ends it, counted from its start.
fn limit_seconds(server: &Server, seconds: u64) {
    let limit = Rlimit {
        current: Some(seconds),
        maximum: Some(seconds),
    };
    prlimit(
        Pid::from_raw(server.process_id() as i32),
        Resource::Cpu,
        limit,
    )
    .unwrap();
}

/// Real vocabularies have a token this long, so a text's size alone says little.
fn with_a_long_token() -> tempfile::TempDir {
    let folder = copy_of("llama");
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    added.push(with(
        added[0].clone(),
        json!({"id": 1000, "content": "=".repeat(256), "special": false}),
    ));
    std::fs::write(path, tokenizer.to_string()).unwrap();
    folder
}

#[test]
fn a_text_that_cannot_fit_is_refused_before_it_is_tokenized_whole() {
    let (model, flags) = (
        with_a_long_token(),
        ["--context", "131072", "--threads", "1"],
    );
    let request = |path: &str, text: String| match path {
        "/v1/completions" | "/tokenize" => json!({"prompt": text}),
        "/v1/responses" => json!({"input": text}),
        "/v1/systemone" => one_question(&text),
        "/v1/decisions" => {
            json!({"input": text, "questions": [{"type": "predicate", "instructions": "Is it?"}]})
        }
        _ => json!({"messages": [{"role": "user", "content": text}]}),
    };
    let paths = [
        CHAT,
        "/v1/messages",
        "/v1/responses",
        "/v1/completions",
        "/v1/systemone",
        "/v1/decisions",
        "/tokenize",
    ];
    let as_instructions = json!({"instructions": "word ".repeat(6_000_000), "input": "Hi"});
    let server = capped_at(Server::start(&mut serve(model.path(), &flags)), 200_000_000);
    assert_refused(server.post("/v1/responses", as_instructions), 400, "tokens");
    // The smaller one would fit if its tokens were long, so it has to be counted.
    for (path, bytes) in paths
        .map(|path| (path, 30_000_000))
        .into_iter()
        .chain([(CHAT, 2_000_000)])
    {
        let server = capped_at(Server::start(&mut serve(model.path(), &flags)), 200_000_000);
        limit_seconds(&server, 20);
        assert_refused(
            server.post(path, request(path, "word ".repeat(bytes / 5))),
            400,
            "tokens",
        );
    }
}

#[test]
fn a_schema_that_is_too_wide_is_refused_with_the_limit() {
    let server = capped(Server::tiny("llama", &["--context", "131072"]));
    let object = |prefix: &str, count: usize| {
        let properties: Map<_, _> = (0..count)
            .map(|n| (format!("{prefix}{n}"), json!({"type": "string"})))
            .collect();
        json!({"type": "object", "properties": properties})
    };
    let ask = |schema: Value| {
        let format = json!({"type": "json_schema", "json_schema": {"schema": schema}});
        server.post(
            CHAT,
            turn(json!({"response_format": format, "max_tokens": 40, "seed": 1})),
        )
    };
    assert_refused(
        ask(object("p", 5000)),
        400,
        "5000 optional properties, and the limit is 2000",
    );
    assert_eq!(ask(object("p", 2000)).0, 200);
    let required: Vec<String> = (0..5000).map(|n| format!("p{n}")).collect();
    assert_eq!(
        ask(with(object("p", 5000), json!({"required": required}))).0,
        200
    );
    assert_refused(
        ask(json!({"anyOf": [object("p", 2000), object("q", 2000), object("r", 2000)]})),
        400,
        "too complex",
    );
    let nested = |parts: usize| json!({"properties": (0..parts).map(|n| (n.to_string(), object("p", 1999))).collect::<Value>()});
    assert_eq!(ask(nested(4)).0, 200);
    assert_refused(
        ask(nested(8)),
        400,
        "16000 properties in all, and the limit is 8000",
    );
    let tools = json!([{"function": {"name": "wide", "parameters": object("p", 2001)}}]);
    assert_refused(
        server.post(
            CHAT,
            turn(json!({"tools": tools, "tool_choice": "required"})),
        ),
        400,
        "in wide",
    );
}

fn announce(server: &Server, bytes: usize) -> TcpStream {
    let mut connection = TcpStream::connect(&server.address).unwrap();
    write!(
        connection,
        "POST /detokenize HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {bytes}\r\n\r\n"
    )
    .unwrap();
    connection
}

fn status_of(connection: &mut TcpStream) -> String {
    let mut line = [0; 12];
    connection.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

#[test]
fn a_connection_serves_on_after_a_body_that_no_route_read() {
    let (server, body) = (Server::tiny("llama", &[]), json!(" ".repeat(4 * MIB)));
    for (path, status) in [
        ("/v1/responses/render", "405"),
        ("/v1/chat/completions/render", "404"),
    ] {
        let (mut connection, mut rest) = (server.begin_post(path, &body), String::new());
        assert_eq!(status_of(&mut connection), status);
        write!(
            connection,
            "GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"
        )
        .unwrap();
        connection.read_to_string(&mut rest).unwrap();
        assert!(rest.ends_with(r#"{"status":"ok"}"#), "{path}: {rest}");
    }
}

#[test]
fn many_large_bodies_at_once_are_refused_before_memory_runs_out() {
    let (server, spaces) = (capped(Server::tiny("llama", &[])), vec![b' '; 31 * MIB]);
    let begin = |_| {
        let mut connection = announce(&server, spaces.len() + 1);
        connection.write_all(&spaces).map(|()| connection).unwrap()
    };
    let mut unfinished: Vec<TcpStream> = (0..70).map(begin).collect();
    assert_eq!(status_of(&mut unfinished[69]), "429");
    drop(unfinished);
    eventually("there is room again", || {
        server
            .post(
                "/detokenize",
                format!("{{\"tokens\": []}}{}", " ".repeat(31 * MIB)),
            )
            .0
            == 200
    });
}

#[test]
fn a_stored_response_counts_for_each_request_that_continues_it() {
    let upstream = Upstream::always(Says::Nothing);
    let server = capped(Setup::new(&upstream.tier("frontier", "")).start(&[]));
    let input = json!([{"role": "user", "content": "Hi", "padding": vec![0; 1_900_000]}]);
    let id = server
        .post(
            "/v1/responses",
            json!({"input": input, "max_output_tokens": 1}),
        )
        .1["id"]
        .take();
    let follow_up = json!({"model": "frontier", "previous_response_id": id, "input": "On."});
    let begin = |before| {
        let connection = server.begin_post("/v1/responses", &follow_up);
        eventually("it is under way", || upstream.heard().len() > before);
        connection
    };
    let _waiting: Vec<TcpStream> = (0..5).map(begin).collect();
    assert_refused(
        server.post("/v1/responses", &follow_up),
        429,
        "1024 MiB of request bodies",
    );
}

#[test]
fn a_template_that_runs_too_long_is_stopped() {
    let template = tempfile::NamedTempFile::new().unwrap();
    let source = "{% for a in range(rounds | default(0)) %}{% for b in range(10000) %}{% endfor %}{% endfor %}{{ messages[0].content }}";
    std::fs::write(&template, source).unwrap();
    let server = capped(Server::tiny(
        "llama",
        &["--chat-template", template.path().to_str().unwrap()],
    ));
    let ask = |rounds: usize| {
        server.post(
            CHAT,
            turn(json!({"chat_template_kwargs": {"rounds": rounds}})),
        )
    };
    // A round takes 30,000 steps.
    assert_eq!(ask(1650).0, 200);
    assert_refused(ask(100_000), 400, "ran past its limit");
}

#[test]
fn a_full_queue_gives_429_with_retry_after_and_empties_again() {
    let gate = Arc::new(Mutex::new(()));
    let (shut, waited_for) = (gate.lock().unwrap(), Arc::clone(&gate));
    let upstream =
        Upstream::start(move |heard, _| (drop(waited_for.lock()), Says::properly(heard)).1);
    let server = capped(Setup::new(&upstream.tier("frontier", "")).start(&["--max-queue", "4"]));
    let complete = |n: usize| {
        server.send(
            "POST",
            "/v1/completions",
            &[],
            json!({"prompt": "a", "max_tokens": 1, "n": n}).to_string(),
        )
    };
    let mut waiting: Vec<_> = (0..3)
        .map(|_| server.begin_post(CHAT, &turn(json!({}))))
        .collect();
    eventually("three wait", || upstream.heard().len() == 3);
    assert_eq!([1, 2].map(|n| complete(n).status().as_u16()), [200, 429]);

    waiting.push(server.begin_post(CHAT, &turn(json!({}))));
    eventually("four wait", || upstream.heard().len() == 4);
    for refusal in (0..200).map(|_| complete(1)) {
        assert_eq!(
            (
                refusal.status().as_u16(),
                refusal.headers()["retry-after"].to_str().unwrap()
            ),
            (429, "1")
        );
    }
    assert_refused(
        server.post("/v1/systemone", one_question("a")),
        429,
        "queue of 4",
    );
    assert_eq!(server.get("/health").0, 200);
    drop(shut);
    waiting
        .iter_mut()
        .for_each(|connection| assert_eq!(status_of(connection), "200"));
    assert_eq!(complete(9).status(), 200);
}

#[test]
fn a_client_that_stops_reading_holds_neither_the_upstream_nor_the_queue() {
    // Far more than the sockets' buffers take.
    let flood = [
        vec![chunk(&"a".repeat(MIB / 4)); 60],
        vec![json!({"choices": [{"delta": {}, "finish_reason": "stop"}]})],
    ]
    .concat();
    let upstream = Upstream::start(move |heard, before| {
        if before == 0 {
            Says::Events(flood.clone())
        } else {
            Says::properly(heard)
        }
    });
    let server = capped(
        Setup::new(&upstream.tier("frontier", "concurrency = 1")).start(&["--max-queue", "1"]),
    );
    let _deaf = server.begin_post(CHAT, &turn(json!({"stream": true})));
    eventually("its reply is complete", || {
        server.later_log().contains("status=200")
    });
    assert_eq!(server.chat(turn(json!({})))["reflexd"]["tier"], "frontier");
}
