//! Turns the server's policy and a request's wishes into the rule for that request. No tier is reached but through it.

use std::sync::Arc;

use reflexd_chat::{ApiError, ErrorKind, LOCAL, Reason, Route};
use reflexd_wire::{Policy, Wishes, random_id};

use crate::learn::Briefing;
use crate::upstream::Upstream;
use crate::{Cascade, model_names};

pub(crate) enum Gate {
    /// The local answer stands, whatever it is.
    Shut(Reason),
    /// A local answer that is not likely enough goes to the tiers, of which there is at least one.
    Open {
        /// For where nothing is certified.
        threshold: f64,
        /// `None` if that threshold was asked for by number.
        max_loss: Option<f64>,
        tiers: Vec<Arc<Upstream>>,
    },
    Pinned(Arc<Upstream>),
}

/// How likely a local answer must be to stay.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Bar {
    Fixed(f64),
    Certified(f64),
    /// None stays, since no threshold is certified for it.
    Unproven,
    /// None stays, since the certificate is about other states.
    Unfamiliar,
}

impl Bar {
    fn threshold(self) -> Option<f64> {
        match self {
            Self::Fixed(threshold) | Self::Certified(threshold) => Some(threshold),
            Self::Unproven | Self::Unfamiliar => None,
        }
    }

    pub(crate) fn keeps(self, probability: f64) -> bool {
        self.threshold()
            .is_some_and(|threshold| probability >= threshold)
    }
}

pub fn max_loss_of(policy: Policy) -> f64 {
    match policy {
        Policy::Local => 1.0,
        Policy::Fast => 0.05,
        Policy::Balanced => 0.02,
        Policy::Quality => 0.006,
    }
}

/// That of the loosest policy within the budget.
fn fixed_threshold(max_loss: f64) -> f64 {
    let looser = [(Policy::Fast, 0.7), (Policy::Balanced, 0.9)].into_iter();
    looser
        .filter(|&(policy, _)| max_loss_of(policy) <= max_loss)
        .fold(0.99, |lowest, (_, threshold)| f64::min(lowest, threshold))
}

impl Gate {
    /// `is_able` tells the tiers that can answer this kind of request.
    pub(crate) fn new(
        cascade: &Cascade,
        wishes: &Wishes,
        is_able: fn(&Upstream) -> bool,
    ) -> Result<Self, ApiError> {
        let Cascade {
            options,
            tiers,
            drafter,
            judge,
            ..
        } = cascade;
        let is_named = |name: &str| wishes.model.as_deref() == Some(name);
        let pinned = tiers.iter().find(|tier| is_named(tier.name()));
        let is_local = options.policy == Policy::Local
            || wishes.policy == Some(Policy::Local)
            || wishes.model.as_deref().is_some_and(model_names::is_local)
            || [drafter.name(), judge.model.name()]
                .into_iter()
                .any(is_named);
        let able: Vec<Arc<Upstream>> = tiers.iter().filter(|tier| is_able(tier)).cloned().collect();
        match pinned {
            Some(_) if is_local => {
                let message = "`model` names an upstream, but under the policy `local` nothing leaves this machine.";
                Err(ApiError {
                    kind: ErrorKind::Forbidden,
                    code: Some("policy_is_local"),
                    ..ApiError::invalid("model", message)
                })
            }
            Some(tier) if is_able(tier) => Ok(Self::Pinned(Arc::clone(tier))),
            Some(_) => Err(ApiError::invalid(
                "model",
                "`model` names an upstream that makes only decisions.",
            )),
            None if is_local => Ok(Self::Shut(Reason::Policy)),
            None if able.is_empty() => Ok(Self::Shut(Reason::NoUpstream)),
            None => {
                cascade.check_model_is_not_meant_as_local(wishes)?;
                let wished_loss = wishes.max_loss.or(wishes.policy.map(max_loss_of));
                let number = wishes
                    .threshold
                    .or(options.threshold.filter(|_| wished_loss.is_none()));
                let max_loss = wished_loss
                    .or(options.max_loss)
                    .unwrap_or(max_loss_of(options.policy));
                let threshold = number.unwrap_or(fixed_threshold(max_loss));
                Ok(Self::Open {
                    threshold,
                    max_loss: number.is_none().then_some(max_loss),
                    tiers: able,
                })
            }
        }
    }

    /// The route of an answer that has yet to be judged.
    pub(crate) fn first_route(&self) -> Route {
        let (tier, reason) = match self {
            Self::Shut(reason) => (LOCAL, *reason),
            Self::Open { .. } => (LOCAL, Reason::Doubtful),
            Self::Pinned(tier) => (tier.name(), Reason::Pinned),
        };
        Route::new(random_id("dec_"), tier, reason)
    }

    pub(crate) fn tiers(&self) -> &[Arc<Upstream>] {
        match self {
            Self::Shut(_) => &[],
            Self::Open { tiers, .. } => tiers,
            Self::Pinned(tier) => std::slice::from_ref(tier),
        }
    }

    /// The tier that this request may be audited by and may teach with.
    pub(crate) fn teacher(&self) -> Option<&Arc<Upstream>> {
        if let Self::Open { tiers, .. } = self {
            tiers.last().filter(|tier| tier.teaches())
        } else {
            None
        }
    }

    pub(crate) fn is_teacher(&self, tier: &Upstream) -> bool {
        self.teacher()
            .is_some_and(|teacher| teacher.name() == tier.name())
    }

    /// The budget that a threshold is to be certified for.
    pub(crate) fn max_loss(&self) -> Option<f64> {
        if let Self::Open { max_loss, .. } = self {
            self.teacher().and(*max_loss)
        } else {
            None
        }
    }

    /// For a middle tier's answer.
    pub(crate) fn doubts(&self, probability: f64) -> bool {
        matches!(self, Self::Open { threshold, .. } if probability < *threshold)
    }

    /// `None` where the fixed threshold applies. Where a certificate is wanted and nothing can be learned, none stays.
    fn bar(&self, briefing: Option<&Briefing>) -> Option<Bar> {
        match briefing {
            Some(briefing) => briefing.bar(),
            None => self.max_loss().map(|_| Bar::Unproven),
        }
    }

    /// Notes in the route what becomes of a local answer. Returns whether it stays.
    pub(crate) fn admit(
        &self,
        probability: f64,
        briefing: Option<&Briefing>,
        route: &mut Route,
    ) -> bool {
        self.admit_at(probability, self.bar(briefing), route)
    }

    pub(crate) fn admit_at_fixed_threshold(&self, probability: f64, route: &mut Route) -> bool {
        self.admit_at(probability, None, route)
    }

    fn admit_at(&self, probability: f64, bar: Option<Bar>, route: &mut Route) -> bool {
        route.probability = Some(probability);
        let Self::Open { threshold, .. } = self else {
            return true;
        };
        let bar = bar.unwrap_or(Bar::Fixed(*threshold));
        route.threshold = bar.threshold();
        route.has_certificate = matches!(bar, Bar::Certified(_));
        route.reason = match bar {
            Bar::Unproven => Reason::Unproven,
            Bar::Unfamiliar => Reason::Unfamiliar,
            _ if bar.keeps(probability) => Reason::Confident,
            _ => Reason::Doubtful,
        };
        bar.keeps(probability)
    }
}

/// Why a request goes up that the local model has refused with this error.
pub(crate) fn reason_for_refusal(error: &ApiError) -> Reason {
    if error.overflow.is_some() {
        Reason::TooLong
    } else {
        Reason::Unsupported
    }
}
