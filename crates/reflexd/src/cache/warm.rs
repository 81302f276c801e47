//! `reflexd cache warm`: loads the model as a server would, and computes saved prompts without replying.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use clap::Args;
use futures_util::TryStreamExt;
use reflexd_chat::{ApiError, ErrorKind, LocalModel, Query, Reply};
use reflexd_compute::PAGE_TOKENS;
use reflexd_generate::Generator;
use reflexd_http::Keys;
use reflexd_hub::{self as hub, Wanted};
use reflexd_kv_store::Disk;
use reflexd_loader::{Opened, Purpose, Running, load};
use reflexd_user_files::saved_requests::{self, Saved};
use reflexd_wire::responses::NoStore;
use reflexd_wire::{Context, Decoded, Protocol};

use crate::settings::Settings;

#[derive(Args)]
pub(super) struct Arguments {
    /// A request's JSON body, or lines or a list of them, or of records with `path`, `headers` and `body`
    file: PathBuf,

    /// The route that the bodies are for, as in /v1/messages [default: told from their fields]
    #[arg(long, value_name = "PATH", value_parser = saved_requests::protocol_at)]
    route: Option<Protocol>,

    /// The API key that the client sends, since each has its own cache [default: the record's, or none]
    #[arg(long, value_name = "KEY")]
    client_key: Option<String>,

    #[command(flatten, next_help_heading = "The server's settings")]
    settings: Settings,
}

async fn compute(
    model: &Generator,
    request: &Saved,
    keys: &Keys,
    key: Option<&str>,
) -> Result<Reply, ApiError> {
    let unknown = || {
        ApiError::new(
            ErrorKind::Unauthenticated,
            "the server has keys, and this request has none of them; give --client-key",
        )
    };
    let caller = &keys
        .caller(key.or(request.api_key.as_deref()).map(str::as_bytes))
        .ok_or_else(unknown)?;
    let (store, sampling) = (Arc::new(NoStore), &model.default_sampling);
    let context = Context {
        model: model.name(),
        routed_models: &[],
        now: 0,
        sampling,
        store,
        caller,
    };
    let Decoded { query, wishes, .. } = request
        .protocol
        .decode(request.body.to_string().as_bytes(), &context)?;
    let (query, scope) = (
        Query {
            max_tokens: Some(0),
            choices: 1,
            echo: false,
            ..query
        },
        wishes.cache_scope(),
    );
    let absorb = async |mut reply: Reply, event| {
        reply.absorb(event);
        Ok(reply)
    };
    model
        .respond(&query, &scope, request.protocol.field_names())?
        .try_fold(Reply::default(), absorb)
        .await
}

pub(super) fn run(
    Arguments {
        file,
        route,
        client_key,
        settings,
    }: Arguments,
) -> anyhow::Result<String> {
    let settings = settings.with_config_file()?;
    ensure!(
        settings.has_disk_cache(),
        "--disk-cache is 0, so there is nothing to warm"
    );
    let (requests, folder) = (
        saved_requests::read(&file, route)?,
        settings.cache_folder()?,
    );
    let keys = settings.keys()?;
    let writable = Disk::open(folder.clone(), None).try_writing();
    writable.map_err(|error| {
        anyhow!(
            "cannot write to {}: {error}; check --state-dir or --cache-dir",
            folder.display()
        )
    })?;
    let mut longest = 0;
    let warm = async {
        let (device, name) = (Opened::new(&settings.load_options())?, settings.model());
        let Running { model, stopped, .. } = load(
            &settings.load_options(),
            device,
            name,
            &hub::locate(name, Wanted::Decoder).await?,
            Purpose::Serving,
        )?;
        let mut outcome = Ok(());
        for request in &requests {
            match compute(&model, request, &keys, client_key.as_deref()).await {
                Ok(Reply { usage, choices, .. }) => {
                    longest = longest.max(usage.prompt_tokens / choices.len().max(1));
                    let (place, tokens, cached) =
                        (&request.place, usage.prompt_tokens, usage.cached_tokens);
                    let remark = if tokens < PAGE_TOKENS {
                        "; that is less than a page, so none is kept"
                    } else {
                        ""
                    };
                    writeln!(
                        stdout(),
                        "At {place}: {tokens} tokens, of which {cached} were cached already{remark}."
                    )?;
                }
                Err(error) => {
                    outcome = Err(anyhow!(
                        "{}: {}: {}",
                        file.display(),
                        request.place,
                        error.message
                    ));
                    break;
                }
            }
        }
        // The engine ends with its last handle, once it has written everything.
        drop(model);
        if let Ok(cause) = stopped.await {
            bail!("the engine stopped: {cause}");
        }
        outcome
    };
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(warm)?;
    let disk = Disk::open(folder, None);
    let kept = disk.summary().tokens;
    ensure!(
        kept as usize + PAGE_TOKENS > longest,
        "the disk cache holds only {kept} tokens, and a prompt has {longest}; check --disk-cache and --state-dir"
    );
    Ok(super::describe(&disk))
}
