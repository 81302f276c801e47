//! The real binary, on a free loopback port.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use reqwest::blocking::{Body, Client, Response};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{tiny, with};

/// `reflexd`, out of reach of the developer's own settings.
pub(crate) fn binary() -> Command {
    // A binary for another processor needs an emulator in front; see `.ci/aarch64`.
    let runner = std::env::var("REFLEXD_TEST_RUNNER").unwrap_or_default();
    let binary = std::env::var("REFLEXD_BINARY")
        .unwrap_or_else(|_| env!("CARGO_BIN_EXE_reflexd").to_owned());
    let words: Vec<&str> = runner.split_whitespace().chain([&*binary]).collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env_clear();
    command
}

/// `reflexd serve` on the CPU, and out of reach of the real hub.
pub(crate) fn reflexd() -> Command {
    let mut command = binary();
    command.envs([
        ("HF_HUB_OFFLINE", "1"),
        ("REFLEXD_PORT", "0"),
        ("REFLEXD_DEVICE", "cpu"),
    ]);
    command.arg("serve").stderr(Stdio::piped());
    command
}

pub(crate) fn serve(model: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
    let mut command = reflexd();
    command.arg(model).args(arguments);
    command
}

/// The one line with which a server refuses to start.
#[track_caller]
pub(crate) fn failure(command: &mut Command) -> String {
    let Err((code, log)) = Server::try_start(command) else {
        panic!("the server started")
    };
    let log: String = log
        .split_inclusive('\n')
        .filter(|line| !line.contains("INFO loading "))
        .collect();
    assert!(
        code == Some(1) && log.starts_with("error: ") && log.lines().count() == 1,
        "exit code {code:?}: {log}"
    );
    log
}

pub(crate) struct Server {
    child: Child,
    client: Client,
    pub(crate) address: String,
    /// What it logged while starting.
    pub(crate) log: String,
    later_log: Arc<Mutex<String>>,
    reader: Option<JoinHandle<()>>,
    /// Is not removed while it runs.
    pub(super) folder: Option<Arc<TempDir>>,
}

impl Server {
    pub(crate) fn tiny(architecture: &str, arguments: &[&str]) -> Self {
        Self::start(&mut serve(tiny(architecture), arguments))
    }

    #[track_caller]
    pub(crate) fn start(command: &mut Command) -> Self {
        Self::try_start(command).unwrap()
    }

