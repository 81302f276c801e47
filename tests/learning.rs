//! Heads, certificates and audits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::learning::{
    MOST_DECISIONS, ask, ask_until, assert_kept, head, is_learned, setup, teacher,
};
use crate::support::{
    CALL_USD, MockResponse, Setup, Upstream, easy_case, eventually, merged, one_question, tiny,
};

#[test]
fn a_question_is_learned_outlives_a_kill_stays_with_its_key_and_is_withdrawn_when_it_drifts() {
    let is_contrary = Arc::new(AtomicBool::new(false));
    let upstream = teacher(Arc::clone(&is_contrary));
    let setup = setup(&upstream, "");
    let server = setup.start(&[]);
    ask_until(&server, is_learned);
    drop(server);

    let server = setup.start(&[]);
    for n in 0..40 {
        assert_kept(&ask(&server, n), n);
    }

    let mut reversed = one_question(&easy_case(1).0);
    reversed["questions"]["q"]["criteria"] = json!({"stop": null, "retry": null});
    assert_kept(&server.decide(reversed)["answers"]["q"], 1);

    // Another key can neither use the head, nor teach it, nor change it.
    let stranger = |path: &str, body: Value| {
        let headers = [("authorization", "Bearer other")];
        server.post_with(path, &headers, body.to_string().into())
    };

    let (_, reply) = stranger("/v1/systemone", one_question("stop"));
    assert_eq!(reply["answers"]["q"]["reflexd"]["certified"], false);
    let feedback = json!({"id": ask(&server, 0)["reflexd"]["id"], "outcome": "stop"});
    assert_eq!(stranger("/v1/feedback", feedback).0, 404);

    let pin = format!("/v1/heads/{}/pin", head(&server)["id"].as_str().unwrap());
    assert_eq!(stranger(&pin, json!({})).0, 404);

    is_contrary.store(true, Ordering::Relaxed);
    let withdrawn = (0..500)
        .map(|n| ask(&server, n)["reflexd"].take())
        .find(|route| route["certified"] == false)
        .unwrap();
    assert_eq!(withdrawn["reason"], "unproven");
    assert_eq!(withdrawn["tier"], "frontier");

    ask_until(&server, |head| head["withdrawals"] == 1 && is_learned(head));
    assert_eq!(easy_case(0).1, "stop");
    assert_eq!(ask(&server, 0)["choice"], "retry");
}

#[test]
fn a_head_can_be_rolled_back_pinned_and_forgotten() {
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "").start(&[]);
    ask_until(&server, is_learned);
    let path = format!("/v1/heads/{}", head(&server)["id"].as_str().unwrap());
    let change = |verb: &str, body: Value| server.post(&format!("{path}/{verb}"), body);
    let (_, pinned) = change("pin", json!({}));
    let learned = pinned["version"].as_u64().unwrap();
    let (_, rolled_back) = change("rollback", json!({}));
    assert_eq!(rolled_back["version"], json!(learned - 1));
    assert_eq!(rolled_back["pinned"], true);

    // Version 0 is the judge alone, so every answer reads it.
    change("pin", json!({"version": 0}));
    for n in 0..300 {
        assert!(ask(&server, n)["reflexd"]["label_mass"].is_number());
    }
    assert_eq!(head(&server)["version"], 0);
    assert_eq!(change("rollback", json!({})).0, 409);
    assert_eq!(change("pin", json!({"version": 99})).0, 404);
    assert_eq!(change("pin", json!({"verison": 1})).0, 400);

    change("pin", json!({"version": learned}));
    eventually("it is certified again", || is_learned(&head(&server)));
    assert_eq!(change("unpin", json!({})).1["pinned"], false);

    assert_eq!(server.delete(&path).0, 200);
    assert_eq!(server.delete(&path).0, 404);
    assert_eq!(ask(&server, 0)["reflexd"]["certified"], false);
}

#[test]
fn without_evidence_quality_keeps_nothing_and_fast_is_audited_at_a_cost() {
    let upstream = teacher(Arc::default());
    let setup = setup(&upstream, "");
    let server = setup.start(&[]);
    let route = |n, options| {
        let (state, _) = easy_case(n);
        let body = merged(one_question(&state), json!({"reflexd": options}));
        server.decide(body)["answers"]["q"]["reflexd"].take()
    };

    // By the third of these the question has recurred, so it needs a certificate.
    let cases = [
        (json!({"policy": "quality"}), "unproven", json!(null)),
        (json!({"policy": "balanced"}), "doubtful", json!(0.9)),
        (json!({"max_loss": 0.3}), "unproven", json!(null)),
    ];
    for (options, reason, threshold) in cases {
        let route = route(0, options);
        assert_eq!(route["reason"], reason, "{route}");
        assert_eq!(route["threshold"], threshold, "{route}");
        assert_eq!(route["certified"], false, "{route}");
    }

    let is_audit = |entry: &Value| entry["reason"] == "audit";
    eventually("a kept answer is audited", || {
        for n in 0..50 {
            route(n, json!({"policy": "fast"}));
        }
        setup.export("--jsonl").iter().any(is_audit)
    });

    let entries = setup.export("--jsonl");
    let audit = entries.iter().find(|entry| is_audit(entry)).unwrap();
    let audited = entries
        .iter()
        .find(|entry| entry["id"] == audit["id"] && !is_audit(entry))
        .unwrap();
    assert_eq!(audit["cost_usd"], json!(CALL_USD));
    assert_eq!(audited["tier"], "local");
    assert_eq!(audited["cost_usd"], json!(0.0));
}

