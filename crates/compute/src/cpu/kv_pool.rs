//! The layout of KV pages.
//!
//! A page is one run of 64-byte lines: for each layer and KV head, the keys, a line with their ranges, and the values.
//! A key line holds one element for all 32 positions, and a value line 32 elements of one position. Both halves of
//! attention are then the same loop: scale a line by one number and add it up.

use half::f16;

use super::memory::{Arena, Slab};
use super::workers::Disjoint;
use crate::key_format::quantize_key;
use crate::weights::to_finite_f16;
use crate::{ComputeError, Heads, PAGE_TOKENS};

pub(super) const LINE: usize = PAGE_TOKENS;

pub(super) type Line<T = f16> = [T; LINE];

/// Its values and ranges are finite, stale ones included, so attention can mask a position by giving it no weight.
pub struct KvPool {
    lines: Slab<Line>,
    layers: Vec<LayerLayout>,
}

#[derive(Clone, Copy)]
pub(super) struct LayerLayout {
    pub(super) heads: Heads,
    first_line: usize,
    page_lines: usize,
}

/// A head's size, rounded up to whole value lines.
pub(super) fn padded_size(heads: &Heads) -> usize {
    heads.size.next_multiple_of(LINE)
}

fn head_lines(heads: &Heads) -> usize {
    heads.size + 1 + padded_size(heads)
}

pub(super) fn page_lines(layers: &[Heads]) -> usize {
    layers.iter().map(|heads| heads.kv * head_lines(heads)).sum()
}

impl LayerLayout {
    fn first_line(&self, page: u32, head: usize) -> usize {
        page as usize * self.page_lines + self.first_line + head * head_lines(&self.heads)
    }
}

impl KvPool {
    pub(super) fn new(arena: &mut Arena, layers: &[Heads], pages: usize) -> Result<Self, ComputeError> {
        let page = page_lines(layers);
        let layout =
            |(index, &heads)| LayerLayout { heads, first_line: page_lines(&layers[..index]), page_lines: page };
        Ok(Self {
            lines: arena.allocate(pages.saturating_mul(page))?,
            layers: layers.iter().enumerate().map(layout).collect(),
        })
    }

    pub(super) fn copy_page(&mut self, from: u32, to: u32) {
        let len = self.layers[0].page_lines;
        self.lines.copy_within(from as usize * len..(from as usize + 1) * len, to as usize * len);
    }

    pub(super) fn reader(&self, layer: usize) -> Reader<'_> {
        Reader { layout: self.layers[layer], lines: &self.lines }
    }

    pub(super) fn writer(&mut self, layer: usize) -> Writer<'_> {
        Writer { layout: self.layers[layer], values: Disjoint::new(self.lines.as_flattened_mut()) }
    }
}

pub(super) struct Reader<'a> {
    pub(super) layout: LayerLayout,
    lines: &'a [Line],
}

impl Reader<'_> {
    /// One line for each element of the head.
    #[inline(always)]
    pub(super) fn keys(&self, page: u32, head: usize) -> &[Line<i16>] {
        bytemuck::cast_slice(&self.lines[self.layout.first_line(page, head)..][..self.layout.heads.size])
    }

    #[inline(always)]
    pub(super) fn key_ranges(&self, page: u32, head: usize) -> &Line {
        &self.lines[self.layout.first_line(page, head) + self.layout.heads.size]
    }

    /// One line for each position, holding elements `first..first + LINE` of the head.
    #[inline(always)]
    pub(super) fn values(&self, page: u32, head: usize, first: usize) -> &[Line] {
        &self.lines[self.layout.first_line(page, head) + self.layout.heads.size + 1 + first..][..PAGE_TOKENS]
    }
}

pub(super) struct Writer<'a> {
    pub(super) layout: LayerLayout,
    values: Disjoint<'a, f16>,
}

impl Writer<'_> {
    /// Stores one token's keys and values.
    ///
    /// # Safety
    /// No other thread may store to the same slot of the same page at the same time.
    pub(super) unsafe fn store(&self, page: u32, slot: usize, keys: &[f32], values: &[f32]) {
        let size = self.layout.heads.size;
        for (head, (key, value)) in keys.chunks_exact(size).zip(values.chunks_exact(size)).enumerate() {
            let first_line = self.layout.first_line(page, head);
            let (range, levels) = quantize_key(key);
            for (line, bits) in levels.map(bytemuck::cast).chain([range]).enumerate() {
                let at = (first_line + line) * LINE + slot;
                // SAFETY: this element belongs to `slot` alone.
                unsafe { self.values.slice(at..at + 1)[0] = bits };
            }
            for (part, value) in value.chunks(LINE).enumerate() {
                let at = (first_line + size + 1 + part * PAGE_TOKENS + slot) * LINE;
                // SAFETY: this line belongs to `slot` alone.
                let line = unsafe { self.values.slice(at..at + LINE) };
                line.iter_mut().zip(value).for_each(|(stored, &value)| *stored = to_finite_f16(value));
            }
        }
    }
}
