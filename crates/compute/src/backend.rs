//! What a device must provide to run any model.

use std::io;
use std::sync::Arc;

use crate::{
    Batch, DeltaRule, Draw, HostRows, KvFormat, MatrixSource, Part, Porter, Recurrence,
    RecurrenceRows, Router, WeightFormat,
};

/// The number of positions in a KV page.
pub const PAGE_TOKENS: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum ComputeError {
    #[error("out of memory: could not reserve {} MiB ({cause})", bytes.div_ceil(1 << 20))]
    OutOfMemory { bytes: usize, cause: io::Error },
    #[error("out of GPU memory: {} MiB were needed, and {} MiB are free", bytes.div_ceil(1 << 20), free >> 20)]
    OutOfDeviceMemory { bytes: usize, free: usize },
    #[error("{0}")]
    Device(String),
    #[error("could not start a compute thread ({0})")]
    Thread(io::Error),
    #[error(transparent)]
    Source(io::Error),
}

/// The shape of one layer's attention. A row of activations holds the query heads, then the keys, then the values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Heads {
    /// A multiple of `kv`.
    pub query: usize,
    pub kv: usize,
    /// Even.
    pub size: usize,
    /// A token sees only this many positions, its own included.
    pub window: Option<usize>,
}

impl Heads {
    pub fn query_width(&self) -> usize {
        self.query * self.size
    }

    pub fn kv_width(&self) -> usize {
        self.kv * self.size
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    /// The number of query heads that share one KV head.
    pub fn group(&self) -> usize {
        self.query / self.kv
    }

    /// The positions that the token at `position` attends to.
    pub fn visible(&self, position: usize) -> std::ops::Range<usize> {
        self.window
            .map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }
}

/// How exactly a buffer must keep its numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Full,
    /// A back end may round them to bf16. The input of `matmul` and the output of `attend` must allow that.
    Half,
}

/// Root-mean-square normalization.
pub struct Norm<V> {
    pub gain: V,
    pub epsilon: f32,
}

/// Norms applied to each head.
pub struct HeadNorms<V> {
    pub query: Option<Norm<V>>,
    pub key: Option<Norm<V>>,
    pub value: Option<Norm<V>>,
}

impl<V> HeadNorms<V> {
    pub const NONE: Self = Self {
        query: None,
        key: None,
        value: None,
    };
}

/// How the pairs of a head turn with their position.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation<V> {
    /// In radians for each position.
    pub frequencies: V,
    /// Scales the pairs whose frequency is not zero.
    pub magnitude: f32,
}

/// Where a layer's values come from, which also says what its rows of activations hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Values<Memory> {
    /// The rows hold queries, keys and values.
    Projected,
    /// The rows hold queries and keys. A value is its key as it is there, plus its normalized part of this memory.
    Remembered(Memory),
    /// The rows hold queries. An earlier layer has stored the keys and the values.
    Shared,
}

