//! The server's settings for the cascade.

use std::str::FromStr;

use reflexd_wire::{Policy, RoutingOptions};
use serde::Deserialize;

pub struct CascadeOptions {
    pub policy: Policy,
    /// The operator has chosen that policy, and has not just left the default.
    pub is_policy_chosen: bool,
    /// A fixed threshold to use in place of the certified ones.
    pub threshold: Option<f64>,
    /// A loss budget to use in place of the policy's own.
    pub max_loss: Option<f64>,
    pub on_failure: OnFailure,
    /// After an escalated turn, this many further turns go upstream without a draft.
    pub sticky_turns: usize,
    /// A draft that grows longer than this counts as truncated.
    pub draft_tokens: usize,
    /// The names and hub ids of the presets. A request that gives one means a local model, even if
    /// this server runs another.
    pub preset_models: Vec<String>,
    /// With `[[models]]`, each name that picks one of them.
    pub named_models: Vec<String>,
}

impl CascadeOptions {
    /// Either side can keep a request on this machine, and the other cannot undo that.
    pub(crate) fn is_local(&self, routing: &RoutingOptions) -> bool {
        self.policy == Policy::Local || routing.policy == Some(Policy::Local)
    }

    /// Either side can ask for shadow, and the other cannot undo that.
    pub(crate) fn is_shadow(&self, routing: &RoutingOptions) -> bool {
        self.policy == Policy::Shadow || routing.policy == Some(Policy::Shadow)
    }
}

/// What a client gets when an answer should have come from an upstream, and none gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// A chat turn gets its draft, if that is sound. A decision gets an error, since a program
    /// acts on it without anyone looking.
    Auto,
    /// The client gets the best answer so far, marked as degraded.
    Degrade,
    Error,
}

impl FromStr for OnFailure {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "degrade" => Ok(Self::Degrade),
            "error" => Ok(Self::Error),
            _ => Err("must be auto, degrade or error"),
        }
    }
}
