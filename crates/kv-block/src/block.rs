//! The two names of a piece of the KV cache: a [`Block`] says what it holds, and a [`Slot`] says
//! where it is on the device.

use std::ops::RangeInclusive;

/// A link of the hash chain that identifies a model, a scope and a prefix of tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockHash(pub u128);

impl BlockHash {
    /// Takes the first 16 bytes, in little-endian order.
    pub fn from_hash(hash: blake3::Hash) -> Self {
        let bytes = std::array::from_fn(|index| hash.as_bytes()[index]);
        Self(u128::from_le_bytes(bytes))
    }
}

/// One of the device's pools of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pool {
    /// The pages of the layers that attend to the whole context.
    Pages,
    /// The pages of sliding-window layers.
    Windows,
    /// The states of recurrent layers.
    States,
}

/// The place of a page or a recurrent state on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub pool: Pool,
    pub index: u32,
}

/// Names a page or a snapshot by its contents.
///
/// The order of the fields makes all blocks that follow one prefix sort together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block {
    /// The hash of the full pages before this block.
    pub parent_hash: BlockHash,
    pub pool: Pool,
    /// How many tokens follow those pages. Only a snapshot, and the page that it ends in, may have
    /// fewer than a full page.
    pub num_tokens: u32,
    /// The hash of the prefix that ends with this block's tokens.
    pub hash: BlockHash,
    /// The position of the block's first token.
    pub start: u32,
}

impl Block {
    /// Sorts before all other blocks.
    pub const MIN: Self = Self {
        parent_hash: BlockHash(0),
        pool: Pool::Pages,
        num_tokens: 0,
        hash: BlockHash(0),
        start: 0,
    };

    /// The position after the block's last token.
    pub fn end(&self) -> usize {
        self.start as usize + self.num_tokens as usize
    }

    /// The range that includes every snapshot with this parent, and no other block.
    pub fn snapshots_after(parent_hash: BlockHash) -> RangeInclusive<Self> {
        let first = Self {
            parent_hash,
            pool: Pool::States,
            ..Self::MIN
        };
        let last = Self {
            num_tokens: u32::MAX,
            ..first
        };
        first..=last
    }
}

/// A block together with its index in its pool on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceBlock {
    pub block: Block,
    pub index: u32,
}

impl DeviceBlock {
    pub fn slot(&self) -> Slot {
        Slot {
            pool: self.block.pool,
            index: self.index,
        }
    }
}
