//! Downloads, against a stand-in for the Hugging Face hub on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{Server, binary, failure, serve, tiny};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const NEWER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
const TOKEN: &str = "hf_test_token";

#[derive(Clone, Copy, Default, PartialEq)]
enum Mood {
    #[default]
    Healthy,
    Gated,
    CutsOffWeights,
    /// Confirms that the weights are there, and then sends an error page for them.
    RefusesWeights,
    /// Has a newer commit, whose weights it cuts off.
    FailsAnUpdate,
    Updated,
    Down,
    Silent,
}

#[derive(Default)]
struct State {
    mood: Mood,
    requests: Vec<String>,
    unanswered: Vec<TcpStream>,
}

/// Serves `tiny/<architecture>`, and gives the client a cache of its own.
struct Hub {
    url: String,
    state: Arc<Mutex<State>>,
    home: TempDir,
}

impl Hub {
    fn start(mood: Mood) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State {
            mood,
            ..State::default()
        }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || {
            listener
                .incoming()
                .for_each(|stream| answer(stream.unwrap(), &shared))
        });
        Self {
            url,
            state,
            home: TempDir::new().unwrap(),
        }
    }

    fn serve(&self, model: &str) -> Command {
        let mut command = serve(model, &[]);
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &self.url)
            .env("HF_HOME", self.home.path());
        command
    }

    /// Changes the mood, and returns the requests since the last change.
    fn turn(&self, mood: Mood) -> Vec<String> {
        std::mem::replace(
            &mut *self.state.lock().unwrap(),
            State {
                mood,
                ..State::default()
            },
        )
        .requests
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let head: Vec<String> = BufReader::new(&stream)
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.is_empty())
        .collect();
    let mut state = state.lock().unwrap();
    state.requests.push(head[0].clone());
    if let Some(model) = head[0]
        .strip_prefix("GET /api/models/tiny/")
        .and_then(|rest| rest.split([' ', '?']).next())
    {
        return list_files(stream, model, state.mood);
    }
    let [method, _, _, model, "resolve", _, name, ..] =
        head[0].split([' ', '/']).collect::<Vec<_>>()[..]
    else {
        panic!("unexpected request {}", head[0]);
    };
    if state.mood == Mood::Silent {
        return state.unanswered.push(stream);
    }
    let commit = if matches!(state.mood, Mood::FailsAnUpdate | Mood::Updated) {
        NEWER_COMMIT
    } else {
        COMMIT
    };
    let sends_weights =
        method == "GET" && (name.ends_with(".safetensors") || name.ends_with("3-of-00003.gguf"));
    let is_authorized = head
        .iter()
        .any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
    let (status, mut body) = match fs::read(tiny(model).join(name)) {
        _ if state.mood == Mood::Down => ("503 Unavailable", Vec::new()),
        _ if !tiny(model).exists() => {
            ("401 Unauthorized\r\nX-Error-Code: RepoNotFound", Vec::new())
        }
        _ if state.mood == Mood::Gated && !is_authorized => {
            ("401 Unauthorized\r\nX-Error-Code: GatedRepo", Vec::new())
        }
        _ if state.mood == Mood::RefusesWeights && sends_weights => {
            ("403 Forbidden", b"Expired".to_vec())
        }
        Err(_) => ("404 Not Found", Vec::new()),
        Ok(file) => ("200 OK", file),
    };
    let version = format!("ETag: \"{commit}-{name}\"\r\nX-Repo-Commit: {commit}");
    let headers = format!(
        "Content-Length: {}\r\n{version}\r\nConnection: close",
        body.len()
    );
    if method == "HEAD" {
        body.clear();
    } else if matches!(state.mood, Mood::CutsOffWeights | Mood::FailsAnUpdate) && sends_weights {
        body.truncate(body.len() / 2);
    }
    stream
        .write_all(
            &[
                format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").into_bytes(),
                body,
            ]
            .concat(),
        )
        .unwrap();
}

fn list_files(mut stream: TcpStream, model: &str, mood: Mood) {
    let names = fs::read_dir(tiny(model))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let files: Vec<_> = names.map(|name| json!({"rfilename": name})).collect();
    let body = json!({"id": format!("tiny/{model}"), "sha": COMMIT, "siblings": files}).to_string();
    let status = if mood == Mood::Down {
        "503 Unavailable"
    } else {
        "200 OK"
    };
    write!(
        stream,
        "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
}

#[track_caller]
fn assert_chats(command: &mut Command) -> Server {
    let server = Server::start(command);
    let reply =
        server.chat(json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}));
    assert!(reply["model"].as_str().unwrap().starts_with("tiny/"));
    server
}

