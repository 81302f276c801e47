//! Brings a prefix back from the tiers below the device, where that is quicker than computing it.

use std::time::Duration;

use reflexd_step::{Mark, Worth};

use super::{Cache, Found, Lease, NEAR_TOKENS, Side};
use crate::reuse::{Obstacle, Reuse};
use crate::store::{Block, Pool, Resident, Store, Tier};
use crate::text::Text;

/// How a sequence can resume further on than the device allows.
pub(crate) struct Restore {
    /// The full pages that the device has of it.
    pub(crate) start: Found,
    pub(crate) len: usize,
    /// The pages that follow `start`, in order, and then what the side pool lacks.
    blocks: Vec<(Block, Tier)>,
}

/// A restore whose slots have been leased.
pub(crate) struct Restoring {
    pub(crate) len: usize,
    pub(crate) targets: Vec<Resident>,
    tiers: Vec<Tier>,
    /// Where the device alone would have resumed.
    on_device: usize,
}

/// Where a sequence could resume, and what it needs there besides full pages.
type Stop = (usize, Vec<(Block, Tier)>);

impl Cache {
    /// The best restore for the first `wanted` tokens, or what stands in its way. `token_time` is that of computing one.
    pub(crate) fn find_stored(
        &self,
        text: &Text,
        wanted: usize,
        found: &Found,
        token_time: Option<Duration>,
    ) -> Result<Restore, Option<Obstacle>> {
        let mut obstacle =
            (found.seen > found.len() + NEAR_TOKENS).then_some(Obstacle::NotResumable);
        let Some(store) = self.store.as_deref() else {
            return Err(obstacle);
        };
        let near = found.seen / self.page_tokens;
        for farthest in [Tier::Disk, Tier::Host] {
            let find =
                |block: Block| Some((block, store.find(&block).filter(|&tier| tier <= farthest)?));
            let pages = (near..wanted / self.page_tokens)
                .map_while(|index| find(text.page(Pool::Pages, index)));
            let mut blocks: Vec<(Block, Tier)> = pages.collect();
            let pages = near + blocks.len();
            let stop = match &self.side {
                Side::None => Some((pages * self.page_tokens, Vec::new())),
                Side::Windows(_) => self.last_stored_window(text, found, pages, find),
                Side::Snapshots(_) => {
                    self.last_stored_snapshot(store, text, found.len()..wanted, pages, find)
                }
            };
            let Some((len, beside)) = stop.filter(|(len, _)| *len > found.len() + NEAR_TOKENS)
            else {
                let has_more = pages * self.page_tokens > found.len() + NEAR_TOKENS;
                return Err(obstacle.or(has_more.then_some(Obstacle::NotResumable)));
            };
            let kept = near.min(len / self.page_tokens);
            blocks.truncate(len / self.page_tokens - kept);
            blocks.extend(beside);
            let cost: Duration = blocks
                .iter()
                .map(|(block, tier)| store.cost(*tier, block.pool))
                .sum();
            if token_time.is_none_or(|time| cost <= time.saturating_mul((len - found.len()) as u32))
            {
                let start = self
                    .tree
                    .find(text.root(), &text[..kept * self.page_tokens]);
                let seen = found.seen.max(pages * self.page_tokens);
                return Ok(Restore {
                    start: Found {
                        pages: start,
                        snapshots: Vec::new(),
                        seen,
                    },
                    len,
                    blocks,
                });
            }
            obstacle = Some(Obstacle::SlowTier);
        }
        Err(obstacle)
    }

    fn last_stored_window(
        &self,
        text: &Text,
        found: &Found,
        mut pages: usize,
        find: impl Fn(Block) -> Option<(Block, Tier)>,
    ) -> Option<Stop> {
        let Side::Windows(windows) = &self.side else {
            return None;
        };
        let near = self.tree.find(
            text.root(),
            &text[..found.seen - found.seen % self.page_tokens],
        );
        let is_on_device = |index: usize| {
            near.whole()
                .get(index)
                .is_some_and(|&page| windows.of(page).is_some())
        };
        while pages * self.page_tokens > found.len() {
            let gaps = windows
                .seen_from(pages * self.page_tokens)
                .rev()
                .filter(|&index| !is_on_device(index));
            match gaps
                .map(|index| find(text.page(Pool::Windows, index)).ok_or(index))
                .collect()
            {
                Ok(blocks) => return Some((pages * self.page_tokens, blocks)),
                Err(lost) => pages = lost,
            }
        }
        None
    }

