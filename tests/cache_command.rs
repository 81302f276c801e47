//! `reflexd cache`, which shows, warms and clears the disk cache.

use std::fs;

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{StateDir, binary, outcome, tiny};

fn cache(state: &StateDir, arguments: &[&str]) -> Result<String, String> {
    let mut command = state.use_in(binary());
    command
        .env("REFLEXD_DEVICE", "cpu")
        .arg("cache")
        .args(arguments);
    outcome(&mut command)
}

/// Runs `reflexd cache warm` on a file with the text `saved`.
fn warm(state: &StateDir, model: &str, saved: &str, flags: &[&str]) -> Result<String, String> {
    let file = state.path().join("saved.json");
    fs::write(&file, saved).unwrap();

    let model = tiny(model);
    let mut arguments = vec!["warm", file.to_str().unwrap(), model.to_str().unwrap()];
    arguments.extend(flags);
    cache(state, &arguments)
}

/// The number in the row of a report that has this name.
fn row(report: &str, name: &str) -> u64 {
    let value = report
        .lines()
        .find_map(|line| line.strip_prefix(name))
        .unwrap();
    value.trim().parse().unwrap()
}

fn request(topic: &str) -> Value {
    let system = format!("You answer questions on {topic}. ").repeat(20);
    json!({"system": system, "messages": [{"role": "user", "content": "Go."}], "max_tokens": 1})
}

#[test]
fn a_warmed_request_comes_from_the_disk_until_that_is_cleared() {
    for model in ["qwen3", "qwen3_5"] {
        let state = StateDir::new();
        let body = request("rust");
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

        // Clearing must leave alone the files that reflexd did not write.
        let others = ["00/notes.partial", "digests/notes.txt"]
            .map(|name| state.path().join("cache").join(name));
        for path in &others {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, "mine").unwrap();
        }
        assert!(cache(&state, &["clear"]).unwrap().starts_with("Removed "));
        assert_eq!(state.entries("").len(), 2);
        assert!(others.iter().all(|path| path.exists()));

        let reply = state.serve(model, &[]).post_ok("/v1/messages", &body);
        assert_eq!(reply["reflexd"]["cache"]["disk"], 0);
    }
}

#[test]
fn a_running_server_finds_what_is_warmed_for_its_client_s_key() {
    let state = StateDir::new();
    let server = state.serve("qwen3", &[]);
    let record = json!({
        "path": "/v1/messages?beta=true",
        "headers": {"X-Api-Key": "one"},
        "body": request("rust"),
    });
    let recording = format!("{{\"path\": \"/v1/models\"}}\n{record}\n");
    warm(&state, "qwen3", &recording, &[]).unwrap();
    let bodies = json!([request("cuda")]).to_string();
    warm(&state, "qwen3", &bodies, &["--client-key", "two"]).unwrap();

    let is_warm = |key, topic| {
        let reply = server.post_ok_as(key, "/v1/messages", request(topic));
        reply["reflexd"]["cache"]["disk"].as_u64().unwrap() > 100
    };

    assert!(is_warm("one", "rust"));
    assert!(is_warm("two", "cuda"));
    assert!(!is_warm("two", "rust"));
}

#[test]
fn what_cannot_be_warmed_is_named() {
    let state = StateDir::new();
    let good = request("rust").to_string();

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
        let last_line = error.lines().last().unwrap();
        assert!(last_line.starts_with("error: "), "{error}");
        assert_contains(last_line, cause);
    }
}
