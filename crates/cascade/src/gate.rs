//! Turns the server's policy and a request's wishes into the rule for that request. No tier is reached but through it.

use std::sync::Arc;

use reflexd_chat::{LOCAL, Reason};
use reflexd_wire::{ApiError, Policy, Wishes};

use crate::Options;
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

fn threshold_of(policy: Policy) -> Option<f64> {
    match policy {
        Policy::Local => None,
        Policy::Fast => Some(0.7),
        Policy::Balanced => Some(0.9),
        Policy::Quality => Some(0.99),
    }
}

impl Gate {
    /// `is_able` tells the tiers that can answer this kind of request.
    pub(crate) fn new(
        options: &Options,
        wishes: &Wishes,
        tiers: &[Arc<Tier>],
        is_able: fn(&Tier) -> bool,
    ) -> Result<Self, ApiError> {
        let model = wishes.model.as_deref();
        let pinned = tiers.iter().find(|tier| Some(tier.name()) == model);
        let thresholds = threshold_of(options.policy).zip(threshold_of(wishes.policy.unwrap_or(options.policy)));
        let Some((servers, requests)) = thresholds.filter(|_| model != Some(LOCAL)) else {
            let message = "`model` names an upstream, but under the policy `local` nothing leaves this machine.";
            let refusal =
                ApiError { status: 403, code: Some("policy_is_local"), ..ApiError::invalid("model", message) };
            return pinned.map_or(Ok(Self::Shut(Reason::Policy)), |_| Err(refusal));
        };
        if let Some(tier) = pinned {
            let refusal = ApiError::invalid("model", "`model` names an upstream that makes only decisions.");
            return if is_able(tier) { Ok(Self::Pinned(Arc::clone(tier))) } else { Err(refusal) };
        }
        let named = if wishes.policy.is_some() { requests } else { options.threshold.unwrap_or(servers) };
        let tiers: Vec<Arc<Tier>> = tiers.iter().filter(|tier| is_able(tier)).cloned().collect();
        Ok(match tiers.is_empty() {
            true => Self::Shut(Reason::NoUpstream),
            false => Self::Open { threshold: wishes.threshold.unwrap_or(named), tiers },
        })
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
