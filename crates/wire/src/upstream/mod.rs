//! The client's side of the three chat protocols: a conversation goes to an upstream, and its reply becomes events.
//!
//! A request is built from the conversation alone, so a client's credentials and metadata cannot reach it.

mod assembler;
mod chat;
mod concessions;
mod messages;
mod portable;
mod responses;
#[cfg(test)]
mod tests;

use reflexd_chat::{Conversation, Event, Usage};
use serde_json::{Map, Value};

use self::assembler::Assembler;
pub use self::concessions::Concession;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Chat,
    Responses,
    Messages,
}

/// The next turn of a conversation, as an upstream is asked for it.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub model: Option<&'a str>,
    pub conversation: &'a Conversation,
    pub sampling: &'a Map<String, Value>,
    pub stop: &'a [String],
    /// Messages requires one.
    pub max_tokens: Option<usize>,
    /// A chat turn is streamed, and cached for the turns that will follow it. A single question is neither.
    pub is_chat: bool,
}

/// Reads one reply. An error says what the upstream did, as in "sent no choices".
pub struct ReplyDecoder {
    api: Api,
    reply: Assembler,
}

impl Api {
    /// What follows the base URL.
    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "chat/completions",
            Self::Responses => "responses",
            Self::Messages => "messages",
        }
    }

    /// Fails if the protocol cannot express the turn.
    pub fn request(self, turn: Turn<'_>) -> Result<Value, &'static str> {
        if self != Self::Messages && !turn.conversation.prefill.is_empty() {
            return Err("cannot continue the assistant's text");
        }
        let turn = Turn {
            conversation: &portable::fit(turn.conversation),
            ..turn
        };
        let mut body = match self {
            Self::Chat => chat::request(turn),
            Self::Responses => responses::request(turn),
            Self::Messages => messages::request(turn),
        };
        if let Value::Object(members) = &mut body {
            members.retain(|_, member| !member.is_null());
        }
        Ok(body)
    }

    pub fn decoder(self, turn: Turn<'_>) -> ReplyDecoder {
        ReplyDecoder {
            api: self,
            reply: Assembler::new(portable::original_names(turn.conversation), turn.stop),
        }
    }
}

impl ReplyDecoder {
    /// Takes the data of one server-sent event. Returns false if it was only a sign of life.
    pub fn push(&mut self, data: &str) -> Result<bool, String> {
        if data.trim() == "[DONE]" {
            self.reply.is_over = true;
            return Ok(true);
        }
        let event: Value =
            serde_json::from_str(data).map_err(|_| "sent an event that is not JSON")?;
        fail_on_error(&event)?;
        let before = self.reply.progress();
        match self.api {
            Api::Chat => chat::read(&event, "delta", &mut self.reply),
            Api::Responses => responses::read_event(&event, &mut self.reply),
            Api::Messages => messages::read_event(&event, &mut self.reply),
        }?;
        let is_idle = match self.api {
            Api::Chat => self.reply.progress() == before,
            Api::Responses | Api::Messages => {
                matches!(
                    text(&event["type"]),
                    "ping" | "keepalive" | "response.in_progress"
                )
            }
        };
        Ok(!is_idle)
    }

    /// Takes a reply that was not streamed.
    pub fn push_whole(&mut self, body: &Value) -> Result<(), String> {
        fail_on_error(body)?;
        self.reply.is_over = true;
        match self.api {
            Api::Chat => chat::read(body, "message", &mut self.reply),
            Api::Responses => responses::read_whole(body, &mut self.reply),
            Api::Messages => messages::read_whole(body, &mut self.reply),
        }
    }

    /// The events since the last call. They never include `Finished` or `Usage`.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.reply.events)
    }

    /// Whether the upstream has said that nothing more will come.
    pub fn is_over(&self) -> bool {
        self.reply.is_over
    }

    /// Known only at the end, and only if the upstream reports it.
    pub fn usage(&self) -> Option<Usage> {
        self.reply.usage.filter(|_| self.reply.finish.is_some())
    }

    /// Messages counts the input before it starts to reply.
    pub fn usage_so_far(&self) -> Option<Usage> {
        self.reply.usage.filter(|usage| usage.prompt_tokens > 0)
    }

    /// The length of all that the upstream has generated.
    pub fn generated_bytes(&self) -> usize {
        self.reply.generated_bytes
    }

    /// Once the upstream has sent everything: the last events, up to `Finished`.
    pub fn finish(&mut self) -> Result<Vec<Event>, String> {
        self.reply.end().map(|()| self.take_events())
    }
}

fn fail_on_error(body: &Value) -> Result<(), String> {
    match [body, &body["response"]]
        .into_iter()
        .find(|part| !part["error"].is_null() || part["type"] == "error")
    {
        Some(failed) => Err(format!("reported an error: {}", complaint(failed))),
        None => Ok(()),
    }
}

/// The message of any provider's error body, with the field and the code that it names. The rest may echo the request.
pub fn complaint(body: &Value) -> String {
    let error = ["error", "detail"]
        .into_iter()
        .find_map(|name| body.get(name))
        .unwrap_or(body);
    let Some(message) = error.as_str().or(error["message"].as_str()) else {
        let faults = items(error).iter().map(|fault| match &fault["loc"] {
            Value::Array(_) => format!("{} at {}", text(&fault["msg"]), fault["loc"]),
            _ => complaint(fault),
        });
        return faults.collect::<Vec<_>>().join("; ");
    };
    let kinds = ["param", "code", "error_type", "type"]
        .into_iter()
        .filter_map(|name| error[name].as_str());
    let details = kinds.filter(|kind| *kind != "error");
    details
        .filter(|detail| !message.contains(detail))
        .fold(message.to_owned(), |text, detail| {
            format!("{text} ({detail})")
        })
}

/// Bounded, so that no sum of an upstream's counts can overflow.
pub(crate) fn token_count(value: &Value) -> Option<usize> {
    value
        .as_u64()
        .map(|count| count.min(u32::MAX.into()) as usize)
}

/// OpenAI's two protocols count alike, under other names.
fn openai_usage(usage: &Value, input: &str, output: &str) -> Option<Usage> {
    let (prompt_tokens, generated_tokens) =
        (token_count(&usage[input])?, token_count(&usage[output])?);
    let detail =
        |of: &str, name: &str| token_count(&usage[format!("{of}_details")][name]).unwrap_or(0);
    let cached_tokens = detail(input, "cached_tokens").min(prompt_tokens);
    Some(Usage {
        prompt_tokens,
        cached_tokens,
        cache_write_tokens: detail(input, "cache_write_tokens").min(prompt_tokens - cached_tokens),
        generated_tokens,
        reasoning_tokens: detail(output, "reasoning_tokens").min(generated_tokens),
    })
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
