//! Loads a model's tokenizer and chat template, whatever is wrong with their files.

use std::panic;
use std::path::Path;

use anyhow::bail;
use reflexd_chat::ChatProcessor;
use reflexd_chat::files::TOKENIZER;
use reflexd_checkpoint::gguf::Metadata;

/// `path` is a GGUF file if its metadata is given, and otherwise a folder.
pub fn load_processor(
    path: &Path,
    gguf: Option<Metadata>,
    template: Option<&Path>,
) -> anyhow::Result<ChatProcessor> {
    let loaded = without_panic(|| match &gguf {
        Some(metadata) => ChatProcessor::from_gguf(path, metadata, template),
        None => ChatProcessor::load(path, template),
    });
    let Some(loaded) = loaded else {
        let file = match gguf {
            Some(_) => path.to_owned(),
            None => path.join(TOKENIZER),
        };
        bail!(
            "{}: the tokenizer that it describes does not work",
            file.display()
        );
    };
    Ok(loaded?)
}

/// Returns `None` if `load` panics. `tokenizers` does so on some malformed files, which deserve a
/// one-line error like any other.
pub(crate) fn without_panic<T>(load: impl FnOnce() -> T) -> Option<T> {
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let loaded = panic::catch_unwind(panic::AssertUnwindSafe(load));
    panic::set_hook(report_panic);
    loaded.ok()
}
