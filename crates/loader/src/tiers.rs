//! Opens the tiers below the device that the settings ask for.

use std::sync::Arc;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use reflexd_compute::Porter;
use reflexd_engine::{Key, Pool, Store};
use reflexd_kv_store::{Digests, Disk, Options, Tiers};
use reflexd_model::Checkpoint;
use reflexd_step::SidePool;
use tracing::{info, warn};

use crate::memory;
use crate::options::LoadOptions;

/// By default the host tier may take this fraction of the memory that is free.
const HOST_SHARE: u64 = 4;

/// What the tiers need of a loaded model.
pub(crate) struct Access {
    pub(crate) porters: [Box<dyn Porter>; 2],
    pub(crate) side: SidePool,
    pub(crate) numerics: String,
    pub(crate) is_on_a_gpu: bool,
}

pub(crate) fn open(
    options: &LoadOptions,
    checkpoint: &Checkpoint,
    access: Access,
) -> anyhow::Result<Option<Arc<dyn Store>>> {
    let (host_bytes, mut disk) = (host_bytes(options, access.is_on_a_gpu)?, disk(options));
    let identity = disk
        .as_ref()
        .map(|disk| identity(options, checkpoint, &access, disk))
        .transpose()?;
    // Or this model's pages would be stored under another's name.
    if disk.take_if(|_| checkpoint.has_changed()).is_some() {
        warn!(
            "keeping no disk cache, since the model's files changed while they were loaded; restart to use it"
        );
    }
    let page_bytes = ByteSize(access.porters[0].slot_bytes() as u64);
    if disk
        .as_ref()
        .is_some_and(|disk| disk.limit() <= page_bytes.as_u64())
    {
        warn!("the disk cache has no room for one page of {page_bytes}; check --disk-cache");
    }
    if host_bytes == 0 && disk.is_none() {
        return Ok(None);
    }
    let tiers = Tiers::start(Options {
        identity: identity.unwrap_or_default(),
        porters: access.porters,
        side: if matches!(access.side, SidePool::States { .. }) {
            Pool::States
        } else {
            Pool::Windows
        },
        host_bytes,
        disk,
        disk_life: options.disk_cache_life,
        always_restores: options.always_restores,
    });
    Ok(Some(Arc::new(
        tiers.context("could not start the cache's threads")?,
    )))
}

fn host_bytes(options: &LoadOptions, is_on_a_gpu: bool) -> anyhow::Result<u64> {
    let asked = options.host_cache.map(|size| size.as_u64());
    if !is_on_a_gpu {
        if asked.is_some_and(|bytes| bytes > 0) {
            warn!("--host-cache does nothing on the CPU, where --kv-memory is host memory");
        }
        return Ok(0);
    }
    let free = memory::available()? as u64;
    let bytes = asked.unwrap_or(free / HOST_SHARE);
    ensure!(
        bytes <= free,
        "too little memory: --host-cache is {}; lower it to the {} that is free",
        ByteSize(bytes),
        ByteSize(free)
    );
    if bytes > 0 {
        info!("host cache up to {}", ByteSize(bytes));
    }
    Ok(bytes)
}

fn disk(options: &LoadOptions) -> Option<Disk> {
    let limit = options.disk_cache.map(|size| size.as_u64());
    if limit == Some(0) {
        // What an earlier run has left must not outlive its days because the tier is now off.
        if let Some((folder, life)) = options
            .cache_folder
            .clone()
            .ok()
            .zip(options.disk_cache_life)
        {
            Disk::open(folder, limit).expire(life);
        }
        return None;
    }
    let folder = options
        .cache_folder
        .clone()
        .inspect_err(|error| warn!("keeping no disk cache: {error}"));
    let disk = Disk::open(folder.ok()?, limit);
    if let Some(life) = options.disk_cache_life {
        disk.expire(life);
    }
    disk.prepare();
    let (used, limit) = (ByteSize(disk.summary().bytes), ByteSize(disk.limit()));
    info!(
        "disk cache up to {limit} ({used} used) in {}",
        disk.folder().display()
    );
    Some(disk)
}

/// Changing what goes into this turns every stored entry into a miss.
fn identity(
    options: &LoadOptions,
    checkpoint: &Checkpoint,
    access: &Access,
    disk: &Disk,
) -> anyhow::Result<Key> {
    let [main, side] = access.porters.each_ref().map(|porter| porter.slot_bytes());
    let mut hasher = blake3::Hasher::new();
    hasher.update(
        format!(
            "{}; {}; {main} {side}; ",
            access.numerics,
            options.quantization_name()
        )
        .as_bytes(),
    );
    let digests = Digests::kept_under(disk.folder());
    for file in checkpoint.sources()? {
        let digest = digests
            .of(&file)
            .context("could not read the model's files again, to name its cache")?;
        hasher.update(digest.as_bytes());
    }
    Ok(Key::from_hash(hasher.finalize()))
}
