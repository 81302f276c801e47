//! An answered chat turn, and what the parts of its prompt have cost.
//!
//! An upstream's tokenizer is not at hand. So a part's tokens are its share of the prompt's bytes,
//! times the tokens that the step was billed for.

use std::rc::Rc;

use reflexd_chat::{Conversation, LOCAL, Message, Role, Tool};
use reflexd_experience::{RunSummary, StepSummary, Turn};
use serde_json::json;

use crate::finding::Stake;

pub(crate) struct Step<'a> {
    pub(crate) run: &'a RunSummary,
    pub(crate) summary: StepSummary,
    pub(crate) turn: Turn,
    pub(crate) prompt: Rc<Prompt>,
    tokens_per_byte: f64,
}

/// A conversation as about the text that a model reads.
pub(crate) struct Prompt {
    pub(crate) tools: Vec<ToolText>,
    pub(crate) messages: Vec<(Role, String)>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ToolText {
    pub(crate) name: String,
    pub(crate) definition: String,
}

impl Prompt {
    pub(crate) fn of(conversation: &Conversation) -> Self {
        let listed = conversation.tools.iter().filter(|tool| !tool.is_deferred);
        Self {
            tools: listed.map(ToolText::of).collect(),
            messages: conversation.messages.iter().map(message_text).collect(),
        }
    }

    pub(crate) fn tool_bytes(&self) -> usize {
        self.tools.iter().map(|tool| tool.definition.len()).sum()
    }

    fn bytes(&self) -> usize {
        let texts = self.messages.iter().map(|(_, text)| text.len());
        self.tool_bytes() + texts.sum::<usize>()
    }
}

impl ToolText {
    fn of(tool: &Tool) -> Self {
        let function = json!({
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters,
        });
        Self {
            name: tool.name.clone(),
            definition: json!({"type": "function", "function": function}).to_string(),
        }
    }
}

fn message_text(message: &Message) -> (Role, String) {
    let mut text = message.without_billing_header();
    for call in &message.calls {
        text += &call.name;
        text += &call.canonical_arguments();
    }
    (message.role, text)
}

impl<'a> Step<'a> {
    pub(crate) fn new(run: &'a RunSummary, summary: StepSummary, turn: Turn) -> Self {
        let prompt = Prompt::of(&turn.conversation);
        // An image has many tokens and no text, and no tokenizer makes more than one of a byte.
        let tokens_per_byte = (summary.input_tokens as f64 / prompt.bytes().max(1) as f64).min(1.0);
        Self {
            run,
            summary,
            turn,
            prompt: Rc::new(prompt),
            tokens_per_byte,
        }
    }

    pub(crate) fn tier(&self) -> &str {
        self.summary.tier.as_deref().unwrap_or(LOCAL)
    }

    pub(crate) fn reason(&self) -> &str {
        self.summary.reason.as_deref().unwrap_or_default()
    }

    pub(crate) fn tokens(&self, bytes: usize) -> f64 {
        bytes as f64 * self.tokens_per_byte
    }

    pub(crate) fn whole(&self) -> Stake {
        Stake {
            tokens: (self.summary.input_tokens + self.summary.output_tokens) as f64,
            usd: self.summary.cost_usd,
        }
    }

    /// A part that no earlier request has had.
    pub(crate) fn new_part(&self, bytes: usize) -> Stake {
        self.priced(self.tokens(bytes), 0.0)
    }

    /// A part that has been sent before, and so is cached as far as anything was.
    pub(crate) fn old_part(&self, bytes: usize) -> Stake {
        let tokens = self.tokens(bytes);
        self.priced(tokens, tokens.min(self.summary.cached_tokens as f64))
    }

    /// What these tokens would have saved by coming from the cache.
    pub(crate) fn missed(&self, tokens: f64) -> Stake {
        let prices = self.summary.token_prices;
        Stake {
            tokens,
            usd: prices.map(|(fresh, cached)| tokens * (fresh - cached)),
        }
    }

    fn priced(&self, tokens: f64, cached_tokens: f64) -> Stake {
        let price = |(fresh, cached)| (tokens - cached_tokens) * fresh + cached_tokens * cached;
        Stake {
            tokens,
            usd: self.summary.token_prices.map(price),
        }
    }
}
