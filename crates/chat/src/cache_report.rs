//! What the cache supplied of a prompt, and why no more.

use std::ops::AddAssign;

use crate::Role;

/// The four counts add up to the prompt.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CacheReport {
    pub device: usize,
    pub host: usize,
    pub disk: usize,
    pub computed: usize,
    pub miss: Option<Miss>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Miss {
    /// The tokens from this one on had been computed before.
    Lost {
        token: usize,
        cause: Loss,
    },
    Diverged(Box<Divergence>),
}

impl Miss {
    /// Clients and the metrics depend on these.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Lost {
                cause: Loss::Evicted,
                ..
            } => "evicted",
            Self::Lost {
                cause: Loss::NoSnapshot,
                ..
            } => "no_snapshot",
            Self::Lost {
                cause: Loss::SlowerToRestore,
                ..
            } => "slower_to_restore",
            Self::Lost {
                cause: Loss::Unreadable,
                ..
            } => "unreadable",
            Self::Diverged(divergence) if divergence.is_only_in_tokens => "retokenized",
            Self::Diverged(_) => "diverged",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Evicted,
    NoSnapshot,
    SlowerToRestore,
    Unreadable,
}

/// Where a prompt parts from a close relative.
#[derive(Clone, Debug, PartialEq)]
pub struct Divergence {
    pub token: usize,
    pub place: Option<Place>,
    /// A few of the prompt's own words, before it and from there on. The relative's may be another person's.
    pub before: String,
    pub sent: String,
    /// The two have the same text there, in other tokens.
    pub is_only_in_tokens: bool,
}

/// A part of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Message { index: usize, role: Role },
    Tool { name: String },
}

/// For a request with several prompts. The first miss stands for all.
impl AddAssign for CacheReport {
    fn add_assign(&mut self, more: Self) {
        self.device += more.device;
        self.host += more.host;
        self.disk += more.disk;
        self.computed += more.computed;
        self.miss = self.miss.take().or(more.miss);
    }
}
