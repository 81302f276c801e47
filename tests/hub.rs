//! Downloads, against a stand-in for the Hugging Face hub on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{Server, failure, serve, tiny};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "hf_test_token";

#[derive(Clone, Copy, Default, PartialEq)]
enum Mood {
    #[default]
    Healthy,
    Gated,
    CutsOffWeights,
    Down,
}

#[derive(Default)]
struct State {
    mood: Mood,
    requests: Vec<String>,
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
        let state = Arc::new(Mutex::new(State { mood, requests: Vec::new() }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &shared)));
        Self { url, state, home: TempDir::new().unwrap() }
    }

    fn serve(&self, model: &str) -> Command {
        let mut command = serve(model, &[]);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.url).env("HF_HOME", self.home.path());
        command
    }

    /// Changes the mood, and returns the requests since the last change.
    fn turn(&self, mood: Mood) -> Vec<String> {
        std::mem::replace(&mut *self.state.lock().unwrap(), State { mood, requests: Vec::new() }).requests
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let mut state = state.lock().unwrap();
    state.requests.push(head[0].clone());
    let [method, _, _, model, "resolve", _, name, ..] = head[0].split([' ', '/']).collect::<Vec<_>>()[..] else {
        panic!("unexpected request {}", head[0]);
    };
    let is_authorized = head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
    let (status, mut body) = match fs::read(tiny(model).join(name)) {
        _ if state.mood == Mood::Down => ("503 Unavailable", Vec::new()),
        _ if !tiny(model).exists() => ("401 Unauthorized\r\nX-Error-Code: RepoNotFound", Vec::new()),
        _ if state.mood == Mood::Gated && !is_authorized => ("401 Unauthorized\r\nX-Error-Code: GatedRepo", Vec::new()),
        Err(_) => ("404 Not Found", Vec::new()),
        Ok(file) => ("200 OK", file),
    };
    let headers =
        format!("Content-Length: {}\r\nETag: \"{name}\"\r\nX-Repo-Commit: {COMMIT}\r\nConnection: close", body.len());
    if method == "HEAD" {
        body.clear();
    } else if state.mood == Mood::CutsOffWeights && name.ends_with(".safetensors") {
        body.truncate(body.len() / 2);
    }
    stream.write_all(&[format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n").into_bytes(), body].concat()).unwrap();
}

#[track_caller]
fn assert_chats(command: &mut Command) -> Server {
    let server = Server::start(command);
    let reply = server.chat(json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}));
    assert!(reply["model"].as_str().unwrap().starts_with("tiny/"));
    server
}

#[test]
fn a_sharded_model_downloads_once_and_then_works_without_the_hub() {
    let hub = Hub::start(Mood::Healthy);
    assert_chats(&mut hub.serve("tiny/mistral"));
    assert!(hub.home.path().join("hub/models--tiny--mistral/snapshots").join(COMMIT).join("config.json").exists());
    hub.turn(Mood::Healthy);
    assert_chats(&mut hub.serve("tiny/mistral"));
    assert!(hub.turn(Mood::Down).iter().all(|request| request.starts_with("HEAD")));

    assert_chats(hub.serve("tiny/mistral").env("HF_HUB_OFFLINE", "1"));
    assert_eq!(hub.turn(Mood::Down), [""; 0]);
    assert!(assert_chats(&mut hub.serve("tiny/mistral")).log.contains("using the cached copy"));
}

#[test]
fn a_gated_model_needs_a_token() {
    let hub = Hub::start(Mood::Gated);
    assert!(failure(&mut hub.serve("tiny/llama")).contains("tiny/llama is gated"));
    assert_chats(hub.serve("tiny/llama").env("HF_TOKEN", TOKEN));
}

#[test]
fn a_cut_off_download_fails_and_the_next_run_recovers() {
    let hub = Hub::start(Mood::CutsOffWeights);
    assert!(failure(&mut hub.serve("tiny/llama")).contains("model.safetensors of tiny/llama was cut off"));
    hub.turn(Mood::Healthy);
    assert_chats(&mut hub.serve("tiny/llama"));
}

#[test]
fn a_model_that_cannot_be_had_says_why() {
    let hub = Hub::start(Mood::Healthy);
    assert!(failure(&mut hub.serve("tiny/misspelt")).contains("tiny/misspelt is not on the hub"));
    assert!(failure(hub.serve("tiny/llama").env("HF_HUB_OFFLINE", "1")).contains("not in the cache"));
    hub.turn(Mood::Down);
    assert!(failure(&mut hub.serve("tiny/llama")).contains("cannot get config.json of tiny/llama"));
}
