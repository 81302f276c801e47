//! Causal attention over the paged KV cache.

use reflexd_compute::{Backend, HeadNorms, Heads, IndexWeights, Precision, QueryGrowth, Values};

use super::linear::Linear;
use super::norm::RmsNorm;
use crate::error::LoadError;
use crate::step::{Rows, Step};
use crate::weight_loader::Loader;

/// The usual attention block, with its projections.
pub(crate) struct SelfAttention<B: Backend> {
    qkv_proj: Linear<B>,
    attn: PagedAttention<B>,
    o_proj: Linear<B>,
}

#[derive(Clone, Copy)]
pub(crate) struct AttentionOptions {
    pub(crate) heads: Heads,
    /// Whether each head's queries and keys go through `q_norm` and `k_norm`.
    pub(crate) has_qk_norm: bool,
    /// Whether GGUF files interleave the two halves of each head's queries and keys. They do for
    /// the architectures in which llama.cpp rotates neighbouring elements together.
    pub(crate) gguf_interleaves: bool,
    /// Whether the module has `sinks`, with which a head can attend to nothing.
    pub(crate) has_sinks: bool,
    pub(crate) query_growth: Option<QueryGrowth>,
}

impl AttentionOptions {
    /// These heads, with every option off.
    pub(crate) fn of(heads: Heads) -> Self {
        Self {
            heads,
            has_qk_norm: false,
            gguf_interleaves: false,
            has_sinks: false,
            query_growth: None,
        }
    }
}

impl<B: Backend> SelfAttention<B> {
    pub(crate) fn load(
        mut loader: Loader<B>,
        options: AttentionOptions,
    ) -> Result<Self, LoadError> {
        let heads = options.heads;
        let hidden = loader.config.hidden_size;
        loader.unfuse_qkv(heads)?;
        let mut q = loader.projection("q_proj", hidden, heads.query_width())?;
        let mut k = loader.projection("k_proj", hidden, heads.kv_width())?;
        let v = loader.projection("v_proj", hidden, heads.kv_width())?;
        if loader.is_gguf && options.gguf_interleaves {
            let even = (0..heads.size).step_by(2);
            let odd = (1..heads.size).step_by(2);
            let halves: Vec<usize> = even.chain(odd).collect();
            q = q.restore_order(heads.size, &halves);
            k = k.restore_order(heads.size, &halves);
        }

        let mut norms = HeadNorms::NONE;
        norms.query_growth = options.query_growth;
        if options.has_qk_norm {
            norms.query = Some(RmsNorm::load_of_width(loader.at("q_norm"), heads.size)?.0);
            norms.key = Some(RmsNorm::load_of_width(loader.at("k_norm"), heads.size)?.0);
        }
        let mut attn = PagedAttention::new(&mut loader, heads, norms);
        if options.has_sinks {
            let sinks = loader.values("sinks", &[heads.query])?;
            attn.sinks = Some(loader.backend.load_vector(&sinks)?);
        }
        Ok(Self {
            qkv_proj: Linear::fuse(&mut loader, &[q, k, v])?,
            attn,
            o_proj: Linear::load(&mut loader, "o_proj", heads.query_width(), hidden)?,
        })
    }

    pub(crate) fn forward(&self, step: &mut Step<B>, x: &Rows<B>, rope_table: &Rows<B>) -> Rows<B> {
        let qkv = self.qkv_proj.forward_full(step, x);
        let x = self.attn.forward(step, qkv, Values::Projected, rope_table);
        self.o_proj.forward(step, &x)
    }
}

/// Attention itself, for a family with projections of its own. It normalizes and rotates each head,
/// stores the keys and values, and scales the scores by `1 / sqrt(head size)`.
pub(crate) struct PagedAttention<B: Backend> {
    heads: Heads,
    norms: HeadNorms<B::Vector>,
    sinks: Option<B::Vector>,
    /// The layer of its pool that has its keys and values.
    pub(crate) kv_layer: usize,
}

impl<B: Backend> PagedAttention<B> {
    /// A layer with keys and values of its own.
    pub(crate) fn new(loader: &mut Loader<B>, heads: Heads, norms: HeadNorms<B::Vector>) -> Self {
        let kv_layer = loader.spec.add_kv_layer(heads);
        Self::sharing(loader, heads, norms, kv_layer)
    }

    /// A layer that attends to the keys and values of an earlier one with the same heads.
    pub(crate) fn sharing(
        loader: &mut Loader<B>,
        heads: Heads,
        norms: HeadNorms<B::Vector>,
        kv_layer: usize,
    ) -> Self {
        loader.spec.attention_layers.push(heads);
        Self {
            heads,
            norms,
            sinks: None,
            kv_layer,
        }
    }

    /// `values` says what `qkv` holds.
    pub(crate) fn forward(
        &self,
        step: &mut Step<B>,
        mut qkv: Rows<B>,
        values: Values<&mut B::Buffer>,
        rope_table: &Rows<B>,
    ) -> Rows<B> {
        let mut out = step.new_rows(self.heads.query_width(), Precision::Half);
        self.store(step, &mut qkv, values, rope_table);
        let pool = step.cache.pages(self.heads);
        let sinks = self.sinks.as_ref();
        step.backend
            .attend(step.batch, &qkv, pool, self.kv_layer, sinks, &mut out);
        out
    }

    /// Follows `store`. `keys` has, for each token that ends a block, the block's key.
    pub(crate) fn store_index(
        &self,
        step: &mut Step<B>,
        queries: &mut Rows<B>,
        keys: &Rows<B>,
        weights: &IndexWeights<B::Vector>,
    ) {
        let pages = (step.cache.pages(self.heads), self.kv_layer);
        step.backend
            .store_index(step.batch, queries, keys, weights, pages);
    }

    /// Attends to the blocks that the index chooses. It follows `store_index`.
    pub(crate) fn attend_indexed(
        &self,
        step: &mut Step<B>,
        qkv: &Rows<B>,
        index_queries: &Rows<B>,
    ) -> Rows<B> {
        let mut out = step.new_rows(self.heads.query_width(), Precision::Half);
        let pages = (&*step.cache.pages(self.heads), self.kv_layer);
        step.backend
            .attend_indexed(step.batch, qkv, index_queries, pages, &mut out);
        out
    }

    /// The first half of `forward`, which stores the keys and values.
    pub(crate) fn store(
        &self,
        step: &mut Step<B>,
        qkv: &mut Rows<B>,
        values: Values<&mut B::Buffer>,
        rope_table: &Rows<B>,
    ) {
        let pages = (step.cache.pages(self.heads), self.kv_layer);
        step.backend
            .rope_and_store(step.batch, qkv, values, &self.norms, rope_table, pages);
    }
}
