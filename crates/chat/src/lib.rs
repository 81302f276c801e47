//! Conversations in, events out, and the templates and tokens in between. This crate
//! knows no wire format.
//!
//! Internal to reflexd. Its interface may change in any release.

mod attachment;
mod batch;
mod cache_report;
mod conversation;
mod detokenizer;
mod error;
mod escape;
mod event;
pub mod files;
mod generation;
mod gguf;
mod grammar;
mod harmony;
mod infill;
pub mod judge;
mod local_model;
mod locate;
mod parser;
pub mod passback;
mod pre_tokenizer;
mod processor;
mod prompt_error;
mod query;
mod render;
mod reply_format;
mod route;
mod run_label;
mod shape;
#[cfg(test)]
mod testing;
mod tokenizer;
mod tool_result;

pub use attachment::{Attachment, AttachmentKind};
pub use batch::PromptBatch;
pub use cache_report::{CacheReport, ConversationPart, Divergence, Miss, MissCause};
pub use conversation::{
    CallPolicy, Conversation, EFFORTS, Message, Role, Tool, ToolCall, ToolChoice,
};
pub use detokenizer::IncrementalDetokenizer;
pub use error::{
    ApiError, ContextOverflow, ErrorKind, NO_CREDIT, OVERFLOW, PathSegment, UNSUPPORTED,
    format_path,
};
pub use event::{Choice, Event, FinishReason, Reply, Score, ScoredToken, TokenText, Usage};
pub use files::LoadError;
pub use generation::{AdapterVersion, Generation, Weights};
pub use grammar::{GrammarCompiler, GrammarError, Guide, regex_grammar};
pub use infill::{Infill, OtherFile};
pub use local_model::{Events, FieldNames, LabelScores, LocalModel, Scoring};
pub use parser::{Delta, Parser};
pub use processor::ChatProcessor;
pub use prompt_error::PromptError;
pub use query::{Prompt, Query, cache_scope};
pub use render::Template;
pub use route::{AUTO, LOCAL, Privacy, Reason, Route};
pub use run_label::{PlaybookLabel, RecallReport, RecallStatus, RunLabel, Skipped};
pub use tokenizer::Tokenizer;
pub use tool_result::reports_failure;
