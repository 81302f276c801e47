//! Turns the server's policy and a request's routing options into the rule for escalating that
//! request. A request reaches an upstream only through its gate.

use std::sync::Arc;

use reflexd_chat::{ApiError, ErrorKind, LOCAL, Reason, Route};
use reflexd_wire::{Policy, RoutingOptions, random_id};

use crate::learn::Prediction;
use crate::model_names;
use crate::options::CascadeOptions;
use crate::threshold::{Threshold, fixed_threshold, max_loss_of};
use crate::upstream::{RequestKind, Upstream};

pub(crate) enum Gate {
    /// The local answer is kept, whatever it is.
    Closed(Reason),
    /// A local answer that is not likely enough is escalated.
    Open {
        /// This threshold applies where none is to be certified.
        fixed_threshold: f64,
        /// The loss budget, or `None` if the fixed threshold was asked for by number.
        max_loss: Option<f64>,
        /// There is at least one upstream.
        upstreams: Vec<Arc<Upstream>>,
    },
    /// The request names this upstream, and no other model answers it.
    Pinned(Arc<Upstream>),
}

impl Gate {
    pub(crate) fn new(
        options: &CascadeOptions,
        upstreams: &[Arc<Upstream>],
        local_models: &[&str],
        routing: &RoutingOptions,
        kind: RequestKind,
    ) -> Result<Self, ApiError> {
        let model = routing.model.as_deref();
        let names_a_local_model =
            model.is_some_and(|name| model_names::is_local(name) || local_models.contains(&name));
        let must_stay_local = options.policy == Policy::Local
            || routing.policy == Some(Policy::Local)
            || names_a_local_model;

        if let Some(pinned) = upstreams.iter().find(|each| Some(each.name()) == model) {
            if must_stay_local {
                return Err(forbidden_by_local_policy());
            }
            if !pinned.serves(kind) {
                let message = "`model` names an upstream that makes only decisions.";
                return Err(ApiError::invalid("model", message));
            }
            return Ok(Self::Pinned(Arc::clone(pinned)));
        }
        if must_stay_local {
            return Ok(Self::Closed(Reason::Policy));
        }

        let mut upstreams = upstreams.to_vec();
        upstreams.retain(|upstream| upstream.serves(kind));
        if upstreams.is_empty() {
            return Ok(Self::Closed(Reason::NoUpstream));
        }
        if let Some(model) = model {
            model_names::check_not_meant_as_local(model, local_models)?;
            model_names::check_not_a_preset(model, &options.preset_models)?;
        }
        Ok(Self::open(options, routing, upstreams))
    }

    /// What the request asks for comes before the server's options. Within each of the two, a
    /// threshold comes before a loss budget, and a loss budget before a policy.
    fn open(
        options: &CascadeOptions,
        routing: &RoutingOptions,
        upstreams: Vec<Arc<Upstream>>,
    ) -> Self {
        let requested_loss = routing.max_loss.or(routing.policy.map(max_loss_of));
        let explicit_threshold = match requested_loss {
            Some(_) => routing.threshold,
            None => routing.threshold.or(options.threshold),
        };
        if let Some(fixed_threshold) = explicit_threshold {
            return Self::Open {
                fixed_threshold,
                max_loss: None,
                upstreams,
            };
        }

        let servers_loss = options.max_loss.unwrap_or(max_loss_of(options.policy));
        let max_loss = requested_loss.unwrap_or(servers_loss);
        Self::Open {
            fixed_threshold: fixed_threshold(max_loss),
            max_loss: Some(max_loss),
            upstreams,
        }
    }

    /// The route of an answer that has yet to be judged.
    pub(crate) fn initial_route(&self) -> Route {
        let id = random_id("dec_");
        match self {
            Self::Closed(reason) => Route::new(id, LOCAL, *reason),
            Self::Open { .. } => Route::new(id, LOCAL, Reason::Doubtful),
            Self::Pinned(upstream) => Route::new(id, upstream.name(), Reason::Pinned),
        }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        matches!(self, Self::Pinned(_))
    }

    pub(crate) fn upstreams(&self) -> &[Arc<Upstream>] {
        match self {
            Self::Closed(_) => &[],
            Self::Open { upstreams, .. } => upstreams,
            Self::Pinned(upstream) => std::slice::from_ref(upstream),
        }
    }

    /// The upstream that may audit this request, and whose answers may be used as labels.
    pub(crate) fn teacher(&self) -> Option<&Arc<Upstream>> {
        match self {
            Self::Open { upstreams, .. } => upstreams.last().filter(|last| last.may_teach()),
            Self::Closed(_) | Self::Pinned(_) => None,
        }
    }

    pub(crate) fn is_teacher(&self, upstream: &Upstream) -> bool {
        self.teacher()
            .is_some_and(|teacher| teacher.name() == upstream.name())
    }

    /// The loss budget that a threshold is to be certified for. That takes a teacher.
    pub(crate) fn max_loss(&self) -> Option<f64> {
        match self {
            Self::Open { max_loss, .. } if self.teacher().is_some() => *max_loss,
            _ => None,
        }
    }

    /// Whether an upstream's answer is so unlikely that the next upstream should be asked.
    pub(crate) fn escalates_past(&self, upstream: &Upstream, probability: f64) -> bool {
        let Self::Open {
            fixed_threshold,
            upstreams,
            ..
        } = self
        else {
            return false;
        };
        let has_next = upstreams
            .last()
            .is_some_and(|last| last.name() != upstream.name());
        has_next && probability < *fixed_threshold
    }

    /// Returns whether a local answer is kept, and notes why in its route.
    pub(crate) fn admit(
        &self,
        probability: f64,
        prediction: Option<&Prediction>,
        route: &mut Route,
    ) -> bool {
        let threshold = match prediction {
            Some(prediction) => prediction.threshold(),
            // A certificate is wanted, but nothing can be learned.
            None if self.max_loss().is_some() => Some(Threshold::Uncertified),
            None => None,
        };
        self.admit_at(probability, threshold, route)
    }

    pub(crate) fn admit_at_fixed_threshold(&self, probability: f64, route: &mut Route) -> bool {
        self.admit_at(probability, None, route)
    }

    /// Without a `threshold`, the fixed one applies.
    fn admit_at(&self, probability: f64, threshold: Option<Threshold>, route: &mut Route) -> bool {
        route.probability = Some(probability);
        let Self::Open {
            fixed_threshold, ..
        } = self
        else {
            return true;
        };

        let threshold = threshold.unwrap_or(Threshold::Fixed(*fixed_threshold));
        let is_kept = threshold.keeps(probability);
        route.threshold = threshold.value();
        route.has_certificate = matches!(threshold, Threshold::Certified(_));
        route.reason = match threshold {
            Threshold::Uncertified => Reason::Unproven,
            Threshold::OutOfDistribution => Reason::Unfamiliar,
            _ if is_kept => Reason::Confident,
            _ => Reason::Doubtful,
        };
        is_kept
    }
}

fn forbidden_by_local_policy() -> ApiError {
    let message =
        "`model` names an upstream, but under the policy `local` nothing leaves this machine.";
    ApiError {
        kind: ErrorKind::Forbidden,
        code: Some("policy_is_local"),
        ..ApiError::invalid("model", message)
    }
}

/// The reason for escalating a request that the local model has refused with this error.
pub(crate) fn reason_for_refusal(error: &ApiError) -> Reason {
    if error.overflow.is_some() {
        Reason::TooLong
    } else {
        Reason::Unsupported
    }
}
