//! The Llama architecture. Mistral adds a sliding window to it, Qwen2 biases, and Qwen3 a norm on each head.

use reflexd_compute::{Backend, Batch, Norm};

use crate::LoadError;
use crate::config::Architecture;
use crate::layers::{Activations, Attention, FeedForward};
use crate::loader::{INPUT_TABLE, Loader, OUTPUT_TABLE};

struct Block<B: Backend> {
    attention_norm: Norm<B::Vector>,
    attention: Attention<B>,
    feed_forward_norm: Norm<B::Vector>,
    feed_forward: FeedForward<B>,
}

pub(crate) struct Decoder<B: Backend> {
    input_table: B::Matrix,
    rope_frequencies: B::Vector,
    blocks: Vec<Block<B>>,
    final_norm: Norm<B::Vector>,
    /// Absent when it is tied to the input table.
    output_table: Option<B::Matrix>,
}

impl<B: Backend> Decoder<B> {
    pub(crate) fn load(loader: &mut Loader<'_, B>) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let mut table = |name: &str| loader.matrix(&[(name.to_owned(), config.vocabulary)], config.hidden);
        let input_table = table(INPUT_TABLE)?;
        let output_table = (!config.tied_embeddings).then(|| table(OUTPUT_TABLE)).transpose()?;
        let norm_heads = config.architecture == Architecture::Qwen3;
        let block = |layer: usize| {
            let name = |part: &str| format!("model.layers.{layer}.{part}");
            Ok(Block {
                attention_norm: loader.norm(&name("input_layernorm"), config.hidden)?,
                attention: Attention::load(loader, &name("self_attn"), layer, norm_heads)?,
                feed_forward_norm: loader.norm(&name("post_attention_layernorm"), config.hidden)?,
                feed_forward: FeedForward::load(loader, &name("mlp"))?,
            })
        };
        Ok(Self {
            input_table,
            blocks: (0..config.layers.len()).map(block).collect::<Result<_, LoadError>>()?,
            rope_frequencies: loader.backend.load_vector(&config.rope_frequencies)?,
            final_norm: loader.norm("model.norm", config.hidden)?,
            output_table,
        })
    }

    /// Stores the batch's keys and values, and leaves each token's final hidden state in `x.normed`.
    pub(crate) fn forward(
        &self,
        backend: &mut B,
        tokens: &[u32],
        batch: &Batch,
        pool: &mut B::KvPool,
        x: &mut Activations<B>,
    ) {
        backend.embed(&self.input_table, tokens, &mut x.residual);
        backend.rotations(batch, &self.rope_frequencies, &mut x.rotations);
        for (index, block) in self.blocks.iter().enumerate() {
            backend.add_norm(&mut x.residual, (index > 0).then_some(&x.delta), &block.attention_norm, &mut x.normed);
            block.attention.apply(backend, batch, pool, x);
            backend.add_norm(&mut x.residual, Some(&x.delta), &block.feed_forward_norm, &mut x.normed);
            block.feed_forward.apply(backend, x);
        }
        backend.add_norm(&mut x.residual, Some(&x.delta), &self.final_norm, &mut x.normed);
    }

    pub(crate) fn logits(&self, backend: &mut B, hidden: &B::Buffer, out: &mut B::Buffer) {
        backend.matmul(hidden, self.output_table.as_ref().unwrap_or(&self.input_table), None, out);
    }
}
