//! Looks in the tiers below the device for a longer prefix than the device has, and decides whether
//! restoring it is quicker than computing it.

use std::time::Duration;

use reflexd_kv_block::{Block, Pool, Store, Tier};

use super::marks::NEAR_TOKENS;
use super::radix_tree::RadixTree;
use super::windows::Windows;
use super::{Cache, CacheHit, SideCache};
use crate::cached_tokens::Obstacle;
use crate::hashed_tokens::HashedTokens;

pub(crate) enum TierLookup {
    Hit(RestorePlan),
    /// No restore is worth making. There is an obstacle if more is cached than can be used.
    Miss(Option<Obstacle>),
}

/// How a sequence can resume further on than the device allows.
pub(crate) struct RestorePlan {
    /// The full pages of the prefix that the device already has.
    pub(crate) on_device: CacheHit,
    /// The length of the prefix once it has been restored.
    pub(crate) len: usize,
    /// The pages that follow `on_device`, in order, and then what the side pool lacks.
    pub(super) blocks: Vec<StoredBlock>,
}

pub(super) struct StoredBlock {
    pub(super) block: Block,
    pub(super) tier: Tier,
}

/// A position at which a sequence could resume, and what it must load there besides full pages.
struct ResumePoint {
    len: usize,
    extra_blocks: Vec<StoredBlock>,
}

impl Cache {
    /// Plans the best restore of up to `max_len` tokens, of which the device has `hit`.
    /// `token_time` is the time that it takes to compute one token, if that is known.
    pub(crate) fn look_up_tiers(
        &self,
        tokens: &HashedTokens,
        max_len: usize,
        hit: &CacheHit,
        token_time: Option<Duration>,
    ) -> TierLookup {
        let is_a_gain = |len: usize| len > hit.len() + NEAR_TOKENS;
        let mut obstacle = is_a_gain(hit.matched_len).then_some(Obstacle::NotResumable);
        let Some(store) = self.store() else {
            return TierLookup::Miss(obstacle);
        };
        let device_pages = hit.matched_len / self.page_tokens;

        // If the disk is too slow, what the host alone has may still be worth restoring.
        for farthest_tier in [Tier::Disk, Tier::Host] {
            let search = Search {
                store,
                farthest_tier,
                tokens,
                page_tokens: self.page_tokens,
                max_len,
                hit,
            };
            let mut blocks = search.pages_from(device_pages);
            let num_pages = device_pages + blocks.len();
            let stored_len = num_pages * self.page_tokens;

            let point = self.last_resume_point(&search, num_pages);
            let Some(point) = point.filter(|point| is_a_gain(point.len)) else {
                if obstacle.is_none() && is_a_gain(stored_len) {
                    obstacle = Some(Obstacle::NotResumable);
                }
                return TierLookup::Miss(obstacle);
            };

            let full_pages = point.len / self.page_tokens;
            let kept_pages = device_pages.min(full_pages);
            blocks.truncate(full_pages - kept_pages);
            blocks.extend(point.extra_blocks);

            if !is_quicker_to_load(store, &blocks, point.len - hit.len(), token_time) {
                obstacle = Some(Obstacle::SlowTier);
                continue;
            }

            let kept_tokens = &tokens[..kept_pages * self.page_tokens];
            let on_device = CacheHit {
                pages: self.tree.match_prefix(tokens.root(), kept_tokens),
                snapshots: Vec::new(),
                matched_len: hit.matched_len.max(stored_len),
            };
            return TierLookup::Hit(RestorePlan {
                on_device,
                len: point.len,
                blocks,
            });
        }
        TierLookup::Miss(obstacle)
    }

    /// The last position at which a sequence can resume if it has its first `num_pages` pages.
    fn last_resume_point(&self, search: &Search<'_>, num_pages: usize) -> Option<ResumePoint> {
        match &self.side {
            SideCache::None => Some(ResumePoint {
                len: num_pages * self.page_tokens,
                extra_blocks: Vec::new(),
            }),
            SideCache::Windows(windows) => search.last_window(&self.tree, windows, num_pages),
            SideCache::Snapshots(_) => search.last_snapshot(num_pages),
        }
    }
}

