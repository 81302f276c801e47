//! Turns the server's policy and a request's routing options into the rule for escalating that
//! request. A request reaches an upstream only through its gate.

use std::sync::Arc;

use reflexd_chat::{ApiError, ErrorKind, LOCAL, Reason, Route};
use reflexd_wire::{Policy, RoutingOptions, random_id};

use crate::learn::Prediction;
use crate::ledger::Forecast;
use crate::model_names;
use crate::options::{CascadeOptions, OnFailure};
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
        /// An answer that is likely enough is escalated too.
        is_shadow: bool,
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
        let must_stay_local = options.is_local(routing) || names_a_local_model;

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
        // Neither wish may be overridden: one protects the text, and the other the answer.
        if must_stay_local && options.is_shadow(routing) {
            let field = if names_a_local_model {
                "model"
            } else {
                "reflexd.policy"
            };
            return Err(forbidden_in_shadow(field, "this request must stay local"));
        }
        if must_stay_local {
            return Ok(Self::Closed(Reason::Policy));
        }

        let mut upstreams = upstreams.to_vec();
        upstreams.retain(|upstream| upstream.serves(kind));
        if upstreams.is_empty() && options.is_shadow(routing) {
            return Err(forbidden_in_shadow(
                "model",
                "no upstream takes this request",
            ));
        }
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
        let is_shadow = options.is_shadow(routing);
        let requested_policy = routing.policy.filter(|&policy| policy != Policy::Shadow);
        let requested_loss = routing.max_loss.or(requested_policy.map(max_loss_of));
        let explicit_threshold = match requested_loss {
            // Shadow is there to earn certificates, and a fixed threshold earns none.
            _ if is_shadow => None,
            Some(_) => routing.threshold,
            None => routing.threshold.or(options.threshold),
        };
        if let Some(fixed_threshold) = explicit_threshold {
            return Self::Open {
                fixed_threshold,
                max_loss: None,
                upstreams,
                is_shadow,
            };
        }

        let servers_loss = options.max_loss.unwrap_or(max_loss_of(options.policy));
        let max_loss = requested_loss.unwrap_or(servers_loss);
        Self::Open {
            fixed_threshold: fixed_threshold(max_loss),
            max_loss: Some(max_loss),
            upstreams,
            is_shadow,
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

    pub(crate) fn is_shadow(&self) -> bool {
        matches!(
            self,
            Self::Open {
                is_shadow: true,
                ..
            }
        )
    }

    /// A request that is due an upstream's answer never falls back on a local one.
    pub(crate) fn on_failure(&self, options: &CascadeOptions) -> OnFailure {
        if self.is_pinned() || self.is_shadow() {
            OnFailure::Error
        } else {
            options.on_failure
        }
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

    /// Returns whether a local answer passes its threshold, and notes why in its route. Outside
    /// shadow, it is then kept.
    pub(crate) fn admit(
        &self,
        probability: f64,
        prediction: Option<&Prediction>,
        route: &mut Route,
    ) -> bool {
        let max_loss = self.max_loss();
        let threshold = max_loss.and_then(|max_loss| certified_threshold(prediction, max_loss));
        self.admit_at(probability, threshold, route)
    }

    /// The loss budgets to forecast: each policy's and the request's own. Only shadow has any.
    pub(crate) fn forecast_budgets(&self) -> Vec<f64> {
        let Self::Open {
            max_loss,
            is_shadow: true,
            ..
        } = self
        else {
            return Vec::new();
        };
        let mut budgets = Vec::from(Policy::WITH_A_BUDGET.map(max_loss_of));
        let own = max_loss.filter(|own| !budgets.contains(own));
        budgets.extend(own);
        budgets
    }

    /// The forecasts for a request that has no local answer.
    pub(crate) fn forecast_escalation(&self) -> Vec<Forecast> {
        self.forecast_budgets()
            .into_iter()
            .map(Forecast::escalated)
            .collect()
    }

    /// What [`Self::admit`] would say under each budget.
    pub(crate) fn forecast(
        &self,
        probability: f64,
        prediction: Option<&Prediction>,
    ) -> Vec<Forecast> {
        let mut forecasts = Vec::new();
        for max_loss in self.forecast_budgets() {
            let mut threshold = Threshold::Fixed(fixed_threshold(max_loss));
            let mut audit_rate = 0.0;
            if self.teacher().is_some() {
                threshold = certified_threshold(prediction, max_loss).unwrap_or(threshold);
                audit_rate = prediction.map_or(0.0, |each| each.audit_rate(max_loss));
            }
            let is_kept = threshold.keeps(probability);
            forecasts.push(Forecast {
                max_loss,
                is_kept,
                no_call: if is_kept { 1.0 - audit_rate } else { 0.0 },
            });
        }
        forecasts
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
            _ if is_kept && self.is_shadow() => Reason::Shadow,
            _ if is_kept => Reason::Confident,
            _ => Reason::Doubtful,
        };
        is_kept
    }
}

/// Returns `None` where the fixed threshold applies, though a certificate is wanted.
fn certified_threshold(prediction: Option<&Prediction>, max_loss: f64) -> Option<Threshold> {
    match prediction {
        Some(prediction) => prediction.threshold(max_loss),
        // Nothing can be learned.
        None => Some(Threshold::Uncertified),
    }
}

pub(crate) fn forbidden_in_shadow(field: &str, why: &str) -> ApiError {
    let message =
        format!("The policy `shadow` gives no local answers, and {why}. Nothing was sent on.");
    ApiError {
        kind: ErrorKind::Forbidden,
        code: Some("policy_is_shadow"),
        ..ApiError::invalid(field, message)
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
