//! The judge alone, through `/v1/systemone` and `/v1/decisions`.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

use crate::assertions::assert_contains;
use crate::support::{Server, Setup, merged, one_question, tiny};

const SYSTEM_ONE: &str = "/v1/systemone";

fn three_questions() -> Value {
    json!({"state": {"exit": 1}, "questions": {
        "z": {"type": "noul", "instructions": "Is it done?"},
        "m": {
            "type": "choice",
            "instructions": "What now?",
            "criteria": {"stop": "Give up", "ask": null, "retry": null},
        },
        "a": {"type": "score", "instructions": "How bad?", "criteria": ["fine", "bad", "worse"]},
    }})
}

fn keys(object: &Value) -> Vec<&str> {
    object
        .as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect()
}

fn without_route(answer: &Value) -> Value {
    merged(answer.clone(), json!({"reflexd": null}))
}

#[test]
fn answers_keep_the_requests_order_and_say_who_gave_them() {
    let reply = Server::tiny("llama", &[]).decide(three_questions());
    let answers = &reply["answers"];
    let choice = &answers["m"];
    assert_eq!(keys(answers), ["z", "m", "a"]);
    assert_eq!(keys(&choice["probabilities"]), ["stop", "ask", "retry"]);

    let probabilities =
        ["stop", "ask", "retry"].map(|option| choice["probabilities"][option].as_f64().unwrap());
    assert!((probabilities.iter().sum::<f64>() - 1.0).abs() < 1e-9);

    let top = probabilities.into_iter().fold(0.0, f64::max);
    let chosen = choice["choice"].as_str().unwrap();
    assert_eq!(choice["probabilities"][chosen], top);

    let route = &choice["reflexd"];
    assert_eq!(route["probability"], top);
    assert_eq!(route["tier"], "local");
    assert_eq!(route["reason"], "no_upstream");
    assert_eq!(route["cost_usd"], json!(0.0));
    assert_eq!(route["degraded"], false);
    assert_eq!(reply["usage"]["output_tokens"], 0);
}

#[test]
fn an_answer_is_the_same_alone_or_among_others_and_in_either_protocol() {
    let all = merged(
        three_questions(),
        json!({"state": "The Work is done. ".repeat(40)}),
    );
    let together = Server::tiny("qwen3", &[]).decide(all.clone());
    let server = Server::tiny("qwen3", &[]);
    for (id, question) in all["questions"].as_object().unwrap().iter().rev() {
        let alone = server.decide(merged(all.clone(), json!({"questions": {id: question}})));
        assert_eq!(
            without_route(&alone["answers"][id]),
            without_route(&together["answers"][id])
        );
    }

    let choices = json!([
        {"value": "stop", "description": "Give up"},
        {"value": "ask"},
        {"value": "retry"},
    ]);
    let levels = json!([{"label": "fine"}, {"label": "bad"}, {"label": "worse"}]);
    let questions = json!([
        {"type": "predicate", "instructions": "Is it done?"},
        {"type": "choice", "instructions": "What now?", "choices": choices},
        {"type": "score", "instructions": "How bad?", "levels": levels},
    ]);
    let body = json!({"input": all["state"], "questions": questions});
    let theirs = &server.post_ok("/v1/decisions", body)["answers"];
    let ours = &together["answers"];
    assert_eq!(
        theirs[0]["probability"],
        ours["z"]["noul"].as_f64().unwrap()
    );
    assert_eq!(
        theirs[1]["probabilities"][1]["probability"],
        ours["m"]["probabilities"]["ask"].as_f64().unwrap()
    );
    assert_eq!(theirs[2]["score"], ours["a"]["score"].as_f64().unwrap());
}

#[test]
fn reversing_the_options_moves_no_probability() {
    let server = Server::tiny("llama", &[]);
    for names in [&["retry", "stop"][..], &["a", "b", "c", "d", "e", "f"]] {
        let ask = |criteria: Map<String, Value>| {
            let body = json!({
                "state": "It failed.",
                "questions": {"q": {"type": "choice", "criteria": criteria}},
            });
            server.decide(body)["answers"]["q"]["probabilities"].clone()
        };

        let options = names.iter().map(|&name| (name.to_owned(), Value::Null));
        let forwards = ask(options.clone().collect());
        let backwards = ask(options.rev().collect());
        assert_ne!(forwards[names[0]], forwards[names[1]]);

        for name in names {
            let difference = forwards[name].as_f64().unwrap() - backwards[name].as_f64().unwrap();
            assert!(difference.abs() < 1e-12, "{name}: {difference}");
        }
    }
}

#[test]
fn twenty_questions_compute_their_state_once() {
    let computed = |count: usize| -> u64 {
        let question = |n| json!({"type": "noul", "instructions": format!("{n}: is it so?")});
        let questions: Value = (0..count).map(|n| (n.to_string(), question(n))).collect();
        let setup = Setup::new("");
        setup
            .start(&[])
            .decide(json!({"state": "~".repeat(2000), "questions": questions}));

        let tokens = |entry: &Value, name: &str| entry[name].as_u64().unwrap();
        let entries = setup.export("--jsonl");
        entries
            .iter()
            .map(|entry| tokens(entry, "local_input_tokens") - tokens(entry, "local_cached_tokens"))
            .sum()
    };

    let one = computed(1);
    let twenty = computed(20);
    assert!(one > 2000, "{one} and {twenty} tokens");
    assert!(twenty < 2 * one, "{one} and {twenty} tokens");
}

