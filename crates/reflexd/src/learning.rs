//! Loads the sentence encoder, and tells the learner which models it reads.

use std::num::NonZeroUsize;

use anyhow::{Context, anyhow};
use reflexd_cascade::{Encoder, Models, Sentence};
use reflexd_compute::{Cpu, InstructionSet};
use reflexd_encoder::{Embedding, SentenceEncoder};
use reflexd_hub::{self as hub, Wanted};
use reflexd_loader::{Running, default_threads, fingerprint, without_panic};
use tracing::{info, warn};

use crate::settings::Settings;

const DEFAULT_ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const NO_ENCODER: &str = "none";

/// An encoder's products are too small to use half of more.
const MOST_THREADS: usize = 8;

/// `judge` may be the same model as `drafter`.
pub(crate) async fn models(
    settings: &Settings,
    drafter: &Running,
    judge: &Running,
    has_teacher: bool,
) -> anyhow::Result<Models> {
    Ok(Models {
        judge: judge.fingerprint(&settings.load_options())?,
        drafter: drafter.fingerprint(&settings.load_options())?,
        encoder: encoder(settings, has_teacher).await?,
    })
}

/// The default one is worth a download only for a server that `has_teacher`, which can still do without it.
async fn encoder(settings: &Settings, has_teacher: bool) -> anyhow::Result<Option<Encoder>> {
    let name = settings.encoder_model.as_deref().unwrap_or(DEFAULT_ENCODER);
    if name == NO_ENCODER {
        return Ok(None);
    }
    let load = async {
        let is_wanted = has_teacher || settings.encoder_model.is_some();
        let folder = hub::locate(
            name,
            if is_wanted {
                Wanted::Encoder
            } else {
                Wanted::CachedEncoder
            },
        )
        .await?;
        // Half, since the judge may be computing at the same time.
        let threads = NonZeroUsize::new(
            settings
                .threads
                .unwrap_or_else(default_threads)
                .get()
                .min(MOST_THREADS)
                / 2,
        );
        let cpu = Cpu::new(threads.unwrap_or(NonZeroUsize::MIN), InstructionSet::best())?;
        let load =
            || SentenceEncoder::load(cpu, &folder, &folder.join(reflexd_chat::files::TOKENIZER));
        let encoder =
            without_panic(|| load().map(|encoder| encoder.encode("A trial.").map(|_| encoder)));
        let encoder = encoder
            .context("its files do not work")??
            .map_err(|cause| anyhow!("it does not work: {cause}"))?;
        let encode = move |text: &str| {
            encoder
                .encode(text)
                .map(|Embedding { vector, is_cut }| Sentence { vector, is_cut })
        };
        anyhow::Ok(Encoder {
            fingerprint: fingerprint::of_encoder(&settings.load_options(), &folder)?,
            encode: Box::new(encode),
        })
    };
    match load.await {
        Ok(encoder) => {
            info!("loaded {name}, the encoder");
            Ok(Some(encoder))
        }
        Err(error) if settings.encoder_model.is_some() => Err(error.context("--encoder-model")),
        Err(error) => {
            if has_teacher {
                warn!(
                    "learning without an encoder: {}",
                    format!("{error:#}").escape_debug()
                );
            }
            Ok(None)
        }
    }
}
