//! The TOML file, and what is wrong with one.

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use clap::{Args, Command};
use reflexd_user_files::text_file;
use serde::{Deserialize, Deserializer};

use super::Settings;

/// Below this likeness, from 0 to 1, a suggestion would be a guess.
const MIN_LIKENESS: f64 = 0.8;

impl Settings {
    /// Fills in what the flags and variables left unset from the file that `--config` names.
    pub(crate) fn with_config_file(self) -> anyhow::Result<Self> {
        refuse_misspelt_variables()?;
        let Some(path) = &self.config else {
            return Ok(self);
        };
        let file = Self::read(path)?;
        // A model's name is for the URL beside it, so a URL from a flag takes neither that nor the tiers from the file.
        let (file_model, upstreams) = if self.upstream.is_some() {
            (None, Vec::new())
        } else {
            (file.upstream_model, file.upstreams)
        };
        Ok(Self {
            model: self.model.or(file.model),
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
            quant: self.quant.or(file.quant),
            tables: self.tables.or(file.tables),
            speculate: self.speculate.or(file.speculate),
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
            upstream_model: self.upstream_model.or(file_model),
            upstreams,
            policy: self.policy.or(file.policy),
            max_loss: self.max_loss.or(file.max_loss),
            threshold: self.threshold.or(file.threshold),
            daily_budget_usd: self.daily_budget_usd.or(file.daily_budget_usd),
            on_failure: self.on_failure.or(file.on_failure),
            sticky_turns: self.sticky_turns.or(file.sticky_turns),
            draft_tokens: self.draft_tokens.or(file.draft_tokens),
            store_trajectories: self.store_trajectories.or(file.store_trajectories),
        })
    }

    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let text = text_file::read(path).with_context(|| path.display().to_string())?;
        let mut settings: Self = toml::from_str(&text).map_err(|error| {
            let line = error
                .span()
                .and_then(|span| text.get(..span.start))
                .unwrap_or_default()
                .matches('\n')
                .count();
            let hint = table_hint(text.lines().nth(line).unwrap_or_default().trim());
            anyhow!(
                "{}: line {}: {}{hint}",
                path.display(),
                line + 1,
                explain(error.message())
            )
        })?;
        // No shell has expanded it, and it would become a folder named `~`.
        for folder in [&mut settings.state_dir, &mut settings.cache_dir]
            .into_iter()
            .flatten()
        {
            if let Ok(below_home) = folder.strip_prefix("~") {
                *folder = std::env::home_dir()
                    .context("a folder starts with ~, but there is no home")?
                    .join(below_home);
            }
        }
        Ok(settings)
    }
}

/// A mistyped flag or key is refused, and `REFLEXD_POLCY=local` must not send text upstream either.
fn refuse_misspelt_variables() -> anyhow::Result<()> {
    let flags = Settings::augment_args(Command::new(""));
    let known: Vec<&str> = flags
        .get_arguments()
        .filter_map(|flag| flag.get_env()?.to_str())
        .collect();
    for (name, _) in std::env::vars_os() {
        let Some(name) = name.to_str().filter(|name| !known.contains(name)) else {
            continue;
        };
        if let Some(right) = known
            .iter()
            .find(|right| strsim::osa_distance(&name.to_uppercase(), right) <= 1)
        {
            bail!("the variable {name} is unknown; did you mean {right}?");
        }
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

fn table_hint(line: &str) -> &'static str {
    if line.starts_with('[')
        && line.contains("upstream")
        && !line.contains("[upstreams.")
        && !line.contains("[[upstreams]]")
    {
        "; a tier starts with [[upstreams]]"
    } else if line.trim_start_matches('[').starts_with("keys") && !line.contains("[[keys]]") {
        "; a named key starts with [[keys]]"
    } else {
        ""
    }
}

/// Rewords a message of serde's.
fn explain(message: &str) -> String {
    // The value may be an API key.
    if let Some((found, expected)) = message.rsplit_once(", expected ")
        && found.starts_with("invalid type: ")
    {
        return format!(
            "{}, expected {expected}",
            found
                .split(['"', '`'])
                .next()
                .unwrap_or_default()
                .trim_end()
        );
    }
    let mut names = message.split('`').skip(1).step_by(2);
    let (true, Some(unknown)) = (message.starts_with("unknown field "), names.next()) else {
        return message.to_owned();
    };
    let nearest = names
        .map(|name| (strsim::jaro(unknown, name), name))
        .max_by(|a, b| a.0.total_cmp(&b.0));
    let flags = Settings::augment_args(Command::new(""));
    let is_a_setting =
        unknown != "config" && flags.get_arguments().any(|flag| flag.get_id() == unknown);
    match nearest.filter(|(likeness, _)| *likeness >= MIN_LIKENESS) {
        Some((_, nearest)) => format!("unknown field `{unknown}`; did you mean `{nearest}`?"),
        _ if is_a_setting => {
            format!("unknown field `{unknown}`; the server's own settings go above the first table")
        }
        _ => message.to_owned(),
    }
}
