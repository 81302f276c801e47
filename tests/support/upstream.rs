//! A stand-in for an upstream, on loopback. It answers as its script says, and keeps what it hears.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::{Map, Value, json};

/// The text of each chat reply.
pub(crate) const FROM_ABOVE: &str = "From above.";

/// What each call costs at the prices of [`Upstream::tier`]: 600 fresh tokens, 400 cached ones and 10 generated.
pub(crate) const CALL_USD: f64 = (600.0 * 10.0 + 400.0 * 1.0 + 10.0 * 50.0) / 1e6;

#[derive(Clone)]
pub(crate) struct Heard {
    /// The request line and the headers, in lower case.
    pub(crate) head: String,
    pub(crate) text: String,
    pub(crate) body: Value,
    pub(crate) time: Instant,
}

#[derive(Clone)]
pub(crate) enum Says {
    /// A status, further lines of headers, and a body.
    Whole(u16, String, String),
    Events(Vec<Value>),
    /// Sends these events, and breaks the connection.
    Cut(Vec<Value>),
    /// Sends these events, and then nothing.
    Stalls(Vec<Value>),
    Nothing,
}

pub(crate) struct Upstream {
    pub(crate) url: String,
    heard: Arc<Mutex<Vec<Heard>>>,
}

impl Says {
    pub(crate) fn json(body: Value) -> Self {
        Self::Whole(
            200,
            "content-type: application/json\r\n".into(),
            body.to_string(),
        )
    }

    pub(crate) fn error(status: u16, message: &str) -> Self {
        Self::Whole(
            status,
            String::new(),
            json!({"error": {"message": message}}).to_string(),
        )
    }

    pub(crate) fn completion(text: &str) -> Self {
        Self::json(
            json!({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage()}),
        )
    }

    /// As a chat model: [`FROM_ABOVE`] to a turn, and each question's last option.
    pub(crate) fn properly(heard: &Heard) -> Self {
        if heard.body["stream"] == true {
            let end = json!({"choices": [{"delta": {}, "finish_reason": "stop"}]});
            return Self::Events(vec![
                chunk("From "),
                chunk("above."),
                end,
                json!({"choices": [], "usage": usage()}),
            ]);
        }
        let last = |(id, question): (&String, &Value)| match &question["options"] {
            Value::Object(described) => (id.clone(), json!(described.keys().next_back())),
            names => (id.clone(), json!(names.as_array().unwrap().last())),
        };
        Self::completion(&Value::Object(heard.questions().iter().map(last).collect()).to_string())
    }
}

pub(crate) fn chunk(text: &str) -> Value {
    json!({"choices": [{"delta": {"content": text}}]})
}

fn usage() -> Value {
    json!({"prompt_tokens": 1000, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 400}})
}

impl Heard {
    /// Those that a chat model was asked.
    pub(crate) fn questions(&self) -> Map<String, Value> {
        let asked: Value =
            serde_json::from_str(self.body["messages"][1]["content"].as_str().unwrap()).unwrap();
        asked["questions"].as_object().unwrap().clone()
    }
}

impl Upstream {
    /// The script gets each request with the number of those before it, and may block.
    pub(crate) fn start(script: impl Fn(&Heard, usize) -> Says + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = Self {
            url: format!("http://{}/v1", listener.local_addr().unwrap()),
            heard: Arc::default(),
        };
        let shared = Arc::new((script, Arc::clone(&upstream.heard)));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let shared = Arc::clone(&shared);
                std::thread::spawn(move || {
                    let ((script, log), Some(heard)) = (&*shared, hear(&stream)) else {
                        return;
                    };
                    let mut log = log.lock().unwrap();
                    let before = log.len();
                    log.push(heard.clone());
                    drop(log);
                    say(script(&heard, before), &mut stream).ok();
                });
            }
        });
        upstream
    }

    pub(crate) fn proper() -> Self {
        Self::start(|heard, _| Says::properly(heard))
    }

    pub(crate) fn always(says: Says) -> Self {
        Self::start(move |_, _| says.clone())
    }

    pub(crate) fn heard(&self) -> Vec<Heard> {
        self.heard.lock().unwrap().clone()
    }

    /// Its table in a config file, with `more` keys.
    pub(crate) fn tier(&self, name: &str, more: &str) -> String {
        let prices = "{input = 10, cached_input = 1, output = 50}";
        format!(
            "[[upstreams]]\nname = {name:?}\nurl = {:?}\nmodel = \"big\"\nprices = {prices}\n{more}\n",
            self.url
        )
    }
}

/// `None` if the server was stopped in the middle of its request.
fn hear(stream: &TcpStream) -> Option<Heard> {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut head).ok()? > 2 {}
    let head = head.to_lowercase();
    if head.starts_with("get ") {
        return Some(Heard {
            head,
            body: Value::Null,
            text: String::new(),
            time: Instant::now(),
        });
    }
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "))?
        .parse()
        .unwrap();
    let text = std::io::read_to_string(reader.take(length)).ok()?;
    Some(Heard {
        head,
        body: serde_json::from_str(&text).ok()?,
        text,
        time: Instant::now(),
    })
}

fn say(says: Says, stream: &mut TcpStream) -> std::io::Result<()> {
    const OPENING: &str = "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
    let framed = |data: String| {
        format!(
            "{:x}\r\ndata: {data}\n\n\r\n",
            data.len() + "data: \n\n".len()
        )
    };
    let opened = |events: &[Value]| {
        events.iter().fold(OPENING.to_owned(), |text, next| {
            text + &framed(next.to_string())
        })
    };
    let text = match &says {
        Says::Whole(status, headers, body) => {
            format!(
                "HTTP/1.1 {status} \r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n{body}",
                body.len()
            )
        }
        Says::Events(events) => opened(events) + &framed("[DONE]".into()) + "0\r\n\r\n",
        Says::Cut(events) | Says::Stalls(events) => opened(events),
        Says::Nothing => String::new(),
    };
    stream.write_all(text.as_bytes())?;
    if matches!(says, Says::Stalls(_) | Says::Nothing) {
        stream.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
