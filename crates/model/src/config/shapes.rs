//! What a configuration comes to, whichever way it was spelt.

use reflexd_compute::{Heads, Recurrence, Rotation, Values};

use super::{MAX_COUNT, MAX_WIDTH, bounded};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Architecture {
    /// With Mistral, Qwen2 and Qwen3.
    Llama,
    /// Qwen3.5.
    Hybrid {
        /// llama.cpp's converter adds one to the gains, and turns the logarithms of rates into rates.
        is_folded: bool,
    },
    Memory {
        has_gate: bool,
    },
    Gemma4 {
        /// The width of each layer's own embedding, if it has one.
        layer_input: Option<usize>,
        logit_cap: Option<f32>,
    },
}

impl Architecture {
    pub(crate) fn has_gated_attention(self) -> bool {
        matches!(self, Self::Hybrid { .. } | Self::Memory { has_gate: true })
    }

    /// What a norm adds to the gains in its file.
    pub(crate) fn gain_offset(self) -> f32 {
        if self == (Self::Hybrid { is_folded: false }) {
            1.0
        } else {
            0.0
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    /// Absent if the layer is recurrent.
    pub(crate) attention: Option<AttentionShape>,
    /// The width of its feed-forward layer. Absent if experts take its place.
    pub(crate) intermediate: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionShape {
    pub(crate) heads: Heads,
    pub(crate) values: Values<()>,
    /// Whether the keys' projection gives the values too.
    pub(crate) values_are_keys: bool,
    /// The layer whose keys and values it attends to. All layers that share another's come last.
    pub(crate) cache: usize,
    /// An index into `rotations`.
    pub(crate) rope: usize,
}

impl AttentionShape {
    pub(super) fn plain(heads: Heads, layer: usize) -> Self {
        Self {
            heads,
            values: Values::Projected,
            values_are_keys: false,
            cache: layer,
            rope: 0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mixture {
    pub(crate) count: usize,
    /// For each token.
    pub(crate) chosen: usize,
    pub(crate) width: usize,
    /// Whether the weights of the chosen add up to one.
    pub(crate) normalizes: bool,
    /// Of an expert that every token takes.
    pub(crate) shared_width: Option<usize>,
}

impl Mixture {
    pub(super) fn new(count: usize, chosen: usize, width: usize) -> Result<Self, String> {
        let (count, width) = (
            bounded("num_experts", count, MAX_COUNT)?,
            bounded("moe_intermediate_size", width, MAX_WIDTH)?,
        );
        match (1..=count).contains(&chosen) {
            true => Ok(Self {
                count,
                chosen,
                width,
                normalizes: true,
                shared_width: None,
            }),
            false => Err(format!("a token cannot take {chosen} of {count} experts")),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub vocabulary: usize,
    /// The longest sequence that the model was trained for.
    pub trained_context: usize,
    pub(crate) architecture: Architecture,
    pub(crate) layers: Vec<Layer>,
    pub(crate) recurrence: Option<Recurrence>,
    pub(crate) experts: Option<Mixture>,
    pub(crate) hidden: usize,
    pub(crate) norm_epsilon: f32,
    /// Present if queries and keys are normalized.
    pub(crate) head_norm_epsilon: Option<f32>,
    pub(crate) rotations: Vec<Rotation<Vec<f32>>>,
    /// Present if only so many of a head's first elements turn, and pair among themselves.
    pub(crate) turning: Option<usize>,
    pub(crate) tied_embeddings: bool,
}

impl Config {
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// Each with its number among all layers.
    pub(crate) fn attention_layers(&self) -> impl Iterator<Item = (usize, AttentionShape)> {
        self.layers
            .iter()
            .enumerate()
            .filter_map(|(index, layer)| Some((index, layer.attention?)))
    }

    /// The shapes of the layers that have keys and values of their own.
    pub(crate) fn cached_layers(&self) -> Vec<Heads> {
        let own = self
            .attention_layers()
            .filter(|(_, shape)| shape.values != Values::Shared);
        own.map(|(_, shape)| shape.heads).collect()
    }

    /// Layers with a window have a pool of their own.
    pub(crate) fn place_in_pool(&self, own: AttentionShape) -> usize {
        let earlier = self
            .attention_layers()
            .take_while(|&(index, _)| index < own.cache);
        earlier
            .filter(|(_, other)| other.heads.window.is_some() == own.heads.window.is_some())
            .count()
    }

    pub(crate) fn mixture(&self) -> Mixture {
        self.experts.expect("only a model with experts loads any")
    }

    /// The order of the elements of queries and keys in which each pairs with the one half a head further on.
    pub(crate) fn head_order(&self, size: usize) -> Vec<usize> {
        let (pairs, turning) = self
            .turning
            .map_or((size / 2, size), |turning| (turning / 2, turning));
        let middle = turning + size / 2 - pairs;
        [0..pairs, turning..middle, pairs..turning, middle..size]
            .into_iter()
            .flatten()
            .collect()
    }
}
