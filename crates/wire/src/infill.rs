//! llama.cpp's `POST /infill`, which editors' plugins ask for the middle of a file.

use reflexd_chat::{ApiError, Event, FinishReason, Infill, OtherFile, Prompt, Query, Reply};
use serde_json::{Value, json};

use crate::codec::{DecodeContext, ReplyEncoder};
use crate::extension::extension_body;
use crate::field::Field;
use crate::openai::error_body;
use crate::options::{base_query, decode_stop_strings};
use crate::sse::data_event;

const SUFFIX: &str = "input_suffix";
const UNNAMED_FILE: &str = "tmp";

pub(crate) fn decode(
    request: &Field<'_>,
    context: &DecodeContext<'_>,
) -> Result<(Query, Box<dyn ReplyEncoder>), ApiError> {
    let prompt = Prompt::Infill(Box::new(decode_infill(request)?));
    let mut query = base_query(request, vec![prompt], context.sampling)?;
    query.stop = decode_stop_strings(request, "stop")?;

    // In this protocol, -1 stands for no limit, and for a random seed.
    if let Some(limit) = request.get("n_predict").or(request.get("max_tokens")) {
        query.max_tokens = limit.integer(-1..=i64::MAX)?.try_into().ok();
    }
    if request.value["seed"] == -1 {
        query.seed = None;
    }
    if let Some(penalty) = request.get("repeat_penalty") {
        query.sampling.repetition_penalty = penalty.number(0.01..=100.0)?;
    }

    let encoder = InfillEncoder {
        model: context.model.to_owned(),
        reply: Reply::default(),
    };
    Ok((query, Box::new(encoder)))
}

fn decode_infill(request: &Field<'_>) -> Result<Infill, ApiError> {
    let mut other_files = Vec::new();
    for chunk in request.list("input_extra")? {
        let name = chunk.optional("filename", Field::string)?;
        other_files.push(OtherFile {
            name: name.unwrap_or(UNNAMED_FILE).to_owned(),
            text: chunk.require("text")?.string()?.to_owned(),
        });
    }
    Ok(Infill {
        prefix: request.require("input_prefix")?.string()?.to_owned(),
        typed: request.string_or_empty("prompt")?,
        suffix: request.require(SUFFIX)?.string()?.to_owned(),
        other_files,
        field: SUFFIX,
    })
}

struct InfillEncoder {
    model: String,
    reply: Reply,
}

impl ReplyEncoder for InfillEncoder {
    fn opening(&mut self) -> String {
        String::new()
    }

    fn push(&mut self, event: Event) -> String {
        self.reply.absorb(event.clone());
        match event {
            Event::Output { text, .. } => {
                data_event(json!({"index": 0, "content": text, "stop": false}))
            }
            Event::Usage(_) => data_event(self.last_body("")),
            _ => String::new(),
        }
    }

    fn fail(&mut self, error: &ApiError) -> String {
        data_event(error_body(error))
    }

    fn whole(&self) -> String {
        let choice = self.reply.choices.first();
        let content = choice.map_or("", |choice| &choice.text);
        self.last_body(content).to_string()
    }
}

impl InfillEncoder {
    fn last_body(&self, content: &str) -> Value {
        let choice = self.reply.choices.first();
        let (stop_type, stopping_word) = match choice.and_then(|choice| choice.finish.as_ref()) {
            Some(FinishReason::StopString(word)) => ("word", word.as_str()),
            Some(FinishReason::Length) => ("limit", ""),
            _ => ("eos", ""),
        };
        let usage = self.reply.usage;
        json!({
            "index": 0,
            "content": content,
            "stop": true,
            "model": self.model,
            "stop_type": stop_type,
            "stopping_word": stopping_word,
            "tokens_predicted": usage.generated_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": false,
            "reflexd": extension_body(None, self.reply.cache.as_ref(), self.reply.run.as_ref()),
        })
    }
}
