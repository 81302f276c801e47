//! Adapters over HTTP: `--lora`, and loading and unloading while the server runs.

use std::path::Path;

use serde_json::{Value, json};

use super::{Expected, flag, folder, rescaled};
use crate::assertions::assert_contains;
use crate::cache::cached;
use crate::support::{Server, Setup, Upstream, failure, merged, one_question, serve, tiny};

const LOAD: &str = "/v1/load_lora_adapter";
const UNLOAD: &str = "/v1/unload_lora_adapter";

fn loading(name: &str, folder: &Path) -> Value {
    json!({"lora_name": name, "lora_path": folder})
}

fn completion(model: &str) -> Value {
    let prompt = Expected::of("llama").tokens;
    json!({"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0})
}

fn logprob(reply: &Value) -> f64 {
    let logprob = &reply["choices"][0]["logprobs"]["token_logprobs"][0];
    logprob.as_f64().unwrap()
}

#[track_caller]
fn assert_refused((status, body): (u16, Value), expected: u16, cause: &str) {
    assert_eq!(status, expected, "{body}");
    assert_contains(body["error"]["message"].as_str().unwrap(), cause);
}

#[test]
fn a_request_picks_an_adapter_by_its_name() {
    let server = Server::tiny("llama", &["--lora", &flag("tuned", "llama")]);
    let base = server.complete(completion("local"));
    let adapted = server.complete(completion("tuned"));
    let (_, peft) = Expected::of("llama").top.last().unwrap()[0];
    assert!((logprob(&adapted) - f64::from(peft)).abs() < 0.02);
    assert_ne!(logprob(&adapted), logprob(&base));
    assert_eq!(adapted["model"], "tuned");
    assert_eq!(cached(&adapted), 0);
    assert_eq!(cached(&server.complete(completion("tuned"))), 119);

    let listed = server.get_ok("/v1/models/tuned");
    assert_eq!(listed["parent"], base["model"]);
    let misspelt = server.post("/v1/completions", completion("Tunde"));
    assert_refused(misspelt, 400, "did you mean `tuned`");
}

#[test]
fn a_decision_that_names_an_adapter_reaches_no_upstream() {
    let upstream = Upstream::healthy();
    let setup = Setup::new(&upstream.config("frontier", ""));
    let server = setup.start(&["--lora", &flag("tuned", "llama"), "--threshold", "1"]);
    let asking = |model| merged(one_question("Private."), json!({"model": model}));

    server.decide(asking("tuned"));
    assert_eq!(server.post("/v1/systemone", asking("tunde")).0, 400);
    server.post_ok(UNLOAD, json!({"lora_name": "tuned"}));
    assert_eq!(server.post("/v1/systemone", asking("tuned")).0, 404);
    assert_eq!(upstream.requests().len(), 0);

    server.decide(asking("auto"));
    assert_eq!(upstream.requests().len(), 1);
}

#[test]
fn an_operator_loads_replaces_and_unloads() {
    let server = Server::tiny("llama", &[]);
    server.post_ok(LOAD, loading("tuned", &folder("llama")));
    let first = server.complete(completion("tuned"));

    let other = rescaled("llama");
    let mut replacing = loading("tuned", other.path());
    assert_refused(server.post(LOAD, &replacing), 400, "`load_inplace`");
    replacing["load_inplace"] = true.into();
    server.post_ok(LOAD, &replacing);
    other.close().unwrap();
    let second = server.complete(completion("tuned"));
    assert_ne!(logprob(&second), logprob(&first));
    assert_eq!(cached(&second), 0);

    // A replacement that fails leaves the adapter as it was.
    assert_refused(server.post(LOAD, &replacing), 400, "adapter_config.json");
    assert_eq!(cached(&server.complete(completion("tuned"))), 119);

    let unloading = json!({"lora_name": "tuned"});
    server.post_ok(UNLOAD, &unloading);
    assert_refused(server.post(UNLOAD, &unloading), 404, "No adapter");
    let late = server.post("/v1/completions", completion("tuned"));
    assert_refused(late, 404, "has been unloaded");

    // The cache knows an adapter by its content, and not by its name.
    server.post_ok(LOAD, loading("again", &folder("llama")));
    let again = server.complete(completion("again"));
    assert_eq!((logprob(&again), cached(&again)), (logprob(&first), 119));
}

#[test]
fn nobody_else_changes_the_adapters() {
    let load = loading("tuned", &folder("llama"));
    let keys = [
        "--api-key",
        "key-of-a-user",
        "--operator-key",
        "key-of-the-boss",
    ];
    let server = Server::tiny("llama", &keys);
    for route in [LOAD, UNLOAD] {
        assert_refused(server.post_as(keys[1], route, &load), 403, "operator");
        server.post_ok_as(keys[3], route, &load);
    }

    let open = Server::tiny("llama", &["--host", "0.0.0.0", "--allow-keyless"]);
    assert_refused(open.post(LOAD, &load), 403, "only with --lora");
}

#[test]
fn a_name_must_be_plain_and_free() {
    let server = Server::tiny(
        "llama",
        &[
            "--upstream",
            "http://127.0.0.1:9/v1",
            "--upstream-model",
            "big",
        ],
    );
    let models = server.get_ok("/v1/models");
    for model in models["data"].as_array().unwrap() {
        let taken = loading(model["id"].as_str().unwrap(), &folder("llama"));
        assert_eq!(server.post(LOAD, taken).0, 400, "{model}");
    }
    let forged = loading("a\nb", &folder("llama"));
    assert_refused(server.post(LOAD, forged), 400, "letters, digits");
}

#[test]
fn a_wrong_flag_stops_the_start() {
    let twice = format!("{0},{0}", flag("tuned", "llama"));
    for (lora, cause) in [
        ("tuned", "NAME=PATH"),
        (
            "tuned=/no/such/folder",
            "not a folder with an adapter_config",
        ),
        (&flag("auto", "llama"), "cannot be `local` or `auto`"),
        (&twice, "two adapters are named"),
    ] {
        assert_contains(
            &failure(&mut serve(tiny("llama"), &["--lora", lora])),
            cause,
        );
    }

    let mut command = serve(tiny("llama"), &["--lora", &flag("tuned", "qwen3")]);
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_contains(
        &String::from_utf8_lossy(&output.stderr),
        "made for another model",
    );
}