#[test]
fn an_upstream_that_may_not_be_learned_from_leaves_no_label_and_gets_no_audit() {
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "learn = false").start(&["--policy", "quality"]);
    for n in 0..300 {
        assert_eq!(ask(&server, n)["reflexd"]["threshold"], 0.99);
    }

    assert_eq!(head(&server)["sample"], 0);
    assert_eq!(head(&server)["versions"], json!([]));
    assert_eq!(upstream.requests().len(), 300);
}

#[test]
fn feedback_alone_teaches_a_head() {
    let server = Setup::new(&format!("encoder_model = {:?}", tiny("bert"))).start(&[]);
    let tell = |n: usize, outcome: Value| {
        let id = ask(&server, n)["reflexd"]["id"].take();
        server.post("/v1/feedback", json!({"id": id, "outcome": outcome}))
    };

    for n in 0..MOST_DECISIONS {
        let (status, body) = tell(n, easy_case(n).1.into());
        assert_eq!(status, 200, "{body}");
        if head(&server)["skips_judge"] == true {
            break;
        }
    }
    assert_eq!(head(&server)["skips_judge"], true);

    for n in 0..20 {
        assert_eq!(ask(&server, n)["choice"], easy_case(n).1);
    }

    let cases = [
        (json!("panic"), "none of that decision's options"),
        (json!([1]), "must be true or false"),
    ];
    for (outcome, cause) in cases {
        let (status, body) = tell(0, outcome);
        assert_eq!(status, 400, "{body}");
        assert_contains(body["error"]["message"].as_str().unwrap(), cause);
    }

    let (status, _) = server.post("/v1/feedback", json!({"id": "", "outcome": true}));
    assert_eq!(status, 404);
}

#[test]
fn choices_whose_options_vary_share_a_threshold_and_get_no_head() {
    let upstream = Upstream::healthy();
    let server = setup(&upstream, "").start(&["--policy", "fast"]);
    let is_certified = |n: usize| {
        let question = json!({
            "type": "choice",
            "instructions": "Which tool?",
            "criteria": {format!("a{n}"): null, "b": null},
        });
        let reply = server.decide(json!({"state": "x", "questions": {"q": question}}));
        reply["answers"]["q"]["reflexd"]["certified"] == true
    };

    assert!((0..MOST_DECISIONS).any(is_certified));
    let heads = server.get_ok("/v1/heads")["data"].take();
    assert_eq!(heads[0]["type"], "pooled_choice");
    assert_eq!(heads[0]["versions"], json!([]));
    assert_eq!(heads[1], Value::Null);
}

#[test]
fn drafts_are_certified_by_what_the_upstream_does_and_feedback_moves_their_threshold() {
    let call = json!({"index": 0, "function": {"name": "go", "arguments": "{ }"}});
    let same_call = json!({
        "choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}],
    });
    let upstream = Upstream::always(MockResponse::Events(vec![same_call]));
    let server = setup(&upstream, "").start(&["--policy", "fast", "--sticky-turns", "0"]);
    let turn = |n: usize| {
        let parameters = json!({"type": "object", "additionalProperties": false});
        let mut reply = server.chat(json!({
            "model": "auto",
            "messages": [{"role": "user", "content": n.to_string()}],
            "tools": [{"type": "function", "function": {"name": "go", "parameters": parameters}}],
            "tool_choice": "required",
            "parallel_tool_calls": false,
            "temperature": 0,
        }));
        reply["reflexd"].take()
    };

    let complain = |route: &Value| {
        let feedback = json!({"id": route["id"], "outcome": false});
        let (status, _) = server.post("/v1/feedback", feedback);
        status
    };

    assert_eq!(
        complain(&turn(0)),
        404,
        "the client saw the upstream's reply, not the draft"
    );

    let kept = (1..500)
        .map(turn)
        .find(|route| route["tier"] == "local")
        .unwrap();
    assert_eq!(kept["certified"], true);
    assert_eq!(kept["threshold"], json!(0.0));
    assert_eq!(head(&server)["type"], "chat");

    for n in 500..700 {
        let route = turn(n);
        if route["tier"] == "local" {
            assert_eq!(complain(&route), 200);
        }
        if route["threshold"].as_f64() > Some(0.0) {
            assert_eq!(head(&server)["withdrawals"], 0, "{route}");
            return;
        }
    }
    panic!("the complaints never raised the threshold");
}

#[test]
fn states_that_are_too_long_for_the_judge_are_learned_too() {
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "").start(&["--context", "32"]);
    assert_eq!(ask(&server, 0)["reflexd"]["reason"], "too_long");
    ask_until(&server, is_learned);
    assert_kept(&ask(&server, 1), 1);
}

#[test]
fn feedback_alone_certifies_nothing_while_the_teacher_is_down() {
    let upstream = Upstream::always(MockResponse::error(401, ""));
    let server = setup(&upstream, "").start(&["--policy", "fast", "--on-failure", "degrade"]);
    for n in 0..150 {
        let answer = ask(&server, n);
        let feedback = json!({"id": answer["reflexd"]["id"], "outcome": answer["choice"]});
        server.post_ok("/v1/feedback", feedback);
    }
    assert_eq!(head(&server)["sample"], 0);
}
