//! Finds and loads the models that the settings name.

use anyhow::Context;
use reflexd_cascade::{Encoder, Models, StateEmbedding};
use reflexd_encoder::Embedding;
use reflexd_hub::Wanted;
use reflexd_loader::{LoadOptions, ModelRole, OpenDevice, RunningModel};
use tracing::{info, warn};

use crate::settings::Settings;

const DEFAULT_ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const NO_ENCODER: &str = "none";

pub(crate) struct LocalModels {
    pub(crate) served: RunningModel,
    /// Without a judge of its own, the served model makes the decisions.
    pub(crate) separate_judge: Option<RunningModel>,
}

impl LocalModels {
    pub(crate) async fn load(settings: &Settings, device: OpenDevice) -> anyhow::Result<Self> {
        let options = settings.load_options();
        let name = settings.model();
        let path = reflexd_hub::locate(name, Wanted::Decoder).await?;

        // The judge goes first, since the served model takes most of the memory that is left.
        let mut separate_judge = None;
        if settings.judge_model() != name {
            let judge = load_judge(&options, &device, settings.judge_model()).await;
            separate_judge = Some(judge.context("--judge-model")?);
        }
        let served = reflexd_loader::load(&options, device, name, &path, ModelRole::Served)?;
        Ok(Self {
            served,
            separate_judge,
        })
    }

    pub(crate) fn judge(&self) -> &RunningModel {
        self.separate_judge.as_ref().unwrap_or(&self.served)
    }
}

async fn load_judge(
    options: &LoadOptions,
    beside: &OpenDevice,
    name: &str,
) -> anyhow::Result<RunningModel> {
    let device = beside.open_again(options)?;
    let path = reflexd_hub::locate(name, Wanted::Decoder).await?;
    reflexd_loader::load(options, device, name, &path, ModelRole::Judge)
}

/// Loads a single model, for a command that needs no other.
pub(crate) async fn load_one(settings: &Settings, name: &str) -> anyhow::Result<RunningModel> {
    let options = settings.load_options();
    let device = OpenDevice::new(&options)?;
    let path = reflexd_hub::locate(name, Wanted::Decoder).await?;
    let role = if name == settings.model() {
        ModelRole::Served
    } else {
        ModelRole::Judge
    };
    reflexd_loader::load(&options, device, name, &path, role)
}

/// Tells the learner which models it reads. `judge` may be the same model as `drafter`.
/// `has_teacher` says that an upstream or a file supplies right answers to learn from.
pub(crate) async fn for_learner(
    settings: &Settings,
    drafter: &RunningModel,
    judge: &RunningModel,
    has_teacher: bool,
) -> anyhow::Result<Models> {
    let options = settings.load_options();
    Ok(Models {
        judge: judge.fingerprint(&options)?,
        drafter: drafter.fingerprint(&options)?,
        encoder: encoder(&options, settings.encoder_model.as_deref(), has_teacher).await?,
    })
}

/// An encoder that the user has named must load. The default one is worth a download only if there
/// is a teacher, and the learner can do without it even then.
async fn encoder(
    options: &LoadOptions,
    named: Option<&str>,
    has_teacher: bool,
) -> anyhow::Result<Option<Encoder>> {
    match named {
        Some(NO_ENCODER) => Ok(None),
        Some(name) => {
            let encoder = load_encoder(options, name, Wanted::Encoder).await;
            Ok(Some(encoder.context("--encoder-model")?))
        }
        None if has_teacher => {
            match load_encoder(options, DEFAULT_ENCODER, Wanted::Encoder).await {
                Ok(encoder) => Ok(Some(encoder)),
                Err(error) => {
                    let cause = format!("{error:#}");
                    warn!("learning without an encoder: {}", cause.escape_debug());
                    Ok(None)
                }
            }
        }
        None => {
            let cached = load_encoder(options, DEFAULT_ENCODER, Wanted::CachedEncoder).await;
            Ok(cached.ok())
        }
    }
}

async fn load_encoder(
    options: &LoadOptions,
    name: &str,
    wanted: Wanted,
) -> anyhow::Result<Encoder> {
    let folder = reflexd_hub::locate(name, wanted).await?;
    let loaded = reflexd_loader::load_encoder(options, &folder)?;
    info!("loaded {name}, the encoder");

    let encode = move |text: &str| {
        let Embedding {
            vector,
            is_truncated,
        } = loaded.encoder.encode(text)?;
        Ok(StateEmbedding {
            vector,
            is_truncated,
        })
    };
    Ok(Encoder {
        fingerprint: loaded.fingerprint,
        encode: Box::new(encode),
    })
}
