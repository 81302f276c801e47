//! `POST /v1/embeddings`, and the encoders that answer it. The expected values are those of
//! `sentence-transformers`; see `models/make_encoder_references.py`.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, thread};

use serde::Deserialize;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::assertions::assert_contains;
use crate::downloads::refusal;
use crate::downloads::stand_in::{File, Health, Hub};
use crate::support::learning::{ask, assert_kept, head, setup};
use crate::support::{
    Server, Setup, Upstream, easy_case, edit_json, eventually, failure, files_under, merged,
    repository, serve, tiny,
};

const PATH: &str = "/v1/embeddings";
const DEFAULT_ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const DEFAULT_FOR_HEADS: &str = "ibm-granite/granite-embedding-small-english-r2";
const POOLING: &str = "1_Pooling/config.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const PROMPTS: &str = "config_sentence_transformers.json";

#[derive(Deserialize)]
struct Case {
    checkpoint: String,
    /// The fields to set in each file. Null removes one.
    edits: BTreeMap<String, Map<String, Value>>,
    texts: Vec<String>,
    tokens: Vec<Vec<u32>>,
    vectors: Vec<Vec<f64>>,
}

fn cases() -> BTreeMap<String, Case> {
    serde_json::from_slice(&fs::read(tiny("encoders/expected.json")).unwrap()).unwrap()
}

fn case(title: &str) -> Case {
    cases().remove(title).unwrap()
}

/// The name and the bytes of each file of a checkpoint, with those in its subfolders.
fn files_of(checkpoint: &str) -> Vec<(String, Vec<u8>)> {
    let folder = tiny(checkpoint);
    let mut files = Vec::new();
    for path in files_under(&folder) {
        let name = path.strip_prefix(&folder).unwrap().display().to_string();
        files.push((name, fs::read(path).unwrap()));
    }
    files
}

fn copy_into(folder: &Path, checkpoint: &str) {
    for (name, bytes) in files_of(checkpoint) {
        let path = folder.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
}

fn copy_of_encoder(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    copy_into(folder.path(), &format!("encoders/{name}"));
    folder
}

fn start(encoder: &Path, arguments: &[&str]) -> Server {
    let mut command = serve(tiny("llama"), arguments);
    Server::start(command.arg("--encoder-model").arg(encoder))
}

fn vectors(reply: &Value) -> Vec<Vec<f64>> {
    let items = reply["data"].as_array().unwrap();
    let vector = |item: &Value| Vec::deserialize(&item["embedding"]).unwrap();
    items.iter().map(vector).collect()
}

#[track_caller]
fn assert_close(reply: &Value, expected: &[Vec<f64>], title: &str) {
    let actual = vectors(reply);
    assert_eq!(actual.len(), expected.len(), "{title}");
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!(actual.len(), expected.len(), "{title}");
        for (actual, expected) in actual.iter().zip(expected) {
            let error = (actual - expected).abs();
            assert!(error < 1e-3, "{title}: {actual} is not {expected}");
        }
    }
}

#[test]
fn every_family_and_recipe_gives_the_vectors_of_sentence_transformers() {
    let cases = cases();
    assert_eq!(cases.len(), 8);
    for (title, case) in cases {
        let folder = copy_of_encoder(&case.checkpoint);
        for (file, changes) in case.edits {
            let path = folder.path().join(file);
            let mut fields: Map<String, Value> =
                serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            fields.extend(changes);
            fields.retain(|_, value| !value.is_null());
            fs::write(path, Value::from(fields).to_string()).unwrap();
        }
        let server = start(folder.path(), &[]);

        let reply = server.post_ok(PATH, json!({"input": case.texts}));
        assert_close(&reply, &case.vectors, &title);
        let tokens = case.tokens.concat().len();
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        assert_eq!(reply["usage"], usage, "{title}");

        let of_tokens = server.post_ok(PATH, json!({"input": case.tokens}));
        assert_eq!(of_tokens["data"], reply["data"], "{title}");
    }
}

