//! The parts that decisions and chat turns share.

use std::sync::Arc;

use reflexd_chat::{AUTO, ApiError, LOCAL, LocalModel, Privacy, Usage};
use reflexd_wire::{Policy, RoutingOptions};

use crate::conversations::RecentEscalations;
use crate::gate::{Gate, forbidden_in_shadow};
use crate::judge::Judge;
use crate::learn::{Learner, LearningContext};
use crate::ledger::Ledger;
use crate::model_names;
use crate::options::CascadeOptions;
use crate::threshold::max_loss_of;
use crate::upstream::{PassbackMemory, RequestKind, Upstream};

pub struct Cascade {
    /// The local model that writes the drafts of chat turns.
    pub(crate) drafter: Arc<dyn LocalModel>,
    pub(crate) judge: Judge,
    /// The upstreams, in the order that they are asked.
    upstreams: Vec<Arc<Upstream>>,
    pub(crate) ledger: Ledger,
    /// There is no learner where nothing can be stored.
    pub(crate) learner: Option<Arc<Learner>>,
    pub(crate) options: CascadeOptions,
    pub(crate) escalations: RecentEscalations,
    pub(crate) passbacks: Arc<PassbackMemory>,
}

impl Cascade {
    /// `judge` may be the same model as `drafter`.
    pub fn new(
        drafter: Arc<dyn LocalModel>,
        judge: Arc<dyn LocalModel>,
        upstreams: Vec<Upstream>,
        ledger: Ledger,
        learner: Option<Learner>,
        options: CascadeOptions,
    ) -> Self {
        Self {
            drafter,
            judge: Judge::new(judge),
            upstreams: upstreams.into_iter().map(Arc::new).collect(),
            ledger,
            learner: learner.map(Arc::new),
            options,
            escalations: RecentEscalations::default(),
            passbacks: Arc::default(),
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn learner(&self) -> Option<&Learner> {
        self.learner.as_deref()
    }

    /// Returns a future that writes what is queued for the ledger and the heads, and closes their
    /// files. It does nothing until it is awaited, and keeps no model alive.
    pub fn shutdown(&self) -> impl Future<Output = ()> + Send + use<> {
        let ledger = self.ledger.database.clone();
        let heads = self.learner().map(|learner| learner.database.clone());
        async move {
            ledger.close().await;
            if let Some(heads) = heads {
                heads.close().await;
            }
        }
    }

    /// The model names that the cascade answers chat turns for.
    pub fn chat_models(&self) -> Vec<String> {
        let mut names = vec![AUTO.to_owned()];
        for upstream in &self.upstreams {
            names.push(upstream.name().to_owned());
        }
        names
    }

    /// The model names that the cascade answers decisions for, each with a description.
    pub fn decision_models(&self) -> Vec<(&str, String)> {
        let judge = self.judge.model.name();
        let auto = format!("{judge}, and the upstreams where it is unsure");
        let local = format!("{judge} and what has been learned, with no upstream");

        let mut decision_models = vec![(AUTO, auto), (LOCAL, local)];
        for upstream in &self.upstreams {
            decision_models.push((upstream.name(), "This upstream alone".into()));
        }
        decision_models
    }

    /// Whether the answers of a tier may be trained on.
    pub fn may_learn_from(&self, tier: &str) -> bool {
        let upstream = self.upstreams.iter().find(|each| each.name() == tier);
        upstream.is_none_or(|upstream| upstream.may_teach())
    }

    /// What a tier charges for a fresh and for a cached token of such a prompt, in dollars.
    pub fn token_prices(&self, tier: &str, prompt_tokens: usize) -> Option<(f64, f64)> {
        let Some(upstream) = self.upstreams.iter().find(|each| each.name() == tier) else {
            return Some((0.0, 0.0));
        };
        let price = |cached_tokens| {
            let usage = Usage {
                prompt_tokens,
                cached_tokens,
                ..Usage::default()
            };
            Some(upstream.price(usage)? / prompt_tokens.max(1) as f64)
        };
        price(0).zip(price(prompt_tokens))
    }

    /// Gives a chat turn its playbook's policy, where that is stricter than the one in force.
    pub fn tighten(&self, routing: &mut RoutingOptions, policy: Policy) {
        let Ok(Gate::Open {
            max_loss: Some(in_force),
            is_shadow: false,
            ..
        }) = self.gate(routing, RequestKind::Chat)
        else {
            return;
        };
        if max_loss_of(policy) < in_force {
            routing.max_loss = Some(max_loss_of(policy));
        }
        // `local` gives up the loss budget, so it yields to one that somebody has asked for.
        let is_asked_for = routing.policy.is_some()
            || routing.max_loss.is_some()
            || self.options.max_loss.is_some()
            || self.options.is_policy_chosen;
        if policy == Policy::Local && !is_asked_for {
            routing.policy = Some(Policy::Local);
        }
    }

    /// How firmly the text of a chat turn or a text completion is held on this machine.
    pub fn privacy_of_turn(&self, routing: &RoutingOptions) -> Privacy {
        let model = routing.model.as_ref();
        let is_routed = model.is_some_and(|name| self.chat_models().contains(name));
        match self.privacy(routing, RequestKind::Chat) {
            Privacy::Open if !is_routed => Privacy::LocalModel,
            privacy => privacy,
        }
    }

    pub fn privacy_of_decision(&self, routing: &RoutingOptions) -> Privacy {
        self.privacy(routing, RequestKind::Decision)
    }

    fn privacy(&self, routing: &RoutingOptions, kind: RequestKind) -> Privacy {
        if self.options.is_local(routing) {
            return Privacy::LocalPolicy;
        }
        match self.gate(routing, kind) {
            Ok(Gate::Open { .. } | Gate::Pinned(_)) => Privacy::Open,
            Ok(Gate::Closed(_)) | Err(_) => Privacy::LocalModel,
        }
    }

    /// Whether a chat turn that is too long for the local model can still be served.
    pub fn escalates_chat(&self) -> bool {
        self.options.policy != Policy::Local && self.last_upstream(RequestKind::Chat).is_some()
    }

    /// Refuses any request whose `model` is a misspelling of one that the server knows.
    pub fn check_model(&self, routing: &RoutingOptions) -> Result<(), ApiError> {
        let Some(model) = routing.model.as_deref() else {
            return Ok(());
        };
        let upstreams: Vec<&str> = self.upstreams.iter().map(|each| each.name()).collect();
        let named = &self.options.named_models;
        model_names::check_spelling(model, &self.local_model_names(), &upstreams, named)
    }

    /// Checks a request that goes past the cascade to the model `served`. In shadow it must ask for
    /// that model by name, or an app that still sends its provider's would get local answers.
    pub fn check_unrouted(&self, routing: &RoutingOptions, served: &str) -> Result<(), ApiError> {
        let model = routing.model.as_deref().unwrap_or_default();
        let is_named = model_names::is_local(model)
            || model == served
            || self.options.named_models.iter().any(|name| name == model);
        let is_meant = is_named && routing.policy != Some(Policy::Shadow);
        if self.options.is_shadow(routing) && !is_meant {
            let why = "this `model` means the local one; ask for `auto`";
            return Err(forbidden_in_shadow("model", why));
        }
        Ok(())
    }

    pub(crate) fn gate(
        &self,
        routing: &RoutingOptions,
        kind: RequestKind,
    ) -> Result<Gate, ApiError> {
        let local_models = self.local_model_names();
        Gate::new(&self.options, &self.upstreams, &local_models, routing, kind)
    }

    /// This is for prices and estimates. Calls go only to the upstreams of a request's gate.
    pub(crate) fn last_upstream(&self, kind: RequestKind) -> Option<&Arc<Upstream>> {
        self.upstreams.iter().rfind(|each| each.serves(kind))
    }

    /// Whether there are upstreams, and all of them speak only System One.
    pub(crate) fn escalates_only_decisions(&self) -> bool {
        !self.upstreams.is_empty() && self.last_upstream(RequestKind::Chat).is_none()
    }

    /// The teacher here is the server's and not the gate's, so that what was learned from it also
    /// serves a request that may not reach it.
    pub(crate) fn learning_context<'a>(
        &'a self,
        scope: &'a str,
        gate: &Gate,
        kind: RequestKind,
    ) -> LearningContext<'a> {
        let teacher = match self.last_upstream(kind) {
            Some(upstream) if upstream.may_teach() => upstream.identity.as_str(),
            _ => "",
        };
        LearningContext {
            scope,
            teacher,
            max_loss: gate.max_loss(),
            draw: fastrand::f64(),
        }
    }

    fn local_model_names(&self) -> Vec<&str> {
        let mut names = vec![self.drafter.name(), self.judge.model.name()];
        names.extend(self.options.named_models.iter().map(String::as_str));
        names
    }
}
