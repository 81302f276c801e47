//! Builds the cascade that the settings describe.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use reflexd_cascade::{
    Cascade, Learner, Ledger, Models, OnFailure, Options, Upstream, UpstreamConfig,
};
use reflexd_chat::LocalModel;
use reflexd_http::is_an_amount;
use reflexd_wire::{MAX_LOSSES, Policy};
use tracing::{info, warn};

use crate::settings::{Settings, state_folder};

const KEY_VARIABLE: &str = "REFLEXD_UPSTREAM_API_KEY";

/// All that needs no model, and so can be refused before a long download.
pub(crate) struct Prepared {
    tiers: Vec<Upstream>,
    ledger: Ledger,
    learner: Option<Learner>,
    /// Where the ledger is, or why there is none.
    folder: anyhow::Result<PathBuf>,
    stores_trajectories: bool,
    unpriced: Vec<String>,
    options: Options,
}

impl Prepared {
    pub(crate) fn new(settings: &Settings) -> anyhow::Result<Self> {
        let (configs, budget) = (tier_configs(settings)?, settings.daily_budget_usd);
        ensure!(
            settings.threshold.is_none_or(|p| (0.0..=1.0).contains(&p)),
            "--threshold must be from 0 to 1"
        );
        ensure!(
            settings
                .max_loss
                .is_none_or(|share| MAX_LOSSES.contains(&share)),
            "--max-loss must be from 0.001 to 0.5"
        );
        ensure!(
            budget.is_none_or(is_an_amount),
            "--daily-budget-usd must be 0 or more"
        );
        let unpriced = configs.iter().filter(|tier| !tier.has_prices());
        let unpriced: Vec<String> = unpriced.map(|tier| tier.name.clone()).collect();
        let has_budgets = budget.is_some() || settings.has_key_budgets();
        let which = if budget.is_some() {
            "--daily-budget-usd"
        } else {
            "a key's budget"
        };
        if let Some(name) = unpriced.first().filter(|_| has_budgets) {
            bail!(
                "{which} cannot limit the upstream {name:?}, which has no prices; give them in [[upstreams]] in the \
                 config file, as prices = {{input = 0, output = 0}} if it is free"
            );
        }

        let stores_trajectories = settings.store_trajectories.unwrap_or(false);
        let folder = state_folder(settings.state_dir.clone());
        let (ledger, folder) = match folder
            .and_then(|folder| Ok((Ledger::open(&folder, budget)?, folder)))
        {
            Ok((ledger, folder)) => (ledger, Ok(folder)),
            // A server that was asked to keep nothing should start on a read-only system too.
            Err(error) if settings.state_dir.is_none() && !has_budgets && !stores_trajectories => {
                (Ledger::default(), Err(error))
            }
            Err(error) => return Err(error.context("cannot keep the ledger; check --state-dir")),
        };
        let tier = |config: UpstreamConfig| {
            let name = config.name.clone();
            Upstream::new(config, ledger.clone())
                .map_err(|problem| anyhow!("the upstream {name:?}: {problem}"))
        };
        let tiers = configs
            .into_iter()
            .map(tier)
            .collect::<anyhow::Result<_>>()?;
        let learner = folder
            .as_ref()
            .ok()
            .map(|folder| Learner::open(folder))
            .transpose()?
            .flatten();
        Ok(Self {
            tiers,
            ledger,
            learner,
            folder,
            stores_trajectories,
            unpriced,
            options: options(settings),
        })
    }

    pub(crate) fn learns(&self) -> bool {
        self.learner.is_some()
    }

    pub(crate) fn has_teacher(&self) -> bool {
        self.options.policy != Policy::Local && self.tiers.last().is_some_and(Upstream::teaches)
    }

    pub(crate) fn ledger_folder(&self) -> Option<PathBuf> {
        self.folder.as_ref().ok().cloned()
    }

    /// Where requests and replies are to be kept in full, if anywhere.
    pub(crate) fn trajectories(&self) -> Option<Ledger> {
        self.stores_trajectories.then(|| self.ledger.clone())
    }

    pub(crate) fn into_cascade(
        self,
        drafter: Arc<dyn LocalModel>,
        judge: Arc<dyn LocalModel>,
        models: Option<Models>,
    ) -> Cascade {
        match &self.folder {
            Ok(folder) if self.stores_trajectories => {
                info!(
                    "the ledger, with every request in full, is in {}",
                    folder.display()
                )
            }
            Ok(folder) => info!("the ledger is in {}", folder.display()),
            Err(error) => {
                warn!(
                    "keeping no ledger, and learning nothing: {error:#}; --state-dir names a folder for it"
                )
            }
        }
        if self.folder.is_ok() && self.learner.is_none() {
            warn!(
                "learning nothing, since another process learns in that folder; give each its own --state-dir"
            );
        }
        if self.learner.is_none() && self.has_teacher() && self.options.threshold.is_none() {
            warn!(
                "nothing can be certified, so every decision and `auto` turn goes up unless --threshold is set"
            );
        }
        let names = self
            .tiers
            .iter()
            .map(Upstream::name)
            .collect::<Vec<_>>()
            .join(", then ");
        match self.options.policy {
            _ if names.is_empty() => {}
            Policy::Local => info!("the policy is local, so nothing goes to {names}"),
            _ => info!("doubtful answers go to {names}"),
        }
        self.unpriced.iter().for_each(|name| {
            warn!("the tier {name} has no prices, so what its calls cost is unknown")
        });
        Cascade::new(
            drafter,
            judge,
            self.tiers,
            self.ledger,
            self.learner
                .zip(models)
                .map(|(learner, models)| learner.with_models(models)),
            self.options,
        )
    }
}

fn options(settings: &Settings) -> Options {
    Options {
        policy: settings.policy.unwrap_or(Policy::Balanced),
        threshold: settings.threshold,
        max_loss: settings.max_loss,
        on_failure: settings.on_failure.unwrap_or(OnFailure::Auto),
        sticky_turns: settings.sticky_turns.unwrap_or(3),
        draft_tokens: settings.draft_tokens.map_or(2048, NonZeroUsize::get),
    }
}

fn tier_configs(settings: &Settings) -> anyhow::Result<Vec<UpstreamConfig>> {
    let configs = match &settings.upstream {
        Some(url) => {
            ensure!(
                settings.upstreams.is_empty(),
                "the config file has both upstream and [[upstreams]]; keep one"
            );
            let has_key = std::env::var_os(KEY_VARIABLE).is_some_and(|key| !key.is_empty());
            vec![UpstreamConfig::shorthand(
                url.clone(),
                settings.upstream_model.clone(),
                has_key.then_some(KEY_VARIABLE),
            )]
        }
        None => {
            ensure!(
                settings.upstream_model.is_none(),
                "--upstream-model needs --upstream"
            );
            settings.upstreams.clone()
        }
    };
    for (index, UpstreamConfig { name, .. }) in configs.iter().enumerate() {
        ensure!(
            configs[..index].iter().all(|other| other.name != *name),
            "two upstreams are named {name:?}"
        );
        let is_taken = name == settings.model() || settings.judge_model.as_ref() == Some(name);
        ensure!(!is_taken, "the upstream {name:?} has a local model's name");
    }
    Ok(configs)
}
