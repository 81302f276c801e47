//! A slip in a word that keeps text private must not send that text upstream.

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{Setup, Upstream, failure, merged, one_question};

const CHAT: &str = "/v1/chat/completions";
const DECISION: &str = "/v1/systemone";
const PATHS: [&str; 5] = [
    DECISION,
    "/v1/decisions",
    CHAT,
    "/v1/responses",
    "/v1/messages",
];

/// A request for this path. One body serves three protocols, since each ignores the others' fields.
fn request(path: &str, more: &Value) -> Value {
    let body = match path {
        DECISION => one_question("x"),
        "/v1/decisions" => {
            json!({"input": "x", "questions": [{"type": "predicate", "instructions": "Is it so?"}]})
        }
        _ => {
            json!({
                "messages": [{"role": "user", "content": "x"}],
                "input": "x",
                "max_tokens": 1,
                "max_output_tokens": 1,
            })
        }
    };
    let body = merged(body, json!({"model": "auto"}));
    merged(body, more.clone())
}

#[test]
fn a_near_miss_is_refused_with_the_right_spelling() {
    let upstream = Upstream::healthy();
    let server = Setup::new(&upstream.config("frontier", "")).start(&["--threshold", "1"]);
    let local = json!({"policy": "local"});
    let assert_refused = |path: &str, more: &Value, right: &str| {
        let (status, body) = server.post(path, request(path, more));
        assert!([400, 422].contains(&status), "{path} {more}: {body}");
        assert!(body.to_string().contains(right), "{path} {more}: {body}");
    };

    let cases = [
        (json!({"reflxd": local}), "`reflexd`"),
        (json!({"relfxd": local}), "`reflexd`"),
        (json!({"Reflexd": local}), "`reflexd`"),
        (json!({"reflex": local}), "`reflexd`"),
        (json!({"extra_body": {"reflexd": local}}), "`reflexd`"),
        (json!({"extra_body": {"model": "local"}}), "`model`"),
        (
            json!({"extra_body": {"cache_salt": "mine"}}),
            "`cache_salt`",
        ),
        (json!({"metadata": {"reflexd": local}}), "`reflexd`"),
        (json!({"options": local}), "reflexd"),
        (json!({"reflexd.policy": "local"}), "`reflexd`"),
        (json!({"model_name": "local"}), "`model`"),
        (json!({"policy": "local"}), "reflexd"),
        (json!({"model": "loacl"}), "`local`"),
        (json!({"model": "Locall"}), "`local`"),
        (json!({"model": null, "modle": "local"}), "`model`"),
        (json!({"model": "atuo"}), "`auto`"),
        (json!({"model": "frontir"}), "`frontier`"),
        (json!({"cacheSalt": "mine"}), "`cache_salt`"),
    ];
    for (more, right) in cases {
        for path in PATHS {
            assert_refused(path, &more, right);
        }
    }

    let cases = [
        ("openai/local", "`local`"),
        ("local-only", "`local`"),
        ("llama", "tiny/llama`"),
    ];
    for (model, right) in cases {
        assert_refused(DECISION, &json!({"model": model}), right);
    }

    let question = json!({"type": "noul", "instructions": "Is it so?", "reflxd": local});
    assert_refused(
        DECISION,
        &json!({"questions": {"q": question}}),
        "`reflexd`",
    );
    assert_eq!(upstream.requests().len(), 0);
}

#[test]
fn names_and_fields_that_real_clients_send_keep_working() {
    let tables = ["gpt-4", "qwen"].map(|name| Upstream::healthy().config(name, ""));
    let server = Setup::new(&tables.concat()).start(&["--threshold", "1"]);
    let fields = json!({
        "reflect": true,
        "prefix": "a",
        "mode": "fast",
        "models": ["a"],
        "policy": "strict",
        "flex": 1,
    });
    let models = [
        "jev-latest",
        "gpt-4o",
        "gpt-5",
        "claude-sonnet-4-5",
        "o3",
        "qwen3",
        "default",
        "LOCAL",
        "",
    ];
    for model in models {
        let more = merged(fields.clone(), json!({"model": model}));
        for path in PATHS {
            let (status, body) = server.post(path, request(path, &more));
            assert_eq!(status, 200, "{path} {model}: {body}");
        }
    }
    server.post_ok(CHAT, request(CHAT, &json!({"model": "openai/local"})));
}

#[test]
fn a_misspelt_variable_stops_the_start() {
    let line = failure(Setup::new("").command(&[]).env("REFLEXD_POLCY", "local"));
    assert_contains(&line, "did you mean REFLEXD_POLICY?");
}

/// The first name is the one that the default model of an earlier release was served under.
#[test]
fn a_decision_for_a_local_model_that_is_not_served_is_not_sent_up() {
    let upstream = Upstream::healthy();
    let server = Setup::new(&upstream.config("frontier", "")).start(&["--threshold", "1"]);
    for model in ["HuggingFaceTB/SmolLM2-360M-Instruct", "smollm2-360m"] {
        let (status, body) = server.post(DECISION, request(DECISION, &json!({"model": model})));
        assert_eq!(status, 400, "{body}");
        assert_contains(&body.to_string(), "did you mean `local`");
    }
    assert_eq!(upstream.requests().len(), 0);
}
