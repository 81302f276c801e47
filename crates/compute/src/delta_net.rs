//! The shape and the weights of a Gated DeltaNet layer.
//!
//! Queries, keys and values pass through a short convolution over the tokens and SiLU, and queries
//! and keys are brought to unit length. Each value head has a matrix `S` of keys by values, which
//! each token updates and reads:
//!
//! ```text
//! S = exp(rate * softplus(a + bias)) * S
//! S = S + k ⊗ sigmoid(b) * (v - kS)
//! out = norm(qS / sqrt(key size)) * gate(z)
//! ```

use crate::activation::Activation;
use crate::norm::Norm;

/// This is added to the squared length of a query or a key, so that a zero vector can be scaled.
pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

/// The shape of a Gated DeltaNet layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetShape {
    pub key_heads: usize,
    /// This is a multiple of `key_heads`.
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The number of tokens that the convolution sees, its own included.
    pub conv_kernel: usize,
    /// Whether consecutive value heads take the key heads in turn, rather than share one.
    pub interleaves_heads: bool,
}

impl DeltaNetShape {
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The width of what is convolved: the queries, the keys and the values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The number that a value head would have if the heads were not interleaved.
    pub fn grouped_head(&self, value_head: usize) -> usize {
        if !self.interleaves_heads {
            return value_head;
        }
        let group = self.value_heads / self.key_heads;
        self.key_head(value_head) * group + value_head / self.key_heads
    }

    pub(crate) fn key_head(&self, value_head: usize) -> usize {
        if self.interleaves_heads {
            value_head % self.key_heads
        } else {
            value_head / (self.value_heads / self.key_heads)
        }
    }
}

/// The weights of a Gated DeltaNet layer, apart from its projections.
pub struct DeltaNetWeights<Vector> {
    /// The taps follow one another, each with a weight for every channel. The last tap is for the
    /// token itself.
    pub convolution: Vector,
    /// The decay rate of each value head, which is negative.
    pub rates: Vector,
    /// What each value head adds to its `a`.
    pub biases: Vector,
    pub norm: Norm<Vector>,
    /// This is SiLU or the sigmoid.
    pub gate: Activation,
}

/// The buffers that `Backend::gated_delta_net` reads and writes.
pub struct DeltaNetBuffers<'a, Buffer> {
    /// Each row holds the queries, the keys, the values and `z`.
    pub projected: &'a Buffer,
    /// Each row holds `b` for each value head, and then `a` for each.
    pub strengths: &'a Buffer,
    /// Scratch space, which must be as wide as the channels and of full precision.
    pub convolved: &'a mut Buffer,
    pub out: &'a mut Buffer,
}

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

/// The share of the state that a token keeps.
pub(crate) fn retention(rate: f32, x: f32) -> f32 {
    (rate * (x.max(0.0) + (-x.abs()).exp().ln_1p())).exp()
}
