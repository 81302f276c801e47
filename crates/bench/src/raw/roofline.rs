//! The least time in which a device could do a model's work.
//!
//! A share of a ceiling is the least time that the weights and attention need at that rate, over
//! the time taken. A model that stays in the processor's cache can exceed 100% of the bandwidth.

use std::ops::Range;

use crate::report::findings::DeviceCeilings;

/// What this machine can do, and what the model asks of it.
pub struct Roofline {
    pub ceilings: DeviceCeilings,
    pub model_cost: ModelCost,
    /// The number of tokens that the model knows.
    pub vocabulary: usize,
}

/// The least that a model must read and multiply.
pub struct ModelCost {
    /// What one token reads of the weights.
    pub weight_bytes: usize,
    /// The products with weights for each token.
    pub layer_products: usize,
    /// The further products for a token whose logits are needed.
    pub output_products: usize,
    pub is_quantized: bool,
    /// The products in attention for the token at each of the workload's `positions`.
    pub attention_products: Vec<usize>,
    /// What the token at each of those positions reads of the KV cache.
    pub cache_bytes: Vec<usize>,
}

impl Roofline {
    /// The least time for the products of one request's tokens at `positions`, of which
    /// `with_logits` need their logits.
    pub(super) fn arithmetic_s(&self, positions: Range<usize>, with_logits: usize) -> f64 {
        let model_cost = &self.model_cost;
        let float_rate = self.ceilings.float_products_per_s;
        let weight_rate = if model_cost.is_quantized {
            self.ceilings.quantized_products_per_s
        } else {
            float_rate
        };

        let weight_products =
            positions.len() * model_cost.layer_products + with_logits * model_cost.output_products;
        let attention_products: usize = model_cost.attention_products[positions].iter().sum();
        weight_products as f64 / weight_rate + attention_products as f64 / float_rate
    }

    /// The least time in which a batch's decode steps at `positions` can read the weights and the
    /// KV cache. The first `shared_tokens` are common to the batch, so a step reads them only once.
    pub(super) fn reading_s(
        &self,
        positions: Range<usize>,
        batch: usize,
        shared_tokens: usize,
    ) -> f64 {
        let model_cost = &self.model_cost;
        let shared_bytes = match shared_tokens {
            0 => 0,
            _ => model_cost.cache_bytes[shared_tokens - 1],
        };

        let mut bytes = 0.0;
        for position in positions {
            let unshared = model_cost.weight_bytes + batch * model_cost.cache_bytes[position];
            bytes += (unshared - (batch - 1) * shared_bytes) as f64;
        }
        bytes / self.ceilings.bytes_per_s
    }
}
