//! What a certificate covers: which answers, which states, which models and which wordings.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::learning::{
    MOST_DECISIONS, ask, ask_until, assert_kept, head, is_learned, setup, teacher,
};
use crate::support::{Server, copy_of, easy_case, eventually, one_question, with};

fn answer(server: &Server, body: Value) -> Value {
    server.decide(body)["answers"]["q"].take()
}

#[test]
fn a_rare_answer_is_never_lost_and_the_rest_stays_once_it_is_certified() {
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "").start(&[]);
    let (rare, common) = (|n: usize| 2 * n, |n: usize| 2 * n + 1);
    for n in 0..800 {
        assert_eq!(
            ask(&server, common(n))["reflexd"]["tier"],
            "frontier",
            "no one can tell what a `stop` looks like"
        );
    }
    assert!(
        head(&server)["sample_by_answer"][0].as_u64() > Some(500)
            && head(&server)["sample_by_answer"][1] == 0
    );
    let is_kept_in_round = |round: usize| {
        assert_eq!(ask(&server, rare(round))["choice"], "stop");
        (0..9).any(|n| ask(&server, common(9 * round + n))["reflexd"]["tier"] == "local")
    };
    assert!(
        (0..MOST_DECISIONS / 10).any(is_kept_in_round),
        "{}",
        head(&server)
    );
}

#[test]
fn a_state_unlike_the_others_goes_up_also_after_a_restart() {
    let upstream = teacher(Arc::default());
    let setup = setup(&upstream, "");
    let mut server = setup.start(&[]);
    ask_until(&server, is_learned);
    assert_eq!(server.terminate(), Some(0));
    let server = setup.start(&[]);
    assert_kept(&ask(&server, 1), 1);
    for state in [
        "rm -rf /".to_owned(),
        "stop or retry? It is hard to say.".to_owned(),
        "retry. ".repeat(100),
    ] {
        let route = answer(&server, one_question(&state))["reflexd"].take();
        assert_eq!(
            [&route["reason"], &route["tier"]],
            ["unfamiliar", "frontier"],
            "{state}"
        );
    }
}

#[test]
fn an_odd_state_that_the_head_gets_wrong_does_not_become_familiar_by_coming_again() {
    // The teacher calls it `retry`, and a head that has seen only the usual states calls it `stop`.
    const ODD: &str = "a stop stop stop";
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "").start(&[]);
    ask_until(&server, is_learned);
    for n in 0..600 {
        ask(&server, n);
        if n % 3 == 0 {
            let answer = answer(&server, one_question(ODD));
            assert_eq!(answer["choice"], "retry", "{answer}");
        }
    }
}

#[test]
fn a_server_that_cannot_learn_keeps_nothing_on_trust() {
    let upstream = teacher(Arc::default());
    let setup = setup(&upstream, "");
    let (_learning, second) = (setup.start(&[]), setup.start(&[]));
    assert_eq!(ask(&second, 0)["reflexd"]["reason"], "unproven");
    let trusting = with(one_question("x"), json!({"reflexd": {"threshold": 0}}));
    assert_eq!(answer(&second, trusting)["reflexd"]["tier"], "local");
}

/// Twice gives the first weights back.
fn change_a_weight(folder: &Path) {
    let path = folder.join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let lowest_of_a_number = bytes.len() - 4;
    bytes[lowest_of_a_number] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_head_belongs_to_the_content_of_its_models_and_not_to_their_names() {
    let upstream = teacher(Arc::default());
    let setup = setup(&upstream, "");
    let start = |judge: &Path, encoder: &Path| {
        setup.start(&[
            "--judge-model",
            judge.to_str().unwrap(),
            "--encoder-model",
            encoder.to_str().unwrap(),
        ])
    };
    let (judge, encoder) = (copy_of("llama"), copy_of("bert"));
    let mut server = start(judge.path(), encoder.path());
    ask_until(&server, is_learned);
    let learned = head(&server)["id"].take();
    assert!(learned.is_string());
    assert_eq!(server.terminate(), Some(0));

    for swapped in [&judge, &encoder] {
        change_a_weight(swapped.path());
        let server = start(judge.path(), encoder.path());
        assert!((0..20).all(|n| ask(&server, n)["reflexd"]["reason"] == "unproven"));
        assert_eq!(
            [&head(&server)["id"], &head(&server)["stale"]],
            [&learned, &json!(true)]
        );
        assert!(
            server
                .log
                .contains("not known to be for this judge and encoder"),
            "{}",
            server.log
        );
        change_a_weight(swapped.path());
    }
    let (moved_judge, moved_encoder) = (copy_of("llama"), copy_of("bert"));
    assert_kept(&ask(&start(moved_judge.path(), moved_encoder.path()), 0), 0);
}

#[test]
fn white_space_does_not_lose_a_head_and_a_real_change_is_logged() {
    let upstream = teacher(Arc::default());
    let server = setup(&upstream, "").start(&[]);
    ask_until(&server, is_learned);
    let asking = |instructions: &str, criteria: Value| {
        let question =
            json!({"type": "choice", "instructions": instructions, "criteria": criteria});
        answer(
            &server,
            with(
                one_question(&easy_case(0).0),
                json!({"questions": {"q": question}}),
            ),
        )
    };
    for instructions in ["What now? ", "\u{feff}What now?\r\n", "  What\u{a0} now?"] {
        assert_kept(
            &asking(instructions, json!({"retry": " ", "stop": null})),
            0,
        );
    }
    assert_eq!(
        asking("What now?", json!({"retry": null, " stop": null}))["reflexd"]["certified"],
        true
    );

    for _ in 0..3 {
        assert_eq!(
            asking("what now", json!({"retry": null, "stop": null}))["reflexd"]["certified"],
            false
        );
    }
    let resembles = format!("it resembles {}", head(&server)["id"].as_str().unwrap());
    eventually("the log says why", || {
        server.later_log().contains(&resembles)
    });
}
