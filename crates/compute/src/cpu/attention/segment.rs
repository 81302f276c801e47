//! Attention over one segment of keys: two small matrix products with a softmax between them.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use half::f16;

use super::partial::Partial;
use crate::cpu::kv_pool::{self, LINE, Line, Reader};
use crate::cpu::simd::{InHalves, InstructionSet, LANES, PANEL, PanelKernel, Panels, sum_lanes};
use crate::{KvFormat, PAGE_TOKENS};

pub(super) const SEGMENT_PAGES: usize = 8;

/// Part of the numerics: changing it changes the low bits of every result.
pub(super) const SEGMENT_TOKENS: usize = SEGMENT_PAGES * PAGE_TOKENS;

/// So many queries by one panel, or half as many by two, fill AVX2's registers.
const NARROW_QUERIES: usize = 6;

/// And so many by two panels AVX-512's.
const WIDE_QUERIES: usize = 12;

pub(super) struct Query {
    pub(super) visible: Range<usize>,
}

pub(super) struct Segment<'a> {
    pub(super) kv: &'a Reader<'a>,
    pub(super) head: usize,
    /// The sequence's whole page table.
    pub(super) pages: &'a [u32],
    pub(super) index: usize,
}

impl Segment<'_> {
    /// Writes one partial for each query. Their scaled elements are in `values`.
    pub(super) fn attend(
        &self,
        isa: InstructionSet,
        queries: &[Query],
        values: &[f32],
        partials: &mut [f32],
    ) {
        match self.kv.layout.format {
            KvFormat::Bits16 => self.attend_as::<Bits16>(isa, queries, values, partials),
            KvFormat::Bits8 => self.attend_as::<Bits8>(isa, queries, values, partials),
        }
    }

    fn attend_as<F: Format>(
        &self,
        isa: InstructionSet,
        queries: &[Query],
        values: &[f32],
        partials: &mut [f32],
    ) {
        let (size, partial_len, mut first) = (
            values.len() / queries.len(),
            partials.len() / queries.len(),
            0,
        );
        while first < queries.len() {
            let count = match queries.len() - first {
                WIDE_QUERIES.. if isa.is_wide() => WIDE_QUERIES,
                left => left.min(NARROW_QUERIES),
            };
            let (queries, values) = (&queries[first..][..count], &values[first * size..]);
            let operands = Operands {
                segment: self,
                queries,
                values,
                partials: &mut partials[first * partial_len..][..count * partial_len],
            };
            match count {
                1 => isa.run_on_panels(Pass::<F, 1, 2>(operands, PhantomData)),
                2 => isa.run_on_panels(Pass::<F, 2, 2>(operands, PhantomData)),
                3 => isa.run_on_panels(Pass::<F, 3, 2>(operands, PhantomData)),
                4 => isa.run_on_panels(Pass::<F, 4, 1>(operands, PhantomData)),
                5 => isa.run_on_panels(Pass::<F, 5, 1>(operands, PhantomData)),
                WIDE_QUERIES => _ = isa.run_wide(Pass::<F, WIDE_QUERIES, 2>(operands, PhantomData)),
                _ if isa.is_wide() => {
                    _ = isa.run_wide(Pass::<F, NARROW_QUERIES, 2>(operands, PhantomData))
                }
                _ => isa.run(InHalves(Pass::<F, NARROW_QUERIES, 1>(
                    operands,
                    PhantomData,
                ))),
            }
            first += count;
        }
    }

    /// The part of `positions` that lies in this segment, counted from its start.
    fn clip(&self, positions: &Range<usize>) -> Range<usize> {
        let clip = |position: usize| {
            position
                .saturating_sub(self.index * SEGMENT_TOKENS)
                .min(SEGMENT_TOKENS)
        };
        clip(positions.start)..clip(positions.end)
    }

    /// A page, counted from the segment's start. Past the sequence's end it is the last one, for prefetches to aim at.
    #[inline(always)]
    fn page(&self, index: usize) -> u32 {
        self.pages[(self.index * SEGMENT_PAGES + index).min(self.pages.len() - 1)]
    }
}

