//! Where a linear layer has put the modules of `transformers`, which it may have fused, split or
//! reordered. An adapter's factors are moved in the same way.

use std::sync::Arc;

use reflexd_compute::LowRank;

use super::lora::{Factors, Lora};

/// Some outputs of one module.
#[derive(Clone)]
pub(crate) struct Origin {
    module: String,
    module_outputs: usize,
    /// An adapter may name the larger module that this one is a part of, in some models or files.
    fused: Option<FusedPart>,
    /// The outputs that are taken, unless those are all in their order.
    outputs: Option<Arc<[usize]>>,
}

#[derive(Clone)]
pub(crate) struct FusedPart {
    pub(crate) module: String,
    pub(crate) module_outputs: usize,
    pub(crate) first_output: usize,
}

impl Origin {
    pub(crate) fn new(module: String, module_outputs: usize, fused: Option<FusedPart>) -> Self {
        Self {
            module,
            module_outputs,
            fused,
            outputs: None,
        }
    }

    /// Only these of its outputs, in this order.
    pub(crate) fn select(&self, outputs: &[usize]) -> Self {
        let in_module = outputs.iter().map(|&output| self.in_module(output));
        Self {
            outputs: Some(in_module.collect()),
            ..self.clone()
        }
    }

    /// The modules by which an adapter can change it, each with its number of outputs.
    pub(super) fn modules(&self) -> impl Iterator<Item = (&str, usize)> {
        let fused = self.fused.iter();
        let fused = fused.map(|part| (part.module.as_str(), part.module_outputs));
        fused.chain([(self.module.as_str(), self.module_outputs)])
    }

    fn len(&self) -> usize {
        self.outputs
            .as_ref()
            .map_or(self.module_outputs, |outputs| outputs.len())
    }

    fn in_module(&self, output: usize) -> usize {
        self.outputs
            .as_ref()
            .map_or(output, |outputs| outputs[output])
    }

    /// The factors that change it, each with the row of `up` at which its module starts.
    fn factors<'a>(&self, lora: &'a Lora) -> impl Iterator<Item = (&'a Factors, usize)> {
        let own = lora.0.get(&self.module).map(|factors| (factors, 0));
        let fused = self.fused.as_ref();
        let fused = fused.and_then(|part| Some((lora.0.get(&part.module)?, part.first_output)));
        own.into_iter().chain(fused)
    }
}

pub(crate) struct LinearSpec {
    pub(crate) inputs: usize,
    /// For each input of the layer, the one of `transformers`, if their orders differ.
    pub(crate) input_order: Option<Vec<usize>>,
    /// Their outputs lie side by side.
    pub(crate) parts: Vec<Origin>,
}

impl LinearSpec {
    /// The parts' factors become those of one change, whose rank is the sum of theirs.
    pub(super) fn change(&self, lora: &Lora) -> Option<LowRank> {
        let outputs: usize = self.parts.iter().map(Origin::len).sum();
        let mut down = Vec::new();
        let mut up = Vec::new();
        let mut first_output = 0;
        for part in &self.parts {
            for (factors, first_row) in part.factors(lora) {
                for (index, inputs) in factors.down.chunks(self.inputs).enumerate() {
                    match &self.input_order {
                        Some(order) => down.extend(order.iter().map(|&input| inputs[input])),
                        None => down.extend(inputs),
                    }
                    let rows = (0..part.len()).map(|output| first_row + part.in_module(output));
                    let start = up.len();
                    up.resize(start + first_output, 0.0);
                    up.extend(rows.map(|row| factors.up[row * factors.rank + index]));
                    up.resize(start + outputs, 0.0);
                }
            }
            first_output += part.len();
        }
        let rank = down.len() / self.inputs;
        (rank > 0).then_some(LowRank { rank, down, up })
    }
}
