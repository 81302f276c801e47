//! What the layers of one forward pass work with, and the values that they hand to each other.

use std::collections::BTreeMap;

use reflexd_compute::{Activation, Backend, Batch, ComputeError, Precision};

use crate::adapters::StepAdapters;
use crate::kv_cache::KvCache;
use crate::pool::{Lease, Pool};
use crate::tables::Tables;

/// A back end may pad a step to a multiple of this many tokens, and each of those has its routes.
const TOKEN_PADDING: usize = 8;

const ALLOCATED: &str = "the dry run has found every buffer, and cannot fail to make one itself";

/// Activations, with a row for each token of the step or for each of its routes.
pub(crate) type Rows<B> = Lease<RowsShape, <B as Backend>::Buffer>;

/// The experts that each token of the step goes to.
pub(crate) type Routes<B> = Lease<RoutesShape, <B as Backend>::Routes>;

/// What a forward pass ends with, for each token.
pub(crate) struct Hidden<B: Backend> {
    /// The logits are computed from these.
    pub(crate) rows: Rows<B>,
    /// A later stage goes on from these.
    pub(crate) residual: Rows<B>,
}

/// What a recurrent layer made its state from.
pub(crate) struct RecurrentInputs<B: Backend> {
    pub(crate) projected: Rows<B>,
    pub(crate) strengths: Rows<B>,
}

/// All that a step has made its recurrent states from.
pub(crate) struct KeptInputs<B: Backend> {
    /// Each recurrent layer in turn has an entry.
    pub(crate) recurrent: Vec<RecurrentInputs<B>>,
    /// The inputs of convolutions, by their index in the spec.
    pub(crate) convolved: BTreeMap<usize, Rows<B>>,
}

