//! Builds the cascade that the settings describe.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use reflexd_cascade::{
    Cascade, CascadeOptions, Learner, Ledger, Models, OnFailure, Upstream, UpstreamConfig,
};
use reflexd_chat::LocalModel;
use reflexd_http::is_an_amount;
use reflexd_wire::{MAX_LOSS_RANGE, Policy};
use tracing::{info, warn};

use crate::settings::{Settings, state_folder};

const KEY_VARIABLE: &str = "REFLEXD_UPSTREAM_API_KEY";

/// Holds the parts of a cascade that need no model, so that a fault in them is found before a long
/// download.
pub(crate) struct CascadeBuilder {
    upstreams: Vec<Upstream>,
    ledger: Ledger,
    learner: Option<Learner>,
    /// Where the ledger is, or why there is none.
    folder: anyhow::Result<PathBuf>,
    options: CascadeOptions,
}

impl CascadeBuilder {
    pub(crate) fn new(settings: &Settings) -> anyhow::Result<Self> {
        let configs = upstream_configs(settings)?;
        check_ranges(settings)?;
        ensure!(
            settings.policy != Some(Policy::Shadow) || !configs.is_empty(),
            "--policy shadow gives only an upstream's answers, so it needs --upstream"
        );
        let (ledger, folder) = choose_ledger(settings, &configs)?;

        let mut upstreams = Vec::new();
        for config in configs {
            let name = config.name.clone();
            let upstream = Upstream::new(config, ledger.clone())
                .map_err(|problem| anyhow!("the upstream {name:?}: {problem}"))?;
            upstreams.push(upstream);
        }
        let learner = match &folder {
            Ok(folder) => Learner::open(folder)?,
            Err(_) => None,
        };
        Ok(Self {
            upstreams,
            ledger,
            learner,
            folder,
            options: options(settings),
        })
    }

    pub(crate) fn upstreams(&self) -> &[Upstream] {
        &self.upstreams
    }

    pub(crate) fn learns(&self) -> bool {
        self.learner.is_some()
    }

    /// Whether an upstream will supply answers to learn from.
    pub(crate) fn has_teacher(&self) -> bool {
        self.options.policy != Policy::Local
            && self.upstreams.last().is_some_and(Upstream::may_teach)
    }

    pub(crate) fn ledger_folder(&self) -> Option<PathBuf> {
        self.folder.as_ref().ok().cloned()
    }

    pub(crate) fn build(
        self,
        drafter: Arc<dyn LocalModel>,
        judge: Arc<dyn LocalModel>,
        learner_models: Option<Models>,
    ) -> Cascade {
        self.log_storage();
        self.log_upstreams();

        let learner = match (self.learner, learner_models) {
            (Some(learner), Some(models)) => Some(learner.with_models(models)),
            _ => None,
        };
        Cascade::new(
            drafter,
            judge,
            self.upstreams,
            self.ledger,
            learner,
            self.options,
        )
    }

    fn log_storage(&self) {
        match &self.folder {
            Ok(folder) => info!("the ledger is in {}", folder.display()),
            Err(error) => warn!(
                "keeping no ledger, and learning nothing: {error:#}; \
                 --state-dir names a folder for it"
            ),
        }
        if self.folder.is_ok() && !self.learns() {
            warn!(
                "learning nothing, since another process learns in that folder; \
                 give each its own --state-dir"
            );
        }
        if !self.learns() && self.has_teacher() && self.options.threshold.is_none() {
            warn!(
                "nothing can be certified, so every decision and `auto` turn goes up \
                 unless --threshold is set"
            );
        }
    }

    fn log_upstreams(&self) {
        if self.upstreams.is_empty() {
            return;
        }
        let names: Vec<&str> = self.upstreams.iter().map(Upstream::name).collect();
        let names = names.join(", then ");
        if self.options.policy == Policy::Local {
            info!("the policy is local, so nothing goes to {names}");
        } else if self.options.policy == Policy::Shadow {
            info!("the policy is shadow, so every answer comes from {names}");
            if self.options.threshold.is_some() {
                warn!("--threshold does nothing in shadow, which forecasts only loss budgets");
            }
        } else {
            info!("doubtful answers go to {names}");
        }
        for config in self.upstreams.iter().map(Upstream::config) {
            let name = &config.name;
            info!("{name:?} is {}", config.summary());
            if !config.has_prices() {
                warn!(
                    "{name:?} has no prices, so what its calls cost is unknown unless it reports \
                     that; check its model's name, or give prices in the config file"
                );
            }
        }
    }
}

