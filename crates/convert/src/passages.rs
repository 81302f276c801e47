//! Cuts a text into the passages that a conversion is fitted on and tested on.
//!
//! A model gives its first position a key and a value that hardly depend on the token there, and attends to them heavily. A
//! table cannot tell positions apart, so every passage begins with one token, whose rows are fitted for that place.

use std::collections::HashSet;

use anyhow::ensure;
use reflexd_chat::{Conversation, Message, Prompt, Prompter, Role};
use reflexd_model::Config;
use reflexd_step::Token;
use tracing::warn;

use crate::reader::PASSAGE_TOKENS;

const HELD_OUT_SHARE: usize = 10;
const LEAST_TOKENS: usize = 1000;
const ADVISED_TOKENS: usize = 30_000;

/// One passage in so many is cut into the turns of a chat, so that the template's tokens get rows too.
const PASSAGES_A_CHAT: usize = 4;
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
    pub opening: Option<Opening>,
}

/// The token that they begin with.
pub struct Opening {
    pub token: Token,
    pub text: String,
    /// By the original's tokenizer.
    pub is_added_to_text: bool,
    pub begins_chats: bool,
}

impl Passages {
    pub fn new(
        prompter: &Prompter,
        config: &Config,
        text: &str,
        max_tokens: usize,
    ) -> anyhow::Result<Self> {
        let mut tokens = prompter.encode_reply(text)?;
        tokens.truncate(max_tokens);
        let count = tokens.len();
        let source = if count == max_tokens {
            "--max-tokens"
        } else {
            "the text"
        };
        ensure!(
            count >= LEAST_TOKENS,
            "{source} gives {count} tokens; at least {LEAST_TOKENS} are needed, and {ADVISED_TOKENS} advised"
        );
        if count < ADVISED_TOKENS {
            warn!(
                "{source} gives {count} tokens, and a fit on fewer than {ADVISED_TOKENS} is poor"
            );
        }

        let own_opening = prompter
            .encode(&Prompt::Text(String::new()), usize::MAX)?
            .first()
            .copied();
        let is_control = |token: &Token| prompter.tokenizer().visible_bytes(*token).is_empty();
        let opens_chats = as_chat(prompter, &tokens[..TURNS.len()])
            .and_then(|chat| chat.first().copied().filter(is_control));
        let opening = own_opening.or(opens_chats).or(prompter.end_token());
        let len = PASSAGE_TOKENS.min(config.trained_context.max(3));
        let plain = |part: &[Token]| {
            opening
                .into_iter()
                .chain(part.iter().copied())
                .collect::<Vec<Token>>()
        };
        let (fitted, held_out) = tokens.split_at(count - count / HELD_OUT_SHARE);
        let fitted = fitted.chunks(len - 1).enumerate().map(|(index, part)| {
            let chat = (index % PASSAGES_A_CHAT == 1)
                .then(|| as_chat(prompter, part))
                .flatten();
            chat.map_or_else(|| plain(part), |chat| chat.into_iter().take(len).collect())
        });
        let passages = Self {
            fitted: fitted.collect(),
            held_out: held_out.chunks(len - 1).map(plain).collect(),
            opening: opening.map(|token| Opening {
                token,
                text: prompter.tokenizer().decode(&[token]),
                is_added_to_text: own_opening.is_some(),
                begins_chats: opens_chats == Some(token),
            }),
        };
        let is_known = passages
            .fitted
            .iter()
            .chain(&passages.held_out)
            .flatten()
            .all(|token| token.index() < config.vocab_size);
        ensure!(
            is_known,
            "the tokenizer gives tokens that the model has no rows for"
        );
        Ok(passages)
    }

    pub fn distinct_tokens(&self) -> usize {
        self.fitted.iter().flatten().collect::<HashSet<_>>().len()
    }
}

/// `None` if the model has no template, or one that refuses this.
fn as_chat(prompter: &Prompter, tokens: &[Token]) -> Option<Vec<Token>> {
    let turns = TURNS
        .into_iter()
        .zip(tokens.chunks(tokens.len().div_ceil(TURNS.len())));
    let messages = turns
        .map(|(role, part)| Message::new(role, prompter.tokenizer().decode(part)))
        .collect();
    prompter
        .encode_chat(
            &Conversation {
                messages,
                ..Conversation::default()
            },
            usize::MAX,
        )
        .ok()
}
