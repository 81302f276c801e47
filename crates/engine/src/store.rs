//! What the scheduler needs of the tiers below the device. It says what each slot holds, and they move the bytes.

use std::time::Duration;

use crate::text::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pool {
    Pages,
    Windows,
    States,
}

/// Nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Host,
    Disk,
}

/// A page or a state's place on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub pool: Pool,
    pub index: u32,
}

/// Names a page or a snapshot by its contents. Those that follow one prefix sort together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block {
    /// The key of the full pages before it.
    pub parent: Key,
    pub pool: Pool,
    /// How many follow those. Only a snapshot, and the page that it ends in, may have less than a page.
    pub tokens: u32,
    /// The key of the prefix with these tokens.
    pub key: Key,
    /// The position of the first of them.
    pub start: u32,
}

impl Block {
    /// Sorts before all others.
    pub const FIRST: Self = Self {
        parent: Key(0),
        pool: Pool::Pages,
        tokens: 0,
        key: Key(0),
        start: 0,
    };

    /// Includes all snapshots that follow `parent`, and nothing else.
    pub fn states_after(parent: Key) -> std::ops::RangeInclusive<Self> {
        let first = Self {
            parent,
            pool: Pool::States,
            ..Self::FIRST
        };
        first..=Self {
            tokens: u32::MAX,
            ..first
        }
    }
}

/// A block, and its index in its pool on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resident {
    pub block: Block,
    pub index: u32,
}

impl Resident {
    pub fn slot(&self) -> Slot {
        Slot {
            pool: self.block.pool,
            index: self.index,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TierUse {
    pub tier: Tier,
    pub bytes: u64,
    pub limit: u64,
}

/// All but `look_for` and `usage` is called between steps. Only `look_for`, `vacate` and `flush` may wait for a copy or
/// a disk.
pub trait Store: Send + Sync {
    /// Stands for all that decides a block's bytes, other than its tokens.
    fn identity(&self) -> Key;

    /// Learns what other processes have stored of a prompt's pages, and of what follows their `end`. It is called by the
    /// thread that submits the prompt.
    fn look_for(&self, _pages: &[Block], _end: Key) {}

    /// Of the tiers that it has. Any thread may ask.
    fn usage(&self) -> Vec<TierUse> {
        Vec::new()
    }

    fn find(&self, block: &Block) -> Option<Tier>;

    fn states_after(&self, parent: Key) -> Vec<Block>;

    /// About how long it takes to load one block.
    fn cost(&self, tier: Tier, pool: Pool) -> Duration;

    /// These are worth keeping, and stay as they are until their slots are vacated. A page comes before those after it.
    fn offer(&self, residents: Vec<Resident>);

    /// These slots are the next to be vacated.
    fn anticipate(&self, slots: Vec<Slot>);

    /// Returns once these slots may be overwritten.
    fn vacate(&self, slots: &[Slot]);

    /// Starts to vacate these slots and fill them. Nothing else may use them until that has ended.
    fn load(&self, targets: Vec<Resident>) -> Box<dyn Load>;

    /// Saves what has been offered, and stops.
    fn flush(&self);

    /// The device has failed, so nothing more may be read from it.
    fn abandon(&self);
}

/// Dropping it waits until it has stopped.
pub trait Load {
    fn cancel(&mut self);

    /// Once it has ended, the number of blocks before the first that it could not load.
    fn outcome(&mut self) -> Option<usize>;
}
