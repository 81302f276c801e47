//! Opens what has been learned, and loads the sentence encoder for it.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, anyhow};
use reflexd_cascade::{Encode, Learner};
use reflexd_compute::{Cpu, InstructionSet};
use reflexd_model::SentenceEncoder;
use tracing::{info, warn};

use crate::device::default_threads;
use crate::hub::{self, Wanted};
use crate::load::without_panic;
use crate::settings::Settings;

const DEFAULT_ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const NO_ENCODER: &str = "none";

/// An encoder's products are too small to use half of more.
const MOST_THREADS: usize = 8;

fn encoder_name(settings: &Settings) -> &str {
    settings.encoder_model.as_deref().unwrap_or(DEFAULT_ENCODER)
}

/// `None` if another process learns in the folder.
pub(crate) fn open(settings: &Settings, folder: &Path) -> anyhow::Result<Option<Learner>> {
    // A template that cannot be read is reported when the model loads.
    let template =
        settings.chat_template.as_ref().and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
    let [judge, encoder] = [settings.judge_model(), encoder_name(settings)]
        .map(|name| name.trim_start_matches("./").trim_end_matches('/'));
    let models = [judge, settings.quantization_name(), encoder, &template];
    Ok(Learner::open(folder, models.join("\n"))?)
}

/// The default one is worth a download only for a server that `has_teacher`, which can still do without it.
pub(crate) async fn encoder(settings: &Settings, has_teacher: bool) -> anyhow::Result<Option<Encode>> {
    let name = encoder_name(settings);
    if name == NO_ENCODER {
        return Ok(None);
    }
    let load = async {
        let is_wanted = has_teacher || settings.encoder_model.is_some();
        let folder = hub::locate(name, if is_wanted { Wanted::Encoder } else { Wanted::CachedEncoder }).await?;
        // Half, since the judge may be computing at the same time.
        let threads = NonZeroUsize::new(settings.threads.unwrap_or_else(default_threads).get().min(MOST_THREADS) / 2);
        let cpu = Cpu::new(threads.unwrap_or(NonZeroUsize::MIN), InstructionSet::best())?;
        let load = || SentenceEncoder::load(cpu, &folder, &folder.join(reflexd_chat::files::TOKENIZER));
        let encoder = without_panic(|| load().map(|encoder| encoder.encode("A trial.").map(|_| encoder)));
        encoder.context("its files do not work")??.map_err(|cause| anyhow!("it does not work: {cause}"))
    };
    match load.await {
        Ok(encoder) => {
            info!("loaded {name}, the encoder");
            Ok(Some(Box::new(move |text| encoder.encode(text))))
        }
        Err(error) if settings.encoder_model.is_some() => Err(error.context("--encoder-model")),
        Err(error) => {
            if has_teacher {
                warn!("learning without an encoder: {}", format!("{error:#}").escape_debug());
            }
            Ok(None)
        }
    }
}
