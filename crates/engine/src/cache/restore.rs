//! Leases the slots that a prefix is loaded into from the host or the disk, and commits what has
//! arrived when the load ends.

use reflexd_kv_block::{Block, DeviceBlock, Pool, Tier};
use reflexd_step::{Mark, Worth};

use super::lease::Lease;
use super::retention::Retention;
use super::tier_lookup::{RestorePlan, StoredBlock};
use super::{Cache, SideCache};
use crate::cached_tokens::CachedTokens;
use crate::hashed_tokens::HashedTokens;

/// A restore whose slots have been leased.
pub(crate) struct Restore {
    /// The length of the prefix if every block arrives.
    pub(crate) len: usize,
    pub(crate) targets: Vec<DeviceBlock>,
    /// The tier that each target comes from.
    tiers: Vec<Tier>,
    /// Where the sequence would have resumed with the device alone.
    device_len: usize,
}

impl Cache {
    /// Leases what the device has of a plan, and empty slots for the rest. The caller must have
    /// checked `has_room`.
    pub(crate) fn begin_restore(
        &mut self,
        plan: RestorePlan,
        device_len: usize,
        marks: &[Mark],
    ) -> (Lease, Restore) {
        let RestorePlan {
            on_device,
            len,
            blocks,
        } = plan;
        let mut lease = Lease::new(marks, on_device.len());

        // Two requests diverge where the match ends, so a third may diverge there too.
        if on_device.matched_len >= len + self.page_tokens {
            lease.marks.add(on_device.matched_len, Worth::Lasting);
        }

        match &mut self.side {
            SideCache::None => {}
            SideCache::Windows(windows) => {
                lease.window = windows.lease_for_restore(on_device.pages.whole_pages(), len);
            }
            SideCache::Snapshots(snapshots) => {
                // This mark makes the loaded state a snapshot on the device when it is committed.
                let worth = lease.marks.take_served_by_snapshot(len);
                lease.marks.add(len, worth.max(Worth::NextTurn));
                snapshots.reserve(&mut lease.state);
            }
        }

        // The match has only full pages, so there is nothing to copy.
        let (main, _) = self.tree.lease(on_device.pages, self.now);
        lease.main = main;
        self.tree.reserve(&mut lease.main, len);
        self.sync_side_pool();

        let mut restore = Restore {
            len,
            targets: Vec::with_capacity(blocks.len()),
            tiers: Vec::with_capacity(blocks.len()),
            device_len,
        };
        for StoredBlock { block, tier } in blocks {
            restore.targets.push(self.target_in(&lease, block));
            restore.tiers.push(tier);
        }
        (lease, restore)
    }

    /// Pairs a block with the lease's slot that it is to be loaded into.
    fn target_in(&self, lease: &Lease, block: Block) -> DeviceBlock {
        let page_index = block.start as usize / self.page_tokens;
        let index = match block.pool {
            Pool::Pages => lease.pages()[page_index].0,
            Pool::Windows => lease.window_pages()[page_index].0,
            Pool::States => lease.state_move().map_or(0, |state| state.to),
        };
        DeviceBlock { block, index }
    }

    /// Commits the first `num_loaded` blocks. If the sequence cannot resume from them, this
    /// releases its lease and returns `None`.
    pub(crate) fn end_restore(
        &mut self,
        lease: &mut Lease,
        tokens: &HashedTokens,
        restore: &Restore,
        num_loaded: usize,
    ) -> Option<CachedTokens> {
        let loaded_tokens: usize = restore.targets[..num_loaded]
            .iter()
            .filter(|target| target.block.pool == Pool::Pages)
            .map(|target| target.block.num_tokens as usize)
            .sum();
        let len = lease.len() + loaded_tokens;
        self.offload_pages(lease, tokens, 0..lease.len());

        if num_loaded == restore.targets.len() {
            let first_written = match &self.side {
                SideCache::Windows(windows) => windows.window_at(len).start * self.page_tokens,
                SideCache::None | SideCache::Snapshots(_) => lease.len(),
            };
            self.commit_written(lease, tokens, first_written..len);
            self.offload_window(lease, tokens, len);
            return Some(restore.cached_tokens(len));
        }

        // Pages are of use without their window or snapshot, since a request may resume before
        // them.
        self.commit_pages(lease, tokens, len);
        let can_resume = matches!(self.side, SideCache::None) && len >= restore.device_len;
        if !can_resume {
            self.release(std::mem::take(lease), tokens, Retention::PagesOnly);
            return None;
        }
        Some(restore.cached_tokens(len))
    }
}

impl Restore {
    /// Says which tier each of the first `len` tokens came from.
    fn cached_tokens(&self, len: usize) -> CachedTokens {
        let mut cached_tokens = CachedTokens {
            device: self.device_len,
            ..CachedTokens::default()
        };
        for (target, &tier) in self.targets.iter().zip(&self.tiers) {
            let block = target.block;
            if block.pool == Pool::Pages {
                let start = self.device_len.max(block.start as usize);
                let end = len.min(block.end());
                cached_tokens.add(tier, end.saturating_sub(start));
            }
        }

        // The device had the pages of the remaining tokens, but could not resume after them. They
        // count for the tier that supplied the window or the snapshot.
        let last_tier = self.tiers.last().copied().unwrap_or(Tier::Host);
        cached_tokens.add(last_tier, len - cached_tokens.tokens());
        cached_tokens
    }
}
