//! Implements the scheduler's [`Store`] with the host and the disk, and owns their threads.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use reflexd_compute::SlotCopier;
use reflexd_kv_block::{Block, BlockHash, DeviceBlock, Load, Pool, Slot, Store, Tier, TierUsage};

use crate::background;
use crate::disk::Disk;
use crate::hierarchy::{Caller, Hierarchy};
use crate::loading::{LoadHandle, Loader};
use crate::pinning::Pinner;
use crate::sync::lock;
use crate::worker::Worker;

pub struct Options {
    /// Stands for everything that decides a block's bytes, other than its tokens.
    pub model_hash: BlockHash,
    /// The first copies the main pool's slots, and the second the side pool's.
    pub copiers: [Box<dyn SlotCopier>; 2],
    /// What the side pool holds.
    pub side: Pool,
    /// The size of the host tier. Zero turns it off.
    pub host_bytes: u64,
    /// About this many bytes are copied for each wait, and at least one block.
    pub batch_bytes: usize,
    /// Memory for this many bytes of each pool's blocks is pinned at the start, and more later
    /// while the device is idle. With `None`, memory is allocated when it is needed.
    pub pinned_bytes: Option<u64>,
    pub disk: Option<Disk>,
    /// How long the disk keeps what is unused, if not for ever.
    pub disk_max_age: Option<Duration>,
    /// Makes every load seem free, so that the scheduler never prefers to compute a stored block.
    pub always_restores: bool,
}

pub struct Tiers {
    model_hash: BlockHash,
    always_restores: bool,
    hierarchy: Arc<Hierarchy>,
    loader: Arc<Loader>,
    disk_writer: Option<Worker<Block>>,
    spiller: Option<Worker<Slot>>,
    pinner: Option<Pinner>,
    _expiry: Option<mpsc::Sender<()>>,
}

impl Tiers {
    /// Fails only if a thread cannot be started.
    pub fn start(options: Options) -> io::Result<Self> {
        let hierarchy = Arc::new(Hierarchy::new(
            options.copiers,
            options.side,
            options.host_bytes,
            options.batch_bytes,
            options.disk,
        ));

        let mut disk_writer = None;
        if hierarchy.disk.is_some() {
            disk_writer = Some(background::spawn_disk_writer(&hierarchy)?);
        }
        let mut spiller = None;
        if hierarchy.has_host_tier() {
            spiller = Some(background::spawn_spiller(&hierarchy)?);
        }
        let mut pinner = None;
        if let Some(bytes) = options.pinned_bytes {
            hierarchy.reserve(bytes);
            pinner = Some(Pinner::spawn(&hierarchy)?);
        }
        let mut expiry = None;
        if let Some(max_age) = options.disk_max_age {
            expiry = Some(background::spawn_expiry(&hierarchy, max_age)?);
        }

        Ok(Self {
            model_hash: options.model_hash,
            always_restores: options.always_restores,
            loader: Arc::new(Loader::new(Arc::clone(&hierarchy))),
            hierarchy,
            disk_writer,
            spiller,
            pinner,
            _expiry: expiry,
        })
    }

    fn note_activity(&self) {
        if let Some(pinner) = &self.pinner {
            pinner.note_activity();
        }
    }
}

impl Store for Tiers {
    fn model_hash(&self) -> BlockHash {
        self.model_hash
    }

    fn discover(&self, pages: &[Block], last_hash: BlockHash) {
        if let Some(disk) = &self.hierarchy.disk {
            disk.discover(pages, last_hash);
        }
    }

    fn usage(&self) -> Vec<TierUsage> {
        self.hierarchy.usage()
    }

    fn lookup(&self, block: &Block) -> Option<Tier> {
        self.hierarchy.lookup(block)
    }

    fn snapshots_after(&self, parent_hash: BlockHash) -> Vec<Block> {
        self.hierarchy.snapshots_after(parent_hash)
    }

    fn load_time(&self, tier: Tier, pool: Pool) -> Duration {
        if self.always_restores {
            return Duration::ZERO;
        }
        lock(&self.hierarchy.load_times).estimate(tier, pool)
    }

    fn offload(&self, blocks: Vec<DeviceBlock>) {
        self.hierarchy.device.insert(&blocks);
        if let Some(writer) = &self.disk_writer {
            writer.extend(blocks.iter().map(|device_block| device_block.block));
        }
    }

    fn prepare_eviction(&self, slots: Vec<Slot>) {
        if let Some(spiller) = &self.spiller
            && !slots.is_empty()
        {
            spiller.replace(slots);
        }
    }

    fn evict(&self, slots: &[Slot]) {
        self.note_activity();
        self.hierarchy.evict(slots, Caller::Scheduler);
    }

    fn load(&self, targets: Vec<DeviceBlock>) -> Box<dyn Load> {
        self.note_activity();
        Box::new(LoadHandle::start(Arc::clone(&self.loader), targets))
    }

    fn flush(&self) {
        if let Some(pinner) = &self.pinner {
            pinner.stop();
        }
        if let Some(writer) = &self.disk_writer {
            writer.finish();
        }
    }

    fn mark_device_failed(&self) {
        self.hierarchy.mark_device_failed();
    }
}