#[test]
fn a_sharded_model_downloads_once_and_then_works_without_the_hub() {
    let hub = Hub::start(Mood::Healthy);
    assert_chats(&mut hub.serve("tiny/mistral"));
    assert!(
        hub.home
            .path()
            .join("hub/models--tiny--mistral/snapshots")
            .join(COMMIT)
            .join("config.json")
            .exists()
    );
    hub.turn(Mood::Healthy);
    assert_chats(&mut hub.serve("tiny/mistral"));
    let requests = hub.turn(Mood::Down);
    assert!(!requests.is_empty(), "it did not look for a newer version");
    for request in requests {
        assert!(request.starts_with("HEAD"), "{request}");
    }

    assert_chats(hub.serve("tiny/mistral").env("HF_HUB_OFFLINE", "1"));
    assert_eq!(hub.turn(Mood::Down), [""; 0]);
    for mood in [Mood::Down, Mood::Silent] {
        hub.turn(mood);
        assert!(
            assert_chats(&mut hub.serve("tiny/mistral"))
                .log
                .contains("using the cached copy")
        );
    }
}

#[test]
fn the_cached_version_is_kept_until_a_newer_one_is_whole() {
    let hub = Hub::start(Mood::Healthy);
    let cached =
        || fs::read_to_string(hub.home.path().join("hub/models--tiny--llama/refs/main")).unwrap();
    assert_chats(&mut hub.serve("tiny/llama"));
    hub.turn(Mood::FailsAnUpdate);
    assert!(
        assert_chats(&mut hub.serve("tiny/llama"))
            .log
            .contains("using the cached copy")
    );
    assert_chats(hub.serve("tiny/llama").env("HF_HUB_OFFLINE", "1"));
    assert_eq!(cached(), COMMIT);
    hub.turn(Mood::Updated);
    assert_chats(&mut hub.serve("tiny/llama"));
    assert_eq!(cached(), NEWER_COMMIT);
}

#[test]
fn a_gguf_is_found_by_its_tag_and_downloaded_alone_and_whole() {
    let (hub, model) = (Hub::start(Mood::CutsOffWeights), "tiny/ggml_types:mixed");
    assert!(
        failure(&mut hub.serve(model))
            .contains("00003-of-00003.gguf of tiny/ggml_types was cut off")
    );
    assert!(failure(hub.serve(model).env("HF_HUB_OFFLINE", "1")).contains("is not in the cache"));
    hub.turn(Mood::Healthy);
    assert_chats(&mut hub.serve(model));
    assert_chats(&mut hub.serve("tiny/qwen3_5:BF16"));
    assert!(
        failure(&mut hub.serve("tiny/qwen3_5:Q4_K_M"))
            .contains("has no GGUF file for Q4_K_M; it has BF16")
    );
    assert!(failure(&mut hub.serve("tiny/ggml_types")).contains("as in owner/name:Q4_K_M"));
    let requests = hub.turn(Mood::Down);
    assert!(!requests.is_empty());
    for request in requests {
        let needed = ["HEAD", "/api/", ".gguf"];
        assert!(
            needed.iter().any(|part| request.contains(part)),
            "{request}"
        );
    }
    assert_chats(hub.serve(model).env("HF_HUB_OFFLINE", "1"));
    assert!(
        assert_chats(&mut hub.serve(model))
            .log
            .contains("using the cached copy")
    );
}

#[test]
fn a_preset_stands_for_its_hub_id() {
    assert!(
        failure(&mut serve("qwen3.5-9b", &[]))
            .contains("unsloth/Qwen3.5-9B-GGUF:Q4_K_M is not in the cache")
    );
    assert!(
        String::from_utf8(binary().arg("presets").output().unwrap().stdout)
            .unwrap()
            .contains("qwen3.5-9b")
    );
}

#[test]
fn a_gated_model_needs_a_token() {
    let hub = Hub::start(Mood::Gated);
    assert!(failure(&mut hub.serve("tiny/llama")).contains("tiny/llama is gated"));
    assert_chats(hub.serve("tiny/llama").env("HF_TOKEN", TOKEN));
}

#[test]
fn a_cut_off_download_fails_and_the_next_run_recovers() {
    for mood in [Mood::CutsOffWeights, Mood::RefusesWeights] {
        let hub = Hub::start(mood);
        assert!(
            failure(&mut hub.serve("tiny/llama"))
                .contains("model.safetensors of tiny/llama was cut off")
        );
        hub.turn(Mood::Healthy);
        assert_chats(&mut hub.serve("tiny/llama"));
    }
}

#[test]
fn a_model_that_cannot_be_had_says_why() {
    let hub = Hub::start(Mood::Healthy);
    assert!(
        failure(&mut hub.serve("tiny/misspelt"))
            .contains("tiny/misspelt is not a folder, and is not on the hub")
    );
    assert!(
        failure(hub.serve("tiny/llama").env("HF_HUB_OFFLINE", "1")).contains("not in the cache")
    );
    hub.turn(Mood::Down);
    assert!(failure(&mut hub.serve("tiny/llama")).contains("cannot get config.json of tiny/llama"));
}