#[test]
fn a_second_model_judges_while_the_first_writes() {
    let both = Server::tiny(
        "llama",
        &["--judge-model", tiny("mistral").to_str().unwrap()],
    );
    let answer = |server: &Server| without_route(&server.decide(three_questions())["answers"]["m"]);
    let llama = Server::tiny("llama", &[]);
    let mistral = Server::tiny("mistral", &[]);
    assert_eq!(answer(&both), answer(&mistral));
    assert_ne!(answer(&both), answer(&llama));

    let chat = json!({
        "model": "auto",
        "messages": [{"role": "user", "content": "Hi"}],
        "temperature": 0,
        "max_tokens": 9,
    });
    assert_eq!(
        both.chat(chat.clone())["choices"],
        llama.chat(chat)["choices"]
    );
}

#[test]
fn a_body_may_be_compressed_but_no_larger_for_it() {
    let server = Server::tiny("llama", &[]);
    let gzip = |plain: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    };

    let zstd = |plain: &[u8]| zstd::encode_all(plain, 1).unwrap();
    let send =
        |encoding, body| server.post_with(SYSTEM_ONE, &[("content-encoding", encoding)], body);
    let plain = one_question("It failed.").to_string().into_bytes();
    let huge = vec![b' '; (32 << 20) + 1];
    let answer = |(_, reply): (u16, Value)| reply["answers"]["q"]["confidence"].as_f64().unwrap();
    let expected = answer(send("", plain.clone()));
    assert_eq!(answer(send("gzip", gzip(&plain))), expected);
    assert_eq!(answer(send("zstd", zstd(&plain))), expected);

    let cases = [
        (send("zstd", zstd(&huge)), 413, "over 32 MiB"),
        (
            send("zstd", zstd(&plain)[..40].to_vec()),
            400,
            "not valid zstd",
        ),
        (send("gzip", plain.clone()), 400, "not valid gzip"),
        (send("br", plain), 415, "gzip or zstd"),
    ];
    for ((status, body), expected, cause) in cases {
        assert_eq!(status, expected, "{body}");
        assert_contains(body["detail"]["message"].as_str().unwrap(), cause);
    }
}

#[test]
fn a_bad_request_has_its_protocols_shape() {
    let server = Server::tiny("llama", &["--context", "256"]);
    let asking = |question: Value| json!({"questions": {"q": question}});
    let choice_of = |count| {
        let criteria: Value = (0..count).map(|n| (format!("o{n}"), ())).collect();
        asking(json!({"type": "choice", "criteria": criteria}))
    };

    let send = |fields| server.post(SYSTEM_ONE, merged(one_question("x"), fields));
    let cases = [
        (json!({"state": null}), json!(["body", "state"]), "missing"),
        (json!({"state": 3}), json!(["body", "state"]), "value_error"),
        (
            json!({"questions": {}}),
            json!(["body", "questions"]),
            "value_error",
        ),
        (
            asking(json!({"type": "essay"})),
            json!(["body", "questions", "q", "type"]),
            "value_error",
        ),
        (
            asking(json!({"type": "noul"})),
            json!(["body", "questions", "q"]),
            "value_error",
        ),
        (
            asking(json!({"type": "noul", "criteria": {"yes": "a"}})),
            json!(["body", "questions", "q", "criteria", "yes"]),
            "value_error",
        ),
        (
            asking(json!({"type": "score", "reflexd": {}})),
            json!(["body", "questions", "q", "reflexd"]),
            "value_error",
        ),
        (
            choice_of(0),
            json!(["body", "questions", "q", "criteria"]),
            "value_error",
        ),
        (
            choice_of(256),
            json!(["body", "questions", "q", "criteria"]),
            "value_error",
        ),
        (
            asking(json!({"type": "score", "criteria": ["a", 1]})),
            json!(["body", "questions", "q", "criteria", 1]),
            "value_error",
        ),
        (
            json!({"reflexd": {"polcy": "local"}}),
            json!(["body", "reflexd", "polcy"]),
            "value_error",
        ),
        (
            json!({"reflexd": {"threshold": 2}}),
            json!(["body", "reflexd", "threshold"]),
            "value_error",
        ),
    ];
    for (fields, location, kind) in cases {
        let (status, body) = send(fields);
        assert_eq!(status, 422);
        assert_eq!(body["detail"][0]["loc"], location);
        assert_eq!(body["detail"][0]["type"], kind);
    }

    let cases = [
        (
            json!({"state": "~".repeat(300)}),
            "max_tokens_exceeded",
            "shorten `state`",
        ),
        (
            json!({"assets": {"a": "b"}}),
            "api_usage_error",
            "no images",
        ),
        (
            asking(json!({"type": "box"})),
            "api_usage_error",
            "no images",
        ),
        (choice_of(255), "api_usage_error", "can label 27"),
    ];
    for (fields, kind, cause) in cases {
        let (status, body) = send(fields);
        assert_eq!(status, 400);
        assert_eq!(body["detail"]["error_type"], kind);
        assert_contains(body["detail"]["message"].as_str().unwrap(), cause);
    }

    let twice = json!([
        {"type": "choice", "instructions": "Which?", "choices": [{"value": "a"}, {"value": "a"}]},
    ]);
    let (status, body) = server.post("/v1/decisions", json!({"input": "x", "questions": twice}));
    assert_eq!(status, 400);
    assert_eq!(body["error"]["param"], "questions[0].choices[1].value");

    let (_, reply) = send(choice_of(1));
    assert_eq!(reply["answers"]["q"]["confidence"], 1.0);
}
