//! Heads, certificates and audits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use crate::support::learning::{
    MOST_DECISIONS, ask, ask_until, assert_kept, head, is_learned, setup, teacher,
};
use crate::support::{
    CALL_USD, Says, Setup, Upstream, easy_case, eventually, one_question, tiny, with,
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
    (0..40).for_each(|n| assert_kept(&ask(&server, n), n));
    let reversed = json!({"q": {"type": "choice", "instructions": "What now?", "criteria": {"stop": null, "retry": null}}});
    assert_kept(
        &server.decide(with(
            one_question(&easy_case(1).0),
            json!({"questions": reversed}),
        ))["answers"]["q"],
        1,
    );
    let stranger = |path, body: Value| {
        server.post_with(
            path,
            &[("authorization", "Bearer other")],
            body.to_string().into(),
        )
    };
    assert_eq!(
        stranger("/v1/systemone", one_question("stop")).1["answers"]["q"]["reflexd"]["certified"],
        false
    );
    assert_eq!(
        stranger(
            "/v1/feedback",
            json!({"id": ask(&server, 0)["reflexd"]["id"], "outcome": "stop"})
        )
        .0,
        404
    );
    assert_eq!(
        stranger(
            &format!("/v1/heads/{}/pin", head(&server)["id"].as_str().unwrap()),
            json!({})
        )
        .0,
        404
    );

    is_contrary.store(true, Ordering::Relaxed);
    let withdrawn = (0..500)
        .map(|n| ask(&server, n)["reflexd"].take())
        .find(|route| route["certified"] == false)
        .unwrap();
    assert_eq!(
        [&withdrawn["reason"], &withdrawn["tier"]],
        ["unproven", "frontier"]
    );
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
    let learned = change("pin", json!({})).1["version"].as_u64().unwrap();
    let rolled_back = change("rollback", json!({})).1;
    assert_eq!(
        json!([rolled_back["version"], rolled_back["pinned"]]),
        json!([learned - 1, true])
    );

    change("pin", json!({"version": 0}));
    assert!(
        (0..300).all(|n| ask(&server, n)["reflexd"]["label_mass"].is_number())
            && head(&server)["version"] == 0
    );
    assert_eq!(
        [
            change("rollback", json!({})).0,
            change("pin", json!({"version": 99})).0
        ],
        [409, 404]
    );
    assert_eq!(change("pin", json!({"verison": 1})).0, 400);
    change("pin", json!({"version": learned}));
    eventually("it is certified again", || is_learned(&head(&server)));
    assert_eq!(change("unpin", json!({})).1["pinned"], false);

    assert_eq!([server.delete(&path).0, server.delete(&path).0], [200, 404]);
    assert_eq!(ask(&server, 0)["reflexd"]["certified"], false);
}

#[test]
fn without_evidence_quality_keeps_nothing_and_fast_is_audited_at_a_cost() {
    let upstream = teacher(Arc::default());
    let setup = setup(&upstream, "");
    let server = setup.start(&[]);
    let route = |n, wishes| {
        server.decide(with(
            one_question(&easy_case(n).0),
            json!({"reflexd": wishes}),
        ))["answers"]["q"]["reflexd"]
            .take()
    };
    let terms = |wishes| {
        Some(route(0, wishes))
            .map(|route| json!([route["reason"], route["threshold"], route["certified"]]))
    };
    assert_eq!(
        terms(json!({"policy": "quality"})),
        Some(json!(["unproven", null, false]))
    );
    assert_eq!(
        terms(json!({"policy": "balanced"})),
        Some(json!(["doubtful", 0.9, false]))
    );
    assert_eq!(
        terms(json!({"max_loss": 0.3})),
        Some(json!(["unproven", null, false])),
        "it has recurred"
    );

    let is_audit = |entry: &&Value| entry["reason"] == "audit";
    eventually("a kept answer is audited", || {
        (0..50).for_each(|n| _ = route(n, json!({"policy": "fast"})));
        setup.export("--jsonl").iter().any(|entry| is_audit(&entry))
    });
    let entries = setup.export("--jsonl");
    let audit = entries.iter().find(is_audit).unwrap();
    let audited = entries
        .iter()
        .find(|entry| entry["id"] == audit["id"] && !is_audit(entry))
        .unwrap();
    assert_eq!(
        json!([audit["cost_usd"], audited["tier"], audited["cost_usd"]]),
        json!([CALL_USD, "local", 0.0])
    );
}

