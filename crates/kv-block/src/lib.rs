//! What the scheduler and the host and disk tiers have in common: the names of blocks, the
//! [`Store`] interface, and the tiers' order of eviction. It knows no tokens, requests or bytes.
//!
//! Internal to reflexd. Its interface may change in any release.

mod block;
mod exclusive;
mod index;
mod store;

pub use self::block::{Block, BlockHash, DeviceBlock, Pool, Slot};
pub use self::exclusive::ExclusiveBlocks;
pub use self::index::BlockIndex;
pub use self::store::{Load, Store, Tier, TierUsage};
