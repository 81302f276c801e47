//! A request to a tier, and the fields that the tier has been found to refuse.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use reflexd_chat::{Conversation, Message, Role};
use reflexd_wire::upstream::{Api, Concession, Turn};
use serde_json::Value;

use super::failure::{Failure, Kind};
use super::redaction::without_quotes;
use super::usage::Size;
use super::{Bill, Upstream, UpstreamConfig};

/// Where a limit is needed, and neither the client nor the config gives one.
const DEFAULT_OUTPUT_TOKENS: usize = 16_384;

const REMEMBERED_CONCESSIONS: usize = 64;

/// The model behind a name can change.
const CONCESSION_LIFE: Duration = Duration::from_secs(3600);

/// What a refusal of an answer's schema mentions.
const FORMAT_WORDS: [&str; 2] = ["schema", "format"];

pub(super) struct Order {
    body: Body,
    max_output_tokens: Option<usize>,
    pub(super) timeout: Duration,
    text_bytes: usize,
    images: usize,
    image_bytes: usize,
}

enum Body {
    /// Its prompt says what form the answer takes, so it can do without structured output.
    Questions(Value),
    /// `in_words` has the answer's schema in its prompt. Each provider enforces only some schemas, and refuses the rest.
    Chat {
        json: Value,
        in_words: Option<Value>,
    },
    Verbatim(String),
}

#[derive(Default)]
pub(super) struct Concessions(Mutex<VecDeque<(Concession, Instant)>>);

impl UpstreamConfig {
    pub(super) fn output_limit(&self, asked: Option<usize>) -> Option<usize> {
        asked
            .into_iter()
            .chain(self.max_output_tokens.map(|limit| limit.get() as usize))
            .min()
    }
}

impl Order {
    /// `turn` needs no model, and its limit is only the client's.
    pub(super) fn of_turn(
        tier: &Upstream,
        api: Api,
        turn: Turn<'_>,
        bill: &Bill,
    ) -> Result<Self, Failure> {
        let needs_limit = api == Api::Messages || tier.ledger.has_budget_for(&bill.payer);
        let max_tokens = tier
            .config
            .output_limit(turn.max_tokens)
            .or(needs_limit.then_some(DEFAULT_OUTPUT_TOKENS));
        let request = |conversation: &Conversation| {
            let json = api.request(Turn {
                model: tier.config.model.as_deref(),
                max_tokens,
                conversation,
                ..turn
            });
            let mut json = json.map_err(|cause| Failure::new(Kind::Refused, cause))?;
            merge(&mut json, &tier.config.extra_body.clone().into());
            if tier.config.salt_cache.unwrap_or(bill.is_private) {
                json["cache_salt"] = (*bill.cache_salt).into();
            }
            Ok(json)
        };
        let json = request(turn.conversation)?;
        let (body, timeout) = if turn.is_chat {
            let in_words = with_schema_in_words(turn.conversation)
                .as_ref()
                .map(request)
                .transpose()?;
            (Body::Chat { json, in_words }, tier.config.chat_timeout())
        } else {
            (Body::Questions(json), tier.config.decision_timeout())
        };
        Ok(Self {
            body,
            max_output_tokens: max_tokens,
            timeout,
            text_bytes: turn.conversation.text_bytes(),
            images: turn.conversation.images().count(),
            image_bytes: turn
                .conversation
                .images()
                .map(|image| image.url.len())
                .sum(),
        })
    }

    pub(super) fn verbatim(
        body: String,
        text_bytes: usize,
        max_output_tokens: usize,
        timeout: Duration,
    ) -> Self {
        Self {
            body: Body::Verbatim(body),
            max_output_tokens: Some(max_output_tokens),
            timeout,
            text_bytes,
            images: 0,
            image_bytes: 0,
        }
    }

    pub(super) fn text(&self) -> String {
        match &self.body {
            Body::Questions(json) | Body::Chat { json, .. } => json.to_string(),
            Body::Verbatim(text) => text.clone(),
        }
    }

    pub(super) fn size(&self, text: &str) -> Size {
        let bytes = text.len().saturating_sub(self.image_bytes);
        Size {
            bytes,
            text_bytes: self.text_bytes,
            images: self.images,
            max_output_tokens: self.max_output_tokens,
        }
    }

    /// An upstream's short message, without what it quotes of this request.
    pub(super) fn redact(&self, message: &str) -> String {
        match &self.body {
            Body::Questions(json) | Body::Chat { json, .. } => without_quotes(message, json),
            Body::Verbatim(text) => {
                without_quotes(message, &serde_json::from_str(text).unwrap_or_default())
            }
        }
    }

    /// Drops what a refusal is about, if the request can do without it.
    pub(super) fn concede(&mut self, complaint: &str) -> Option<Concession> {
        let concession = match &self.body {
            Body::Questions(json) => {
                Concession::named_in(complaint, json).or_else(|| Concession::of_format(json))
            }
            Body::Chat { json, .. } => Concession::named_in(complaint, json),
            Body::Verbatim(_) => None,
        };
        concession.inspect(|concession| self.grant(concession))
    }

    fn grant(&mut self, concession: &Concession) {
        match &mut self.body {
            Body::Questions(json) => concession.apply(json),
            Body::Chat { json, in_words } if !concession.is_of_format() => {
                std::iter::once(json)
                    .chain(in_words)
                    .for_each(|json| concession.apply(json));
            }
            Body::Chat { .. } | Body::Verbatim(_) => {}
        }
    }

    /// Returns whether the refusal was about a schema, and the request has changed for it.
    pub(super) fn put_format_in_words(&mut self, complaint: &str) -> bool {
        let Body::Chat { json, in_words } = &mut self.body else {
            return false;
        };
        let is_about_it = FORMAT_WORDS.iter().any(|word| complaint.contains(word));
        in_words
            .take_if(|_| is_about_it)
            .map(|in_words| *json = in_words)
            .is_some()
    }
}

fn with_schema_in_words(conversation: &Conversation) -> Option<Conversation> {
    let request = format!(
        "Answer with JSON that fits this schema, and nothing else: {}",
        conversation.answer_schema.as_ref()?
    );
    let mut conversation = Conversation {
        answer_schema: None,
        ..conversation.clone()
    };
    let leading = conversation
        .messages
        .iter()
        .take_while(|message| message.role == Role::System)
        .count();
    conversation
        .messages
        .insert(leading, Message::new(Role::System, request));
    Some(conversation)
}

/// Objects are merged member by member, so that an effort does not displace the format beside it.
fn merge(body: &mut Value, extra: &Value) {
    match (body, extra) {
        (Value::Object(members), Value::Object(more)) => {
            more.iter()
                .for_each(|(name, value)| merge(members.entry(name).or_insert(Value::Null), value));
        }
        (body, extra) => *body = extra.clone(),
    }
}

impl Concessions {
    pub(super) fn apply_to(&self, order: &mut Order) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|(_, since)| since.elapsed() < CONCESSION_LIFE);
        known
            .iter()
            .for_each(|(concession, _)| order.grant(concession));
    }

    /// For those that led to an answer. Any other refusal was about something else.
    pub(super) fn remember(&self, tier: &str, conceded: Vec<Concession>) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for concession in conceded {
            if known
                .iter()
                .all(|(other, _)| other.field() != concession.field())
            {
                tracing::warn!(
                    "the tier {tier} refuses `{}`, so it is asked without",
                    concession.field()
                );
            }
            known.push_front((concession, Instant::now()));
            known.truncate(REMEMBERED_CONCESSIONS);
        }
    }
}
