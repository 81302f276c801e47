//! The `Backend` trait: what a device must provide to run any model.

use std::ops::Range;
use std::sync::Arc;

use reflexd_quant::{MatrixSource, Part, WeightFormat};

use crate::activation::Activation;
use crate::adapter::{AdaptedRows, LayerChanges};
use crate::attention::{HeadNorms, Heads, Rope, Values};
use crate::batch::Batch;
use crate::convolution::Convolution;
use crate::copier::SlotCopier;
use crate::delta_net::{DeltaNetBuffers, DeltaNetShape, DeltaNetWeights};
use crate::draw::{DraftCheck, Draw, Drawn};
use crate::error::ComputeError;
use crate::experts::{ExpertBuffers, ExpertSources, ExpertWeights, SharedExpert};
use crate::host_rows::{HostRows, TableShape};
use crate::index::IndexWeights;
use crate::kv_format::KvFormat;
use crate::norm::Norm;
use crate::routes::Router;

/// How exactly a buffer must keep its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// The numbers are kept as `f32`.
    Full,
    /// A back end may round the numbers to bf16. The input of `matmul` and the output of `attend`
    /// must have this precision.
    Half,
}

/// A device, and the operations that a model's layers are made of.
///
/// A model loads its weights and makes its buffers and pools once. Each step then calls operations,
/// which write into those buffers, and ends with [`read`](Self::read) or [`finish`](Self::finish).
/// One layer of a plain transformer is:
///
/// ```text
/// add_norm -> matmul (q, k, v) -> rope_and_store -> attend -> matmul (o)
/// add_norm -> matmul_gated (gate, up) -> matmul (down)
/// ```
///
/// These rules hold for every operation:
///
/// - It sets the number of rows of its output. Unless it says otherwise, that is the number of rows
///   of its input.
/// - The device may put it off until the step ends, and any failure is reported only then.
/// - If it takes a [`Batch`], that is the same one for all operations of the step, up to a call of
///   [`begin_batch`](Self::begin_batch).
/// - Shapes that do not fit together are a bug in the caller, and panic.
///
/// To find an operation's kernel, follow the method of the same name in `cpu/mod.rs`, or in
/// `backend/operations.rs` of `reflexd-cuda`. `reference/mod.rs` has the plainest form of each.
pub trait Backend: Send + 'static {
    /// A matrix of weights, with one row for each output.
    type Matrix: Send;
    /// A vector of weights, such as a bias or a norm's gain.
    type Vector: Send;
    /// Activations, with one row for each token.
    type Buffer: Send;
    /// The KV cache: pages, each with the keys and values of `PAGE_TOKENS` positions in every
    /// layer.
    type KvPool: Send;
    /// Slots, each with one sequence's state in every recurrent layer.
    type States: Send;
    /// The experts that a step's tokens go to, and their weights. A route is one token's visit to
    /// one expert, and a token's `i`th is route number `token * top_k + i`.
    type Routes: Send;
    /// A LoRA adapter's weights. Unlike all others, they are freed when this is dropped.
    type Adapter: Send;

    /// The memory that so many weights take when `format` is asked for, apart from the padding of
    /// a matrix's last rows and columns.
    fn stored_bytes(&self, format: WeightFormat, weights: usize) -> usize {
        format.bytes(weights)
    }

    /// The number of columns that a matrix's rows are padded to.
    fn stored_width(&self, columns: usize) -> usize {
        columns
    }

    /// Loads several matrices of one width as a single one, with the rows of each part after those
    /// of the one before. One `matmul` then computes all of their outputs side by side. For that,
    /// each part but the last must have a multiple of `PART_ROWS` rows.
    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Self::Matrix, ComputeError>;

    /// Loads a matrix that has a single part.
    fn load_matrix(
        &mut self,
        source: &dyn MatrixSource,
        format: WeightFormat,
    ) -> Result<Self::Matrix, ComputeError> {
        self.load_parts(&[Part { source, format }])
    }

    /// Loads a layer's experts. A back end may keep some of them off its device.
    fn load_experts(
        &mut self,
        sources: &ExpertSources<'_>,
    ) -> Result<ExpertWeights<Self::Matrix, Self::Vector>, ComputeError> {
        sources.load_first(sources.count(), self)
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Self::Vector, ComputeError>;

    /// It may be called between any two steps, and a lack of memory spoils none of them.
    fn load_adapter(&mut self, changes: LayerChanges) -> Result<Self::Adapter, ComputeError>;

    /// Makes a buffer with room for `max_rows` rows of `width` numbers.
    fn buffer(
        &mut self,
        max_rows: usize,
        width: usize,
        precision: Precision,
    ) -> Result<Self::Buffer, ComputeError>;

    /// Names everything in this back end that decides the bytes of a page or a state. Those are
    /// stored on disk under this name, so it must change whenever their layout or their rounding
    /// does.
    fn numerics(&self) -> String;

    /// Sets the format of the KV pools that are made from now on.
    fn set_kv_format(&mut self, format: KvFormat);

    /// The bytes that one page takes in a pool for these layers.
    fn page_bytes(&self, layers: &[Heads]) -> usize;

    /// Makes a pool of `pages` pages. Operations name a layer by its index in `layers`.
    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<Self::KvPool, ComputeError>;

    /// Overwrites page `to` with page `from`, in every layer.
    fn copy_page(&mut self, pool: &mut Self::KvPool, from: u32, to: u32);

    /// Gives a handle with which other threads copy the pool's pages to the host and back.
    fn page_copier(&self, pool: &Self::KvPool) -> Result<Box<dyn SlotCopier>, ComputeError>;

    /// The bytes that one recurrent layer takes in one slot.
    fn state_bytes(&self, shape: DeltaNetShape) -> usize;

    /// Makes `slots` slots, each with the states of `layers` recurrent layers of one shape, and
    /// `carried_width` numbers for `convolve`.
    fn states(
        &mut self,
        shape: DeltaNetShape,
        layers: usize,
        carried_width: usize,
        slots: usize,
    ) -> Result<Self::States, ComputeError>;

    /// Gives a handle with which other threads copy slots to the host and back.
    fn state_copier(&self, states: &Self::States) -> Result<Box<dyn SlotCopier>, ComputeError>;

    /// Makes room for the routes of up to `max_rows` tokens, each of which goes to `top_k` of
    /// `experts` experts.
    fn routes(
        &mut self,
        max_rows: usize,
        experts: usize,
        top_k: usize,
    ) -> Result<Self::Routes, ComputeError>;

    /// `out[i] = table[rows[i]]`. The table must have a single part.
    fn embed(&mut self, table: &Self::Matrix, rows: &[u32], out: &mut Self::Buffer);

    /// Loads tables into host memory that the device reads by itself, once for a back end. A step
    /// takes at most `max_rows` rows from each, and a key only one. `read` gives some rows of a
    /// table, as a file holds them.
    ///
    /// Returns false, and has read nothing, if the device cannot get such memory.
    fn map_tables<E: From<ComputeError>>(
        &mut self,
        _shapes: &[TableShape],
        _max_rows: usize,
        _read: impl FnMut(usize, Range<usize>) -> Result<Vec<u8>, E>,
    ) -> Result<bool, E> {
        Ok(false)
    }

    /// Does what `embed` does, for one of the mapped tables. Rows are fetched ahead as long as a
    /// step takes the same ones from each table in turn.
    fn embed_mapped(&mut self, _table: usize, _rows: &[u32], _out: &mut Self::Buffer) {
        unreachable!("this back end has mapped no tables");
    }

    /// Prepares for tables whose rows the host supplies, and must come before `embed_from_host`.
    /// A step has at most `max_keys` keys.
    fn prepare_for_host_rows(
        &mut self,
        _shapes: &[TableShape],
        _max_keys: usize,
    ) -> Result<(), ComputeError> {
        Ok(())
    }

    /// Says that the next step is likely to take these rows, so that the back end can start to copy
    /// them to the device.
    fn expect_host_rows(&mut self, _rows: &Arc<dyn HostRows>) -> Result<(), ComputeError> {
        Ok(())
    }

    /// Does what `embed` does, for a table whose rows the host supplies: `out[i]` becomes row
    /// `order[i]` of those that `rows` holds for table number `table`.
    fn embed_from_host(
        &mut self,
        rows: &Arc<dyn HostRows>,
        table: usize,
        order: &[u32],
        out: &mut Self::Buffer,
    );

    /// `out[i] = x[rows[i]]`.
    fn gather(&mut self, x: &Self::Buffer, rows: &[u32], out: &mut Self::Buffer);

    /// `out[i] = x[columns[i]]` in each row. The indices are whole numbers below the width of `x`.
    fn gather_columns(&mut self, x: &Self::Buffer, columns: &Self::Vector, out: &mut Self::Buffer);

    /// `out[i]` is `left[i]` followed by `right[i]`.
    fn concat_rows(&mut self, left: &Self::Buffer, right: &Self::Buffer, out: &mut Self::Buffer);

    /// Gives each token of the batch as many consecutive rows of `x`, side by side, as fill a row
    /// of `out`.
    fn join_rows(&mut self, batch: &Batch, x: &Self::Buffer, out: &mut Self::Buffer);

    /// Convolves each sequence's rows. Those before its start count as zeros.
    fn convolve(
        &mut self,
        batch: &Batch,
        x: &Self::Buffer,
        convolution: &Convolution<Self::Vector>,
        states: &mut Self::States,
        out: &mut Self::Buffer,
    );

    /// `x += delta`.
    fn add(&mut self, x: &mut Self::Buffer, delta: &Self::Buffer);

    /// `residual += delta`, and then `out = norm(residual)`. Without a `delta` it only normalizes.
    fn add_norm(
        &mut self,
        residual: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        norm: &Norm<Self::Vector>,
        out: &mut Self::Buffer,
    );

    /// `residual = (residual + norm(delta)) * factor`. A row is normalized in groups that are as
    /// wide as the norm.
    fn norm_add(
        &mut self,
        residual: &mut Self::Buffer,
        delta: &Self::Buffer,
        norm: &Norm<Self::Vector>,
        factor: f32,
    );

    /// Normalizes each of the `streams` equal parts of a row by itself. The norm has a gain for
    /// every column of the whole row.
    fn norm_streams(
        &mut self,
        x: &Self::Buffer,
        streams: usize,
        norm: &Norm<Self::Vector>,
        out: &mut Self::Buffer,
    );

    /// Adds up `sigmoid(logits) * x` over the streams, each of which is as wide as `out`.
    fn mix_streams(&mut self, logits: &Self::Buffer, x: &Self::Buffer, out: &mut Self::Buffer);

    /// `stream += 2 * sigmoid(logit) * delta` for each stream. A row of `logits` ends with one for
    /// each.
    fn inject(&mut self, streams: &mut Self::Buffer, delta: &Self::Buffer, logits: &Self::Buffer);

    /// Gives each stream `sigmoid(sign(a) * sqrt(|a|)) * value`, where `a` is the product of its
    /// key and its query, divided by the root of their width.
    fn spread(
        &mut self,
        keys: &Self::Buffer,
        queries: &Self::Buffer,
        value: &Self::Buffer,
        out: &mut Self::Buffer,
    );

    /// `x *= factor`.
    fn scale(&mut self, x: &mut Self::Buffer, factor: f32);

    /// `x = cap * tanh(x / cap)`.
    fn soft_cap(&mut self, x: &mut Self::Buffer, cap: f32);

    /// `out = x · weightsᵀ + bias`.
    fn matmul(
        &mut self,
        x: &Self::Buffer,
        weights: &Self::Matrix,
        bias: Option<&Self::Vector>,
        out: &mut Self::Buffer,
    );

    /// A `matmul` whose first half of outputs gates the second: `out = activation(gates) * values`.
    /// `gate_up` has room for the whole product, which a back end need not store.
    fn matmul_gated(
        &mut self,
        x: &Self::Buffer,
        weights: &Self::Matrix,
        bias: Option<&Self::Vector>,
        activation: Activation,
        gate_up: &mut Self::Buffer,
        out: &mut Self::Buffer,
    );

    /// Follows the `matmul` of linear layer number `layer`, and adds each adapter's change to its
    /// own rows of `out`. The other rows keep their bits. `adapted` is the same throughout a batch.
    fn adapt(
        &mut self,
        adapted: &[AdaptedRows<'_, Self::Adapter>],
        layer: usize,
        x: &Self::Buffer,
        out: &mut Self::Buffer,
    );

    /// Sends each token of the batch to the experts with the highest `logits`, and weighs them by a
    /// softmax as `router` says. Of experts with equal logits, the first is taken. Columns beyond
    /// the last expert's are ignored.
    fn route(
        &mut self,
        batch: &Batch,
        logits: &Self::Buffer,
        router: &Router<Self::Vector>,
        out: &mut Self::Routes,
    );

    /// A `matmul` into `logits`, and then `route`.
    fn matmul_and_route(
        &mut self,
        batch: &Batch,
        x: &Self::Buffer,
        (weights, bias): (&Self::Matrix, Option<&Self::Vector>),
        router: &Router<Self::Vector>,
        logits: &mut Self::Buffer,
        out: &mut Self::Routes,
    ) {
        self.matmul(x, weights, bias, logits);
        self.route(batch, logits, router, out);
    }

    /// Sends each token's row of `x` through each of its experts, and gives one row for each route.
    fn run_experts(
        &mut self,
        x: &Self::Buffer,
        experts: &ExpertWeights<Self::Matrix, Self::Vector>,
        routes: &Self::Routes,
        rows: ExpertBuffers<'_, Self::Buffer>,
    );

    /// Adds up the rows of each token's routes, times their weights, and gives one row for each
    /// token.
    fn combine(
        &mut self,
        routed: &Self::Buffer,
        routes: &Self::Routes,
        shared: Option<SharedExpert<'_, Self::Buffer>>,
        out: &mut Self::Buffer,
    );

    /// `out[i] = activation(gates[i]) * values[first_value + i]` in each row, for as many columns
    /// as `out` has. `gates` and `values` may be the same buffer.
    fn gate(
        &mut self,
        activation: Activation,
        gates: &Self::Buffer,
        values: &Self::Buffer,
        first_value: usize,
        out: &mut Self::Buffer,
    );

    /// Computes the RoPE table that `rope_and_store` takes. Each token of the batch gets a row
    /// with the cosines, and then the sines, of its position times each frequency.
    fn rope_table(&mut self, batch: &Batch, rope: &Rope<Self::Vector>, out: &mut Self::Buffer);

    /// Applies the head norms and RoPE, and writes the batch's keys and values into the KV cache.
    /// `pages` is the pool and the index of the layer.
    ///
    /// `values` says what a row of `qkv` holds. The queries are left in `qkv`, ready for `attend`.
    /// The rest of `qkv` may be overwritten, and so may the buffer of `Values::FromTable`.
    ///
    /// RoPE pairs element `i` of a head with element `i + size / 2`. What is stored saturates at
    /// the range of `f16`.
    fn rope_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Self::Buffer,
        values: Values<&mut Self::Buffer>,
        norms: &HeadNorms<Self::Vector>,
        rope_table: &Self::Buffer,
        pages: (&mut Self::KvPool, usize),
    );

    /// Causal attention of the queries in `qkv` over one layer's pages, with scores scaled by
    /// `1 / sqrt(size)`. The batch's own keys and values must have been stored first.
    ///
    /// `sinks` has a score for each query head. It takes part in the softmax, and has no value.
    fn attend(
        &mut self,
        batch: &Batch,
        qkv: &Self::Buffer,
        pool: &Self::KvPool,
        layer: usize,
        sinks: Option<&Self::Vector>,
        out: &mut Self::Buffer,
    );

    /// Normalizes and rotates the `queries` of a layer's index in place. Where a token ends a
    /// block, its row of `keys` is normalized, rotated as the block's first position, and stored.
    fn store_index(
        &mut self,
        batch: &Batch,
        queries: &mut Self::Buffer,
        keys: &Self::Buffer,
        weights: &IndexWeights<Self::Vector>,
        pages: (&mut Self::KvPool, usize),
    );

    /// Does what `attend` does, over the positions that the layer's [`Index`](crate::Index)
    /// chooses. `index_queries` are as `store_index` has left them.
    fn attend_indexed(
        &mut self,
        batch: &Batch,
        qkv: &Self::Buffer,
        index_queries: &Self::Buffer,
        pages: (&Self::KvPool, usize),
        out: &mut Self::Buffer,
    );

    /// Runs one Gated DeltaNet layer over the batch. `states` is the pool and the index of the
    /// layer. Each sequence's state is read from and written to the slots that the batch names.
    fn gated_delta_net(
        &mut self,
        batch: &Batch,
        weights: &DeltaNetWeights<Self::Vector>,
        states: (&mut Self::States, usize),
        rows: DeltaNetBuffers<'_, Self::Buffer>,
    );

    /// Picks one token for each of `draws`, for `finish` to return. Each row of `logits` was
    /// computed from the same row of `hidden`.
    fn sample(&mut self, logits: &Self::Buffer, hidden: &Self::Buffer, draws: &[Draw]);

    /// Says that the step's further operations take another batch.
    fn begin_batch(&mut self) {}

    /// Compares drafts with draws that the step has made. A later [`Verdict`](crate::Verdict) or
    /// [`CHECKED`](crate::CHECKED) names a check by its index. A step may do this once, and only on
    /// a back end that runs ahead.
    fn check_drafts(&mut self, _checks: &[DraftCheck]) {
        unreachable!("this back end does not run ahead");
    }

    /// Ends the step, waits for the device and returns one row of a buffer. A failure of any
    /// earlier operation is reported here.
    fn read<'a>(
        &'a mut self,
        buffer: &'a Self::Buffer,
        row: usize,
    ) -> Result<&'a [f32], ComputeError>;

    /// Does what `read` does, for the first `rows` rows, and puts them end to end.
    fn download(&mut self, buffer: &Self::Buffer, rows: usize) -> Result<Vec<f32>, ComputeError> {
        let mut numbers = Vec::new();
        for row in 0..rows {
            numbers.extend_from_slice(self.read(buffer, row)?);
        }
        Ok(numbers)
    }

    /// Fills a buffer of full precision with rows that lie end to end. It must come before the
    /// step's operations.
    fn upload(&mut self, numbers: &[f32], buffer: &mut Self::Buffer) -> Result<(), ComputeError>;

    /// Ends the step, waits for the device and returns the tokens drawn since the last call. A draw
    /// from logits that were not all finite gives `None`. A failure of any earlier operation is
    /// reported here.
    fn finish(&mut self) -> Result<Vec<Option<Drawn>>, ComputeError>;

    /// Whether the device works while the host goes on. Only then may a step be made while an
    /// earlier one has been submitted and not collected, and take [`UNREAD`](crate::UNREAD) tokens.
    fn runs_ahead(&self) -> bool {
        false
    }

    /// The first half of `finish`, which ends the step and does not wait. After an error in either
    /// half, no step is left to collect.
    fn submit(&mut self) -> Result<(), ComputeError> {
        Ok(())
    }

    /// The second half of `finish`, for the oldest step that has been submitted.
    fn collect(&mut self) -> Result<Vec<Option<Drawn>>, ComputeError> {
        self.finish()
    }
}
