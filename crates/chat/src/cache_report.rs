//! How much of a prompt the cache supplied, and why it did not supply more.

use std::ops::AddAssign;
use std::time::Duration;

use crate::conversation::Role;

/// The four counts add up to the prompt's number of tokens.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CacheReport {
    pub device: usize,
    pub host: usize,
    pub disk: usize,
    pub computed: usize,
    pub miss: Option<Miss>,
    /// From handing the prompt to the engine until its first token, even if that is held back.
    pub prefill_time: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Miss {
    /// The tokens from this one on had been computed before.
    Lost {
        token: usize,
        cause: MissCause,
    },
    Diverged(Box<Divergence>),
}

impl Miss {
    /// Clients and the metrics depend on these names.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Lost { cause, .. } => match cause {
                MissCause::Evicted => "evicted",
                MissCause::NoSnapshot => "no_snapshot",
                MissCause::SlowerToRestore => "slower_to_restore",
                MissCause::Unreadable => "unreadable",
            },
            Self::Diverged(divergence) if divergence.is_only_in_tokens => "retokenized",
            Self::Diverged(_) => "diverged",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MissCause {
    Evicted,
    NoSnapshot,
    SlowerToRestore,
    Unreadable,
}

/// Where a prompt starts to differ from a similar, earlier one.
#[derive(Clone, Debug, PartialEq)]
pub struct Divergence {
    pub token: usize,
    pub place: Option<ConversationPart>,
    /// A few of this prompt's words before that token.
    pub before: String,
    /// A few of its words from that token on. The earlier prompt may be another person's, so its
    /// words are never shown.
    pub sent: String,
    /// The two prompts have the same text there, but in different tokens.
    pub is_only_in_tokens: bool,
}

/// A part of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConversationPart {
    Message { index: usize, role: Role },
    Tool { name: String },
}

/// Adds up the reports of a request with several prompts. The first miss stands for all.
impl AddAssign for CacheReport {
    fn add_assign(&mut self, more: Self) {
        self.device += more.device;
        self.host += more.host;
        self.disk += more.disk;
        self.computed += more.computed;
        self.prefill_time = self.prefill_time.max(more.prefill_time);
        if self.miss.is_none() {
            self.miss = more.miss;
        }
    }
}
