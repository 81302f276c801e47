//! Several models that share a machine's memory. Each is loaded when a request needs it, and others
//! make room.
//!
//! - `budget` fixes what each model takes, before any is loaded.
//! - `roster` knows which are loaded and in use, and holds the requests that wait.
//! - `swapper` is the thread that loads and unloads.

mod budget;
mod roster;
mod swapper;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use tokio::sync::oneshot;
use tracing::info;

use self::budget::{Budget, Candidate};
use self::roster::Roster;
use self::swapper::Swapper;
use crate::load::{OpenedModel, RunningModel};
use crate::options::{LoadOptions, ModelRole};

pub struct PoolEntry {
    pub name: String,
    pub path: PathBuf,
    pub options: LoadOptions,
}

/// Returns a model for each entry, of which the first is loaded.
pub fn load_pool(
    entries: Vec<PoolEntry>,
    max_loaded: Option<NonZeroUsize>,
) -> anyhow::Result<Vec<RunningModel>> {
    let mut opened_models = Vec::new();
    let mut candidates = Vec::new();
    for entry in entries {
        let opened = OpenedModel::open(&entry.options, &entry.name, &entry.path, ModelRole::Served);
        let opened = opened.with_context(|| format!("the model {:?}", entry.name))?;
        candidates.push(Candidate {
            name: entry.name,
            checkpoint: Arc::clone(&opened.checkpoint),
            options: entry.options,
        });
        opened_models.push(opened);
    }
    let budget = Budget::new(candidates, max_loaded)?;

    let (stops, stopped): (Vec<_>, Vec<_>) =
        opened_models.iter().map(|_| oneshot::channel()).unzip();
    let roster = Roster::new(stops);
    let mut models = Vec::new();
    for (index, (opened, stopped)) in opened_models.into_iter().zip(stopped).enumerate() {
        let allotment = &budget.allotments[index];
        info!("{allotment}");
        let runner = Box::new(roster.runner(index));
        let options = &allotment.candidate.options;
        models.push(opened.run_on(options, runner, stopped, allotment.context));
    }
    if !budget.holds_all() {
        info!("the models are not all kept loaded, so they take turns");
    }

    Swapper::start(budget, roster)?;
    Ok(models)
}