    /// The last that ends after `useful.start` and by `useful.end`, and follows at most so many pages.
    fn last_stored_snapshot(
        &self,
        store: &dyn Store,
        text: &Text,
        useful: std::ops::Range<usize>,
        pages: usize,
        find: impl Fn(Block) -> Option<(Block, Tier)>,
    ) -> Option<Stop> {
        let stop = |state: Block| {
            let len = state.start as usize + state.tokens as usize;
            if len <= useful.start || len > useful.end || text.tail(Pool::States, len) != state {
                return None;
            }
            let tail = (state.tokens > 0).then_some(Block {
                pool: Pool::Pages,
                ..state
            });
            Some((
                len,
                tail.into_iter()
                    .chain([state])
                    .map(&find)
                    .collect::<Option<_>>()?,
            ))
        };
        (useful.start / self.page_tokens..=pages)
            .rev()
            .find_map(|pages| {
                store
                    .states_after(text.key(pages))
                    .into_iter()
                    .filter_map(stop)
                    .max_by_key(|stop| stop.0)
            })
    }

    /// Leases what the device has, and empty slots for the rest. The caller has checked `has_room`.
    pub(crate) fn lease_for(
        &mut self,
        restore: Restore,
        on_device: usize,
        marks: &[Mark],
    ) -> (Lease, Restoring) {
        let Restore { start, len, blocks } = restore;
        let mut lease = Lease::marked(marks, start.pages.len());
        if start.seen >= len + self.page_tokens {
            lease.marks.add(start.seen, Worth::Lasting);
        }
        match &mut self.side {
            Side::None => {}
            Side::Windows(windows) => {
                lease.window = windows.lease_with_gaps(start.pages.whole(), len)
            }
            Side::Snapshots(snapshots) => {
                let worth = lease
                    .marks
                    .take(len..len + NEAR_TOKENS + 1)
                    .unwrap_or(Worth::Turn);
                lease.marks.add(len, worth.max(Worth::Turn));
                snapshots.reserve(&mut lease.state);
            }
        }
        lease.pages = self.tree.lease(start.pages, self.now).0;
        self.tree.reserve(&mut lease.pages, len);
        self.forget_lost_pages();
        let target = |&(block, _): &(Block, Tier)| {
            let page = block.start as usize / self.page_tokens;
            let index = match block.pool {
                Pool::Pages => lease.pages()[page].0,
                Pool::Windows => lease.window.pages[page].0,
                Pool::States => lease.state().map_or(0, |state| state.to),
            };
            Resident { block, index }
        };
        let (targets, tiers) = (
            blocks.iter().map(target).collect(),
            blocks.iter().map(|(_, tier)| *tier).collect(),
        );
        (
            lease,
            Restoring {
                len,
                targets,
                tiers,
                on_device,
            },
        )
    }

    /// Publishes the first `loaded` blocks. Returns `None` if the lease cannot go on from them, and has been ended.
    pub(crate) fn end_restore(
        &mut self,
        lease: &mut Lease,
        text: &Text,
        restoring: &Restoring,
        loaded: usize,
    ) -> Option<Reuse> {
        let pages = restoring.targets[..loaded]
            .iter()
            .filter(|target| target.block.pool == Pool::Pages);
        let len = lease.len()
            + pages
                .map(|target| target.block.tokens as usize)
                .sum::<usize>();
        self.offer_pages(lease, text, 0..lease.len());
        if loaded < restoring.targets.len() {
            // Pages are of use without their window or snapshot, since a request may resume before them.
            let computed = lease.len()..len;
            self.tree.publish(&mut lease.pages, &text[..len]);
            self.forget_lost_pages();
            self.offer_pages(lease, text, computed);
            if !matches!(self.side, Side::None) || len < restoring.on_device {
                self.release(std::mem::take(lease), text, super::Outlook::Spoilt);
                return None;
            }
        } else {
            let first = match &self.side {
                Side::Windows(windows) => windows.seen_from(len).start * self.page_tokens,
                Side::None | Side::Snapshots(_) => lease.len(),
            };
            self.publish_from(lease, text, first..len);
            self.offer_window(lease, text, len);
        }
        Some(restoring.reuse(len))
    }
}

impl Restoring {
    /// Tokens whose pages the device had, but could not resume at, count for the tier that made up for that.
    fn reuse(&self, len: usize) -> Reuse {
        let mut reuse = Reuse {
            device: self.on_device,
            ..Reuse::default()
        };
        for (Resident { block, .. }, &tier) in self.targets.iter().zip(&self.tiers) {
            let (start, end) = (
                block.start as usize,
                (block.start as usize + block.tokens as usize).min(len),
            );
            reuse.add(
                tier,
                if block.pool == Pool::Pages {
                    end.saturating_sub(start.max(self.on_device))
                } else {
                    0
                },
            );
        }
        reuse.add(
            self.tiers.last().copied().unwrap_or(Tier::Host),
            len - reuse.tokens(),
        );
        reuse
    }
}