impl<Memory> Values<Memory> {
    pub fn row_width(&self, heads: Heads) -> usize {
        match self {
            Self::Projected => heads.qkv_width(),
            Self::Remembered(_) => heads.query_width() + heads.kv_width(),
            Self::Shared => heads.query_width(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    /// In its approximation by `tanh`.
    Gelu,
    Sigmoid,
}

/// A device. Operations write into buffers made beforehand, and give their output as many rows as their input has.
///
/// They may be put off until `read` or `finish`, each of which ends a step. All operations of a step take one `Batch`.
///
/// Shapes that do not fit together are a bug in the caller, and panic.
pub trait Backend: Send + 'static {
    /// Weights, one row for each output.
    type Matrix: Send;
    type Vector: Send;
    /// Activations, one row for each token.
    type Buffer: Send;
    /// Pages of keys and values for every layer.
    type KvPool: Send;
    /// Slots, each with the state of every recurrent layer.
    type States: Send;
    /// The experts that each token of a step goes to. Route `token * chosen + i` is a token's `i`th.
    type Routes: Send;

    /// The format in which a matrix is kept when `format` is asked for.
    fn stored_format(&self, format: WeightFormat) -> WeightFormat {
        format
    }

    /// Stacks parts of one width.
    fn load_parts(&mut self, parts: &[Part<'_>]) -> Result<Self::Matrix, ComputeError>;

    fn load_matrix(
        &mut self,
        source: &dyn MatrixSource,
        format: WeightFormat,
    ) -> Result<Self::Matrix, ComputeError> {
        self.load_parts(&[Part { source, format }])
    }

    fn load_vector(&mut self, values: &[f32]) -> Result<Self::Vector, ComputeError>;

    fn buffer(
        &mut self,
        max_rows: usize,
        width: usize,
        precision: Precision,
    ) -> Result<Self::Buffer, ComputeError>;

    /// Stands for all in this back end that decides the bytes of a page or a state. It must change when their layout or
    /// their rounding does, since they outlive the process.
    fn numerics(&self) -> String;

    /// For the pools that are made from now on.
    fn set_kv_format(&mut self, format: KvFormat);

    /// The memory that one page of a pool for these layers takes.
    fn page_bytes(&self, layers: &[Heads]) -> usize;

    fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Result<Self::KvPool, ComputeError>;

    fn copy_page(&mut self, pool: &mut Self::KvPool, from: u32, to: u32);

    fn page_porter(&self, pool: &Self::KvPool) -> Result<Box<dyn Porter>, ComputeError>;

    /// The memory that one layer takes in one slot.
    fn state_bytes(&self, shape: Recurrence) -> usize;

    fn states(
        &mut self,
        shape: Recurrence,
        layers: usize,
        slots: usize,
    ) -> Result<Self::States, ComputeError>;

    fn state_porter(&self, states: &Self::States) -> Result<Box<dyn Porter>, ComputeError>;

    fn routes(
        &mut self,
        max_rows: usize,
        experts: usize,
        chosen: usize,
    ) -> Result<Self::Routes, ComputeError>;

    /// Looks up rows of a table that has one part.
    fn embed(&mut self, table: &Self::Matrix, rows: &[u32], out: &mut Self::Buffer);

    /// Makes room for steps that take up to `max_rows` rows from each of the tables that are off the device.
    fn prepare_for_host_rows(
        &mut self,
        _widths: &[usize],
        _max_rows: usize,
    ) -> Result<(), ComputeError> {
        Ok(())
    }

    /// Says that the next step is likely to take these rows, so that their trip can begin.
    fn expect_host_rows(&mut self, _rows: &Arc<dyn HostRows>) -> Result<(), ComputeError> {
        Ok(())
    }

    /// Like `embed`, for one of the tables of `rows`. `order` counts within `rows`.
    fn embed_from_host(
        &mut self,
        rows: &Arc<dyn HostRows>,
        table: usize,
        order: &[u32],
        out: &mut Self::Buffer,
    );

    /// Selects rows of a buffer.
    fn gather(&mut self, x: &Self::Buffer, rows: &[u32], out: &mut Self::Buffer);

    /// Adds `delta` to `residual`, and normalizes the sum into `out`.
    fn add_norm(
        &mut self,
        residual: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        norm: &Norm<Self::Vector>,
        out: &mut Self::Buffer,
    );

    /// `residual = (residual + norm(delta)) * factor`. A row is normalized in groups that are as wide as the norm.
    fn norm_add(
        &mut self,
        residual: &mut Self::Buffer,
        delta: &Self::Buffer,
        norm: &Norm<Self::Vector>,
        factor: f32,
    );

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

    /// Sends each token of the batch to the experts with the highest logits.
    fn route(
        &mut self,
        batch: &Batch,
        logits: &Self::Buffer,
        router: &Router<Self::Vector>,
        out: &mut Self::Routes,
    );

    /// Gives a row for each route. `x` has one for each token, or for each route. Each part of `experts` is one of them,
    /// and all have one shape and format.
    fn matmul_routed(
        &mut self,
        x: &Self::Buffer,
        experts: &Self::Matrix,
        routes: &Self::Routes,
        out: &mut Self::Buffer,
    );

    /// Adds up each token's weighted rows. `shared` has a further row for each token, and the logit of its weight.
    fn combine(
        &mut self,
        routed: &Self::Buffer,
        routes: &Self::Routes,
        shared: Option<[&Self::Buffer; 2]>,
        out: &mut Self::Buffer,
    );

    /// `out = activation(gates) * values`, for as many columns as `out` has. Those of `values` start at `first_value`.
    fn gate(
        &mut self,
        activation: Activation,
        gates: &Self::Buffer,
        values: &Self::Buffer,
        first_value: usize,
        out: &mut Self::Buffer,
    );

    /// Gives each token of the batch the cosines, then the sines, of its position times each frequency.
    fn rotations(
        &mut self,
        batch: &Batch,
        rotation: &Rotation<Self::Vector>,
        out: &mut Self::Buffer,
    );

    /// Normalizes and rotates queries in place, and keys on their way to a layer's pages. Stores values too. Element `i` of a
    /// head pairs with element `i + size / 2`. What is stored saturates at the range of `f16`. A memory is used up.
    fn rotate_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Self::Buffer,
        values: Values<&mut Self::Buffer>,
        norms: &HeadNorms<Self::Vector>,
        rotations: &Self::Buffer,
        pages: (&mut Self::KvPool, usize),
    );

    /// Causal attention of the queries in `qkv` over the pages, with scores scaled by `1 / sqrt(size)`.
    fn attend(
        &mut self,
        batch: &Batch,
        qkv: &Self::Buffer,
        pool: &Self::KvPool,
        layer: usize,
        out: &mut Self::Buffer,
    );

    /// Takes each sequence's state in one recurrent layer through the batch.
    fn recur(
        &mut self,
        batch: &Batch,
        weights: &DeltaRule<Self::Vector>,
        states: (&mut Self::States, usize),
        rows: RecurrenceRows<'_, Self::Buffer>,
    );

    /// Draws tokens for `finish` to return. The rows that they are drawn from may be changed.
    fn draw(&mut self, logits: &mut Self::Buffer, draws: &[Draw]);

    /// Waits for the device and returns one row. A failure of any earlier operation surfaces here.
    fn read<'a>(
        &'a mut self,
        buffer: &'a Self::Buffer,
        row: usize,
    ) -> Result<&'a [f32], ComputeError>;

    /// Waits likewise, and returns the tokens drawn since the last call. A row that was not finite gives `None`.
    fn finish(&mut self) -> Result<Vec<Option<u32>>, ComputeError>;
}