fn options(settings: &Settings) -> CascadeOptions {
    CascadeOptions {
        policy: settings.policy.unwrap_or(Policy::Balanced),
        is_policy_chosen: settings.policy.is_some(),
        threshold: settings.threshold,
        max_loss: settings.max_loss,
        on_failure: settings.on_failure.unwrap_or(OnFailure::Auto),
        sticky_turns: settings.sticky_turns.unwrap_or(3),
        draft_tokens: settings.draft_tokens.map_or(2048, NonZeroUsize::get),
        preset_models: reflexd_hub::presets::all()
            .into_iter()
            .flat_map(|preset| [preset.name, preset.model])
            .collect(),
        named_models: settings
            .model_choices()
            .into_iter()
            .map(|(name, _)| name)
            .collect(),
    }
}

fn check_ranges(settings: &Settings) -> anyhow::Result<()> {
    if let Some(threshold) = settings.threshold {
        ensure!(
            (0.0..=1.0).contains(&threshold),
            "--threshold must be from 0 to 1"
        );
    }
    if let Some(share) = settings.max_loss {
        ensure!(
            MAX_LOSS_RANGE.contains(&share),
            "--max-loss must be from 0.001 to 0.5"
        );
    }
    if let Some(usd) = settings.daily_budget_usd {
        ensure!(is_an_amount(usd), "--daily-budget-usd must be 0 or more");
    }
    Ok(())
}

/// Names a budget that is set, for an error message.
fn budget_name(settings: &Settings) -> Option<&'static str> {
    if settings.daily_budget_usd.is_some() {
        Some("--daily-budget-usd")
    } else if settings.has_key_budgets() {
        Some("a key's budget")
    } else {
        None
    }
}

/// Returns the ledger, and its folder or the reason why it is kept only in memory.
pub(crate) fn choose_ledger(
    settings: &Settings,
    configs: &[UpstreamConfig],
) -> anyhow::Result<(Ledger, anyhow::Result<PathBuf>)> {
    if let Some(budget) = budget_name(settings)
        && let Some(unpriced) = configs.iter().find(|config| !config.has_prices())
    {
        bail!(
            "{budget} cannot limit the upstream {:?}, which has no prices; \
             give them in [[upstreams]] in the config file, \
             as prices = {{input = 0, output = 0}} if it is free",
            unpriced.name
        );
    }

    // A server that was asked to keep nothing should start on a read-only system too.
    let needs_ledger = settings.state_dir.is_some()
        || budget_name(settings).is_some()
        || settings.policy == Some(Policy::Shadow)
        || settings.store_trajectories == Some(true);
    match open_ledger(settings) {
        Ok((ledger, folder)) => Ok((ledger, Ok(folder))),
        Err(error) if !needs_ledger => Ok((Ledger::default(), Err(error))),
        Err(error) => Err(error.context("cannot keep the ledger; check --state-dir")),
    }
}

fn open_ledger(settings: &Settings) -> anyhow::Result<(Ledger, PathBuf)> {
    let folder = state_folder(settings.state_dir.clone())?;
    let ledger = Ledger::open(&folder, settings.daily_budget_usd)?;
    Ok((ledger, folder))
}

pub(crate) fn upstream_configs(settings: &Settings) -> anyhow::Result<Vec<UpstreamConfig>> {
    let mut configs = match &settings.upstream {
        Some(value) => {
            ensure!(
                settings.upstreams.is_empty(),
                "the config file has both upstream and [[upstreams]]; keep one"
            );
            let model = settings.upstream_model.clone();
            let config = UpstreamConfig::from_flags(value, model, KEY_VARIABLE)
                .map_err(|problem| anyhow!("the upstream \"upstream\": {problem}"))?;
            vec![config]
        }
        None => {
            ensure!(
                settings.upstream_model.is_none(),
                "--upstream-model needs --upstream"
            );
            settings.upstreams.clone()
        }
    };

    for (index, config) in configs.iter_mut().enumerate() {
        config
            .resolve()
            .map_err(|problem| match config.name.as_str() {
                "" => anyhow!("upstream number {}: {problem}", index + 1),
                name => anyhow!("the upstream {name:?}: {problem}"),
            })?;
    }
    for (index, config) in configs.iter().enumerate() {
        let name = &config.name;
        let is_repeated = configs[..index].iter().any(|other| other.name == *name);
        ensure!(
            !is_repeated,
            "two upstreams are named {name:?}; give each a `name` of its own"
        );
        let is_listed = settings
            .model_choices()
            .iter()
            .any(|(each, _)| each == name);
        let is_local = is_listed || name == settings.model() || name == settings.judge_model();
        ensure!(!is_local, "the upstream {name:?} has a local model's name");
    }
    Ok(configs)
}