#[test]
fn a_reply_has_the_shape_of_openai_s_whatever_the_model_and_says_what_was_cut() {
    let case = case("bert");
    let folder = tiny("encoders/bert");
    let server = start(&folder, &[]);
    let batch = server.post_ok(PATH, json!({"model": "auto", "input": case.texts}));
    assert_eq!(batch["object"], "list");
    assert_eq!(batch["model"], json!(folder));
    assert_eq!(batch["data"][2]["object"], "embedding");
    assert_eq!(batch["data"][2]["index"], 2);
    assert_eq!(batch["reflexd"], json!({"truncated": [3]}));

    for input in [json!(case.texts[1]), json!(case.tokens[1])] {
        let body = json!({"model": "text-embedding-3-small", "input": input, "user": "ana"});
        let alone = server.post_ok(PATH, body);
        assert_eq!(vectors(&alone), vectors(&batch)[1..2]);
        assert_eq!(alone["reflexd"], json!({"truncated": []}));
    }
}

#[test]
fn fewer_dimensions_keep_a_length_of_one_only_if_the_model_gives_that() {
    for (name, normalizes) in [("mpnet", true), ("modernbert", false)] {
        let case = case(name);
        let mut expected = case.vectors[1][..5].to_vec();
        if normalizes {
            let length = expected.iter().map(|x| x * x).sum::<f64>().sqrt();
            expected = expected.iter().map(|x| x / length).collect();
        }
        let server = start(&tiny("encoders").join(name), &[]);
        let reply = server.post_ok(PATH, json!({"input": case.texts[1], "dimensions": 5}));
        assert_close(&reply, &[expected], name);
    }
}

#[test]
fn a_bad_request_is_refused_with_its_field_and_its_cause() {
    let server = start(&tiny("encoders/bert"), &[]);
    let assert_refused = |fields: Value, param: &str, cause: &str| {
        let (status, body) = server.post(PATH, merged(json!({"input": "a"}), fields));
        assert_eq!(status, 400, "{body}");
        assert_eq!(body["error"]["param"], param, "{body}");
        assert_contains(body["error"]["message"].as_str().unwrap(), cause);
    };

    let longest = "a".repeat(128 << 10);
    let too_many_tokens = [&[0][..], &[9; 47], &[2]].concat();
    let inputs = [
        (json!(null), "input", "is required"),
        (json!(7), "input", "a string or an array"),
        (json!(""), "input", "must not be empty"),
        (json!([]), "input", "must not be empty"),
        (json!(["a", ""]), "input[1]", "must not be empty"),
        (json!(["a", {}]), "input[1]", "a string or an array"),
        (json!([0, "a", 2]), "input[1]", "must be an integer"),
        (json!([[0, -1, 2]]), "input[0][1]", "must be an integer"),
        (json!([0, 108, 2]), "input", "vocabulary has only 108"),
        (json!([[0, 2], [9, 9]]), "input[1]", "open with [0] and"),
        (json!([0, 9]), "input", "check_embedding_ctx_length"),
        (json!(too_many_tokens), "input", "reads at most 48"),
        (json!(vec!["a"; 2049]), "input", "at most 2048 items"),
        (json!([longest.clone() + "a"]), "input[0]", "over 128 KiB"),
        (json!(vec![longest; 17]), "input", "over 2 MiB of text"),
        (json!(vec![vec![0; 150]; 2001]), "input", "300000 tokens"),
    ];
    for (input, param, cause) in inputs {
        assert_refused(json!({"input": input}), param, cause);
    }
    assert_refused(json!({"dimensions": 0}), "dimensions", "at least 1");
    assert_refused(json!({"dimensions": 25}), "dimensions", "at most 24");
    let format = json!({"encoding_format": "int8"});
    assert_refused(format, "encoding_format", "\"float\" or \"base64\"");

    let largest = server.post_ok(PATH, json!({"input": vec![[0, 2]; 2048], "dimensions": 24}));
    assert_eq!(vectors(&largest).len(), 2048);
}

