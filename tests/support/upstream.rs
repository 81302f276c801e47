//! A mock upstream on loopback. It answers as its script says, and keeps the requests that it gets.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use serde_json::{Map, Value, json};

/// The text of each chat reply.
pub(crate) const UPSTREAM_TEXT: &str = "From above.";

/// What each call costs at the prices of [`Upstream::config`]: 600 fresh tokens, 400 cached ones
/// and 10 generated.
pub(crate) const CALL_USD: f64 = (600.0 * 10.0 + 400.0 * 1.0 + 10.0 * 50.0) / 1e6;

/// A request that the upstream has received.
#[derive(Clone)]
pub(crate) struct Received {
    /// The request line and the headers, in lower case.
    pub(crate) head: String,
    /// The body as it was sent.
    pub(crate) text: String,
    pub(crate) body: Value,
    pub(crate) time: Instant,
}

impl Received {
    /// The state and the questions of a decision that was put to a chat model.
    pub(crate) fn decision(&self) -> Value {
        let user_message = self.body["messages"][1]["content"].as_str().unwrap();
        serde_json::from_str(user_message).unwrap()
    }

    pub(crate) fn questions(&self) -> Map<String, Value> {
        self.decision()["questions"].as_object().unwrap().clone()
    }
}

/// How the upstream responds to a request.
#[derive(Clone)]
pub(crate) enum MockResponse {
    /// Sends a status, further lines of headers, and a body.
    Whole(u16, String, String),
    /// Sends these events, and ends the stream properly.
    Events(Vec<Value>),
    /// Sends these events, and breaks the connection.
    Cut(Vec<Value>),
    /// Sends these events, and keeps the connection open.
    Stalls(Vec<Value>),
    /// Sends nothing, and keeps the connection open.
    Nothing,
}

impl MockResponse {
    pub(crate) fn json(body: Value) -> Self {
        let headers = "content-type: application/json\r\n".to_owned();
        Self::Whole(200, headers, body.to_string())
    }

    pub(crate) fn error(status: u16, message: &str) -> Self {
        let body = json!({"error": {"message": message}});
        Self::Whole(status, String::new(), body.to_string())
    }

    pub(crate) fn completion(text: &str) -> Self {
        let choice = json!({"message": {"content": text}, "finish_reason": "stop"});
        Self::json(json!({"choices": [choice], "usage": usage()}))
    }

    /// Answers as a chat model would: a turn with [`UPSTREAM_TEXT`], and each question with its
    /// last option.
    pub(crate) fn healthy(request: &Received) -> Self {
        if request.body["stream"] == true {
            return Self::Events(vec![
                chunk("From "),
                chunk("above."),
                json!({"choices": [{"delta": {}, "finish_reason": "stop"}]}),
                json!({"choices": [], "usage": usage()}),
            ]);
        }

        let answers: Value = request
            .questions()
            .into_iter()
            .map(|(id, question)| (id, last_option(&question)))
            .collect();
        Self::completion(&answers.to_string())
    }
}

/// A question has its options either as a list of names, or as an object with their descriptions.
fn last_option(question: &Value) -> Value {
    match &question["options"] {
        Value::Object(described) => json!(described.keys().next_back()),
        names => json!(names.as_array().unwrap().last()),
    }
}

/// An event of a streamed chat completion.
pub(crate) fn chunk(text: &str) -> Value {
    json!({"choices": [{"delta": {"content": text}}]})
}

fn usage() -> Value {
    json!({
        "prompt_tokens": 1000,
        "completion_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 400},
    })
}

pub(crate) struct Upstream {
    pub(crate) url: String,
    requests: Arc<Mutex<Vec<Received>>>,
}

