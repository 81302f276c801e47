//! What all architectures have around their layers: embeddings, rotations, a last norm and the logits.

mod gemma4;
pub(crate) mod llama;
pub(crate) mod names;

use reflexd_compute::{Backend, Norm, Rotation};

use self::gemma4::Gemma4;
pub(crate) use self::llama::MEMORY_EPSILON;
use self::names::OUTPUT_TABLE;
use crate::LoadError;
use crate::config::Architecture;
use crate::layers::Pass;
use crate::loader::Loader;
use crate::tables::TableId;

pub(crate) enum Body<B: Backend> {
    Llama(Vec<llama::Block<B>>),
    Gemma4(Gemma4<B>),
}

pub(crate) struct Decoder<B: Backend> {
    /// Absent when it is tied to the output table.
    input_table: Option<TableId>,
    rotations: Vec<Rotation<B::Vector>>,
    pub(crate) body: Body<B>,
    final_norm: Norm<B::Vector>,
    output_table: B::Matrix,
}

impl<B: Backend> Decoder<B> {
    pub(crate) fn load(loader: &mut Loader<'_, B>) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let input_name = config.architecture.names().input_table;
        let output_name = if config.tied_embeddings {
            input_name
        } else {
            OUTPUT_TABLE
        };
        let rotations = config.rotations.iter().map(
            |Rotation {
                 frequencies,
                 magnitude,
             }| {
                loader
                    .backend
                    .load_vector(frequencies)
                    .map(|frequencies| Rotation {
                        frequencies,
                        magnitude: *magnitude,
                    })
            },
        );
        Ok(Self {
            rotations: rotations.collect::<Result<_, _>>()?,
            input_table: loader.checkpoint.table_id(input_name),
            output_table: loader.matrix(output_name, [config.vocabulary, config.hidden])?,
            body: match config.architecture {
                Architecture::Gemma4 {
                    layer_input,
                    logit_cap,
                } => Body::Gemma4(Gemma4::load(loader, layer_input, logit_cap)?),
                Architecture::Llama | Architecture::Hybrid { .. } | Architecture::Memory { .. } => {
                    let blocks =
                        (0..config.layers.len()).map(|layer| llama::Block::load(loader, layer));
                    Body::Llama(blocks.collect::<Result<_, _>>()?)
                }
            },
            final_norm: loader.norm("model.norm", config.hidden)?,
        })
    }

    /// Starts the residual and the rotations.
    pub(crate) fn embed(
        &self,
        Pass {
            backend,
            batch,
            tokens,
            tables,
            x,
            ..
        }: &mut Pass<'_, B>,
    ) {
        match self.input_table {
            Some(table) => tables.look_up(backend, table, &mut x.residual),
            None => backend.embed(&self.output_table, tokens, &mut x.residual),
        }
        for (rotation, out) in self.rotations.iter().zip(&mut x.rotations) {
            backend.rotations(batch, rotation, out);
        }
    }

    /// Stores the batch's keys and values. If `needs_output`, leaves each token's final hidden state in `x.normed`.
    pub(crate) fn forward(&self, pass: &mut Pass<'_, B>, needs_output: bool) {
        self.embed(pass);
        let has_delta = match &self.body {
            Body::Llama(blocks) => {
                llama::forward(blocks, pass, |_, _| {});
                true
            }
            Body::Gemma4(gemma) => {
                gemma.forward(pass, needs_output);
                false
            }
        };
        let Pass { backend, x, .. } = pass;
        backend.add_norm(
            &mut x.residual,
            has_delta.then_some(&x.delta),
            &self.final_norm,
            &mut x.normed,
        );
    }

    pub(crate) fn logits(&self, backend: &mut B, hidden: &B::Buffer, out: &mut B::Buffer) {
        backend.matmul(hidden, &self.output_table, None, out);
        if let Body::Gemma4(Gemma4 {
            logit_cap: Some(cap),
            ..
        }) = self.body
        {
            backend.soft_cap(out, cap);
        }
    }
}