#[test]
fn what_cannot_be_computed_is_refused_at_the_start_with_its_cause() {
    let assert_refused = |folder: &TempDir, file: &str, cause: &str| {
        let mut command = serve(tiny("llama"), &["--encoder-model"]);
        let error = failure(command.arg(folder.path()).env("REFLEXD_LOG", "error"));
        assert_contains(&error, file);
        assert_contains(&error, cause);
    };

    let config = "config.json";
    let yarn = json!({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}});
    let edits = [
        ("bert", config, json!({"model_type": "t5"}), "is \"t5\""),
        ("bert", config, json!({"hidden_act": "relu"}), "\"relu\""),
        ("bert", POOLING, json!({"pooling_mode": "sum"}), "\"sum\""),
        ("bert", TRANSFORMER, json!({"max_seq_length": 1}), "be 1"),
        (
            "bert",
            PROMPTS,
            json!({"default_prompt_name": "x"}),
            "lacks",
        ),
        ("mpnet", config, json!({"num_attention_heads": 0}), "be 0"),
        ("modernbert", config, json!({"hidden_size": 21}), "even"),
        ("modernbert", config, yarn, "\"yarn\" is not supported"),
    ];
    for (name, file, changes, cause) in edits {
        let folder = copy_of_encoder(name);
        edit_json(&folder.path().join(file), changes);
        assert_refused(&folder, file, cause);
    }

    let folder = copy_of_encoder("bert");
    fs::remove_file(folder.path().join(POOLING)).unwrap();
    assert_refused(&folder, POOLING, "No such file");
    fs::write(folder.path().join("modules.json"), modules_with_dense()).unwrap();
    assert_refused(&folder, "modules.json", "\"Dense\"");
}

fn modules_with_dense() -> String {
    let modules = json!([
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    ]);
    modules.to_string()
}

/// A hub on which the default encoders are the tiny BERT and ModernBERT.
fn hub() -> Hub {
    let hub = Hub::of(&[]);
    for (repository, folder) in [
        (DEFAULT_ENCODER, "encoders/bert"),
        (DEFAULT_FOR_HEADS, "encoders/modernbert"),
    ] {
        for (name, bytes) in files_of(folder) {
            let file = match name.as_str() {
                "model.safetensors" => File::large(bytes),
                _ => File::small(bytes),
            };
            hub.push(repository, &name, file);
        }
    }
    hub
}

#[test]
fn a_default_server_downloads_its_encoder_once_when_it_is_first_asked() {
    let case = case("bert");
    let body = json!({"input": case.texts});
    let hub = hub();
    let setup = Setup::new("");
    let mut server = setup.start_command(&mut hub.point_here(setup.command(&[])));
    assert_eq!(server.post(PATH, json!({"input": ""})).0, 400);
    assert_eq!(hub.traffic().requests, [""; 0]);

    hub.change(|behavior| behavior.health = Health::Down);
    let (status, error) = server.post(PATH, &body);
    assert_eq!(status, 503);
    assert_contains(&error.to_string(), "could not be downloaded");
    eventually("the cause is logged", || {
        server.later_log().contains("cannot get config.json")
    });

    hub.change(|behavior| behavior.health = Health::Up);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert_close(&server.post_ok(PATH, &body), &case.vectors, "at first"));
        }
    });
    let weights = hub.file(DEFAULT_ENCODER, "model.safetensors");
    assert_eq!(hub.traffic().downloaded, weights.len);
    assert_eq!(server.post_ok(PATH, &body)["model"], DEFAULT_ENCODER);
    assert_eq!(server.terminate(), Some(0));

    let server = setup.start_command(&mut hub.point_here(setup.command(&[])));
    assert_close(
        &server.post_ok(PATH, &body),
        &case.vectors,
        "from the cache",
    );
    assert_eq!(hub.traffic().downloaded, 0);
}

#[test]
fn what_feedback_has_taught_without_an_encoder_outlives_the_download_of_one() {
    let hub = hub();
    let setup = Setup::new("");
    let start = || setup.start_command(&mut hub.point_here(setup.command(&[])));
    let mut server = start();
    for n in 0..5 {
        let id = ask(&server, n)["reflexd"]["id"].take();
        server.post_ok("/v1/feedback", json!({"id": id, "outcome": easy_case(n).1}));
    }
    assert_eq!(server.terminate(), Some(0));
    let flags = ["--encoder-model", DEFAULT_FOR_HEADS];
    let mut server = setup.start_command(&mut hub.point_here(setup.command(&flags)));
    assert_eq!(head(&server)["stale"], true);
    assert_eq!(server.terminate(), Some(0));

    let server = start();
    assert_contains(&server.log, DEFAULT_FOR_HEADS);
    assert_eq!(head(&server)["stale"], false);
    assert_eq!(
        server.post_ok(PATH, json!({"input": "a"}))["model"],
        DEFAULT_ENCODER
    );
}

