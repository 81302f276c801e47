//! Conversations in, events out, and the templates and tokens in between. This crate knows no wire format.
//!
//! Internal to reflexd. Its interface may change in any release.

mod event;
pub mod files;
mod prompter;
mod query;
mod reply_text;
mod shield;
mod template;
mod to_json;
mod token_bytes;
mod tokenizer;

pub use event::{Choice, Event, Finish, Reply, Score, ScoredToken, TokenText, Usage};
pub use files::LoadError;
pub use prompter::{PromptError, Prompter};
pub use query::{Conversation, Message, Prompt, Query, Role};
pub use reply_text::ReplyText;
pub use tokenizer::Tokenizer;