impl<B: Backend> Default for KeptInputs<B> {
    fn default() -> Self {
        Self {
            recurrent: Vec::new(),
            convolved: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RowsShape {
    pub(crate) rows_per_token: usize,
    pub(crate) width: usize,
    pub(crate) precision: Precision,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RoutesShape {
    pub(crate) experts: usize,
    pub(crate) experts_per_token: usize,
}

/// The buffers that one forward pass needs.
#[derive(Default)]
pub(crate) struct WorkspaceShapes {
    rows: Vec<RowsShape>,
    routes: Vec<RoutesShape>,
    pub(crate) residual_width: usize,
}

/// Those buffers on a back end, allocated once for the largest step.
pub(crate) struct Workspace<B: Backend> {
    max_tokens: usize,
    rows: Pool<RowsShape, B::Buffer>,
    routes: Pool<RoutesShape, B::Routes>,
    /// The numbers from zero up, with which a gather copies all rows.
    row_numbers: Vec<u32>,
}

pub(crate) struct Step<'a, B: Backend> {
    pub(crate) backend: &'a mut B,
    pub(crate) batch: &'a Batch,
    pub(crate) tokens: &'a [u32],
    pub(crate) adapters: StepAdapters<'a, B::Adapter>,
    /// False in a step that only fills the cache. Its final hidden states are not read.
    pub(crate) needs_logits: bool,
    /// In a later stage, this has the residual that the stage before has left.
    pub(crate) inbox: Option<&'a Rows<B>>,
    pub(crate) tables: &'a Tables<B>,
    pub(crate) cache: &'a mut KvCache<B>,
    pub(crate) workspace: &'a Workspace<B>,
    /// This is present if the states may be rewound.
    pub(crate) kept: Option<KeptInputs<B>>,
}

impl RowsShape {
    fn allocate<B: Backend>(
        self,
        backend: &mut B,
        tokens: usize,
    ) -> Result<B::Buffer, ComputeError> {
        let rows = self.rows_per_token * tokens.next_multiple_of(TOKEN_PADDING);
        backend.buffer(rows, self.width, self.precision)
    }
}

impl RoutesShape {
    fn allocate<B: Backend>(
        self,
        backend: &mut B,
        tokens: usize,
    ) -> Result<B::Routes, ComputeError> {
        backend.routes(tokens, self.experts, self.experts_per_token)
    }
}

impl WorkspaceShapes {
    /// What one token takes on a back end that uses half precision where it may.
    pub(crate) fn bytes_per_token(&self) -> usize {
        let bytes = |shape: &RowsShape| {
            let number_bytes = match shape.precision {
                Precision::Full => 4,
                Precision::Half => 2,
            };
            shape.rows_per_token * shape.width * number_bytes
        };
        self.rows.iter().map(bytes).sum()
    }
}

impl<B: Backend> Workspace<B> {
    pub(crate) fn new(
        backend: &mut B,
        shapes: &WorkspaceShapes,
        max_tokens: usize,
    ) -> Result<Self, ComputeError> {
        Ok(Self {
            max_tokens,
            routes: Pool::new(&shapes.routes, |shape| shape.allocate(backend, max_tokens))?,
            rows: Pool::new(&shapes.rows, |shape| shape.allocate(backend, max_tokens))?,
            row_numbers: (0..max_tokens as u32).collect(),
        })
    }

    pub(crate) fn shapes(&self, residual_width: usize) -> WorkspaceShapes {
        WorkspaceShapes {
            residual_width,
            rows: self.rows.shapes(),
            routes: self.routes.shapes(),
        }
    }
}

/// A buffer outside any workspace, for the residual that a stage receives.
pub(crate) fn inbox<B: Backend>(
    backend: &mut B,
    width: usize,
    max_tokens: usize,
) -> Result<Rows<B>, ComputeError> {
    let shape = RowsShape {
        rows_per_token: 1,
        width,
        precision: Precision::Full,
    };
    let pool = Pool::new(&[shape], |shape| shape.allocate(backend, max_tokens))?;
    Ok(pool.take(shape, || unreachable!("the pool has just been filled")))
}

impl<B: Backend> Step<'_, B> {
    /// A buffer with a row for each token, for an operation to fill.
    pub(crate) fn new_rows(&mut self, width: usize, precision: Precision) -> Rows<B> {
        self.new_rows_of(RowsShape {
            rows_per_token: 1,
            width,
            precision,
        })
    }

    pub(crate) fn new_rows_of(&mut self, shape: RowsShape) -> Rows<B> {
        let tokens = self.workspace.max_tokens;
        let make = || shape.allocate(self.backend, tokens).expect(ALLOCATED);
        self.workspace.rows.take(shape, make)
    }

    pub(crate) fn new_routes(&mut self, shape: RoutesShape) -> Routes<B> {
        let tokens = self.workspace.max_tokens;
        let make = || shape.allocate(self.backend, tokens).expect(ALLOCATED);
        self.workspace.routes.take(shape, make)
    }

    /// The residual that the stage before has left, or `None` in the first stage.
    pub(crate) fn receive(&mut self) -> Option<Rows<B>> {
        let inbox = self.inbox?;
        let mut out = self.new_rows_of(inbox.shape);
        let rows = &self.workspace.row_numbers[..self.batch.rows()];
        self.backend.gather(inbox, rows, &mut out);
        Some(out)
    }

    /// A copy in half precision, which is the only one that a linear layer takes.
    pub(crate) fn half_copy(&mut self, x: &Rows<B>) -> Rows<B> {
        let workspace = self.workspace;
        self.gather(x, &workspace.row_numbers[..self.batch.rows()])
    }

    /// Gives each token of the step one of `rows`, in half precision.
    pub(crate) fn gather(&mut self, x: &Rows<B>, rows: &[u32]) -> Rows<B> {
        let mut out = self.new_rows(x.shape.width, Precision::Half);
        self.backend.gather(x, rows, &mut out);
        out
    }

    /// Puts two rows side by side, in the precision of the first.
    pub(crate) fn concat(&mut self, left: &Rows<B>, right: &Rows<B>) -> Rows<B> {
        let mut out = self.new_rows(left.shape.width + right.shape.width, left.shape.precision);
        self.backend.concat_rows(left, right, &mut out);
        out
    }

    pub(crate) fn add(&mut self, x: &mut Rows<B>, delta: &Rows<B>) {
        self.backend.add(x, delta);
    }

    /// SiLU of a row's first `width` columns, in half precision.
    pub(crate) fn silu(&mut self, x: &Rows<B>, width: usize) -> Rows<B> {
        let mut out = self.new_rows(width, Precision::Half);
        self.backend.gate(Activation::Sigmoid, x, x, 0, &mut out);
        out
    }

    /// `activation(gates) * values`, with the columns of `values` from `first_value` on.
    pub(crate) fn gate(
        &mut self,
        activation: Activation,
        gates: &Rows<B>,
        values: &Rows<B>,
        first_value: usize,
    ) -> Rows<B> {
        let mut out = self.new_rows_of(gates.shape);
        self.backend
            .gate(activation, gates, values, first_value, &mut out);
        out
    }
}
