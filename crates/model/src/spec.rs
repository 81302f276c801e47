//! What a model needs of a device. Each layer adds its share as it is loaded, so no family has to
//! describe itself a second time.

use std::collections::HashMap;

use reflexd_compute::{DeltaNetShape, Heads, WeightFormat};

use crate::adapters::{FusedPart, LinearSpec};
use crate::error::LoadError;
use crate::quantization::{Quantization, Tolerance};
use crate::step::RoutesShape;
use crate::tables::{Ngrams, TableSource};

#[derive(Default)]
pub(crate) struct Spec {
    /// Every layer that attends.
    pub(crate) attention_layers: Vec<Heads>,
    /// The layers that have keys and values of their own.
    pub(crate) kv_layers: Vec<Heads>,
    /// These all have one shape.
    pub(crate) recurrent_layers: Vec<DeltaNetShape>,
    /// The numbers that a recurrent state carries for each convolution.
    pub(crate) carried: Vec<usize>,
    /// This is true in all stages of a model with a head, unless the head could not be loaded.
    pub(crate) has_mtp_head: bool,
    /// The tables, in the order that a step needs them.
    pub(crate) tables: Vec<TableSource>,
    pub(crate) ngrams: Ngrams,
    /// The matrices that tokens are multiplied by.
    pub(crate) matrices: Vec<MatrixSpec>,
    /// The layers that an adapter may change, by their numbers.
    pub(crate) linears: Vec<LinearSpec>,
    /// The modules that some files have as parts of a larger one.
    pub(crate) fused_parts: HashMap<String, FusedPart>,
    /// The shape of every layer of experts.
    pub(crate) routes: Option<RoutesShape>,
    /// How far the lists had come before each layer, and after the last.
    pub(crate) marks: Vec<Mark>,
    /// Whether layers share more than the residual, so that they must all be on one device.
    pub(crate) is_inseparable: bool,
    /// How many matrices, and experts in them, are read as f16 though they are quantized.
    pub(crate) widened: usize,
    /// The tensors in the checkpoint that no layer has asked for.
    pub(crate) unused_tensors: Vec<String>,
    /// Why the MTP head was left out, if it was asked for and could not be loaded.
    pub(crate) mtp_failure: Option<LoadError>,
}

pub(crate) struct MatrixSpec {
    pub(crate) in_file: WeightFormat,
    pub(crate) tolerance: Tolerance,
    pub(crate) weights: usize,
    /// The weights that one token is multiplied by. Among experts those are only some.
    pub(crate) active_weights: usize,
    pub(crate) is_of_experts: bool,
}

/// The lengths of a spec's lists at some moment.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    pub(crate) kv_layers: usize,
    pub(crate) recurrent_layers: usize,
    pub(crate) carried: usize,
    pub(crate) tables: usize,
    pub(crate) matrices: usize,
}

impl MatrixSpec {
    pub(crate) fn format(&self, quantization: Quantization) -> WeightFormat {
        quantization.format(self.in_file, self.tolerance)
    }
}

impl Spec {
    pub(crate) fn end(&self) -> Mark {
        Mark {
            kv_layers: self.kv_layers.len(),
            recurrent_layers: self.recurrent_layers.len(),
            carried: self.carried.len(),
            tables: self.tables.len(),
            matrices: self.matrices.len(),
        }
    }

    /// Notes that a layer starts or ends here.
    pub(crate) fn mark(&mut self) {
        self.marks.push(self.end());
    }

    pub(crate) fn carried_width(&self) -> usize {
        self.carried.iter().sum()
    }

    /// Returns the layer's index in its pool. Layers with a window have a pool of their own.
    pub(crate) fn add_kv_layer(&mut self, heads: Heads) -> usize {
        let is_in_same_pool = |other: &&Heads| other.window.is_some() == heads.window.is_some();
        let index = self.kv_layers.iter().filter(is_in_same_pool).count();
        self.kv_layers.push(heads);
        index
    }

    /// Returns the layer's index among the recurrent ones.
    pub(crate) fn add_recurrent_layer(&mut self, shape: DeltaNetShape) -> usize {
        self.recurrent_layers.push(shape);
        self.recurrent_layers.len() - 1
    }
}