impl Upstream {
    /// The script gets each request with the number of those before it, and may block.
    pub(crate) fn start(
        script: impl Fn(&Received, usize) -> MockResponse + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = Self {
            url: format!("http://{}/v1", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };

        let script = Arc::new(script);
        let requests = Arc::clone(&upstream.requests);
        thread::spawn(move || {
            for stream in listener.incoming() {
                let script = Arc::clone(&script);
                let requests = Arc::clone(&requests);
                thread::spawn(move || handle(stream.unwrap(), &*script, &requests));
            }
        });
        upstream
    }

    /// An upstream that answers every request, without a fault.
    pub(crate) fn healthy() -> Self {
        Self::start(|request, _| MockResponse::healthy(request))
    }

    /// A healthy upstream that holds its answers back while the test has `gate` locked.
    pub(crate) fn gated(gate: &Arc<Mutex<()>>) -> Self {
        let gate = Arc::clone(gate);
        Self::start(move |request, _| {
            drop(gate.lock());
            MockResponse::healthy(request)
        })
    }

    pub(crate) fn always(response: MockResponse) -> Self {
        Self::start(move |_, _| response.clone())
    }

    /// The requests that it has received so far, oldest first.
    pub(crate) fn requests(&self) -> Vec<Received> {
        self.requests.lock().unwrap().clone()
    }

    /// Its table in a config file, with `more` keys.
    pub(crate) fn config(&self, name: &str, more: &str) -> String {
        let url = &self.url;
        format!(
            "[[upstreams]]\n\
             name = {name:?}\n\
             url = {url:?}\n\
             model = \"big\"\n\
             prices = {{input = 10, cached_input = 1, output = 50}}\n\
             {more}\n"
        )
    }
}

/// Serves the one request of a connection.
fn handle(
    mut stream: TcpStream,
    script: &impl Fn(&Received, usize) -> MockResponse,
    requests: &Mutex<Vec<Received>>,
) {
    let Some(request) = read_request(&stream) else {
        return;
    };
    let earlier = {
        let mut requests = requests.lock().unwrap();
        requests.push(request.clone());
        requests.len() - 1
    };

    // The server hangs up when it times out, and when its own client leaves.
    respond(script(&request, earlier), &mut stream).ok();
}

/// Returns `None` if the server was stopped in the middle of its request.
fn read_request(stream: &TcpStream) -> Option<Received> {
    let mut reader = BufReader::new(stream);
    let mut head = String::new();
    while reader.read_line(&mut head).ok()? > "\r\n".len() {}
    let head = head.to_lowercase();

    let mut text = String::new();
    let mut body = Value::Null;
    if !head.starts_with("get ") {
        let length = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))?;
        text = io::read_to_string(reader.take(length.parse().unwrap())).ok()?;
        body = serde_json::from_str(&text).ok()?;
    }
    Some(Received {
        head,
        text,
        body,
        time: Instant::now(),
    })
}

fn respond(response: MockResponse, stream: &mut TcpStream) -> io::Result<()> {
    let text = match &response {
        MockResponse::Whole(status, headers, body) => format!(
            "HTTP/1.1 {status} \r\n\
             connection: close\r\n\
             content-length: {}\r\n\
             {headers}\r\n{body}",
            body.len()
        ),
        MockResponse::Events(events) => open_stream(events) + &event_frame("[DONE]") + "0\r\n\r\n",
        MockResponse::Cut(events) | MockResponse::Stalls(events) => open_stream(events),
        MockResponse::Nothing => String::new(),
    };
    stream.write_all(text.as_bytes())?;

    if matches!(response, MockResponse::Stalls(_) | MockResponse::Nothing) {
        // This returns when the server hangs up.
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

/// The head of a streamed response, and these events.
fn open_stream(events: &[Value]) -> String {
    let mut text = String::from(
        "HTTP/1.1 200 OK\r\n\
         connection: close\r\n\
         content-type: text/event-stream\r\n\
         transfer-encoding: chunked\r\n\r\n",
    );
    for event in events {
        text += &event_frame(&event.to_string());
    }
    text
}

/// A server-sent event as one chunk of HTTP's chunked encoding.
fn event_frame(data: &str) -> String {
    let event = format!("data: {data}\n\n");
    format!("{:x}\r\n{event}\r\n", event.len())
}