struct Operands<'a> {
    segment: &'a Segment<'a>,
    queries: &'a [Query],
    values: &'a [f32],
    partials: &'a mut [f32],
}

/// Attends with `Q` queries, keeping `V` panels of sums in registers for each.
struct Pass<'a, F, const Q: usize, const V: usize>(Operands<'a>, PhantomData<F>);

#[repr(align(64))]
struct Scores<const Q: usize>([[f32; SEGMENT_TOKENS]; Q]);

impl<F: Format, const Q: usize, const V: usize> PanelKernel for Pass<'_, F, Q, V> {
    const MULTIPLIES_INTEGERS: bool = false;

    #[inline(always)]
    fn run<S: Panels>(self, simd: S) {
        let Operands {
            segment,
            queries,
            values,
            partials,
        } = self.0;
        let (kv, head, heads) = (segment.kv, segment.head, &segment.kv.layout.heads);
        let partial_len = partials.len() / Q;
        let keys = segment.clip(
            &queries
                .iter()
                .fold(queries[0].visible.clone(), |all, Query { visible }| {
                    all.start.min(visible.start)..all.end.max(visible.end)
                }),
        );
        let pages = keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS);
        let Scores(scores) = &mut Scores([[0.0; SEGMENT_TOKENS]; Q]);

        // While the keys are read the values are fetched, and while those are read, the next segment's keys.
        let elements: [&[f32]; Q] = from_fn(|query| &values[query * heads.size..][..heads.size]);
        for page in pages.clone() {
            let id = segment.page(page);
            for lane in (0..LINE).step_by(V * PANEL) {
                let mut sums = [[simd.splat(0.0); V]; Q];
                accumulate(
                    simd,
                    elements,
                    kv.keys::<F::Key>(id, head),
                    lane,
                    kv.values::<F::Value>(id, head, 0),
                    &mut sums,
                );
                let ranges = load::<S, _, V>(simd, kv.key_ranges(id, head), lane);
                for (scores, mut sums) in scores.iter_mut().zip(sums) {
                    for (sum, range) in sums.iter_mut().zip(ranges) {
                        *sum = simd.mul(*sum, range);
                    }
                    store(simd, sums, &mut scores[page * PAGE_TOKENS + lane..]);
                }
            }
        }

        for ((query, scores), partial) in queries
            .iter()
            .zip(&mut *scores)
            .zip(partials.chunks_exact_mut(partial_len))
        {
            let scored = pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS;
            let partial = Partial::view(partial);
            (*partial.highest, *partial.weight) =
                softmax(simd, scores, scored, segment.clip(&query.visible));
        }

        if F::HAS_VALUE_RANGES {
            let level = simd.splat(1.0 / KvFormat::Bits8.levels());
            for page in pages.clone() {
                let ranges = kv.value_ranges(segment.page(page), head).as_chunks().0;
                for scores in &mut *scores {
                    for (weights, range) in scores[page * PAGE_TOKENS..]
                        .as_chunks_mut()
                        .0
                        .iter_mut()
                        .zip(ranges)
                    {
                        *weights = simd.to_array(
                            simd.mul(simd.load(weights), simd.mul(simd.load_f16(range), level)),
                        );
                    }
                }
            }
        }

        for element in (0..kv_pool::padded_size(heads)).step_by(V * PANEL) {
            let (first, lane) = (element / LINE * LINE, element % LINE);
            let mut sums = [[simd.splat(0.0); V]; Q];
            for page in pages.clone() {
                let weights: [&[f32]; Q] =
                    from_fn(|query| &scores[query][page * PAGE_TOKENS..][..PAGE_TOKENS]);
                let upcoming =
                    &kv.keys::<F::Key>(segment.page(page + SEGMENT_PAGES), head)[first..];
                let lines = kv.values::<F::Value>(segment.page(page), head, first);
                accumulate(simd, weights, lines, lane, upcoming, &mut sums);
            }
            for (partial, sums) in partials.chunks_exact_mut(partial_len).zip(sums) {
                store(simd, sums, &mut Partial::view(partial).values[element..]);
            }
        }
    }
}

