//! The judge alone, through `/v1/systemone` and `/v1/decisions`.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

use crate::support::{Server, Setup, one_question, tiny, with};

const SYSTEM_ONE: &str = "/v1/systemone";

fn three_questions() -> Value {
    json!({"state": {"exit": 1}, "questions": {
        "z": {"type": "noul", "instructions": "Is it done?"},
        "m": {"type": "choice", "instructions": "What now?", "criteria": {"stop": "Give up", "ask": null, "retry": null}},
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
    with(answer.clone(), json!({"reflexd": null}))
}

#[test]
fn answers_keep_the_requests_order_and_say_who_gave_them() {
    let reply = Server::tiny("llama", &[]).decide(three_questions());
    let answers = &reply["answers"];
    assert_eq!(
        [keys(answers), keys(&answers["m"]["probabilities"])],
        [["z", "m", "a"], ["stop", "ask", "retry"]]
    );
    let each = answers["m"]["probabilities"]
        .as_object()
        .unwrap()
        .values()
        .map(|p| p.as_f64().unwrap());
    assert!((each.clone().sum::<f64>() - 1.0).abs() < 1e-9);
    let (top, route) = (each.fold(0.0, f64::max), &answers["m"]["reflexd"]);
    assert_eq!(
        [
            &answers["m"]["probabilities"][answers["m"]["choice"].as_str().unwrap()],
            &route["probability"]
        ],
        [top; 2]
    );
    assert_eq!([&route["tier"], &route["reason"]], ["local", "no_upstream"]);
    assert_eq!(
        [
            &route["cost_usd"],
            &route["degraded"],
            &reply["usage"]["output_tokens"]
        ],
        [&json!(0.0), &json!(false), &json!(0)]
    );
}

#[test]
fn an_answer_is_the_same_alone_or_among_others_and_in_either_protocol() {
    let all = with(
        three_questions(),
        json!({"state": "The Work is done. ".repeat(40)}),
    );
    let (together, server) = (
        Server::tiny("qwen3", &[]).decide(all.clone()),
        Server::tiny("qwen3", &[]),
    );
    for (id, question) in all["questions"].as_object().unwrap().iter().rev() {
        let alone = server.decide(with(all.clone(), json!({"questions": {id: question}})));
        assert_eq!(
            without_route(&alone["answers"][id]),
            without_route(&together["answers"][id])
        );
    }
    let choices =
        json!([{"value": "stop", "description": "Give up"}, {"value": "ask"}, {"value": "retry"}]);
    let questions = json!([
        {"type": "predicate", "instructions": "Is it done?"},
        {"type": "choice", "instructions": "What now?", "choices": choices},
        {"type": "score", "instructions": "How bad?", "levels": [{"label": "fine"}, {"label": "bad"}, {"label": "worse"}]},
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
            let body = json!({"state": "It failed.", "questions": {"q": {"type": "choice", "criteria": criteria}}});
            server.decide(body)["answers"]["q"]["probabilities"].clone()
        };
        let options = names.iter().map(|&name| (name.to_owned(), Value::Null));
        let (forwards, backwards) = (ask(options.clone().collect()), ask(options.rev().collect()));
        assert_ne!(forwards[names[0]], forwards[names[1]]);
        for name in names {
            assert!(
                (forwards[name].as_f64().unwrap() - backwards[name].as_f64().unwrap()).abs()
                    < 1e-12
            );
        }
    }
}

#[test]
fn twenty_questions_compute_their_state_once() {
    let computed = |count: usize| {
        let (setup, noul) = (
            Setup::new(""),
            |n| json!({"type": "noul", "instructions": format!("{n}: is it so?")}),
        );
        let questions: Value = (0..count).map(|n| (n.to_string(), noul(n))).collect();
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
    let (one, twenty): (u64, u64) = (computed(1), computed(20));
    assert!(one > 2000 && twenty < 2 * one, "{one} and {twenty} tokens");
}

#[test]
fn a_second_model_judges_while_the_first_writes() {
    let both = Server::tiny(
        "llama",
        &["--judge-model", tiny("mistral").to_str().unwrap()],
    );
    let answer = |server: &Server| without_route(&server.decide(three_questions())["answers"]["m"]);
    let (llama, mistral) = (Server::tiny("llama", &[]), Server::tiny("mistral", &[]));
    assert!(answer(&both) == answer(&mistral) && answer(&both) != answer(&llama));
    let chat = json!({"model": "auto", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 9});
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
    let (plain, huge) = (
        one_question("It failed.").to_string().into_bytes(),
        vec![b' '; (32 << 20) + 1],
    );
    let answer = |(_, reply): (u16, Value)| reply["answers"]["q"]["confidence"].as_f64().unwrap();
    assert_eq!(
        [send("gzip", gzip(&plain)), send("zstd", zstd(&plain))].map(answer),
        [answer(send("", plain.clone())); 2]
    );
    for ((status, body), expected, cause) in [
        (send("zstd", zstd(&huge)), 413, "over 32 MiB"),
        (
            send("zstd", zstd(&plain)[..40].to_vec()),
            400,
            "not valid zstd",
        ),
        (send("gzip", plain.clone()), 400, "not valid gzip"),
        (send("br", plain), 415, "gzip or zstd"),
    ] {
        assert!(
            status == expected && body["detail"]["message"].as_str().unwrap().contains(cause),
            "{body}"
        );
    }
}

#[test]
fn a_bad_request_has_its_protocols_shape() {
    let server = Server::tiny("llama", &["--context", "256"]);
    let asking = |question: Value| json!({"questions": {"q": question}});
    let choice_of = |count| {
        asking(
            json!({"type": "choice", "criteria": (0..count).map(|n| (format!("o{n}"), ())).collect::<Value>()}),
        )
    };
    let send = |fields| server.post(SYSTEM_ONE, with(one_question("x"), fields));
    for (fields, location, kind) in [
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
    ] {
        let (status, body) = send(fields);
        assert_eq!(
            (
                status,
                &body["detail"][0]["loc"],
                &body["detail"][0]["type"]
            ),
            (422, &location, &json!(kind))
        );
    }
    for (fields, kind, cause) in [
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
    ] {
        let (status, body) = send(fields);
        assert_eq!((status, &body["detail"]["error_type"]), (400, &json!(kind)));
        assert!(
            body["detail"]["message"].as_str().unwrap().contains(cause),
            "{body}"
        );
    }
    let twice = json!([{"type": "choice", "instructions": "Which?", "choices": [{"value": "a"}, {"value": "a"}]}]);
    let (status, body) = server.post("/v1/decisions", json!({"input": "x", "questions": twice}));
    assert_eq!(
        (status, &body["error"]["param"]),
        (400, &json!("questions[0].choices[1].value"))
    );
    assert_eq!(send(choice_of(1)).1["answers"]["q"]["confidence"], 1.0);
}