/// Whether loading `blocks` takes no longer than computing `num_tokens`. Until prefill has been
/// timed, it is taken to be so.
fn is_quicker_to_load(
    store: &dyn Store,
    blocks: &[StoredBlock],
    num_tokens: usize,
    token_time: Option<Duration>,
) -> bool {
    let Some(token_time) = token_time else {
        return true;
    };
    let load_time: Duration = blocks
        .iter()
        .map(|stored| store.load_time(stored.tier, stored.block.pool))
        .sum();
    load_time <= token_time.saturating_mul(num_tokens as u32)
}

/// A search for one sequence's blocks, in the tiers down to `farthest_tier`.
struct Search<'a> {
    store: &'a dyn Store,
    farthest_tier: Tier,
    tokens: &'a HashedTokens,
    page_tokens: usize,
    /// The most tokens that the cache may supply.
    max_len: usize,
    /// What the device has of the sequence.
    hit: &'a CacheHit,
}

impl Search<'_> {
    fn find(&self, block: Block) -> Option<StoredBlock> {
        let tier = self.store.lookup(&block)?;
        (tier <= self.farthest_tier).then_some(StoredBlock { block, tier })
    }

    /// The full pages from the index `first` on, up to the first that is not stored.
    fn pages_from(&self, first: usize) -> Vec<StoredBlock> {
        (first..self.max_len / self.page_tokens)
            .map_while(|index| self.find(self.tokens.block(Pool::Pages, index)))
            .collect()
    }

    /// The last page boundary, within `num_pages`, whose window is complete between the device and
    /// the tiers.
    fn last_window(
        &self,
        tree: &RadixTree,
        windows: &Windows,
        mut num_pages: usize,
    ) -> Option<ResumePoint> {
        let device_len = self.hit.matched_len - self.hit.matched_len % self.page_tokens;
        let device_match = tree.match_prefix(self.tokens.root(), &self.tokens[..device_len]);
        let is_on_device = |index: usize| {
            let tree_page = device_match.whole_pages().get(index);
            tree_page.is_some_and(|&page| windows.get(page).is_some())
        };

        'boundaries: while num_pages * self.page_tokens > self.hit.len() {
            let len = num_pages * self.page_tokens;
            let mut extra_blocks = Vec::new();
            for index in windows.window_at(len).rev() {
                if is_on_device(index) {
                    continue;
                }
                let Some(stored) = self.find(self.tokens.block(Pool::Windows, index)) else {
                    // Only a window that ends before the missing page can be complete.
                    num_pages = index;
                    continue 'boundaries;
                };
                extra_blocks.push(stored);
            }
            return Some(ResumePoint { len, extra_blocks });
        }
        None
    }

    /// The last usable snapshot that follows at most `num_pages` full pages.
    fn last_snapshot(&self, num_pages: usize) -> Option<ResumePoint> {
        let min_pages = self.hit.len() / self.page_tokens;
        (min_pages..=num_pages).rev().find_map(|full_pages| {
            self.store
                .snapshots_after(self.tokens.prefix_hash(full_pages))
                .into_iter()
                .filter_map(|snapshot| self.resume_from(snapshot))
                .max_by_key(|point| point.len)
        })
    }

    /// A snapshot is usable if it is of this sequence's tokens, lies beyond what the device has,
    /// and the partial page that it ends in is stored too.
    fn resume_from(&self, snapshot: Block) -> Option<ResumePoint> {
        let len = snapshot.end();
        if len <= self.hit.len() || len > self.max_len {
            return None;
        }
        if self.tokens.tail_block(Pool::States, len) != snapshot {
            return None;
        }

        let mut extra_blocks = Vec::new();
        if snapshot.num_tokens > 0 {
            let partial_page = Block {
                pool: Pool::Pages,
                ..snapshot
            };
            extra_blocks.push(self.find(partial_page)?);
        }
        extra_blocks.push(self.find(snapshot)?);
        Some(ResumePoint { len, extra_blocks })
    }
}
