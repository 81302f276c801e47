//! Gated DeltaNet, which keeps a state of fixed size in place of keys and values.

use reflexd_compute::{
    Activation, Backend, DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, Precision,
};

use super::convolution::read_taps;
use super::linear::Linear;
use super::norm::RmsNorm;
use crate::error::LoadError;
use crate::step::{KeptInputs, RecurrentInputs, Rows, Step};
use crate::weight_loader::Loader;

pub(crate) struct GatedDeltaNet<B: Backend> {
    shape: DeltaNetShape,
    /// Its index among the recurrent layers.
    state_layer: usize,
    in_proj_qkvz: Linear<B>,
    in_proj_ba: Linear<B>,
    rule: DeltaNetWeights<B::Vector>,
    out_proj: Linear<B>,
}

impl<B: Backend> GatedDeltaNet<B> {
    pub(crate) fn load(
        mut loader: Loader<B>,
        shape: DeltaNetShape,
        gate: Activation,
    ) -> Result<Self, LoadError> {
        let hidden = loader.config.hidden_size;
        let heads = shape.value_heads;
        let qkv_and_z = [
            ("in_proj_qkv", shape.channels()),
            ("in_proj_z", shape.value_width()),
        ];
        loader.unfuse("in_proj_qkv_z", hidden, &qkv_and_z)?;
        loader.unfuse(
            "in_proj_b_a",
            hidden,
            &[("in_proj_b", heads), ("in_proj_a", heads)],
        )?;
        let qkv = loader.projection("in_proj_qkv", hidden, shape.channels())?;
        let z = loader.projection("in_proj_z", hidden, shape.value_width())?;
        let b = loader.projection("in_proj_b", hidden, heads)?.exact();
        let a = loader.projection("in_proj_a", hidden, heads)?.exact();

        let values = value_order(shape, shape.value_size);
        let first_value = 2 * shape.key_width();
        let channels = (0..first_value).chain(values.iter().map(|value| first_value + value));
        let qkv = qkv.stored_in_order(&Vec::from_iter(channels));
        let z = z.stored_in_order(&values);
        let strengths = [b, a].map(|strength| strength.stored_in_order(&value_order(shape, 1)));
        let layer = Self {
            shape,
            state_layer: loader.spec.add_recurrent_layer(shape),
            in_proj_qkvz: Linear::fuse(&mut loader, &[qkv, z])?,
            in_proj_ba: Linear::fuse(&mut loader, &strengths)?,
            rule: load_rule(&mut loader, shape, gate)?,
            out_proj: Linear::load(&mut loader, "out_proj", shape.value_width(), hidden)?,
        };
        layer.out_proj.has_inputs_in_order(&mut loader, values);
        Ok(layer)
    }

    pub(crate) fn forward(&self, step: &mut Step<B>, x: &Rows<B>) -> Rows<B> {
        let inputs = RecurrentInputs {
            projected: self.in_proj_qkvz.forward_full(step, x),
            strengths: self.in_proj_ba.forward_full(step, x),
        };
        let out = self.apply_rule(step, &inputs);
        let out = self.out_proj.forward(step, &out);
        if let Some(kept) = &mut step.kept {
            kept.recurrent.push(inputs);
        }
        out
    }

    /// Writes its states again.
    pub(crate) fn rewind(&self, step: &mut Step<B>, kept: &KeptInputs<B>) {
        self.apply_rule(step, &kept.recurrent[self.state_layer]);
    }

    fn apply_rule(&self, step: &mut Step<B>, inputs: &RecurrentInputs<B>) -> Rows<B> {
        let mut convolved = step.new_rows(self.shape.channels(), Precision::Full);
        let mut out = step.new_rows(self.shape.value_width(), Precision::Half);
        let rows = DeltaNetBuffers {
            projected: &*inputs.projected,
            strengths: &*inputs.strengths,
            convolved: &mut *convolved,
            out: &mut *out,
        };
        let states = (step.cache.states(), self.state_layer);
        step.backend
            .gated_delta_net(step.batch, &self.rule, states, rows);
        out
    }
}

/// The place in `transformers` of each of `size` numbers of each value head. GGUF files have those
/// heads in another order.
fn value_order(shape: DeltaNetShape, size: usize) -> Vec<usize> {
    let place = |index| shape.grouped_head(index / size) * size + index % size;
    (0..shape.value_heads * size).map(place).collect()
}

fn load_rule<B: Backend>(
    loader: &mut Loader<B>,
    shape: DeltaNetShape,
    gate: Activation,
) -> Result<DeltaNetWeights<B::Vector>, LoadError> {
    let by_tap = read_taps(&loader.at("conv1d"), shape.channels(), shape.conv_kernel)?;
    let biases = loader.values("dt_bias", &[shape.value_heads])?;
    let mut rates = loader.values("A_log", &[shape.value_heads])?;
    // llama.cpp's converter has already turned the logarithms into rates.
    if !loader.is_gguf {
        for rate in &mut rates {
            *rate = -rate.exp();
        }
    }
    Ok(DeltaNetWeights {
        gate,
        convolution: loader.backend.load_vector(&by_tap)?,
        rates: loader.backend.load_vector(&rates)?,
        biases: loader.backend.load_vector(&biases)?,
        norm: RmsNorm::load_of_width(loader.at("norm"), shape.value_size)?.0,
    })
}
