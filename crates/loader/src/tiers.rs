//! Opens the tiers of the KV cache that lie below the device: host memory and the disk.

use std::sync::Arc;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use reflexd_compute::SlotCopier;
use reflexd_kv_block::{BlockHash, Pool, Store};
use reflexd_kv_store::{Digests, Disk, Options, Tiers};
use reflexd_model::Checkpoint;
use reflexd_step::SidePool;
use tracing::{info, warn};

use crate::memory;
use crate::options::LoadOptions;

/// By default the host tier may take the free memory divided by this.
pub(crate) const HOST_SHARE: u64 = 4;

/// A GPU copies this much for each wait. The wait then costs a few percent of the copy's time, and
/// a step that needs the bus or one of the slots is held up for about a millisecond.
const GPU_BATCH_BYTES: usize = 32 << 20;

/// Pinning delays the start by up to a second for each GiB, so the rest is left until later.
const MAX_PINNED_AT_START: u64 = 1 << 30;

/// What the lower tiers need to know of the cache on the device.
pub(crate) struct DeviceCache {
    /// These copy the slots of the main pool and of the side pool.
    pub(crate) copiers: [Box<dyn SlotCopier>; 2],
    pub(crate) side: SidePool,
    pub(crate) numerics: String,
    /// This is the plan's figure. A container's own count may leave out pinned memory.
    pub(crate) left_on_host: usize,
    pub(crate) is_on_a_gpu: bool,
}

impl DeviceCache {
    pub(crate) fn page_bytes(&self) -> u64 {
        self.copiers[0].slot_bytes() as u64
    }
}

/// Returns `None` if both tiers are off.
pub(crate) fn open(
    options: &LoadOptions,
    checkpoint: &Checkpoint,
    cache: DeviceCache,
) -> anyhow::Result<Option<Arc<dyn Store>>> {
    let host_bytes = host_bytes(options, &cache)?;
    let mut disk = open_disk(options);
    let model_hash = match &disk {
        Some(disk) => model_hash(options, checkpoint, &cache, disk)?,
        None => BlockHash::default(),
    };

    // If the files have changed, this model's pages would be stored under another's name.
    if disk.is_some() && checkpoint.has_changed() {
        disk = None;
        warn!(
            "keeping no disk cache, since the model's files changed while they were loaded; \
             restart to use it"
        );
    }
    if let Some(disk) = &disk
        && disk.limit() <= cache.page_bytes()
    {
        let page_bytes = ByteSize(cache.page_bytes());
        warn!("the disk cache has no room for one page of {page_bytes}; check --disk-cache");
    }
    if host_bytes == 0 && disk.is_none() {
        return Ok(None);
    }

    let side = match cache.side {
        SidePool::States { .. } => Pool::States,
        _ => Pool::Windows,
    };
    let kv_bytes = options.kv_memory.map_or(u64::MAX, |size| size.as_u64());
    let pools = if cache.copiers[1].slot_bytes() > 0 {
        2
    } else {
        1
    };
    let pinned_bytes = kv_bytes.min(MAX_PINNED_AT_START / pools);
    let tiers = Tiers::start(Options {
        model_hash,
        copiers: cache.copiers,
        side,
        host_bytes,
        batch_bytes: if cache.is_on_a_gpu {
            GPU_BATCH_BYTES
        } else {
            0
        },
        pinned_bytes: cache.is_on_a_gpu.then_some(pinned_bytes),
        disk,
        disk_max_age: options.disk_cache_life,
        always_restores: options.always_restores,
    });
    let tiers = tiers.context("could not start the cache's threads")?;
    Ok(Some(Arc::new(tiers)))
}

fn host_bytes(options: &LoadOptions, cache: &DeviceCache) -> anyhow::Result<u64> {
    let asked = options.host_cache.map(|size| size.as_u64());
    if !cache.is_on_a_gpu {
        if asked.is_some_and(|bytes| bytes > 0) {
            warn!("--host-cache does nothing on the CPU, where --kv-memory is host memory");
        }
        return Ok(0);
    }
    let free = memory::available()?.min(cache.left_on_host) as u64;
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

fn open_disk(options: &LoadOptions) -> Option<Disk> {
    let limit = options.disk_cache.map(|size| size.as_u64());
    if limit == Some(0) {
        // What an earlier run has left must not outlive its days because the tier is now off.
        if let Ok(folder) = &options.cache_folder
            && let Some(life) = options.disk_cache_life
        {
            Disk::open(folder.clone(), limit).expire(life);
        }
        return None;
    }

    let disk = match &options.cache_folder {
        Ok(folder) => Disk::open(folder.clone(), limit),
        Err(reason) => {
            warn!("keeping no disk cache: {reason}");
            return None;
        }
    };
    if let Some(life) = options.disk_cache_life {
        disk.expire(life);
    }
    disk.prepare();

    let used = ByteSize(disk.summary().bytes);
    let limit = ByteSize(disk.limit());
    let folder = disk.folder().display();
    info!("disk cache up to {limit} ({used} used) in {folder}");
    Some(disk)
}

/// Hashes all that decides the bytes of a page besides its tokens. Changing what goes into this
/// turns every stored entry into a miss.
fn model_hash(
    options: &LoadOptions,
    checkpoint: &Checkpoint,
    cache: &DeviceCache,
    disk: &Disk,
) -> anyhow::Result<BlockHash> {
    let [main, side] = &cache.copiers;
    let format = format!(
        "{}; {}; {} {}; ",
        cache.numerics,
        options.quantization_name(),
        main.slot_bytes(),
        side.slot_bytes()
    );
    let mut hasher = blake3::Hasher::new();
    hasher.update(format.as_bytes());

    let digests = Digests::new(disk.folder());
    for file in checkpoint.sources()? {
        // Reading an n-gram table would take minutes. A miss costs less than that.
        let digest = if checkpoint.has_ngram_table() {
            Digests::identify_file(&file)
        } else {
            digests.hash_file(&file)
        };
        let digest = digest.context("could not read the model's files again, to name its cache")?;
        hasher.update(digest.as_bytes());
    }
    Ok(BlockHash::from_hash(hasher.finalize()))
}
