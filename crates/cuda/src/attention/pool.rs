//! KV pages on the device, in the layout of `kernels/kv_layout.cuh`.
//!
//! Each layer's pages lie together, so that a long context touches few of the GPU's address translations.

use reflexd_compute::{ComputeError, Heads, KvFormat, PAGE_TOKENS};

use super::plan::{KERNELS, Kernel, Means, Pass};
use crate::buffer::CHUNK;
use crate::driver::{Address, DeviceMemory};
use crate::porter::Stripe;
use crate::queue::{Queue, arguments};

/// Keeps the tiles of the largest step within the limit on a grid's second dimension.
const MAX_GROUP: usize = 256;

const CHUNK_BYTES: usize = CHUNK * size_of::<u16>();

/// The layers that have one shape.
pub(super) struct Stack {
    pub(super) heads: Heads,
    pub(super) means: Means,
    address: Address,
    layers: usize,
}

pub struct KvPool {
    pub(super) stacks: Vec<Stack>,
    /// For each layer, the index of its stack and the address of its pages.
    pub(super) layers: Vec<(usize, Address)>,
    pub(crate) pages: usize,
    format: KvFormat,
}

fn padded_head(heads: Heads) -> usize {
    heads
        .size
        .next_power_of_two()
        .max(KERNELS[0][0].padded_head)
}

pub(super) fn head_chunks(heads: Heads) -> usize {
    padded_head(heads) / CHUNK
}

fn page_chunks(heads: Heads, format: KvFormat) -> usize {
    let row_bytes = match format {
        KvFormat::Bits16 => padded_head(heads) * size_of::<u16>(),
        KvFormat::Bits8 => padded_head(heads) + size_of::<f32>(),
    };
    heads.kv * 2 * PAGE_TOKENS * row_bytes / CHUNK_BYTES
}

pub(crate) fn page_bytes(layers: &[Heads], format: KvFormat) -> usize {
    layers
        .iter()
        .map(|&heads| page_chunks(heads, format) * CHUNK_BYTES)
        .sum()
}

fn kernels(heads: Heads) -> Result<[Kernel; 2], ComputeError> {
    let kernels = KERNELS
        .into_iter()
        .find(|[decode, _]| decode.padded_head == padded_head(heads));
    kernels.filter(|_| heads.group() <= MAX_GROUP).ok_or_else(|| {
        ComputeError::Device(format!(
            "the GPU kernels take heads of up to 512 numbers in groups of up to {MAX_GROUP}, not of {} in groups of {}; \
             use --device cpu",
            heads.size,
            heads.group()
        ))
    })
}

impl KvPool {
    /// `address` has room for `pages` pages. They need no clearing, since attention reads only what was written.
    pub(crate) fn new(
        queue: &Queue,
        multiprocessors: usize,
        scratch: &DeviceMemory,
        layers: &[Heads],
        format: KvFormat,
        pages: usize,
        mut address: Address,
    ) -> Result<Self, ComputeError> {
        let mut pool = Self {
            stacks: Vec::new(),
            layers: vec![(0, 0); layers.len()],
            pages,
            format,
        };
        for &heads in layers {
            if pool.stacks.iter().any(|stack| stack.heads == heads) {
                continue;
            }
            let pass = |kernel: Kernel| {
                let blocks = queue
                    .module
                    .allow_shared_memory(kernel.name, kernel.shared_bytes());
                let on_the_chip =
                    blocks.map_err(crate::driver::failure)? * multiprocessors / heads.kv;
                // The two passes share the scratch memory for their partial results.
                let resident_tiles = on_the_chip
                    .min(scratch.bytes / 2 / kernel.partial_bytes(heads))
                    .max(1);
                Ok::<_, ComputeError>(Pass {
                    kernel,
                    resident_tiles,
                })
            };
            let [decode, prefill] = kernels(heads)?;
            let partials = scratch.bytes / (heads.query * decode.query_partial_bytes());
            let means = Means {
                passes: [pass(decode)?, pass(prefill)?],
                partials,
            };
            let mut stack = Stack {
                heads,
                means,
                address,
                layers: 0,
            };
            for (place, _) in pool
                .layers
                .iter_mut()
                .zip(layers)
                .filter(|(_, other)| **other == heads)
            {
                *place = (pool.stacks.len(), address);
                address += (pages * page_bytes(&[heads], format)) as Address;
                stack.layers += 1;
            }
            pool.stacks.push(stack);
        }
        Ok(pool)
    }

    pub(crate) fn heads(&self, layer: usize) -> Heads {
        self.stacks[self.layers[layer].0].heads
    }

    /// As kernels take it.
    pub(super) fn is_8_bit(&self) -> usize {
        usize::from(self.format == KvFormat::Bits8)
    }

    pub(crate) fn stripes(&self) -> Vec<Stripe> {
        let stripe = |&(stack, address): &(usize, Address)| Stripe {
            address,
            slot_bytes: page_bytes(&[self.stacks[stack].heads], self.format),
        };
        self.layers.iter().map(stripe).collect()
    }

    pub(crate) fn copy_page(&self, queue: &mut Queue, from: usize, to: usize) {
        assert!(from < self.pages && to < self.pages);
        queue.will_not_recur();
        for stack in &self.stacks {
            let chunks = page_chunks(stack.heads, self.format);
            queue.launch_rows(
                "copy_page",
                chunks,
                stack.layers,
                arguments![stack.address, self.pages, chunks, from, to],
            );
        }
    }
}
