//! Attention over one segment of keys: two small matrix products with a softmax between them.

use std::array::from_fn;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use half::f16;

use super::partial::Partial;
use crate::attention::PAGE_TOKENS;
use crate::cpu::kv_pool::{self, LINE, Line, Reader};
use crate::cpu::simd::{InHalves, InstructionSet, LANES, PANEL, PanelKernel, Panels, sum_lanes};
use crate::kv_format::KvFormat;

pub(super) const SEGMENT_PAGES: usize = 8;

/// This is part of the numerics, because changing it changes the low bits of every result.
pub(super) const SEGMENT_TOKENS: usize = SEGMENT_PAGES * PAGE_TOKENS;

/// This many queries by one panel, or half as many by two, fill AVX2's registers.
const NARROW_QUERIES: usize = 6;

/// This many queries by two panels fill AVX-512's registers.
const WIDE_QUERIES: usize = 12;

pub(super) struct Query {
    /// The positions that it attends to.
    pub(super) visible: Range<usize>,
}

/// The keys and values of one KV head, in segment number `index` of a sequence.
pub(super) struct Segment<'a> {
    pub(super) kv: &'a Reader<'a>,
    pub(super) head: usize,
    /// The sequence's whole page table.
    pub(super) pages: &'a [u32],
    pub(super) index: usize,
}

impl Segment<'_> {
    /// Writes one partial for each query. `values` holds the queries' elements, already scaled.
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
        let size = values.len() / queries.len();
        let partial_len = partials.len() / queries.len();
        let mut first = 0;
        while first < queries.len() {
            let count = match queries.len() - first {
                WIDE_QUERIES.. if isa.is_wide() => WIDE_QUERIES,
                left => left.min(NARROW_QUERIES),
            };
            let operands = Operands {
                segment: self,
                queries: &queries[first..][..count],
                values: &values[first * size..],
                partials: &mut partials[first * partial_len..][..count * partial_len],
            };
            match count {
                1 => isa.run_on_panels(Pass::<F, 1, 2>::new(operands)),
                2 => isa.run_on_panels(Pass::<F, 2, 2>::new(operands)),
                3 => isa.run_on_panels(Pass::<F, 3, 2>::new(operands)),
                4 => isa.run_on_panels(Pass::<F, 4, 1>::new(operands)),
                5 => isa.run_on_panels(Pass::<F, 5, 1>::new(operands)),
                WIDE_QUERIES => {
                    isa.run_wide(Pass::<F, WIDE_QUERIES, 2>::new(operands));
                }
                _ if isa.is_wide() => {
                    isa.run_wide(Pass::<F, NARROW_QUERIES, 2>::new(operands));
                }
                _ => isa.run(InHalves(Pass::<F, NARROW_QUERIES, 1>::new(operands))),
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

    /// The id of a page, counted from the segment's start. Past the sequence's end it gives the
    /// last page, so that a prefetch has something to aim at.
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

impl<'a, F, const Q: usize, const V: usize> Pass<'a, F, Q, V> {
    fn new(operands: Operands<'a>) -> Self {
        Self(operands, PhantomData)
    }
}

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
        let kv = segment.kv;
        let head = segment.head;
        let heads = &kv.layout.heads;
        let partial_len = partials.len() / Q;

        let mut visible = queries[0].visible.clone();
        for query in queries {
            visible.start = visible.start.min(query.visible.start);
            visible.end = visible.end.max(query.visible.end);
        }
        let keys = segment.clip(&visible);
        let pages = keys.start / PAGE_TOKENS..keys.end.div_ceil(PAGE_TOKENS);
        let Scores(scores) = &mut Scores([[0.0; SEGMENT_TOKENS]; Q]);

        // First, score the queries against the keys, and prefetch the values meanwhile.
        let elements: [&[f32]; Q] = from_fn(|query| &values[query * heads.size..][..heads.size]);
        for page in pages.clone() {
            let id = segment.page(page);
            for lane in (0..LINE).step_by(V * PANEL) {
                let mut sums = [[simd.splat(0.0); V]; Q];
                let lines = kv.keys::<F::Key>(id, head);
                let upcoming = kv.values::<F::Value>(id, head, 0);
                accumulate(simd, elements, lines, lane, upcoming, &mut sums);

                let ranges = load::<S, _, V>(simd, kv.key_ranges(id, head), lane);
                for (scores, mut sums) in scores.iter_mut().zip(sums) {
                    for (sum, range) in sums.iter_mut().zip(ranges) {
                        *sum = simd.mul(*sum, range);
                    }
                    store(simd, sums, &mut scores[page * PAGE_TOKENS + lane..]);
                }
            }
        }

        // Then turn the scores into weights.
        let outputs = partials.chunks_exact_mut(partial_len);
        for ((query, scores), partial) in queries.iter().zip(&mut *scores).zip(outputs) {
            let scored = pages.start * PAGE_TOKENS..pages.end * PAGE_TOKENS;
            let partial = Partial::view(partial);
            (*partial.highest, *partial.weight) =
                softmax(simd, scores, scored, segment.clip(&query.visible));
        }

        // Values that are stored as integers have a scale for each position, which is cheaper to
        // apply to the weights.
        if F::HAS_VALUE_RANGES {
            let level = simd.splat(1.0 / KvFormat::Bits8.levels());
            for page in pages.clone() {
                let ranges = kv.value_ranges(segment.page(page), head).as_chunks().0;
                for scores in &mut *scores {
                    let weights = scores[page * PAGE_TOKENS..].as_chunks_mut().0;
                    for (weights, range) in weights.iter_mut().zip(ranges) {
                        let scale = simd.mul(simd.load_f16(range), level);
                        *weights = simd.to_array(simd.mul(simd.load(weights), scale));
                    }
                }
            }
        }

        // Last, add up the weighted values, and prefetch the next segment's keys meanwhile.
        for element in (0..kv_pool::padded_size(heads)).step_by(V * PANEL) {
            let first = element / LINE * LINE;
            let lane = element % LINE;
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

/// Adds `factors[query][i] * lines[i][lane..]` to `sums[query]` for each line, and prefetches as
/// many `upcoming` lines.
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

/// A `KvFormat` as a type, so that each format gets its own copy of the kernel.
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

/// A type of number that a page's lines can hold.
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
    let panels = line[lane..][..V * PANEL].as_chunks().0;
    for (vector, elements) in vectors.iter_mut().zip(panels) {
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

/// Turns the scores in the range `scored` into weights, which are exactly zero outside `visible`.
/// Returns the highest score and the total of the weights.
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

    // The weights are added half a panel at a time. The order decides the bits of stored caches, so
    // it must not change.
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
