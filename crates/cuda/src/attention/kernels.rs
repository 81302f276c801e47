//! The kernels of `kernels/attention.cu`, and the memory that each needs.

use reflexd_compute::{Heads, PAGE_TOKENS};

/// The number of floats after each partial result, which `kernels/attention_partial.cuh` calls a
/// `Weighting`.
const WEIGHTING_FLOATS: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) struct Kernel {
    pub(super) name: &'static str,
    pub(super) padded_head: usize,
    /// The most queries that one of its tiles holds.
    pub(super) queries: usize,
}

/// For each padded head size, the kernels for decode and for prefill.
pub(super) const KERNELS: [[Kernel; 2]; 4] = [
    [
        Kernel::new("attend_decode_64", 64, 16),
        Kernel::new("attend_prefill_64", 64, 128),
    ],
    [
        Kernel::new("attend_decode_128", 128, 16),
        Kernel::new("attend_prefill_128", 128, 128),
    ],
    [
        Kernel::new("attend_decode_256", 256, 16),
        Kernel::new("attend_prefill_256", 256, 64),
    ],
    [
        Kernel::new("attend_decode_512", 512, 16),
        Kernel::new("attend_prefill_512", 512, 32),
    ],
];

impl Kernel {
    const fn new(name: &'static str, padded_head: usize, queries: usize) -> Self {
        Self {
            name,
            padded_head,
            queries,
        }
    }

    /// Shared memory holds the queries and two pages of keys and values, or one page for the widest
    /// heads.
    pub(super) fn shared_bytes(&self) -> usize {
        let pages = if self.padded_head > 256 { 1 } else { 2 };
        (self.queries + pages * 2 * PAGE_TOKENS) * self.padded_head * size_of::<u16>()
    }

    /// The size of one tile's partial results for one split, over all KV heads.
    pub(super) fn partial_bytes(&self, heads: Heads) -> usize {
        self.queries * heads.kv * self.query_partial_bytes()
    }

    pub(super) fn query_partial_bytes(&self) -> usize {
        (self.padded_head + WEIGHTING_FLOATS) * size_of::<f32>()
    }
}
