//! Cuts a text into the passages that a conversion is fitted on and tested on.
//!
//! A model gives its first position a key and a value that hardly depend on the token there, and
//! attends to them heavily. A table cannot tell positions apart, so every passage begins with one
//! particular token, whose rows are fitted for that position. Prompts to the converted model must
//! begin with it too, and the new tokenizer adds it.

use std::collections::HashSet;

use anyhow::ensure;
use reflexd_chat::{ChatProcessor, Conversation, Message, Prompt, Role};
use reflexd_model::Config;
use reflexd_step::Token;
use tracing::warn;

use crate::reader::PASSAGE_TOKENS;

/// The last tenth of the text is held out.
const HELD_OUT_DIVISOR: usize = 10;
const MIN_TOKENS: usize = 1000;
const ADVISED_TOKENS: usize = 30_000;

/// Every fourth passage is cut into the turns of a chat, so that the template's tokens are fitted
/// too.
const CHAT_INTERVAL: usize = 4;
const TURNS: [Role; 5] = [
    Role::User,
    Role::Assistant,
    Role::User,
    Role::Assistant,
    Role::User,
];

pub struct Passages {
    pub fitted: Vec<Vec<Token>>,
    pub held_out: Vec<Vec<Token>>,
    pub first_token: Option<FirstToken>,
}

/// The token that the passages begin with.
pub struct FirstToken {
    pub token: Token,
    pub text: String,
    /// Whether the original's tokenizer already puts it before plain text.
    pub is_added_to_text: bool,
    pub begins_chats: bool,
}

impl Passages {
    pub fn new(
        processor: &ChatProcessor,
        config: &Config,
        text: &str,
        max_tokens: usize,
    ) -> anyhow::Result<Self> {
        let mut tokens = processor.encode_reply(text)?;
        tokens.truncate(max_tokens);
        check_length(tokens.len(), max_tokens)?;

        let first_token = choose_first_token(processor, &tokens)?;
        let passage_len = PASSAGE_TOKENS.min(config.trained_context.max(3));
        // Each part leaves room for the first token.
        let part_len = passage_len - 1;
        let held_out_len = tokens.len() / HELD_OUT_DIVISOR;
        let (fitted_tokens, held_out_tokens) = tokens.split_at(tokens.len() - held_out_len);

        let mut fitted = Vec::new();
        for (index, part) in fitted_tokens.chunks(part_len).enumerate() {
            if index % CHAT_INTERVAL == 1
                && let Some(mut chat) = as_chat(processor, part)
            {
                chat.truncate(passage_len);
                fitted.push(chat);
            } else {
                fitted.push(as_plain_text(first_token.as_ref(), part));
            }
        }
        let held_out: Vec<Vec<Token>> = held_out_tokens
            .chunks(part_len)
            .map(|part| as_plain_text(first_token.as_ref(), part))
            .collect();

        let mut all_tokens = fitted.iter().chain(&held_out).flatten();
        ensure!(
            all_tokens.all(|token| token.index() < config.vocab_size),
            "the tokenizer gives tokens that the model has no rows for"
        );
        Ok(Self {
            fitted,
            held_out,
            first_token,
        })
    }

    pub fn distinct_tokens(&self) -> usize {
        self.fitted.iter().flatten().collect::<HashSet<_>>().len()
    }
}

fn check_length(count: usize, max_tokens: usize) -> anyhow::Result<()> {
    let source = if count == max_tokens {
        "--max-tokens"
    } else {
        "the text"
    };
    ensure!(
        count >= MIN_TOKENS,
        "{source} gives {count} tokens; \
         at least {MIN_TOKENS} are needed, and {ADVISED_TOKENS} advised"
    );
    if count < ADVISED_TOKENS {
        warn!("{source} gives {count} tokens, and a fit on fewer than {ADVISED_TOKENS} is poor");
    }
    Ok(())
}

/// Prefers the token that the tokenizer puts before plain text, then a control token that begins
/// every chat, and then the end token.
fn choose_first_token(
    processor: &ChatProcessor,
    tokens: &[Token],
) -> anyhow::Result<Option<FirstToken>> {
    let empty_text = processor.encode(&Prompt::Text(String::new()), usize::MAX)?;
    let before_text = empty_text.first().copied();

    let trial_chat = as_chat(processor, &tokens[..TURNS.len()]).unwrap_or_default();
    let is_control = |token: &Token| processor.tokenizer().visible_bytes(*token).is_empty();
    let before_chats = trial_chat.first().copied().filter(is_control);

    let Some(token) = before_text.or(before_chats).or(processor.eos_token()) else {
        return Ok(None);
    };
    Ok(Some(FirstToken {
        token,
        text: processor.tokenizer().decode(&[token]),
        is_added_to_text: before_text.is_some(),
        begins_chats: before_chats == Some(token),
    }))
}

fn as_plain_text(first_token: Option<&FirstToken>, tokens: &[Token]) -> Vec<Token> {
    let mut passage = Vec::new();
    if let Some(first_token) = first_token {
        passage.push(first_token.token);
    }
    passage.extend_from_slice(tokens);
    passage
}

/// Returns `None` if the model has no template, or has one that refuses this chat.
fn as_chat(processor: &ChatProcessor, tokens: &[Token]) -> Option<Vec<Token>> {
    let turn_len = tokens.len().div_ceil(TURNS.len());
    let messages = TURNS
        .into_iter()
        .zip(tokens.chunks(turn_len))
        .map(|(role, part)| Message::new(role, processor.tokenizer().decode(part)))
        .collect();
    let conversation = Conversation {
        messages,
        ..Conversation::default()
    };
    processor.encode_chat(&conversation, usize::MAX).ok()
}
