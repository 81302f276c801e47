//! `reflexd convert`: makes a Memory Attention checkpoint from one of the Llama family.

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use indicatif::ProgressBar;
use reflexd_convert::{Converted, Converter, Opening, Passages, Reader, copy_tokenizer};
use reflexd_hub::{self as hub, Wanted};
use reflexd_loader::memory::{self, size};
use reflexd_loader::{default_threads, load_prompter, open_cpu};
use reflexd_model::Checkpoint;
use reflexd_step::Token;
use reflexd_user_files::text_file;
use tracing::info;

const MOST_BYTES_A_TOKEN: usize = 16;

#[derive(Args)]
pub(crate) struct Arguments {
    /// A Hugging Face hub id or a folder: a llama, mistral, qwen2 or qwen3
    model: String,

    /// Plain text to fit on, like what the model will be asked. Its last tenth is held out
    #[arg(long, value_name = "FILE")]
    text: PathBuf,

    /// A new or empty folder for the result
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Convert only this many layers, those that fit best. Without it, all are converted
    #[arg(long, value_name = "N")]
    layers: Option<NonZeroUsize>,

    /// The most tokens to take from the text
    #[arg(long, value_name = "N", default_value_t = 65_536)]
    max_tokens: usize,

    /// Compute threads [default: one for each physical core]
    #[arg(long, env = "REFLEXD_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments {
        model,
        text,
        out,
        layers,
        max_tokens,
        threads,
    } = arguments;
    let cpu = || open_cpu(threads.unwrap_or_else(default_threads));
    // Of the rest of a long file, none is read.
    let most_bytes = max_tokens.saturating_mul(MOST_BYTES_A_TOKEN) as u64;
    let text =
        text_file::read_start(&text, most_bytes).with_context(|| text.display().to_string())?;
    let is_free =
        !out.exists() || fs::read_dir(&out).is_ok_and(|mut entries| entries.next().is_none());
    ensure!(
        is_free,
        "{} is not empty; delete it if a conversion was interrupted, or give --out a new folder",
        out.display()
    );
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let folder = runtime.block_on(hub::locate(&model, Wanted::Decoder))?;
    let checkpoint = Checkpoint::open(&folder)?;
    Converter::check(&checkpoint)?;
    let total = checkpoint.config.num_hidden_layers;
    let count = layers.map_or(total, NonZeroUsize::get);
    ensure!(
        count <= total,
        "--layers is {count}, and the model has {total}"
    );
    let passages = Passages::new(
        &load_prompter(&folder, None, None)?,
        &checkpoint.config,
        &text,
        max_tokens,
    )?;
    let (needed, free) = (
        Converter::bytes_needed(&cpu()?, &checkpoint, passages.distinct_tokens()),
        memory::available()?,
    );
    ensure!(
        needed <= free,
        "too little memory: this needs about {}, and {} is free; try fewer --max-tokens",
        size(needed),
        size(free)
    );
    let mut converter = Converter::new(cpu()?, &checkpoint)?;
    // The first layer alone converts exactly, whatever a prompt begins with.
    let opening = passages.opening.as_ref().filter(|_| count > 1);
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    copy_tokenizer(
        &folder,
        &out,
        opening.filter(|opening| !opening.is_added_to_text),
    )?;

    let before = perplexity(
        "scoring the original",
        &mut converter.reader,
        &passages.held_out,
    )?;
    let bar = progress("reading the text", passages.fitted.len());
    for passage in bar.wrap_iter(passages.fitted.iter()) {
        converter.reader.observe(passage)?;
    }
    let bar = progress("fitting and writing the layers", 2 * total);
    let Converted { layers, extensions } = converter.write(count, &out, &|| bar.inc(1))?;
    drop(bar);
    let after = perplexity(
        "scoring the result",
        &mut Reader::load(cpu()?, &Checkpoint::open(&out)?)?,
        &passages.held_out,
    )?;

    let tokens = |passages: &[Vec<Token>]| passages.iter().map(Vec::len).sum::<usize>();
    let which = if count < total {
        format!(" (numbers {layers:?})")
    } else {
        String::new()
    };
    println!(
        "Converted {count} of {total} layers{which}, fitted on {} tokens.",
        tokens(&passages.fitted)
    );
    let held_out = tokens(&passages.held_out);
    println!(
        "Perplexity on {held_out} held-out tokens: {before:.2} before, {after:.2} after ({:.2} times).",
        after / before
    );
    if let Some(Opening {
        text, begins_chats, ..
    }) = opening
    {
        let chats = if *begins_chats {
            "Chats begin with it too"
        } else {
            "Chats do NOT, so they will get nonsense"
        };
        println!(
            "Every prompt must begin with {text:?}. Its tokenizer adds that to plain text. {chats}."
        );
    }
    if !extensions.is_empty() {
        println!(
            "Beyond the published layout, it uses: {}.",
            extensions.join(", ")
        );
    }
    println!(
        "This is a demonstration, larger and no better than the original. Serve it with: reflexd serve {}",
        out.display()
    );
    Ok(())
}

fn progress(task: &str, steps: usize) -> ProgressBar {
    info!("{task}");
    ProgressBar::new(steps as u64)
}

fn perplexity(task: &str, reader: &mut Reader, passages: &[Vec<Token>]) -> anyhow::Result<f64> {
    let scores = progress(task, passages.len())
        .wrap_iter(passages.iter())
        .map(|passage| reader.score(passage));
    let logprobs = scores.collect::<Result<Vec<_>, _>>()?.concat();
    Ok((-logprobs.iter().copied().map(f64::from).sum::<f64>() / logprobs.len() as f64).exp())
}
