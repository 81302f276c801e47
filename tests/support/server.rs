//! The real binary, on a free loopback port.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use reqwest::blocking::{Body, Client, Response};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{merged, tiny};

/// `reflexd`, out of reach of the developer's own settings.
pub(crate) fn binary() -> Command {
    let path = std::env::var("REFLEXD_BINARY");
    binary_at(path.as_deref().unwrap_or(env!("CARGO_BIN_EXE_reflexd")))
}

pub(crate) fn binary_at(path: &str) -> Command {
    // A binary for another processor needs an emulator in front; see `.ci/aarch64`.
    let runner = std::env::var("REFLEXD_TEST_RUNNER").unwrap_or_default();
    let mut words: Vec<&str> = runner.split_whitespace().collect();
    words.push(path);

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
        // Timing kernels would take each start on the emulator five seconds.
        ("REFLEXD_KERNELS", "plain"),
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

/// A running `reflexd serve`, which is killed when this is dropped.
pub(crate) struct Server {
    child: Child,
    client: Client,
    pub(crate) address: String,
    /// What it logged while starting.
    pub(crate) log: String,
    later_log: Arc<Mutex<String>>,
    /// The thread that fills `later_log`.
    reader: Option<JoinHandle<()>>,
    /// Keeps a temporary state folder from being removed while the server runs.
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

    /// Waits until the server listens. If it ends first, returns its exit code and its log.
    fn try_start(command: &mut Command) -> Result<Self, (Option<i32>, String)> {
        let client = Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(120))
            .build()
            .unwrap();
        let mut server = Self {
            child: command.spawn().unwrap(),
            client,
            address: String::new(),
            log: String::new(),
            later_log: Arc::default(),
            reader: None,
            folder: None,
        };

        let mut lines = lines_of(server.child.stderr.take().unwrap());
        while let Some(line) = lines.next() {
            if let Some((_, rest)) = line.split_once("listening on http://") {
                // In a log of JSON lines, a quote ends the address.
                server.address = rest.split('"').next().unwrap().to_owned();
                let log = Arc::clone(&server.later_log);
                server.reader = Some(thread::spawn(move || keep_log(lines, &log)));
                return Ok(server);
            }
            server.log += &(line + "\n");
        }
        Err((server.wait_for_exit(), server.log.clone()))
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

    /// Has the operating system hold the process to a limit.
    pub(crate) fn set_limit(&self, resource: Resource, limit: u64) {
        let limit = Rlimit {
            current: Some(limit),
            maximum: Some(limit),
        };
        prlimit(Some(Pid::from_child(&self.child)), resource, limit).unwrap();
    }

    pub(crate) fn wait_for_exit(&mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }

    /// Sends SIGTERM, and does not wait.
    pub(crate) fn send_sigterm(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
    }

    /// Stops it cleanly, and returns its exit code.
    pub(crate) fn terminate(&mut self) -> Option<i32> {
        self.send_sigterm();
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
        let url = format!("http://{}{path}", self.address);
        let mut request = self.client.request(method.parse().unwrap(), url).body(body);
        for &(name, value) in headers {
            request = request.header(name, value);
        }
        if !headers.iter().any(|&(name, _)| name == "content-type") {
            request = request.header("content-type", "application/json");
        }
        request.send().unwrap()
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

    /// The value of one sample on `/metrics`. `name` includes the sample's labels.
    pub(crate) fn sample(&self, key: &str, name: &str) -> f64 {
        let response = self.send("GET", "/metrics", &[("x-api-key", key)], "");
        let text = response.text().unwrap().replace("{}", "");
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))
            .expect(&text);
        value.parse().unwrap()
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

    /// Sends a request and does not wait for the reply. The client leaves when the connection is
    /// dropped.
    pub(crate) fn begin_post(&self, path: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        let mut connection = TcpStream::connect(&self.address).unwrap();
        write!(
            connection,
            "POST {path} HTTP/1.1\r\n\
             content-type: application/json\r\n\
             content-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        connection
    }

    /// The body of a reply as it was sent, whatever its status.
    pub(crate) fn text(&self, path: &str, body: Value) -> String {
        let response = self.send("POST", path, &[], body.to_string());
        response.text().unwrap()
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

    /// The events of a streamed reply. A stream of completions must end with `[DONE]`.
    pub(crate) fn stream(&self, path: &str, body: Value) -> Vec<Value> {
        let body = merged(body, json!({"stream": true}));
        let response = self.send("POST", path, &[], body.to_string());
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
        // These fail if it has already ended.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// A line that is not UTF-8 must not hide the later ones from tests that search the log.
fn lines_of(log: impl io::Read) -> impl Iterator<Item = String> {
    BufReader::new(log)
        .split(b'\n')
        .map(|line| String::from_utf8_lossy(&line.unwrap()).into_owned())
}

/// Appends the lines to `log`, and shows all but the many that record a request.
fn keep_log(lines: impl Iterator<Item = String>, log: &Mutex<String>) {
    for line in lines {
        if !line.contains(" request id=") {
            eprintln!("{line}");
        }
        *log.lock().unwrap() += &(line + "\n");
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