#[test]
fn an_upstream_that_may_not_be_learned_from_leaves_no_label_and_gets_no_audit() {
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "learn = false").start(&["--policy", "quality"]);
    assert!((0..300).all(|n| ask(&server, n)["reflexd"]["threshold"] == 0.99));
    assert_eq!(
        json!([
            head(&server)["sample"],
            head(&server)["versions"],
            upstream.heard().len()
        ]),
        json!([0, [], 300])
    );
}

#[test]
fn feedback_alone_teaches_a_head() {
    let server = Setup::new(&format!("encoder_model = {:?}", tiny("bert"))).start(&[]);
    let tell = |n: usize, outcome: Value| {
        server.post(
            "/v1/feedback",
            json!({"id": ask(&server, n)["reflexd"]["id"], "outcome": outcome}),
        )
    };
    for n in 0..MOST_DECISIONS {
        let (status, body) = tell(n, easy_case(n).1.into());
        assert_eq!(status, 200, "{body}");
        if head(&server)["skips_judge"] == true {
            break;
        }
    }
    assert_eq!(head(&server)["skips_judge"], true);
    assert!((0..20).all(|n| ask(&server, n)["choice"] == easy_case(n).1));
    for (outcome, cause) in [
        (json!("panic"), "none of that decision's options"),
        (json!([1]), "must be true or false"),
    ] {
        let (status, body) = tell(0, outcome);
        assert!(
            status == 400 && body["error"]["message"].as_str().unwrap().contains(cause),
            "{body}"
        );
    }
    assert_eq!(
        server
            .post("/v1/feedback", json!({"id": "", "outcome": true}))
            .0,
        404
    );
}

#[test]
fn choices_whose_options_vary_share_a_threshold_and_get_no_head() {
    let upstream = Upstream::proper();
    let server = setup(&upstream, "").start(&["--policy", "fast"]);
    let is_certified = |n: usize| {
        let question = json!({"type": "choice", "instructions": "Which tool?", "criteria": {format!("a{n}"): null, "b": null}});
        server.decide(json!({"state": "x", "questions": {"q": question}}))["answers"]["q"]["reflexd"]
            ["certified"]
            == true
    };
    assert!((0..MOST_DECISIONS).any(is_certified));
    let heads = server.get("/v1/heads").1["data"].take();
    assert_eq!(
        json!([heads[0]["type"], heads[0]["versions"], heads[1]]),
        json!(["pooled_choice", [], null])
    );
}

#[test]
fn drafts_are_certified_by_what_the_upstream_does_and_feedback_moves_their_threshold() {
    let call = json!({"index": 0, "function": {"name": "go", "arguments": "{ }"}});
    let same_call =
        json!({"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]});
    let server = setup(&Upstream::always(Says::Events(vec![same_call])), "").start(&[
        "--policy",
        "fast",
        "--sticky-turns",
        "0",
    ]);
    let turn = |n: usize| {
        let tool = json!({"type": "function", "function": {"name": "go", "parameters": {"type": "object", "additionalProperties": false}}});
        let messages = json!([{"role": "user", "content": n.to_string()}]);
        let options =
            json!({"tool_choice": "required", "parallel_tool_calls": false, "temperature": 0});
        server.chat(with(
            json!({"model": "auto", "messages": messages, "tools": [tool]}),
            options,
        ))["reflexd"]
            .take()
    };
    let complain = |route: &Value| {
        server
            .post("/v1/feedback", json!({"id": route["id"], "outcome": false}))
            .0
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
    assert_eq!(
        json!([kept["certified"], kept["threshold"], head(&server)["type"]]),
        json!([true, 0.0, "chat"])
    );

    let complained_of = |n| {
        Some(turn(n))
            .inspect(|route| assert!(route["tier"] != "local" || complain(route) == 200))
            .unwrap()
    };
    let moved = (500..700)
        .map(complained_of)
        .find(|route| route["threshold"].as_f64() > Some(0.0))
        .unwrap();
    assert_eq!(head(&server)["withdrawals"], 0, "{moved}");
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
    let server = setup(&Upstream::always(Says::error(401, "")), "").start(&[
        "--policy",
        "fast",
        "--on-failure",
        "degrade",
    ]);
    for n in 0..150 {
        let answer = ask(&server, n);
        assert_eq!(
            server
                .post(
                    "/v1/feedback",
                    json!({"id": answer["reflexd"]["id"], "outcome": answer["choice"]})
                )
                .0,
            200
        );
    }
    assert_eq!(head(&server)["sample"], 0);
}
