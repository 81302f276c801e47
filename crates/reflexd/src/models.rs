//! Finds and loads the models that the settings name.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Context;
use reflexd_cascade::{Encoder, Models, StateEmbedding};
use reflexd_hub::{Found, Wanted};
use reflexd_loader::{
    LoadOptions, LoadedEncoder, ModelRole, OpenDevice, PoolEntry, RunningModel, TooLittleMemory,
};
use tracing::{info, warn};

use crate::settings::{NamedModel, Settings};

/// Heads on this encoder keep the most decisions of those that are fast enough.
const DEFAULT_FOR_HEADS: &str = "ibm-granite/granite-embedding-small-english-r2";

/// Clients of OpenAI's API count on vectors of length one, which that encoder does not give.
pub(crate) const DEFAULT_FOR_EMBEDDINGS: &str = "sentence-transformers/all-MiniLM-L6-v2";

const NO_ENCODER: &str = "none";

pub(crate) struct LocalModels {
    pub(crate) served: RunningModel,
    /// The rest of the `[[models]]`.
    pub(crate) others: Vec<RunningModel>,
    /// Without a judge of its own, the served model makes the decisions.
    pub(crate) separate_judge: Option<RunningModel>,
}

impl LocalModels {
    pub(crate) async fn load(settings: &Settings, mut device: OpenDevice) -> anyhow::Result<Self> {
        let options = settings.load_options();
        let name = settings.model();
        let role = ModelRole::Served;
        let found = find_usable(&options, &mut device, name, role).await;
        let mut found = found.map_err(|error| settings.with_listed_names(name, error))?;

        // The judge goes first, since the served model takes most of the memory that is left.
        let mut separate_judge = None;
        if settings.judge_model() != name {
            let judge = load_judge(&options, &device, settings.judge_model()).await;
            separate_judge = Some(judge.context("--judge-model")?);
            let fit = check_fit(&mut found, &options, &mut device, name, role).await;
            fit.context("beside --judge-model")?;
        }
        if settings.named_models.len() > 1 {
            let mut others = load_pool(settings, device, found).await?;
            return Ok(Self {
                served: others.remove(0),
                others,
                separate_judge,
            });
        }
        let path = found.fetch().await?;
        let served = reflexd_loader::load(&options, device, settings.model_name(), &path, role)?;
        Ok(Self {
            served,
            others: Vec::new(),
            separate_judge,
        })
    }

    /// Lets each served model say which weights have written its replies.
    pub(crate) fn set_fingerprints(&self, settings: &Settings) -> anyhow::Result<()> {
        let default_options = settings.load_options();
        for (place, running) in [&self.served].into_iter().chain(&self.others).enumerate() {
            let named = settings.named_models.get(place);
            let options = named.map_or(&default_options, |named| &named.options);
            running.model.set_fingerprint(running.fingerprint(options)?);
        }
        Ok(())
    }

    pub(crate) fn judge(&self) -> &RunningModel {
        self.separate_judge.as_ref().unwrap_or(&self.served)
    }
}

/// Checks the rest of the `[[models]]` before it downloads the weights of any. The default has been
/// checked on `device` already.
async fn load_pool(
    settings: &Settings,
    device: OpenDevice,
    default: Found,
) -> anyhow::Result<Vec<RunningModel>> {
    let subject = |named: &NamedModel| format!("the model {:?}", named.name);
    let mut usable = vec![(&settings.named_models[0], device.setting(), default)];
    // Its memory must be free again when the others are planned.
    drop(device);
    for named in &settings.named_models[1..] {
        let role = ModelRole::Served;
        let mut device = OpenDevice::new(&named.options, role).context(subject(named))?;
        let found = find_usable(&named.options, &mut device, &named.model, role).await;
        usable.push((named, device.setting(), found.context(subject(named))?));
    }

    let mut entries = Vec::new();
    for (named, device, found) in usable {
        entries.push(PoolEntry {
            name: named.name.clone(),
            path: found.fetch().await.context(subject(named))?,
            options: LoadOptions {
                device,
                ..named.options.clone()
            },
        });
    }
    reflexd_loader::load_pool(entries, settings.max_loaded_models)
}

async fn load_judge(
    options: &LoadOptions,
    beside: &OpenDevice,
    name: &str,
) -> anyhow::Result<RunningModel> {
    let device = beside.open_again(options)?;
    find_and_load(options, device, name, ModelRole::Judge).await
}

/// Loads a single model, for a command that needs no other.
pub(crate) async fn load_one(settings: &Settings, name: &str) -> anyhow::Result<RunningModel> {
    let options = settings.load_options();
    let role = if name == settings.model() {
        ModelRole::Served
    } else {
        ModelRole::Judge
    };
    let device = OpenDevice::new(&options, role)?;
    let loaded = find_and_load(&options, device, name, role).await;
    loaded.map_err(|error| settings.with_listed_names(name, error))
}

async fn find_and_load(
    options: &LoadOptions,
    mut device: OpenDevice,
    name: &str,
    role: ModelRole,
) -> anyhow::Result<RunningModel> {
    let found = find_usable(options, &mut device, name, role).await?;
    let path = found.fetch().await?;
    reflexd_loader::load(options, device, name, &path, role)
}

