//! The file's `[[models]]`: each has a name, and settings that replace the server's.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use bytesize::ByteSize;
use reflexd_chat::{AUTO, LOCAL};
use reflexd_loader::{Device, LoadOptions};
use serde::Deserialize;

use super::Settings;
use super::values::{Experts, KvBits, Quant, Switch, Tables};

const MAX_NAME_BYTES: usize = 128;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct ModelTable {
    name: String,
    model: String,
    chat_template: Option<PathBuf>,
    context: Option<NonZeroUsize>,
    max_output_tokens: Option<NonZeroUsize>,
    device: Option<Device>,
    threads: Option<NonZeroUsize>,
    quant: Option<Quant>,
    tables: Option<Tables>,
    experts: Option<Experts>,
    speculate: Option<Switch>,
    mtp: Option<Switch>,
    kv_memory: Option<ByteSize>,
    kv_bits: Option<KvBits>,
    host_cache: Option<ByteSize>,
}

#[derive(Clone)]
pub(crate) struct NamedModel {
    pub(crate) name: String,
    /// Its preset, folder, file or hub id.
    pub(crate) model: String,
    pub(crate) options: LoadOptions,
}

impl Settings {
    /// The settings become those of the default model, so that a command which loads only one
    /// model needs to know nothing of the list.
    pub(crate) fn with_named_models(mut self) -> anyhow::Result<Self> {
        let mut tables = std::mem::take(&mut self.models);
        if tables.is_empty() {
            return Ok(self);
        }
        check_names(&tables)?;

        let mut named = Vec::new();
        if let Some(model) = &self.model {
            let by_name = tables.iter().position(|table| table.name == *model);
            match by_name.or(tables.iter().position(|table| table.model == *model)) {
                Some(position) => tables[..=position].rotate_right(1),
                None => named.push((model.clone(), self.clone())),
            }
        }
        for table in tables {
            // A template is written for one model, so the server's belongs to the default alone.
            let template = self.chat_template.clone().filter(|_| named.is_empty());
            named.push((table.name.clone(), self.for_table(table, template)));
        }

        let mut settings = named[0].1.clone();
        for (name, own) in named {
            if self.judge_model.as_ref() == Some(&name) {
                settings.judge_model.clone_from(&own.model);
            }
            settings.named_models.push(NamedModel {
                name,
                model: own.model().to_owned(),
                options: own.load_options(),
            });
        }
        Ok(settings)
    }

    /// What replies and `/v1/models` call the default model.
    pub(crate) fn model_name(&self) -> &str {
        let first = self.named_models.first();
        first.map_or(self.model(), |named| &named.name)
    }

    /// Each name by which a request can pick one of the list, with its place there. A model's own
    /// name comes before any other's source.
    pub(crate) fn model_choices(&self) -> Vec<(String, usize)> {
        let models = self.named_models.iter().enumerate();
        let names = models
            .clone()
            .map(|(place, each)| (each.name.clone(), place));
        let sources = models.map(|(place, each)| (each.model.clone(), place));
        names.chain(sources).collect()
    }

    /// Adds the list's names to the failure of a model that may be a slip for one of them.
    pub(crate) fn with_listed_names(&self, model: &str, error: anyhow::Error) -> anyhow::Error {
        let [default, listed @ ..] = &self.named_models[..] else {
            return error;
        };
        if default.name != model || listed.is_empty() || Path::new(model).exists() {
            return error;
        }
        let names: Vec<&str> = listed.iter().map(|each| each.name.as_str()).collect();
        let names = names.join(", ");
        error.context(format!(
            "the config file lists {names}, and {model:?} cannot be loaded"
        ))
    }

    fn for_table(&self, table: ModelTable, template: Option<PathBuf>) -> Self {
        Self {
            model: Some(table.model),
            chat_template: table.chat_template.or(template),
            context: table.context.or(self.context),
            max_output_tokens: table.max_output_tokens.or(self.max_output_tokens),
            device: table.device.or(self.device.clone()),
            threads: table.threads.or(self.threads),
            quant: table.quant.or(self.quant),
            tables: table.tables.or(self.tables),
            experts: table.experts.or(self.experts),
            speculate: table.speculate.or(self.speculate),
            mtp: table.mtp.or(self.mtp),
            kv_memory: table.kv_memory.or(self.kv_memory),
            kv_bits: table.kv_bits.or(self.kv_bits),
            host_cache: table.host_cache.or(self.host_cache),
            ..self.clone()
        }
    }
}

/// The error completes a sentence about the name.
pub(crate) fn check_model_name(name: &str) -> Result<(), String> {
    // Names go into logs, metrics and harnesses' command lines as they are.
    let is_plain = |c: char| c.is_alphanumeric() || "-_.:/+@".contains(c);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_plain) {
        return Err(format!(
            "must be 1 to {MAX_NAME_BYTES} letters, digits or marks of -_.:/+@"
        ));
    }
    if name.eq_ignore_ascii_case(LOCAL) || name.eq_ignore_ascii_case(AUTO) {
        return Err(format!(
            "cannot be `{LOCAL}` or `{AUTO}`, which stand for the default model"
        ));
    }
    Ok(())
}

fn check_names(tables: &[ModelTable]) -> anyhow::Result<()> {
    for (index, ModelTable { name, .. }) in tables.iter().enumerate() {
        if let Err(problem) = check_model_name(name) {
            bail!("the name {name:?} in [[models]] {problem}");
        }
        ensure!(
            tables[..index].iter().all(|other| other.name != *name),
            "two models are named {name:?}; give each a `name` of its own"
        );
    }
    Ok(())
}
