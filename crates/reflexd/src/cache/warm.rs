//! `reflexd cache warm`: loads the model as a server would, and computes saved prompts without
//! replying.

use std::io::{self, Write, stdout};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{anyhow, bail, ensure};
use clap::Args;
use futures_util::TryStreamExt;
use reflexd_chat::{ApiError, ErrorKind, LocalModel, Query, Reply, Usage};
use reflexd_compute::PAGE_TOKENS;
use reflexd_generate::Generator;
use reflexd_http::Keys;
use reflexd_kv_store::Disk;
use reflexd_user_files::saved_requests::{self, SavedRequest};
use reflexd_wire::responses::NoStore;
use reflexd_wire::{DecodeContext, Protocol};

use crate::settings::Settings;
use crate::{models, runtime};

#[derive(Args)]
pub(super) struct Arguments {
    /// Requests as JSON, JSON lines or a JSON list; each is a body, or a record with `path`,
    /// `headers` and `body`
    file: PathBuf,

    /// The route that the bodies are for, as in /v1/messages [default: told from their fields]
    #[arg(long, value_name = "PATH", value_parser = saved_requests::protocol_at)]
    route: Option<Protocol>,

    /// The API key that the client sends, since each has its own cache [default: the record's, or
    /// none]
    #[arg(long, value_name = "KEY")]
    client_key: Option<String>,

    #[command(flatten, next_help_heading = "The server's settings")]
    settings: Settings,
}

/// Returns the disk cache that it has warmed.
pub(super) fn run(arguments: Arguments) -> anyhow::Result<Disk> {
    let settings = arguments.settings.with_config_file()?;
    ensure!(
        settings.has_disk_cache(),
        "--disk-cache is 0, so there is nothing to warm"
    );
    let mut requests = saved_requests::read(&arguments.file, arguments.route)?;
    if let Some(key) = &arguments.client_key {
        for request in &mut requests {
            request.api_key = Some(key.clone());
        }
    }
    let folder = settings.cache_folder()?;
    let keys = settings.keys()?;
    if let Err(error) = Disk::open(folder.clone(), None).check_writable() {
        let folder = folder.display();
        bail!("cannot write to {folder}: {error}; check --state-dir or --cache-dir");
    }

    let longest = runtime::single_threaded()?.block_on(async {
        let running = models::load_one(&settings, settings.model()).await?;
        let outcome = compute_all(&running.model, &keys, &arguments.file, &requests).await;
        // The engine ends with its last handle, once it has written everything.
        drop(running.model);
        if let Ok(cause) = running.stopped.await {
            bail!("the engine stopped: {cause}");
        }
        outcome
    })?;

    let disk = Disk::open(folder, None);
    let kept = disk.summary().tokens;
    ensure!(
        kept as usize + PAGE_TOKENS > longest,
        "the disk cache holds only {kept} tokens, and a prompt has {longest}; \
         check --disk-cache and --state-dir"
    );
    Ok(disk)
}

/// Returns the number of tokens in the longest prompt.
async fn compute_all(
    model: &Generator,
    keys: &Keys,
    file: &Path,
    requests: &[SavedRequest],
) -> anyhow::Result<usize> {
    let mut longest = 0;
    for request in requests {
        let reply = compute(model, keys, request)
            .await
            .map_err(|error| anyhow!("{}: {}: {}", file.display(), request.place, error.message))?;
        longest = longest.max(reply.usage.prompt_tokens / reply.choices.len().max(1));
        print_usage(&request.place, reply.usage)?;
    }
    Ok(longest)
}

async fn compute(
    model: &Generator,
    keys: &Keys,
    request: &SavedRequest,
) -> Result<Reply, ApiError> {
    let Some(caller) = keys.caller(request.api_key.as_deref().map(str::as_bytes)) else {
        let message = "the server has keys, and this request has none of them; give --client-key";
        return Err(ApiError::new(ErrorKind::Unauthenticated, message));
    };
    let context = DecodeContext {
        model: model.name(),
        routed_models: &[],
        now: 0,
        sampling: &model.default_sampling,
        store: Arc::new(NoStore),
        caller: &caller,
    };
    let body = request.body.to_string();
    let decoded = request.protocol.decode(body.as_bytes(), &context)?;

    let scope = decoded.routing.cache_scope();
    let query = Query {
        max_tokens: Some(0),
        choices: 1,
        echo: false,
        ..decoded.query
    };
    let mut events = model.respond(&query, &scope, request.protocol.field_names())?;
    let mut reply = Reply::default();
    while let Some(event) = events.try_next().await? {
        reply.absorb(event);
    }
    Ok(reply)
}

fn print_usage(place: &str, usage: Usage) -> io::Result<()> {
    let tokens = usage.prompt_tokens;
    let cached = usage.cached_tokens;
    let remark = if tokens < PAGE_TOKENS {
        "; that is less than a page, so none is kept"
    } else {
        ""
    };
    writeln!(
        stdout(),
        "At {place}: {tokens} tokens, of which {cached} were cached already{remark}."
    )
}
