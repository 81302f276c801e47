//! Under the policy shadow every answer is the upstream's, and the other policies are forecast.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::structured;
use crate::support::learning::{ask, ask_until, assert_kept, head, is_learned, setup, teacher};
use crate::support::{
    CALL_USD, MockResponse, Server, Setup, UPSTREAM_TEXT, Upstream, easy_case, eventually, failure,
    merged, one_question, repository,
};

const SHADOW: [&str; 2] = ["--policy", "shadow"];
const CHAT: &str = "/v1/chat/completions";
const DECIDE: &str = "/v1/systemone";

fn plain_turn() -> Value {
    json!({"model": "auto", "max_tokens": 2, "messages": [{"role": "user", "content": "Hello"}]})
}

/// A decision, a turn that is one, and a turn that is not.
fn each_kind() -> [(&'static str, Value); 3] {
    [
        (DECIDE, one_question("x")),
        (CHAT, structured::turn(0)),
        (CHAT, plain_turn()),
    ]
}

fn forecast(server: &Server, question: usize, policy: &str) -> Value {
    let savings = server.get_ok("/dashboard/savings?hours=1");
    let budgets = savings["shadow"][question]["budgets"].as_array().unwrap();
    budgets
        .iter()
        .find(|each| each["policy"] == policy)
        .unwrap()
        .clone()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn the_forecast_is_what_the_real_policy_then_does_with_the_same_head() {
    let upstream = teacher(Arc::default());
    let setup = setup(&upstream, "");
    let mut server = setup.start(&SHADOW);
    ask_until(&server, is_learned);

    let traffic = |server: &Server, count: usize| {
        let is_kept = |&n: &usize| ask(server, n)["reflexd"]["tier"] == "local";
        (0..count).filter(is_kept).count() as f64 / count as f64
    };
    assert_eq!(traffic(&server, 400), 0.0);

    let rows = setup.export("--jsonl");
    assert!(rows.iter().all(|row| row["tier"] == "frontier"));
    assert_eq!(
        upstream.requests().len(),
        rows.len(),
        "an answer took two calls"
    );
    let would_stay = rows.iter().filter(|row| row["reason"] == "shadow").count();
    let mut kept = 0.0;
    for question in server.get_ok("/dashboard/savings?hours=1")["shadow"]
        .as_array()
        .unwrap()
    {
        kept += number(&question["budgets"][1]["all"]["kept"]);
    }
    assert_eq!(kept, would_stay as f64);

    let balanced = forecast(&server, 0, "balanced");
    let all = &balanced["all"];
    assert!((number(&all["spent_usd"]) - number(&all["answers"]) * CALL_USD).abs() < 1e-6);
    let kept_under = |policy| number(&forecast(&server, 0, policy)["all"]["kept"]);
    assert!(kept_under("quality") < kept_under("balanced"));
    assert!(kept_under("balanced") <= kept_under("fast"));
    let expected = number(&balanced["latest"]["kept"]) / number(&balanced["latest"]["answers"]);
    let saving =
        number(&balanced["latest"]["saved_usd"]) / number(&balanced["latest"]["spent_usd"]);

    let id = head(&server)["id"].take();
    let journal = setup.journal(&[]).unwrap();
    let is_its_row = |line: &&str| line.contains(id.as_str().unwrap()) && line.contains("balanced");
    let latest_row = journal.lines().rfind(is_its_row).unwrap();
    assert_contains(latest_row, &format!(" {:.1}% ", 100.0 * expected));
    assert_eq!(server.terminate(), Some(0));

    let server = setup.start(&[]);
    assert_kept(&ask(&server, 0), 0);
    assert_eq!(head(&server)["id"], id);
    let calls = upstream.requests().len();
    let kept = traffic(&server, 400);
    assert!(
        kept > 0.9 && (kept - expected).abs() < 0.03,
        "{kept} for {expected}"
    );

    // Audits are drawn at random, and this is five standard deviations of their share.
    let saved = 1.0 - (upstream.requests().len() - calls) as f64 / 400.0;
    assert!((saved - saving).abs() < 0.14, "{saved} for {saving}");
}

#[test]
fn a_changed_teacher_shows_as_loss_and_withdraws_the_certificate() {
    let is_contrary = Arc::new(AtomicBool::new(false));
    let server = setup(&teacher(Arc::clone(&is_contrary)), "").start(&SHADOW);
    ask_until(&server, is_learned);
    let lost = || {
        let all = forecast(&server, 0, "balanced")["all"].take();
        (number(&all["loss"]) * number(&all["answers"])).round()
    };
    let lost_before = lost();

    is_contrary.store(true, Ordering::Relaxed);
    let mut would_stay = 0.0;
    for n in 0..100 {
        let answer = ask(&server, n);
        assert_ne!(answer["choice"], easy_case(n).1);
        would_stay += f64::from(answer["reflexd"]["reason"] == "shadow");
    }
    assert!(would_stay > 0.0);
    assert_eq!(lost() - lost_before, would_stay);
    assert_eq!(head(&server)["withdrawals"], 1);
}

#[test]
fn the_fields_of_a_turn_are_learned_in_shadow_and_forecast_together() {
    let upstream = structured::teacher();
    let setup = setup(&upstream, "");
    let mut server = setup.start(&SHADOW);
    structured::learn_fields(&server, 2);
    let route = server.post_ok(CHAT, structured::turn(0))["reflexd"].take();
    assert_eq!(route["reason"], "shadow");

    let rows = setup.export("--jsonl");
    assert!(rows.iter().all(|row| row["tier"] == "frontier"));
    let would_stay = rows.iter().filter(|row| row["reason"] == "shadow").count();
    for field in 0..2 {
        assert_eq!(
            forecast(&server, field, "balanced")["all"]["kept"],
            would_stay / 2
        );
    }
    assert_eq!(server.terminate(), Some(0));

    let reply = setup.start(&[]).post_ok(CHAT, structured::turn(0));
    assert_eq!(reply["reflexd"]["tier"], "local");
}

#[test]
fn nothing_that_a_request_asks_for_gets_it_a_local_answer() {
    let upstream = Upstream::start(|request, _| match &request.body["response_format"] {
        format if format["json_schema"]["name"] == "Next" => {
            MockResponse::completion(r#"{"step": "stop", "done": true}"#)
        }
        _ => MockResponse::healthy(request),
    });
    let server =
        setup(&upstream, "learn = false").start(&["--policy", "shadow", "--threshold", "0"]);

    for (path, body) in each_kind() {
        for options in [
            json!({"threshold": 0}),
            json!({"max_loss": 0.5}),
            json!({"policy": "fast"}),
        ] {
            let reply = server.post_ok(path, merged(body.clone(), json!({"reflexd": options})));
            let answer = reply.get("answers").map_or(&reply, |answers| &answers["q"]);
            assert_eq!(answer["reflexd"]["tier"], "frontier", "{reply}");
        }
    }
    let only_option = json!({"q": {"type": "choice", "criteria": {"stop": null}}});
    let reply = server.decide(merged(one_question("x"), json!({"questions": only_option})));
    assert_eq!(reply["answers"]["q"]["reflexd"]["tier"], "frontier");
    let reply = server.post_ok(CHAT, plain_turn());
    assert_eq!(reply["choices"][0]["message"]["content"], UPSTREAM_TEXT);
    eventually("turns are forecast", || {
        let savings = server.get_ok("/dashboard/savings?hours=1");
        savings["shadow"]
            .as_array()
            .unwrap()
            .iter()
            .any(|each| each["head"] == "chat")
    });

    let calls = upstream.requests().len();
    let private = json!({"reflexd": {"policy": "local"}});
    let mut refused =
        Vec::from(each_kind().map(|(path, body)| (path, merged(body, private.clone()))));
    refused.push((DECIDE, merged(one_question("x"), json!({"model": "local"}))));
    refused.push((CHAT, merged(plain_turn(), json!({"model": "gpt-6"}))));
    for (path, body) in refused {
        let (status, error) = server.post(path, &body);
        assert_eq!(status, 403, "{body}");
        assert_contains(
            &error.to_string(),
            "The policy `shadow` gives no local answers",
        );
    }
    server.post_ok(CHAT, merged(plain_turn(), json!({"model": "local"})));
    assert_eq!(upstream.requests().len(), calls);
}

#[test]
fn a_failing_upstream_is_an_error_also_for_one_request_in_shadow() {
    let upstream = Upstream::always(MockResponse::error(500, "Down."));
    let setup = setup(&upstream, "retries = 0");
    let shadowed = setup.start(&["--policy", "shadow", "--on-failure", "degrade"]);
    let degrading = setup.start(&["--on-failure", "degrade", "--threshold", "0"]);
    for (path, body) in each_kind() {
        assert_eq!(shadowed.post(path, &body).0, 502, "{body}");
        assert_eq!(degrading.post(path, &body).0, 200, "{body}");
        let body = merged(body, json!({"reflexd": {"policy": "shadow"}}));
        assert_eq!(degrading.post(path, &body).0, 502, "{body}");
    }
}

#[test]
fn shadow_needs_an_upstream_that_takes_the_request() {
    assert_contains(
        &failure(&mut Setup::new("").command(&SHADOW)),
        "needs --upstream",
    );

    let config = Upstream::healthy().config("jev", "kind = 'systemone'");
    let (status, error) = Setup::new(&config).start(&SHADOW).post(CHAT, plain_turn());
    assert_eq!(status, 403);
    assert_eq!(error["error"]["code"], "policy_is_shadow");
}

#[test]
fn a_ledger_of_format_3_takes_forecasts_and_keeps_its_rows() {
    let setup = setup(&Upstream::healthy(), "");
    let stored = repository().join("tests/formats/ledger-3.sqlite");
    fs::write(
        setup.state_dir().join("ledger.sqlite"),
        fs::read(stored).unwrap(),
    )
    .unwrap();
    let before = setup.export("--jsonl");
    assert!(!setup.journal(&[]).unwrap().contains("shadow"));

    setup.start(&SHADOW).decide(one_question("x"));
    assert_eq!(setup.export("--jsonl")[..before.len()], before);
    assert_contains(
        &setup.journal(&[]).unwrap(),
        "In shadow, each budget would have",
    );
}

#[test]
fn feedback_against_a_kept_answer_is_listed_whether_or_not_it_was_audited() {
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "").start(&[]);
    ask_until(&server, is_learned);

    let mut reported = Vec::new();
    for n in 0..16 {
        let mut answer = ask(&server, n);
        if answer["reflexd"]["tier"] == "local" {
            let other = if answer["choice"] == "stop" {
                "retry"
            } else {
                "stop"
            };
            reported.push((answer["reflexd"]["id"].take(), other));
        }
    }
    assert!(reported.len() > 10);

    for (id, outcome) in reported {
        server.post_ok("/v1/feedback", json!({"id": id, "outcome": outcome}));
        eventually("the decision is listed", || {
            let heads = server.get_ok("/v1/heads?quality=true");
            let listed = heads["data"][0]["quality"]["disagreements"]
                .as_array()
                .unwrap();
            listed
                .iter()
                .any(|each| each["id"] == id && each["corrected"] == true && each["kept"] == true)
        });
    }
}

#[test]
fn the_quality_shows_each_disagreement_until_feedback_corrects_it() {
    // Each decision of a question that is this young is sampled, from its third on.
    let upstream = Upstream::healthy();
    let setup = setup(&upstream, "");
    let mut server = setup.start(&SHADOW);
    let body = |state: &str, model: &str| {
        let question = json!({"type": "noul", "instructions": "Is it done?"});
        json!({"model": model, "state": state, "questions": {"q": question}})
    };
    let states: Vec<String> = (0..22).map(|n| format!("{n} {}", "?".repeat(n))).collect();
    let mut ids = Vec::new();
    for state in &states {
        ids.push(server.decide(body(state, "auto"))["answers"]["q"]["reflexd"]["id"].take());
    }
    let quality =
        |server: &Server| server.get_ok("/v1/heads?quality=true")["data"][0]["quality"].take();
    let uncorrected = quality(&server);

    // The teacher always says no. The judge alone says what the local answers were.
    let judge = Setup::new("").start(&[]);
    let says_yes =
        |state: &String| number(&judge.decide(body(state, "local"))["answers"]["q"]["noul"]) >= 0.5;
    let said_yes: Vec<bool> = states.iter().map(says_yes).collect();
    let agreeing = said_yes[12..].iter().filter(|&&yes| !yes).count();
    assert_eq!(uncorrected["sample"], 10);
    let expected = json!([{"teacher": "no", "count": 10, "agreement": agreeing as f64 / 10.0}]);
    assert_eq!(uncorrected["answers"], expected);
    let listed = uncorrected["disagreements"].as_array().unwrap().iter();
    let differing = (2..22).rev().filter(|&n| said_yes[n]).map(|n| &ids[n]);
    assert!(
        listed.map(|each| &each["id"]).eq(differing),
        "{uncorrected}"
    );

    server.post_ok("/v1/feedback", json!({"id": ids[21], "outcome": true}));
    let corrected = quality(&server);
    let local = if said_yes[21] { "yes" } else { "no" };
    let cell = json!({"teacher": "yes", "local": local, "count": 1});
    assert!(
        corrected["confusion"].as_array().unwrap().contains(&cell),
        "{corrected}"
    );
    assert_eq!(
        corrected["disagreements"][0]["id"] == ids[21],
        !said_yes[21]
    );
    assert_eq!(server.get("/v1/heads?quality=perhaps").0, 400);
    assert_eq!(server.terminate(), Some(0));

    let server = setup.start(&SHADOW);
    assert_eq!(quality(&server)["answers"][0]["teacher"], "#2");
    let id = head(&server)["id"].take();
    assert_eq!(
        server
            .delete(&format!("/v1/heads/{}", id.as_str().unwrap()))
            .0,
        200
    );
    for state in &states[..3] {
        server.decide(body(state, "auto"));
    }
    assert_eq!(quality(&server)["sample"], 1);
}
