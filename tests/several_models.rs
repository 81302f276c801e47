//! `[[models]]`: a request picks a model, and models that do not fit together take turns.

use std::process::Command;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{
    Server, Setup, Upstream, copy_of, emulator, eventually, failure, one_question, random_prompt,
    reflexd, tiny,
};

const TINIES: [(&str, &str); 3] = [
    ("first", "llama"),
    ("second", "qwen3_5"),
    ("third", "gemma4"),
];

fn tables(count: usize, more: &str) -> String {
    let table = |(name, folder): &(&str, &str)| {
        format!(
            "[[models]]\nname = {name:?}\nmodel = {:?}\n{more}\n",
            tiny(folder)
        )
    };
    TINIES[..count].iter().map(table).collect()
}

fn command(setup: &Setup, arguments: &[&str]) -> Command {
    let mut command = reflexd();
    let config = setup.state_dir().join("reflexd.toml");
    command.arg("--config").arg(config).args(arguments);
    command
}

fn start(config: &str, arguments: &[&str]) -> Server {
    let setup = Setup::new(config);
    setup.start_command(&mut command(&setup, arguments))
}

/// A cache that fits this machine once, but not twice. It takes no memory until it is filled.
fn most_of_the_memory() -> String {
    let bytes = reflexd_loader::memory::available().unwrap() / 10 * 7;
    format!("kv_memory = {bytes}")
}

fn body(model: &str, seed: u64, max_tokens: usize) -> Value {
    json!({
        "model": model,
        "prompt": random_prompt(seed, 200),
        "max_tokens": max_tokens,
        "ignore_eos": true,
        "temperature": 0,
        "logprobs": 1,
    })
}

