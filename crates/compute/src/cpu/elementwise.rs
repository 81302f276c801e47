//! Kernels that work on one row at a time.

use std::f32::consts::LOG2_E;

use super::simd::{Kernel, LANES, Simd};
use crate::{HeadNorms, Heads, Norm};

#[inline(always)]
fn normalize<S: Simd>(simd: S, x: &mut [f32], norm: &Norm<Vec<f32>>) {
    assert_eq!(x.len(), norm.gain.len());
    let mut squares = simd.splat(0.0);
    for chunk in x.chunks(LANES) {
        let values = simd.load_padded(chunk);
        squares = simd.mul_add(values, values, squares);
    }
    let scale = (simd.sum(squares) / x.len() as f32 + norm.epsilon).sqrt().recip();
    for (x, gain) in x.iter_mut().zip(&norm.gain) {
        *x = *x * scale * gain;
    }
}

pub(super) struct AddNorm<'a> {
    pub(super) residual: &'a mut [f32],
    pub(super) delta: Option<&'a [f32]>,
    pub(super) norm: &'a Norm<Vec<f32>>,
    pub(super) out: &'a mut [f32],
}

impl Kernel for AddNorm<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (sum, delta) in self.residual.iter_mut().zip(self.delta.unwrap_or_default()) {
            *sum += delta;
        }
        self.out.copy_from_slice(self.residual);
        normalize(simd, self.out, self.norm);
    }
}

pub(super) struct GatedSilu<'a> {
    pub(super) gate_up: &'a [f32],
    pub(super) out: &'a mut [f32],
}

impl Kernel for GatedSilu<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        assert_eq!(self.gate_up.len(), 2 * self.out.len());
        let (gates, ups) = self.gate_up.split_at(self.out.len());
        for ((gate, up), out) in gates.chunks(LANES).zip(ups.chunks(LANES)).zip(self.out.chunks_mut(LANES)) {
            let gate = simd.load_padded(gate);
            let exponent = simd.min(simd.mul(gate, simd.splat(-LOG2_E)), simd.splat(126.0));
            let silu = simd.div(gate, simd.add(simd.splat(1.0), simd.exp2(exponent)));
            let gated = simd.to_array(simd.mul(silu, simd.load_padded(up)));
            match out.first_chunk_mut() {
                Some(whole) => *whole = gated,
                None => out.copy_from_slice(&gated[..out.len()]),
            }
        }
    }
}

/// Normalizes and rotates the query and key heads of one token.
pub(super) struct Rotate<'a> {
    pub(super) qkv: &'a mut [f32],
    pub(super) heads: Heads,
    pub(super) norms: Option<&'a HeadNorms<Vec<f32>>>,
    pub(super) rotation: &'a [f32],
}

impl Kernel for Rotate<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Heads { query, kv, size, .. } = self.heads;
        assert_eq!(self.rotation.len(), size);
        let (cosines, sines) = self.rotation.split_at(size / 2);
        for (index, head) in self.qkv.chunks_exact_mut(size).take(query + kv).enumerate() {
            if let Some(norms) = self.norms {
                normalize(simd, head, if index < query { &norms.query } else { &norms.key });
            }
            let (xs, ys) = head.split_at_mut(size / 2);
            for ((x, y), (cos, sin)) in xs.iter_mut().zip(ys).zip(cosines.iter().zip(sines)) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}
