//! What calls are booked at, and what the ledger says was saved.

use serde_json::{Value, json};

use crate::support::learning::{ask, head, is_learned, setup};
use crate::support::{
    CALL_USD, Says, Server, Setup, Upstream, chunk, easy_case, eventually, one_question, with,
};

const CHAT: &str = "/v1/chat/completions";

fn turn(model: &str, text: &str) -> Value {
    json!({"model": model, "messages": [{"role": "user", "content": text}]})
}

fn saying(text: &str, usage: Value) -> Says {
    Says::json(
        json!({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage}),
    )
}

#[test]
fn a_call_without_prices_has_no_cost_and_each_sum_says_that_it_is_left_out() {
    let upstream = Upstream::proper();
    let unpriced = format!(
        "[[upstreams]]\nname = 'unpriced'\nurl = {:?}\n",
        upstream.url
    );
    let setup = Setup::new(&(upstream.tier("priced", "") + &unpriced));
    let server = setup.start(&[]);
    let decide = |model| {
        server.decide(with(one_question("x"), json!({"model": model})))["answers"]["q"].take()
    };
    let replies = [
        decide("unpriced"),
        server.chat(turn("unpriced", "Hi")),
        decide("priced"),
        decide("local"),
    ];
    let expected = json!([null, null, CALL_USD, 0.0]);
    assert_eq!(
        json!(replies.map(|mut reply| reply["reflexd"]["cost_usd"].take())),
        expected
    );
    assert_eq!(
        setup
            .export("--jsonl")
            .iter()
            .map(|row| row["cost_usd"].clone())
            .collect::<Value>(),
        expected
    );

    let summary = setup.journal(&[]).unwrap();
    assert!(
        summary.contains("Spent: $0.0069, leaving out 2 calls without prices\n"),
        "{summary}"
    );
    assert!(
        summary.contains("estimated: unknown\nSaved: unknown"),
        "{summary}"
    );
    assert_eq!(
        server.get("/dashboard/savings?hours=1").1["balances"][0]["unpriced_calls"],
        2
    );
    assert_eq!(
        server.sample(
            "",
            r#"reflexd_unpriced_calls_total{key="",tier="unpriced"}"#
        ),
        2.0
    );
}

#[test]
fn a_count_of_tokens_that_cannot_be_true_is_not_booked() {
    let (prompt, reply) = ("word ".repeat(800), "word ".repeat(80));
    // About 1,000 tokens at $10 a million, and 100 at $50.
    let fair = 0.015;
    for count in [json!(0), json!(1), json!(1_000_000_000_000_u64)] {
        let says = saying(
            &reply,
            json!({"prompt_tokens": count, "completion_tokens": count}),
        );
        let setup = Setup::new(&Upstream::always(says).tier("frontier", "max_output_tokens = 200"));
        let server = setup.start(&["--daily-budget-usd", "0.2"]);
        let cost = server.chat(turn("frontier", &prompt))["reflexd"]["cost_usd"]
            .as_f64()
            .unwrap();
        assert!((cost / fair - 1.0).abs() < 0.05, "{count}: {cost}");
        let further_calls = (0..50)
            .take_while(|_| server.post(CHAT, turn("frontier", &prompt)).0 == 200)
            .count();
        assert!((5..13).contains(&further_calls), "{count}: {further_calls}");
    }
}

/// Counts as a reasoning model with a tokenizer of its own does: far more than the request's size suggests.
fn costly_teacher() -> Upstream {
    Upstream::start(|heard, _| {
        let usage = json!({"prompt_tokens": 200 + heard.text.len() / 3, "completion_tokens": 150});
        if heard.body["stream"] == true {
            let end = json!({"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage});
            return Says::Events(vec![chunk("Yes."), end]);
        }
        let says_stop = heard.body["messages"][1]["content"]
            .as_str()
            .unwrap()
            .contains(r#""state":"stop"#);
        saying(
            &json!({"q1": if says_stop { "stop" } else { "retry" }}).to_string(),
            usage,
        )
    })
}

fn stated(setup: &Setup, label: &str) -> f64 {
    let summary = setup.journal(&[]).unwrap();
    summary
        .lines()
        .find_map(|line| line.strip_prefix(label)?.strip_prefix(": $"))
        .expect(&summary)
        .parse()
        .unwrap()
}

/// The twin has sent the same traffic straight to the upstream.
#[track_caller]
fn assert_saved_what_the_twin_shows(cascade: &Setup, twin: &Setup) {
    let really_saved = stated(twin, "Spent") - stated(cascade, "Spent");
    let saved = stated(cascade, "Saved");
    assert!(
        really_saved > 0.1 && (saved / really_saved - 1.0).abs() < 0.05,
        "{saved} against {really_saved}"
    );
}

#[test]
fn what_decisions_saved_is_what_a_twin_run_shows() {
    let upstream = costly_teacher();
    let [cascade, twin] = [(); 2].map(|()| setup(&upstream, ""));
    let (mut server, twin_server) = (cascade.start(&[]), twin.start(&[]));
    let mut asked = 0..;
    let mut ask_both = |server: &Server| {
        for n in asked.by_ref().take(100) {
            ask(server, n);
            twin_server.decide(with(
                one_question(&easy_case(n).0),
                json!({"model": "frontier"}),
            ));
        }
    };
    eventually("it is learned", || {
        ask_both(&server);
        is_learned(&head(&server))
    });
    (0..3).for_each(|_| ask_both(&server));
    assert_eq!(server.terminate(), Some(0));
    assert_saved_what_the_twin_shows(&cascade, &twin);
}

#[test]
fn what_turns_saved_is_what_a_twin_run_shows() {
    let upstream = costly_teacher();
    let [cascade, twin] = [(); 2].map(|()| Setup::new(&upstream.tier("frontier", "")));
    let (server, twin_server) = (cascade.start(&[]), twin.start(&[]));
    let format = json!({"type": "json_schema", "json_schema": {"schema": {"const": "Yes."}}});
    for n in 0..40 {
        // The local cache hits on the common start, and the upstream has none.
        let text = format!(
            "{} {}",
            "Answer me this. ".repeat(40),
            "Why? ".repeat(n * 7 % 40)
        );
        let more = json!({"response_format": format, "temperature": 0, "reflexd": {"threshold": usize::from(n % 4 == 0)}});
        let tier = server.chat(with(turn("auto", &text), more.clone()))["reflexd"]["tier"].take();
        assert_eq!(tier, if n % 4 == 0 { "frontier" } else { "local" });
        twin_server.chat(with(turn("frontier", &text), more));
    }
    assert_saved_what_the_twin_shows(&cascade, &twin);
}