#[test]
fn an_encoder_that_cannot_be_computed_is_not_downloaded() {
    let hub = hub();
    let modules = File::small(modules_with_dense().into());
    hub.push(DEFAULT_ENCODER, "modules.json", modules);
    let command = serve(tiny("llama"), &["--encoder-model", DEFAULT_ENCODER]);
    assert_contains(&refusal(&mut hub.point_here(command)), "\"Dense\"");
    assert_eq!(hub.traffic().count("model.safetensors"), 0);
}

#[test]
fn a_server_without_an_encoder_says_why() {
    let server = Server::tiny("llama", &["--encoder-model", "none"]);
    let (status, body) = server.post(PATH, json!({"input": "a"}));
    assert_eq!(status, 404);
    assert_contains(&body.to_string(), "--encoder-model is `none`");
}

#[test]
fn a_request_needs_a_key_and_is_limited_logged_and_counted() {
    let config = format!(
        "encoder_model = {:?}\noperator_key = 'sk-ops'\n\
         [[keys]]\nname = 'ana'\nkey = 'sk-ana'\nrequests_per_minute = 1",
        tiny("encoders/bert")
    );
    let server = Setup::new(&config).start(&[]);
    let body = json!({"input": "private"});
    assert_eq!(server.post(PATH, &body).0, 401);
    assert_eq!(server.post_as("sk-ana", PATH, &body).0, 200);
    assert_eq!(server.post_as("sk-ana", PATH, &body).0, 429);

    eventually("it is logged", || {
        server.later_log().contains("prompt_tokens=9")
    });
    let count = format!("reflexd_requests_total{{key=\"ana\",route=\"{PATH}\",status=\"200\"}}");
    assert_eq!(server.sample("sk-ops", &count), 1.0);
    assert!(!server.stop().contains("private"));
}

/// Servers whose state folder has a certified head, which was learned with the plain tiny BERT.
fn setup_with_stored_head(upstream: &Upstream) -> Setup {
    let setup = setup(upstream, "");
    let stored = repository().join("tests/formats/heads-2.sqlite");
    fs::copy(stored, setup.state_dir().join("heads.sqlite")).unwrap();
    setup
}

#[test]
fn a_large_batch_holds_a_place_in_the_queue_and_holds_up_nobody() {
    let upstream = Upstream::healthy();
    let server = setup_with_stored_head(&upstream).start(&["--max-queue", "2"]);
    let places = || server.sample("", "reflexd_queue_places");
    let large = json!({"input": vec!["a ".repeat(500); 2048]});
    let small = json!({"input": "a"});

    let first = server.begin_post(PATH, &large);
    eventually("it has a place", || places() == 1.0);
    for n in 0..2 {
        assert_kept(&ask(&server, n), n);
        server.post_ok(PATH, &small);
    }
    let second = server.begin_post(PATH, &large);
    eventually("both are under way", || places() == 2.0);
    assert_eq!(server.post(PATH, &small).0, 429);

    drop([first, second]);
    eventually("both have ended early", || {
        server.later_log().matches("status=499").count() == 2
    });
    eventually("their places are free", || places() == 0.0);
}

#[test]
fn a_stored_head_is_lost_only_if_the_recipe_changes_its_vectors() {
    let prompt = json!({"prompts": {"query": "find "}, "default_prompt_name": "query"});
    let edits = [
        (TRANSFORMER, json!({"do_lower_case": true}), false),
        (TRANSFORMER, json!({"max_seq_length": 32}), true),
        (POOLING, json!({"pooling_mode": "cls"}), true),
        (PROMPTS, prompt, true),
    ];
    let upstream = Upstream::healthy();
    for (file, changes, is_stale) in edits {
        // This is the model that the head knows, with a recipe that says what was assumed.
        let folder = copy_of_encoder("bert");
        let encoder = folder.path();
        copy_into(encoder, "bert");
        edit_json(&encoder.join(POOLING), json!({"pooling_mode": "mean"}));
        edit_json(&encoder.join(TRANSFORMER), json!({"max_seq_length": 64}));
        edit_json(&encoder.join(file), changes.clone());

        let arguments = ["--encoder-model", encoder.to_str().unwrap()];
        let server = setup_with_stored_head(&upstream).start(&arguments);
        assert_eq!(head(&server)["stale"], is_stale, "{changes}");
        if !is_stale {
            assert_kept(&ask(&server, 0), 0);
        }
    }
}