    fn try_start(command: &mut Command) -> Result<Self, (Option<i32>, String)> {
        let client = Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(120))
            .build()
            .unwrap();
        let (address, log, later_log, reader, folder) = Default::default();
        let mut server = Self {
            child: command.spawn().unwrap(),
            client,
            address,
            log,
            later_log,
            reader,
            folder,
        };
        // A line that is not UTF-8 must not hide the later ones from tests that search the log.
        let mut lines = BufReader::new(server.child.stderr.take().unwrap())
            .split(b'\n')
            .map(|line| String::from_utf8_lossy(&line.unwrap()).into_owned());
        while let Some(line) = lines.next() {
            if let Some((_, address)) = line.split_once("listening on http://") {
                // A line of JSON goes on after it.
                server.address = address.split('"').next().unwrap().to_owned();
                let log = Arc::clone(&server.later_log);
                let lines = lines.inspect(|line| {
                    if !line.contains(" request id=") {
                        eprintln!("{line}")
                    }
                });
                server.reader = Some(thread::spawn(move || {
                    lines.for_each(|line| *log.lock().unwrap() += &(line + "\n"))
                }));
                return Ok(server);
            }
            server.log += &(line + "\n");
        }
        Err((server.child.wait().unwrap().code(), server.log.clone()))
    }

    /// What it has logged since it started.
    pub(crate) fn later_log(&self) -> String {
        self.later_log.lock().unwrap().clone()
    }

    /// Kills it, and returns all of its later log.
    pub(crate) fn stop(mut self) -> String {
        self.child.kill().unwrap();
        self.reader.take().unwrap().join().unwrap();
        self.later_log()
    }

    pub(crate) fn process_id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn wait_for_exit(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }

    pub(crate) fn signal(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }

    pub(crate) fn terminate(&mut self) -> Option<i32> {
        self.signal();
        self.wait_for_exit()
    }

    /// The body counts as JSON unless a header says otherwise.
    pub(crate) fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Body>,
    ) -> Response {
        let request = self
            .client
            .request(
                method.parse().unwrap(),
                format!("http://{}{path}", self.address),
            )
            .body(body);
        let usual = Some(("content-type", "application/json"))
            .filter(|(name, _)| headers.iter().all(|(given, _)| given != name));
        headers
            .iter()
            .copied()
            .chain(usual)
            .fold(request, |request, (name, value)| {
                request.header(name, value)
            })
            .send()
            .unwrap()
    }

    pub(crate) fn get(&self, path: &str) -> (u16, Value) {
        parsed(self.send("GET", path, &[], ""))
    }

    pub(crate) fn get_as(&self, key: &str, path: &str) -> (u16, Value) {
        parsed(self.send("GET", path, &[("x-api-key", key)], ""))
    }

    /// Like the other methods that end in `ok`, this fails unless the status is 200.
    #[track_caller]
    pub(crate) fn get_ok(&self, path: &str) -> Value {
        succeeded(self.get(path))
    }

    #[track_caller]
    pub(crate) fn get_ok_as(&self, key: &str, path: &str) -> Value {
        succeeded(self.get_as(key, path))
    }

    /// `name` has its labels.
    pub(crate) fn sample(&self, key: &str, name: &str) -> f64 {
        let text = self
            .send("GET", "/metrics", &[("x-api-key", key)], "")
            .text()
            .unwrap()
            .replace("{}", "");
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
            .expect(&text)
            .parse()
            .unwrap()
    }

    /// A counter of the served model.
    pub(crate) fn metric(&self, name: &str) -> f64 {
        self.sample("", &format!("reflexd_{name}_total{{model=\"served\"}}"))
    }

    pub(crate) fn delete(&self, path: &str) -> (u16, Value) {
        parsed(self.send("DELETE", path, &[], ""))
    }

    pub(crate) fn post_as(&self, key: &str, path: &str, body: impl ToString) -> (u16, Value) {
        self.post_with(path, &[("x-api-key", key)], body.to_string().into())
    }

    pub(crate) fn post(&self, path: &str, body: impl ToString) -> (u16, Value) {
        self.post_with(path, &[], body.to_string().into())
    }

    #[track_caller]
    pub(crate) fn post_ok(&self, path: &str, body: impl ToString) -> Value {
        succeeded(self.post(path, body))
    }

    #[track_caller]
    pub(crate) fn post_ok_as(&self, key: &str, path: &str, body: impl ToString) -> Value {
        succeeded(self.post_as(key, path, body))
    }

    pub(crate) fn post_with(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> (u16, Value) {
        parsed(self.send("POST", path, headers, body))
    }

    /// Does not wait for the reply. To drop the connection is to leave.
    pub(crate) fn begin_post(&self, path: &str, body: &Value) -> TcpStream {
        let (mut connection, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        write!(
            connection,
            "POST {path} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        connection
    }

    /// A reply as it was sent.
    pub(crate) fn text(&self, path: &str, body: Value) -> String {
        self.client
            .post(format!("http://{}{path}", self.address))
            .json(&body)
            .send()
            .unwrap()
            .text()
            .unwrap()
    }

    #[track_caller]
    pub(crate) fn decide(&self, body: Value) -> Value {
        let reply = self.post_ok("/v1/systemone", body);
        assert!(!reply["answers"].as_object().unwrap().is_empty(), "{reply}");
        reply
    }

    #[track_caller]
    pub(crate) fn chat(&self, body: Value) -> Value {
        let reply = self.post_ok("/v1/chat/completions", body);
        assert_has_choices(&reply, "message");
        reply
    }

    #[track_caller]
    pub(crate) fn complete(&self, body: Value) -> Value {
        let reply = self.post_ok("/v1/completions", body);
        assert_has_choices(&reply, "text");
        reply
    }

    /// The events of a stream, which must end with `[DONE]` if it is one of completions.
    pub(crate) fn stream(&self, path: &str, body: Value) -> Vec<Value> {
        let request = self.client.post(format!("http://{}{path}", self.address));
        let response = request
            .json(&with(body, json!({"stream": true})))
            .send()
            .unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");

        let end = if path.ends_with("completions") {
            "data: [DONE]\n\n"
        } else {
            "\n\n"
        };
        let text = response.text().unwrap();
        let events: Vec<Value> = text
            .strip_suffix(end)
            .unwrap()
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .map(|data| serde_json::from_str(data).unwrap())
            .collect();
        assert!(!events.is_empty(), "the stream has no events: {text}");
        events
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn parsed(response: Response) -> (u16, Value) {
    (response.status().as_u16(), response.json().unwrap())
}

#[track_caller]
fn succeeded((status, body): (u16, Value)) -> Value {
    assert_eq!(status, 200, "{body}");
    body
}

/// A missing field reads as null, so two replies that both lacked these would compare as equal.
#[track_caller]
fn assert_has_choices(reply: &Value, field: &str) {
    assert!(!reply["choices"][0][field].is_null(), "{reply}");
    assert!(reply["usage"]["prompt_tokens"].is_u64(), "{reply}");
}
