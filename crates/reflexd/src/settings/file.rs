//! Reads the TOML file, and merges it with the flags and variables.

use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use reflexd_user_files::text_file;
use serde::{Deserialize, Deserializer};

use super::{Settings, mistakes};

impl Settings {
    /// Fills in what the flags and variables left unset from the file that `--config` names.
    pub(crate) fn with_config_file(self) -> anyhow::Result<Self> {
        self.merged_with_file()?.with_named_models()
    }

    /// Leaves the default model open, until `with_named_models` chooses it.
    pub(crate) fn merged_with_file(self) -> anyhow::Result<Self> {
        mistakes::refuse_misspelt_variables()?;
        let Some(path) = &self.config else {
            return Ok(self);
        };
        let mut file = Self::read(path)?;
        // A model's name belongs to the URL beside it, so a URL from a flag takes neither that name
        // nor the upstreams from the file.
        if self.upstream.is_some() {
            file.upstream_model = None;
            file.upstreams.clear();
        }
        let merged = Self {
            model: self.model.or(file.model),
            models: file.models,
            named_models: Vec::new(),
            max_loaded_models: self.max_loaded_models.or(file.max_loaded_models),
            lora: unless_empty(self.lora, file.lora),
            host: self.host.or(file.host),
            port: self.port.or(file.port),
            config: self.config,
            api_key: unless_empty(self.api_key, file.api_key),
            operator_key: unless_empty(self.operator_key, file.operator_key),
            keys: file.keys,
            requests_per_minute: self.requests_per_minute.or(file.requests_per_minute),
            key_budget_usd: self.key_budget_usd.or(file.key_budget_usd),
            allow_keyless: self.allow_keyless.or(file.allow_keyless),
            allowed_host: unless_empty(self.allowed_host, file.allowed_host),
            max_queue: self.max_queue.or(file.max_queue),
            drain_seconds: self.drain_seconds.or(file.drain_seconds),
            threads: self.threads.or(file.threads),
            context: self.context.or(file.context),
            max_output_tokens: self.max_output_tokens.or(file.max_output_tokens),
            device: self.device.or(file.device),
            kernels: self.kernels.or(file.kernels),
            quant: self.quant.or(file.quant),
            tables: self.tables.or(file.tables),
            experts: self.experts.or(file.experts),
            speculate: self.speculate.or(file.speculate),
            mtp: self.mtp.or(file.mtp),
            kv_memory: self.kv_memory.or(file.kv_memory),
            kv_bits: self.kv_bits.or(file.kv_bits),
            host_cache: self.host_cache.or(file.host_cache),
            disk_cache: self.disk_cache.or(file.disk_cache),
            disk_cache_days: self.disk_cache_days.or(file.disk_cache_days),
            restore: self.restore.or(file.restore),
            chat_template: self.chat_template.or(file.chat_template),
            state_dir: self.state_dir.or(file.state_dir),
            cache_dir: self.cache_dir.or(file.cache_dir),
            judge_model: self.judge_model.or(file.judge_model),
            encoder_model: self.encoder_model.or(file.encoder_model),
            upstream: self.upstream.or(file.upstream),
            upstream_model: self.upstream_model.or(file.upstream_model),
            upstreams: file.upstreams,
            policy: self.policy.or(file.policy),
            max_loss: self.max_loss.or(file.max_loss),
            threshold: self.threshold.or(file.threshold),
            daily_budget_usd: self.daily_budget_usd.or(file.daily_budget_usd),
            on_failure: self.on_failure.or(file.on_failure),
            sticky_turns: self.sticky_turns.or(file.sticky_turns),
            draft_tokens: self.draft_tokens.or(file.draft_tokens),
            store_trajectories: self.store_trajectories.or(file.store_trajectories),
            trajectory_days: self.trajectory_days.or(file.trajectory_days),
            recall_task: unless_empty(self.recall_task, file.recall_task),
            curator: self.curator.or(file.curator),
            recall_shares_local: self.recall_shares_local.or(file.recall_shares_local),
        };
        Ok(merged)
    }

    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let name = path.display();
        let text = text_file::read(path).with_context(|| name.to_string())?;
        let mut settings: Self = toml::from_str(&text)
            .map_err(|error| anyhow!("{name}: {}", mistakes::describe(&text, &error)))?;
        for folder in settings.state_dir.iter_mut().chain(&mut settings.cache_dir) {
            expand_home(folder)?;
        }
        Ok(settings)
    }
}

/// No shell has expanded a `~` in the file, so it would otherwise become a folder of that name.
pub(super) fn expand_home(folder: &mut PathBuf) -> anyhow::Result<()> {
    if let Ok(below_home) = folder.strip_prefix("~") {
        let home = std::env::home_dir().context("a folder starts with ~, but there is no home")?;
        *folder = home.join(below_home);
    }
    Ok(())
}

fn unless_empty(given: Vec<String>, in_file: Vec<String>) -> Vec<String> {
    if given.is_empty() { in_file } else { given }
}

pub(super) fn one_or_several<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "this must be a string or a list of strings")]
    enum Strings {
        One(String),
        Several(Vec<String>),
    }
    Ok(match Strings::deserialize(deserializer)? {
        Strings::One(only) => vec![only],
        Strings::Several(all) => all,
    })
}
