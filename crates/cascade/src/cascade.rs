//! The parts that decisions and chat turns share.

use std::str::FromStr;
use std::sync::Arc;

use reflexd_chat::{LOCAL, LocalModel};
use reflexd_wire::Policy;
use serde::Deserialize;

use crate::gate::Gate;
use crate::judge::Judge;
use crate::learn::Class;
use crate::turn::Escalations;
use crate::upstream::Upstream;
use crate::{Learner, Ledger};

/// The model name that means the cascade.
pub const AUTO: &str = "auto";

/// What a client gets when an answer should have come from an upstream, and none gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// A chat turn gets its draft, if that is sound. A decision gets an error, since a program acts on it unseen.
    Auto,
    /// The best answer so far, marked as degraded.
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

pub struct Options {
    pub policy: Policy,
    /// Stands in for certified ones.
    pub threshold: Option<f64>,
    /// Replaces the policy's own.
    pub max_loss: Option<f64>,
    pub on_failure: OnFailure,
    /// The turns that follow an escalated one upstream without a draft.
    pub sticky_turns: usize,
    /// A draft that grows longer counts as truncated.
    pub draft_tokens: usize,
}

pub struct Cascade {
    pub(crate) drafter: Arc<dyn LocalModel>,
    pub(crate) judge: Judge,
    /// In the order that they are asked.
    pub(crate) tiers: Vec<Arc<Upstream>>,
    pub(crate) ledger: Ledger,
    /// `None` where nothing can be stored.
    pub(crate) learner: Option<Arc<Learner>>,
    pub(crate) options: Options,
    pub(crate) escalations: Escalations,
}

impl Cascade {
    /// `judge` may be the same model as `drafter`.
    pub fn new(
        drafter: Arc<dyn LocalModel>,
        judge: Arc<dyn LocalModel>,
        tiers: Vec<Upstream>,
        ledger: Ledger,
        learner: Option<Learner>,
        options: Options,
    ) -> Self {
        let tiers = tiers.into_iter().map(Arc::new).collect();
        Self {
            drafter,
            judge: Judge::new(judge),
            tiers,
            ledger,
            learner: learner.map(Arc::new),
            options,
            escalations: Escalations::default(),
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Once it is awaited, writes what has been queued for the ledger and the heads, and closes them. It keeps no model alive.
    pub fn closing(&self) -> impl Future<Output = ()> + Send + use<> {
        let (ledger, heads) = (
            self.ledger.database.clone(),
            self.learner().map(|learner| learner.database.clone()),
        );
        async move {
            ledger.close().await;
            heads.unwrap_or_default().close().await;
        }
    }

    pub fn learner(&self) -> Option<&Learner> {
        self.learner.as_deref()
    }

    /// What was learned from a teacher also serves a request that may not reach it.
    pub(crate) fn class<'a>(
        &'a self,
        scope: &'a str,
        gate: &Gate,
        is_able: fn(&Upstream) -> bool,
    ) -> Class<'a> {
        let teacher = self
            .tiers
            .iter()
            .rfind(|tier| is_able(tier))
            .filter(|tier| tier.teaches());
        Class {
            scope,
            teacher: teacher.map_or("", |tier| &tier.identity),
            max_loss: gate.max_loss(),
        }
    }

    /// The model names that the cascade answers chat turns for.
    pub fn models(&self) -> Vec<String> {
        std::iter::once(AUTO)
            .chain(self.tiers.iter().map(|tier| tier.name()))
            .map(str::to_owned)
            .collect()
    }

    /// The model names that it answers decisions for, each with what it does.
    pub fn deciders(&self) -> Vec<(&str, String)> {
        let judge = self.judge.model.name();
        let own = [
            (
                AUTO,
                format!("{judge}, and the upstreams where it is unsure"),
            ),
            (
                LOCAL,
                format!("{judge} and what has been learned, with no upstream"),
            ),
        ];
        own.into_iter()
            .chain(
                self.tiers
                    .iter()
                    .map(|tier| (tier.name(), "This upstream alone".into())),
            )
            .collect()
    }

    /// Whether a chat turn that is too long for the local model can still be served.
    pub fn escalates_chat(&self) -> bool {
        self.options.policy != Policy::Local && self.tiers.iter().any(|tier| tier.can_chat())
    }
}
