//! The LoRA adapters that are served beside the default model, each under a name of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_cascade::run_blocking;
use reflexd_chat::{ApiError, ErrorKind};
use reflexd_generate::Generator;
use reflexd_loader::RunningModel;
use reflexd_model::Checkpoint;
use reflexd_wire::adapters::{Load, NAME, PATH};
use reflexd_wire::is_near_miss;
use tracing::info;

use crate::settings::check_model_name;

pub(crate) struct Adapters {
    base: Arc<Generator>,
    checkpoint: Arc<Checkpoint>,
    /// The names of the other models and of the upstreams.
    taken_names: Vec<String>,
    names: Mutex<Names>,
}

#[derive(Default)]
struct Names {
    loaded: BTreeMap<String, Arc<Generator>>,
    /// An unknown name gets the default model, which the clients of these must not get.
    unloaded: BTreeSet<String>,
}

impl Adapters {
    pub(crate) fn new(base: &RunningModel, taken_names: Vec<String>) -> Self {
        Self {
            base: Arc::clone(&base.model),
            checkpoint: Arc::clone(&base.checkpoint),
            taken_names,
            names: Mutex::default(),
        }
    }

    fn names(&self) -> MutexGuard<'_, Names> {
        self.names.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn all(&self) -> Vec<Arc<Generator>> {
        self.names().loaded.values().cloned().collect()
    }

    pub(crate) fn is_unused(&self) -> bool {
        let names = self.names();
        names.loaded.is_empty() && names.unloaded.is_empty()
    }

    /// Returns `None` if a request for this `model` is not meant for an adapter.
    pub(crate) fn find(&self, model: &str) -> Result<Option<Arc<Generator>>, ApiError> {
        let names = self.names();
        if let Some(adapted) = names.loaded.get(model) {
            return Ok(Some(Arc::clone(adapted)));
        }
        if names.unloaded.contains(model) {
            let message = format!("The adapter `{model}` has been unloaded.");
            return Err(not_found("model", message));
        }
        if self.taken_names.iter().any(|name| name == model) {
            return Ok(None);
        }
        match names.loaded.keys().find(|name| is_near_miss(model, name)) {
            Some(name) => {
                let message = format!("`model` names no model here; did you mean `{name}`?");
                Err(ApiError {
                    kind: ErrorKind::Invalid,
                    ..not_found("model", message)
                })
            }
            None => Ok(None),
        }
    }

    /// Requests that are under way end with the weights that they began with.
    pub(crate) async fn load(&self, load: Load) -> Result<(), ApiError> {
        self.check_name(&load, &self.names())?;
        let checkpoint = Arc::clone(&self.checkpoint);
        let folder = load.path.clone();
        let open = move || {
            let opened = checkpoint.open_adapter(&folder);
            opened.map_err(|error| ApiError::invalid(PATH, format!("{error}.")))
        };
        let adapter = run_blocking(open).await?;
        let adapted = self.base.with_adapter(&load.name, adapter).await?;

        // Another request may have taken the name in the meantime.
        let mut names = self.names();
        self.check_name(&load, &names)?;
        info!("loaded {}, an adapter", load.name);
        names.unloaded.remove(&load.name);
        names.loaded.insert(load.name, Arc::new(adapted));
        Ok(())
    }

    pub(crate) fn unload(&self, name: &str) -> Result<(), ApiError> {
        let mut names = self.names();
        if names.loaded.remove(name).is_none() {
            let message = "No adapter of that name is loaded. /v1/models lists those that are.";
            return Err(not_found(NAME, message.into()));
        }
        info!("unloaded {name}, an adapter");
        names.unloaded.insert(name.to_owned());
        Ok(())
    }

    fn check_name(&self, load: &Load, names: &Names) -> Result<(), ApiError> {
        let name = &load.name;
        let problem = if let Err(problem) = check_model_name(name) {
            format!("The name of an adapter {problem}.")
        } else if self.taken_names.contains(name) {
            format!("`{name}` is the name of a model or an upstream.")
        } else if names.loaded.contains_key(name) && !load.may_replace {
            format!("An adapter is already named `{name}`; `load_inplace` replaces it.")
        } else {
            return Ok(());
        };
        Err(ApiError::invalid(NAME, problem))
    }
}

fn not_found(field: &str, message: String) -> ApiError {
    ApiError {
        kind: ErrorKind::NotFound,
        code: Some("model_not_found"),
        ..ApiError::invalid(field, message)
    }
}