/// Refuses a model that would not load, before its weights are downloaded.
pub(crate) async fn find_usable(
    options: &LoadOptions,
    device: &mut OpenDevice,
    name: &str,
    role: ModelRole,
) -> anyhow::Result<Found> {
    let mut found = reflexd_hub::find(name, Wanted::Decoder).await?;
    check_fit(&mut found, options, device, name, role).await?;
    found.fetch_tokenizer().await?;
    found.check(|path| reflexd_loader::check_tokenizer(options, name, path, role))?;
    Ok(found)
}

async fn check_fit(
    found: &mut Found,
    options: &LoadOptions,
    device: &mut OpenDevice,
    name: &str,
    role: ModelRole,
) -> anyhow::Result<()> {
    let fit = found.check(|path| reflexd_loader::check_fit(options, device, name, path, role));
    suggest_smaller_file(found, fit).await
}

/// Adds a cure, if a model is too big and its repository has a file that is not.
pub(crate) async fn suggest_smaller_file<T>(
    found: &Found,
    mut outcome: anyhow::Result<T>,
) -> anyhow::Result<T> {
    if let Err(error) = &mut outcome
        && let Some(lack) = error.downcast_mut::<TooLittleMemory>()
        && let Some(file) = found.smaller_file(lack.room_for_weights as u64).await
    {
        lack.cures.push(format!("use {file}"));
    }
    outcome
}

/// What the learner has to go by, which decides how much the default encoder is worth to it.
#[derive(Clone, Copy)]
pub(crate) enum Learning {
    Off,
    FromFeedback,
    /// An upstream or a file supplies right answers.
    FromTeacher,
}

/// Tells the learner which models it reads. `judge` may be the same model as `drafter`.
pub(crate) fn for_learner(
    settings: &Settings,
    drafter: &RunningModel,
    judge: &RunningModel,
    encoder: Option<Arc<LoadedEncoder>>,
    learning: Learning,
) -> anyhow::Result<Models> {
    let options = settings.load_options();
    let is_optional =
        settings.encoder_model.is_none() && matches!(learning, Learning::FromFeedback);
    let encoder = encoder.map(|loaded| state_encoder(&options, loaded, is_optional));
    Ok(Models {
        judge: judge.fingerprint(&options)?,
        judge_is_trained: judge.is_trained_judge(),
        drafter: drafter.fingerprint(&options)?,
        encoder: encoder.transpose()?,
    })
}

pub(crate) fn state_encoder(
    options: &LoadOptions,
    loaded: Arc<LoadedEncoder>,
    is_optional: bool,
) -> anyhow::Result<Encoder> {
    let fingerprint = loaded.fingerprint(options)?;
    let workspace = Mutex::new(loaded.workspace()?);
    let encode = move |state: &str| {
        let mut workspace = workspace.lock().unwrap_or_else(PoisonError::into_inner);
        let embedding = loaded.encoder.encode_state(&mut workspace, state);
        let embedding = embedding.map_err(|error| error.to_string())?;
        Ok(StateEmbedding {
            vector: embedding.vector,
            is_truncated: embedding.is_truncated,
        })
    };
    Ok(Encoder {
        fingerprint,
        encode: Box::new(encode),
        is_optional,
    })
}

/// Loads the encoder to start with. One that the user has named must load. The default one is worth
/// a download now only for a teacher or for a task with recall, and both can do without it.
pub(crate) async fn encoder(
    settings: &Settings,
    learning: Learning,
) -> anyhow::Result<Option<Arc<LoadedEncoder>>> {
    let options = settings.load_options();
    match (settings.encoder_model.as_deref(), learning) {
        (Some(NO_ENCODER), _) => Ok(None),
        (Some(name), _) => {
            let encoder = load_encoder(&options, name, Wanted::Encoder).await;
            Ok(Some(encoder.context("--encoder-model")?))
        }
        (None, Learning::FromTeacher) => Ok(download_default_encoder(&options, "learning").await),
        (None, _) if !settings.recall_task.is_empty() => {
            Ok(download_default_encoder(&options, "recalling").await)
        }
        (None, Learning::Off) if settings.store_trajectories != Some(true) => Ok(None),
        (None, _) => {
            let cached = load_encoder(&options, DEFAULT_FOR_HEADS, Wanted::CachedEncoder).await;
            Ok(cached.ok())
        }
    }
}

async fn download_default_encoder(
    options: &LoadOptions,
    activity: &str,
) -> Option<Arc<LoadedEncoder>> {
    match load_encoder(options, DEFAULT_FOR_HEADS, Wanted::Encoder).await {
        Ok(encoder) => Some(encoder),
        Err(error) => {
            let cause = format!("{error:#}");
            warn!("{activity} without an encoder: {}", cause.escape_debug());
            None
        }
    }
}

pub(crate) async fn load_encoder(
    options: &LoadOptions,
    name: &str,
    wanted: Wanted,
) -> anyhow::Result<Arc<LoadedEncoder>> {
    let folder = reflexd_hub::find(name, wanted).await?.fetch().await?;
    let loaded = reflexd_loader::load_encoder(options, &folder)?;
    info!("loaded {name}, the encoder");
    Ok(Arc::new(loaded))
}
