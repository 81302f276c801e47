//! Turns the server's policy and a request's wishes into the rule for that request. No tier is reached but through it.

use std::sync::Arc;

use reflexd_chat::{LOCAL, Reason, Route};
use reflexd_wire::{ApiError, Policy, Wishes, random_id};

use crate::Cascade;
use crate::upstream::Tier;

pub(crate) enum Gate {
    /// The local answer stands, whatever it is.
    Shut(Reason),
    /// An answer that is less likely than the threshold goes to the tiers, of which there is at least one.
    Open {
        threshold: f64,
        tiers: Vec<Arc<Tier>>,
    },
    Pinned(Arc<Tier>),
}

fn threshold_of(policy: Policy) -> f64 {
    match policy {
        Policy::Local => 0.0,
        Policy::Fast => 0.7,
        Policy::Balanced => 0.9,
        Policy::Quality => 0.99,
    }
}

impl Gate {
    /// `is_able` tells the tiers that can answer this kind of request.
    pub(crate) fn new(cascade: &Cascade, wishes: &Wishes, is_able: fn(&Tier) -> bool) -> Result<Self, ApiError> {
        let Cascade { options, tiers, drafter, judge, .. } = cascade;
        let is_named = |name: &str| wishes.model.as_deref() == Some(name);
        let pinned = tiers.iter().find(|tier| is_named(tier.name()));
        let is_local = options.policy == Policy::Local
            || wishes.policy == Some(Policy::Local)
            || wishes.model.as_ref().is_some_and(|name| name.trim().eq_ignore_ascii_case(LOCAL))
            || [drafter.name(), judge.model.name()].into_iter().any(is_named);
        let able: Vec<Arc<Tier>> = tiers.iter().filter(|tier| is_able(tier)).cloned().collect();
        match pinned {
            Some(_) if is_local => {
                let message = "`model` names an upstream, but under the policy `local` nothing leaves this machine.";
                Err(ApiError { status: 403, code: Some("policy_is_local"), ..ApiError::invalid("model", message) })
            }
            Some(tier) if is_able(tier) => Ok(Self::Pinned(Arc::clone(tier))),
            Some(_) => Err(ApiError::invalid("model", "`model` names an upstream that makes only decisions.")),
            None if is_local => Ok(Self::Shut(Reason::Policy)),
            None if able.is_empty() => Ok(Self::Shut(Reason::NoUpstream)),
            None => {
                let given = wishes.threshold.or(wishes.policy.map(threshold_of)).or(options.threshold);
                Ok(Self::Open { threshold: given.unwrap_or(threshold_of(options.policy)), tiers: able })
            }
        }
    }

    /// The route of an answer that has yet to be judged.
    pub(crate) fn first_route(&self) -> Route {
        let tier = if let Self::Pinned(tier) = self { tier.name() } else { LOCAL };
        Route {
            id: random_id("dec_"),
            tier: tier.to_owned(),
            reason: self.reason(0.0),
            probability: None,
            label_mass: None,
            cost_usd: 0.0,
            degraded: None,
        }
    }

    pub(crate) fn tiers(&self) -> &[Arc<Tier>] {
        match self {
            Self::Shut(_) => &[],
            Self::Open { tiers, .. } => tiers,
            Self::Pinned(tier) => std::slice::from_ref(tier),
        }
    }

    pub(crate) fn doubts(&self, probability: f64) -> bool {
        matches!(self, Self::Open { threshold, .. } if probability < *threshold)
    }

    /// Why an answer of this probability stays or goes.
    pub(crate) fn reason(&self, probability: f64) -> Reason {
        match self {
            Self::Shut(reason) => *reason,
            Self::Open { .. } if self.doubts(probability) => Reason::Doubtful,
            Self::Open { .. } => Reason::Confident,
            Self::Pinned(_) => Reason::Pinned,
        }
    }
}

/// Why a request goes up that the local model has refused with this error.
pub(crate) fn reason_for_refusal(error: &ApiError) -> Reason {
    if error.overflow.is_some() { Reason::TooLong } else { Reason::Unsupported }
}
