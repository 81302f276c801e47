//! Layers with a row for each token of the vocabulary.

use reflexd_checkpoint::Stacked;
use reflexd_compute::{Backend, Precision};

use crate::error::LoadError;
use crate::quantization::Tolerance;
use crate::step::{Rows, Step};
use crate::tables::TableId;
use crate::weight_loader::Loader;

/// The input embeddings and `lm_head`. They are one layer because they may be one matrix.
pub(crate) struct Embeddings<B: Backend> {
    hidden_size: usize,
    /// Absent when the input embeddings are tied to `lm_head`.
    input: Option<TableId>,
    lm_head: B::Matrix,
}

impl<B: Backend> Embeddings<B> {
    /// `module` has the input embeddings.
    pub(crate) fn load(loader: &mut Loader<B>, module: &str) -> Result<Self, LoadError> {
        let config = loader.config;
        let shape = [config.vocab_size, config.hidden_size];
        let mut input = None;
        let weight = if config.tie_word_embeddings {
            loader.tensor(&format!("{module}.weight"), &shape)?
        } else {
            input = Some(loader.table(module, config.hidden_size)?);
            loader.root().tensor("lm_head.weight", &shape)?
        };
        let format = loader.register(&weight, Tolerance::EightBits);
        Ok(Self {
            hidden_size: config.hidden_size,
            input,
            lm_head: loader.upload(&[(format, Stacked(vec![weight]))])?,
        })
    }

    /// Starts the residual. It is in full precision, since every layer's output is added to it.
    pub(crate) fn forward(&self, step: &mut Step<B>) -> Rows<B> {
        let mut out = step.new_rows(self.hidden_size, Precision::Full);
        match self.input {
            Some(table) => step.tables.look_up(step.backend, table, &mut out),
            None => step.backend.embed(&self.lm_head, step.tokens, &mut out),
        }
        out
    }

    pub(crate) fn logits(&self, backend: &mut B, hidden: &B::Buffer, logits: &mut B::Buffer) {
        backend.matmul(hidden, &self.lm_head, None, logits);
    }
}

/// A further embedding of the tokens, which may be kept off the device.
pub(crate) struct Table {
    id: TableId,
    width: usize,
}

impl Table {
    /// Tables are prefetched in the order of their loading, so that must be the order of their use.
    pub(crate) fn load<B: Backend>(
        loader: &mut Loader<B>,
        module: &str,
        width: usize,
    ) -> Result<Self, LoadError> {
        Ok(Self {
            id: loader.table(module, width)?,
            width,
        })
    }

    pub(crate) fn forward<B: Backend>(&self, step: &mut Step<B>) -> Rows<B> {
        let mut out = step.new_rows(self.width, Precision::Half);
        step.tables.look_up(step.backend, self.id, &mut out);
        out
    }
}
