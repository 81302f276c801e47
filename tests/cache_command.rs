//! `reflexd cache`.

use std::fs;

use serde_json::{Value, json};

use crate::support::{State, binary, tiny};

/// Its output, or else its error.
fn cache(state: &State, arguments: &[&str]) -> Result<String, String> {
    let output = state
        .use_in(binary())
        .env("REFLEXD_DEVICE", "cpu")
        .arg("cache")
        .args(arguments)
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

fn warm(state: &State, model: &str, saved: &str, flags: &[&str]) -> Result<String, String> {
    let file = state.path().join("saved.json");
    fs::write(&file, saved).unwrap();
    cache(
        state,
        &[
            &[
                "warm",
                file.to_str().unwrap(),
                tiny(model).to_str().unwrap(),
            ],
            flags,
        ]
        .concat(),
    )
}

fn row(report: &str, name: &str) -> u64 {
    report
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .unwrap()
        .trim()
        .parse()
        .unwrap()
}

fn request(topic: &str) -> Value {
    let system = format!("You answer questions on {topic}. ").repeat(20);
    json!({"system": system, "messages": [{"role": "user", "content": "Go."}], "max_tokens": 1})
}

#[test]
fn a_warmed_request_comes_from_the_disk_until_that_is_cleared() {
    for model in ["qwen3", "qwen3_5"] {
        let (state, body) = (State::new(), request("rust"));
        assert_eq!(row(&cache(&state, &[]).unwrap(), "Tokens"), 0);
        warm(&state, model, &format!("{body:#}"), &[]).unwrap();
        let shown = cache(&state, &["show"]).unwrap();
        let server = state.serve(model, &[]);
        let report = server.post_ok("/v1/messages", &body)["reflexd"]["cache"].take();
        drop(server);
        let from_disk = report["disk"].as_u64().unwrap();
        assert!(from_disk > 200, "{report}");
        assert!(report["computed"].as_u64().unwrap() <= 32, "{report}");
        assert!(row(&shown, "Tokens") >= from_disk, "{shown}");

        let others = ["00/notes.partial", "digests/notes.txt"]
            .map(|name| state.path().join("cache").join(name));
        for path in &others {
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, "mine"))
                .unwrap();
        }
        assert!(cache(&state, &["clear"]).unwrap().starts_with("Removed "));
        assert!(state.entries("").len() == 2 && others.iter().all(|path| path.exists()));
        assert_eq!(
            state.serve(model, &[]).post("/v1/messages", &body).1["reflexd"]["cache"]["disk"],
            0
        );
    }
}

#[test]
fn a_running_server_finds_what_is_warmed_for_its_client_s_key() {
    let state = State::new();
    let server = state.serve("qwen3", &[]);
    let record = json!({"path": "/v1/messages?beta=true", "headers": {"X-Api-Key": "one"}, "body": request("rust")});
    warm(
        &state,
        "qwen3",
        &format!("{{\"path\": \"/v1/models\"}}\n{record}\n"),
        &[],
    )
    .unwrap();
    warm(
        &state,
        "qwen3",
        &json!([request("cuda")]).to_string(),
        &["--client-key", "two"],
    )
    .unwrap();
    let is_warm = |(key, topic)| {
        let reply = server.post_ok_as(key, "/v1/messages", request(topic));
        reply["reflexd"]["cache"]["disk"].as_u64().unwrap() > 100
    };
    assert_eq!(
        [("one", "rust"), ("two", "cuda"), ("two", "rust")].map(is_warm),
        [true, true, false]
    );
}

#[test]
fn what_cannot_be_warmed_is_named() {
    let (state, good) = (State::new(), request("rust").to_string());
    let cases: [(&str, &[&str], &str); 6] = [
        ("", &[], "it holds no request with a prompt"),
        (
            "{\"messages\": [\n}",
            &[],
            "this is not JSON: expected value at line 2",
        ),
        (
            "\n[1]",
            &[],
            "line 2, item 1: a request must be a JSON object",
        ),
        (
            &format!("{good}\n{{\"messages\": 3}}"),
            &[],
            "line 2: `messages`",
        ),
        (&good, &["--disk-cache", "0"], "--disk-cache is 0"),
        (
            &good,
            &["--disk-cache", "20KB"],
            "the disk cache holds only",
        ),
    ];
    for (saved, flags, cause) in cases {
        let error = warm(&state, "qwen3", saved, flags).unwrap_err();
        assert!(
            error
                .lines()
                .last()
                .is_some_and(|line| line.starts_with("error: ") && line.contains(cause)),
            "{error}"
        );
    }
}