/// Adds `factors[query][i] * lines[i][lane..]` to `sums[query]` for each line, and prefetches as many `upcoming` lines.
#[inline(always)]
fn accumulate<S: Panels, T: Element, const Q: usize, const V: usize>(
    simd: S,
    factors: [&[f32]; Q],
    lines: &[Line<T>],
    lane: usize,
    upcoming: &[Line<impl Element>],
    sums: &mut [[S::Floats; V]; Q],
) {
    let factors = factors.map(|factors| &factors[..lines.len()]);
    assert!(lane <= LINE - V * PANEL);
    for (index, line) in lines.iter().enumerate() {
        simd.prefetch(upcoming.as_ptr().wrapping_add(index));
        let vectors = load::<S, T, V>(simd, line, lane);
        for (sums, factors) in sums.iter_mut().zip(factors) {
            let factor = simd.splat(factors[index]);
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = simd.mul_add(vector, factor, *sum);
            }
        }
    }
}

/// A `KvFormat`, for the compiler.
trait Format {
    type Key: Element;
    type Value: Element;
    const HAS_VALUE_RANGES: bool;
}

struct Bits16;
struct Bits8;

impl Format for Bits16 {
    type Key = i16;
    type Value = f16;
    const HAS_VALUE_RANGES: bool = false;
}

impl Format for Bits8 {
    type Key = i8;
    type Value = i8;
    const HAS_VALUE_RANGES: bool = true;
}

/// What a line holds.
trait Element: Pod {
    fn load<S: Panels>(simd: S, elements: &[Self; PANEL]) -> S::Floats;
}

impl Element for i8 {
    #[inline(always)]
    fn load<S: Panels>(simd: S, elements: &[i8; PANEL]) -> S::Floats {
        simd.load_i8(elements)
    }
}

impl Element for i16 {
    #[inline(always)]
    fn load<S: Panels>(simd: S, elements: &[i16; PANEL]) -> S::Floats {
        simd.load_i16(elements)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Panels>(simd: S, elements: &[f16; PANEL]) -> S::Floats {
        simd.load_f16(elements)
    }
}

#[inline(always)]
fn load<S: Panels, T: Element, const V: usize>(
    simd: S,
    line: &Line<T>,
    lane: usize,
) -> [S::Floats; V] {
    let mut vectors = [simd.splat(0.0); V];
    for (vector, elements) in vectors
        .iter_mut()
        .zip(line[lane..][..V * PANEL].as_chunks().0)
    {
        *vector = T::load(simd, elements);
    }
    vectors
}

#[inline(always)]
fn store<S: Panels, const V: usize>(simd: S, vectors: [S::Floats; V], out: &mut [f32]) {
    for (out, vector) in out[..V * PANEL].as_chunks_mut().0.iter_mut().zip(vectors) {
        *out = simd.to_array(vector);
    }
}

/// Turns the `scored` scores into weights, exactly zero outside `visible`. Returns the highest score and their total.
#[inline(always)]
fn softmax<S: Panels>(
    simd: S,
    scores: &mut [f32],
    scored: Range<usize>,
    visible: Range<usize>,
) -> (f32, f32) {
    if visible.is_empty() {
        scores.fill(0.0);
        return (f32::NEG_INFINITY, 0.0);
    }
    scores[scored.start..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..scored.end].fill(f32::NEG_INFINITY);
    let vectors = scores[scored].as_chunks_mut::<PANEL>().0;

    let mut highest = simd.splat(f32::NEG_INFINITY);
    for vector in &*vectors {
        highest = simd.max(highest, simd.load(vector));
    }
    let highest = simd
        .to_array(highest)
        .into_iter()
        .fold(f32::NEG_INFINITY, f32::max);

    // Added half a panel at a time, which is the order that stored caches were computed in.
    let mut totals = [0.0; LANES];
    for vector in vectors {
        let weights = simd.exp2(simd.sub(simd.load(vector), simd.splat(highest)));
        *vector = simd.to_array(weights);
        for half in vector.as_chunks::<LANES>().0 {
            for (total, weight) in totals.iter_mut().zip(half) {
                *total += weight;
            }
        }
    }
    (highest, sum_lanes(totals))
}
