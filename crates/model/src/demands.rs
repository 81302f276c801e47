//! The least that a model must read and multiply, for a benchmark to hold its speed against a device's ceilings.

use std::ops::Range;

use reflexd_compute::{Backend, Heads, PAGE_TOKENS};

use crate::{Checkpoint, Quantization};

/// Recurrent states, norms and the rows of tables are left out.
pub struct Demands {
    /// What one token reads of the weights.
    pub weight_bytes: usize,
    /// The products with weights for each token, and the further ones for a token whose logits are needed.
    pub layer_products: usize,
    pub output_products: usize,
    pub is_quantized: bool,
    /// The layers that attend, each with the bytes that it reads for a position.
    attention: Vec<(Heads, usize)>,
}

impl Demands {
    /// For the tokens at these positions.
    pub fn attention_products(&self, positions: Range<usize>) -> usize {
        let of_layer = |(heads, _): &(Heads, usize)| {
            2 * heads.query_width()
                * positions
                    .clone()
                    .map(|position| heads.visible(position).len())
                    .sum::<usize>()
        };
        self.attention.iter().map(of_layer).sum()
    }

    /// What the token at this position reads of the KV cache.
    pub fn cache_bytes(&self, position: usize) -> usize {
        self.attention
            .iter()
            .map(|(heads, bytes)| heads.visible(position).len() * bytes)
            .sum()
    }
}

impl Checkpoint {
    pub fn demands(&self, backend: &impl Backend, quantization: Quantization) -> Demands {
        let (mut weights, mut weight_bytes) = (0, 0);
        for (name, tensor) in self.matrices() {
            let taken = match self.config.experts {
                Some(mixture) if name.contains(".experts.") => {
                    tensor.len() * mixture.chosen / mixture.count
                }
                _ => tensor.len(),
            };
            weights += taken;
            weight_bytes += backend
                .stored_format(quantization.format(name, tensor.format))
                .bytes(taken);
        }
        let output_products = self.config.vocabulary * self.config.hidden;
        let with_bytes = |heads| (heads, backend.page_bytes(&[heads]) / PAGE_TOKENS);
        Demands {
            weight_bytes,
            layer_products: weights.saturating_sub(output_products),
            output_products,
            is_quantized: self.is_quantized() || quantization != Quantization::None,
            attention: self
                .config
                .attention_layers()
                .map(|(_, shape)| with_bytes(shape.heads))
                .collect(),
        }
    }
}