fn loaded(server: &Server) -> Vec<String> {
    let models = server.get_ok("/v1/models");
    let listed = models["data"].as_array().unwrap().iter();
    listed
        .filter(|model| model["loaded"] == true)
        .map(|model| model["id"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn models_that_do_not_fit_together_answer_as_they_do_alone_and_lose_no_request() {
    let alone = [0, 1].map(|model| Server::tiny(TINIES[model].1, &[]));
    let server = start(&tables(2, &most_of_the_memory()), &[]);
    let check = |seed: u64| {
        let model = seed as usize % 2;
        let name = TINIES[model].0;
        let reply = server.complete(body(name, seed, 40));
        assert_eq!(reply["model"], name);
        assert_eq!(
            reply["choices"],
            alone[model].complete(body(name, seed, 40))["choices"]
        );
        name
    };

    for seed in 0..4 {
        let name = check(seed);
        assert_eq!(loaded(&server), [name]);
    }
    thread::scope(|scope| {
        for client in 0..4 {
            scope.spawn(move || {
                for turn in 0..3 {
                    check(11 * client + turn);
                }
            });
        }
    });
    assert_eq!(loaded(&server).len(), 1);
}

#[test]
fn a_prefix_is_still_cached_when_its_model_comes_back() {
    let server = start(&tables(2, &most_of_the_memory()), &["--restore", "always"]);
    let cold = ["first", "second"].map(|name| server.complete(body(name, 1, 4)));
    for (name, cold) in ["first", "second"].into_iter().zip(cold) {
        assert_ne!(loaded(&server), [name]);
        let warm = server.complete(body(name, 1, 4));
        let cached = &warm["usage"]["prompt_tokens_details"]["cached_tokens"];
        assert!(cached.as_u64().unwrap() >= 128, "{}", warm["reflexd"]);
        assert_eq!(warm["choices"], cold["choices"]);
    }
}

#[test]
fn a_reply_under_way_is_finished_before_its_model_makes_room() {
    let mut server = start(&tables(2, ""), &["--max-loaded-models", "1"]);
    let mut long = body("first", 1, 800);
    long["stream"] = true.into();
    long["stream_options"] = json!({"include_usage": true});
    let stream = server.send("POST", "/v1/completions", &[], long.to_string());

    server.complete(body("second", 2, 1));
    assert_contains(&stream.text().unwrap(), "\"completion_tokens\":800");
    assert_eq!(server.terminate(), Some(0));
}

#[test]
fn a_small_model_neither_waits_for_a_swap_nor_makes_room_for_it() {
    let large = most_of_the_memory();
    let small = format!(
        "[[models]]\nname = 'small'\nmodel = {:?}\nkv_memory = '8MiB'",
        tiny("qwen3")
    );
    let config = tables(2, &format!("{large}\ncontext = 400000")) + &small;
    let server = start(&config, &[]);
    let endless = server.begin_post("/v1/completions", &body("first", 1, 390_000));
    eventually("it runs", || server.metric("generated_tokens") > 0.0);

    thread::scope(|scope| {
        let waiting = scope.spawn(|| server.complete(body("second", 1, 1)));
        eventually("it waits", || {
            server.later_log().contains("second waits for first")
        });
        server.complete(body("small", 1, 1));
        assert!(!waiting.is_finished());
        drop(endless);
    });
    assert_eq!(loaded(&server), ["second", "small"]);
}

#[test]
fn swapping_leaves_no_threads_behind() {
    let server = start(&tables(2, ""), &["--max-loaded-models", "1"]);
    let tasks = format!("/proc/{}/task", server.process_id());
    let threads_after = |rounds| {
        for name in ["second", "first"].repeat(rounds) {
            server.complete(body(name, 1, 1));
        }
        fs::read_dir(&tasks).unwrap().count()
    };
    let before = threads_after(1);
    assert!(threads_after(8) < before + 8);
}

#[test]
fn the_model_that_was_used_longest_ago_makes_room() {
    let server = start(&tables(3, ""), &["--max-loaded-models", "2"]);
    assert_eq!(loaded(&server), ["first"]);
    for (name, expected) in [
        ("second", ["first", "second"]),
        ("local", ["first", "second"]),
        ("third", ["first", "third"]),
        ("second", ["second", "third"]),
    ] {
        server.complete(body(name, 1, 1));
        assert_eq!(loaded(&server), expected);
    }

    // Counting tokens needs no weights, and a decision brings the default model back.
    server.post_ok("/tokenize", json!({"prompt": "a"}));
    assert_eq!(loaded(&server), ["second", "third"]);
    assert!(
        server.sample(
            "",
            "reflexd_kv_limit_bytes{model=\"served:third\",tier=\"device\"}"
        ) > 0.0
    );
    server.get_ok("/dashboard/status");
    server.decide(one_question("x"));
    assert_eq!(loaded(&server), ["first", "second"]);
}

#[test]
fn on_the_emulator_models_share_a_card_that_holds_both_and_take_turns_on_a_smaller_one() {
    for (mib, expected) in [(1200, &["first", "second"][..]), (700, &["second"])] {
        let setup = Setup::new(&tables(2, "device = 'cuda'\ncontext = 256"));
        let mut command = command(&setup, &["--host-cache", "0"]);
        command
            .env("LD_LIBRARY_PATH", emulator())
            .env("REFLEXD_EMULATOR_MEMORY_MIB", mib.to_string());
        let server = setup.start_command(&mut command);
        for name in ["second", "first", "second"] {
            server.complete(json!({"model": name, "prompt": [30], "max_tokens": 1}));
        }
        assert_eq!(loaded(&server), expected, "{}", server.log);
    }
}

#[test]
fn each_model_has_its_own_settings_and_a_named_one_never_escalates() {
    let upstream = Upstream::healthy();
    let config = tables(2, "") + "context = 300\n" + &upstream.config("frontier", "");
    let server = start(&config, &["--context", "900"]);
    for (name, context) in [("first", 900), ("local", 900), ("second", 300)] {
        assert_eq!(
            server.get_ok(&format!("/v1/models/{name}"))["max_model_len"],
            context
        );
        let counted = server.post_ok("/tokenize", json!({"model": name, "prompt": "a"}));
        assert_eq!(counted["max_model_len"], context);
    }
    let by_source = tiny("qwen3_5").display().to_string();
    assert_eq!(server.complete(body(&by_source, 1, 1))["model"], "second");

    for slip in [
        "secnod",
        "SECOND",
        "second ",
        "second:latest",
        "openai/second",
        "second2",
    ] {
        for path in ["/v1/completions", "/tokenize"] {
            let (status, error) = server.post(path, json!({"model": slip, "prompt": "a"}));
            assert_eq!(status, 400, "{slip}");
            assert_contains(&error.to_string(), "did you mean `second`?");
        }
    }

    let mut question = one_question("x");
    question["model"] = "second".into();
    for _ in 0..4 {
        let answer = server.decide(question.clone());
        assert_eq!(answer["answers"]["q"]["reflexd"]["tier"], "local");
    }

    let server = start(&config, &["second"]);
    assert_eq!(server.complete(body("local", 1, 1))["model"], "second");
}

#[test]
fn a_model_whose_files_have_changed_fails_alone() {
    let folder = copy_of("qwen3");
    let changed = format!("[[models]]\nname = 'changed'\nmodel = {:?}", folder.path());
    let server = start(&(tables(1, "") + &changed), &["--max-loaded-models", "1"]);
    fs::write(folder.path().join("model.safetensors"), "").unwrap();

    let (status, error) = server.post("/v1/completions", body("changed", 1, 1));
    assert_eq!(status, 500);
    assert_contains(&error.to_string(), "changed could not be loaded");
    assert_eq!(loaded(&server), ["first"]);
    server.complete(body("first", 1, 1));
}

#[test]
fn a_faulty_list_is_refused_with_its_cause() {
    let named = |name: &str| format!("[[models]]\nname = {name:?}\nmodel = 'x'\n");
    for (config, cause) in [
        (named("a") + &named("a"), "two models are named \"a\""),
        (named("Auto"), "\"Auto\" in [[models]] cannot be"),
        (named("a b"), "letters, digits or marks"),
        (named("a") + "contxt = 1", "did you mean `context`?"),
        (named("a") + "port = 1", "go above the first table"),
        ("[models]\nname = 'a'".into(), "starts with [[models]]"),
        ("[[models]]\nname = 'a'".into(), "missing field `model`"),
        (tables(1, "") + &named("gone"), "the model \"gone\""),
    ] {
        assert_contains(&failure(&mut command(&Setup::new(&config), &[])), cause);
    }
}

#[test]
fn the_dashboard_names_and_counts_a_model_that_is_not_the_default() {
    let server = start(&tables(2, "kv_memory = '8MiB'"), &["--speculate", "off"]);
    server.complete(body("second", 1, 4));
    let read = || server.get_ok("/dashboard/status");
    eventually("it is listed", || {
        read()["requests"][0]["model"] == "second"
    });
    let status = read();
    for counts in [&status, &status["load"]["models"][1]] {
        assert_eq!(counts["prefilled_tokens"], 200);
        assert_eq!(counts["generated_tokens"], 4);
    }
}
