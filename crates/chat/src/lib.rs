//! Conversations in, events out, and the templates and tokens in between. This crate
//! knows no wire format.
//!
//! Internal to reflexd. Its interface may change in any release.

mod batch;
mod cache_report;
mod conversation;
mod error;
mod escape;
mod event;
pub mod files;
mod gguf;
mod grammar;
mod local_model;
mod locate;
mod parser;
mod prompt_error;
mod prompter;
mod query;
mod render;
mod reply_format;
mod reply_text;
mod route;
mod shape;
#[cfg(test)]
mod testing;
mod tokenizer;

pub use batch::PromptBatch;
pub use cache_report::{CacheReport, Divergence, Loss, Miss, Place};
pub use conversation::{Call, CallMode, CallPolicy, Conversation, Image, Message, Role, Tool};
pub use error::{ApiError, ErrorKind, OVERFLOW, Segment, UNSUPPORTED, spell};
pub use event::{Choice, Event, Finish, Reply, Score, ScoredToken, TokenText, Usage};
pub use files::LoadError;
pub use grammar::{GrammarError, Grammars, Guide, regex_grammar};
pub use local_model::{Events, FieldNames, LabelScores, LocalModel, Scoring};
pub use parser::{Parser, Piece};
pub use prompt_error::PromptError;
pub use prompter::Prompter;
pub use query::{Prompt, Query, cache_scope};
pub use render::Template;
pub use reply_text::ReplyText;
pub use route::{LOCAL, Reason, Route};
pub use tokenizer::Tokenizer;
