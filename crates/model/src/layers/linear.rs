//! A matrix product, with a bias if the checkpoint has one, and the changes of a step's adapters.

use reflexd_checkpoint::Stacked;
use reflexd_compute::{
    Activation, Backend, MatrixSource, PART_ROWS, Precision, Router, WeightFormat,
};

use super::columns::Columns;
use crate::adapters::LinearSpec;
use crate::error::LoadError;
use crate::quantization::Tolerance;
use crate::spec::MatrixSpec;
use crate::step::{Routes, Rows, Step};
use crate::weight_loader::{Loader, Projection};

pub(crate) struct Linear<B: Backend> {
    weight: B::Matrix,
    bias: Option<B::Vector>,
    /// The input for each column of the weight, if those have been sorted.
    input_order: Option<Columns<B>>,
    outputs: usize,
    /// Its index in the spec, by which an adapter names it.
    number: usize,
}

impl<B: Backend> Linear<B> {
    pub(crate) fn load(
        loader: &mut Loader<B>,
        module: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self, LoadError> {
        let projection = loader.projection(module, inputs, outputs)?;
        Self::fuse(loader, &[projection])
    }

    /// One product for several projections of the same input, with their outputs side by side.
    pub(crate) fn fuse(
        loader: &mut Loader<B>,
        projections: &[Projection],
    ) -> Result<Self, LoadError> {
        let mut projections = projections.to_vec();
        let input_order = match sort_columns(&mut projections)? {
            Some(inputs) => Some(Columns::new(
                loader,
                inputs.into_iter().map(|input| input as usize),
            )?),
            None => None,
        };
        let parts = parts(loader, &projections);
        let number = loader.spec.linears.len();
        loader.spec.linears.push(LinearSpec {
            inputs: projections[0].weight.columns(),
            input_order: None,
            parts: projections.iter().map(|it| it.origin.clone()).collect(),
        });
        Ok(Self {
            number,
            weight: loader.upload(&parts)?,
            bias: load_bias(loader, &projections)?,
            input_order,
            outputs: parts.iter().map(|(_, part)| part.rows()).sum(),
        })
    }

    /// Says that a converter has stored the inputs of `transformers` in this order.
    pub(crate) fn has_inputs_in_order(&self, loader: &mut Loader<B>, inputs: Vec<usize>) {
        loader.spec.linears[self.number].input_order = Some(inputs);
    }

    /// The result is in half precision, so it can go on into another linear layer.
    pub(crate) fn forward(&self, step: &mut Step<B>, x: &Rows<B>) -> Rows<B> {
        self.forward_in(Precision::Half, step, x)
    }

    /// For results whose rounding would be magnified, such as queries, keys and routers' logits.
    pub(crate) fn forward_full(&self, step: &mut Step<B>, x: &Rows<B>) -> Rows<B> {
        self.forward_in(Precision::Full, step, x)
    }

    pub(super) fn forward_in(
        &self,
        precision: Precision,
        step: &mut Step<B>,
        x: &Rows<B>,
    ) -> Rows<B> {
        let sorted = self.sort_inputs(step, x);
        let mut out = step.new_rows(self.outputs, precision);
        self.multiply(step, x, sorted.as_ref(), &mut out);
        out
    }

    /// `activation(gates) * values`, where the gates are the first half of the outputs.
    pub(super) fn forward_gated(
        &self,
        activation: Activation,
        step: &mut Step<B>,
        x: &Rows<B>,
    ) -> Rows<B> {
        let sorted = self.sort_inputs(step, x);
        let mut gate_up = step.new_rows(self.outputs, Precision::Half);
        let mut out = step.new_rows(self.outputs / 2, Precision::Half);
        if step.adapters.change(self.number) {
            self.multiply(step, x, sorted.as_ref(), &mut gate_up);
            step.backend
                .gate(activation, &gate_up, &gate_up, self.outputs / 2, &mut out);
            return out;
        }

        let x = sorted.as_ref().unwrap_or(x);
        let bias = self.bias.as_ref();
        step.backend
            .matmul_gated(x, &self.weight, bias, activation, &mut gate_up, &mut out);
        out
    }

    /// Fills `routes` by the outputs, and returns those in full precision.
    pub(super) fn forward_and_route(
        &self,
        step: &mut Step<B>,
        x: &Rows<B>,
        router: &Router<B::Vector>,
        routes: &mut Routes<B>,
    ) -> Rows<B> {
        let sorted = self.sort_inputs(step, x);
        let mut logits = step.new_rows(self.outputs, Precision::Full);
        if step.adapters.change(self.number) {
            self.multiply(step, x, sorted.as_ref(), &mut logits);
            step.backend.route(step.batch, &logits, router, routes);
            return logits;
        }

        let x = sorted.as_ref().unwrap_or(x);
        let weights = (&self.weight, self.bias.as_ref());
        step.backend
            .matmul_and_route(step.batch, x, weights, router, &mut logits, routes);
        logits
    }

    /// The weight takes `sorted` if there is that. An adapter takes `x` in either case.
    fn multiply(
        &self,
        step: &mut Step<B>,
        x: &Rows<B>,
        sorted: Option<&Rows<B>>,
        out: &mut Rows<B>,
    ) {
        step.backend
            .matmul(sorted.unwrap_or(x), &self.weight, self.bias.as_ref(), out);
        if step.adapters.change(self.number) {
            step.backend.adapt(&step.adapters.rows, self.number, x, out);
        }
    }

    /// Returns `None` if the weight takes `x` as it is.
    fn sort_inputs(&self, step: &mut Step<B>, x: &Rows<B>) -> Option<Rows<B>> {
        Some(self.input_order.as_ref()?.forward(step, x))
    }
}

/// If only some of the projections have a bias, the others get zeros.
fn load_bias<B: Backend>(
    loader: &mut Loader<B>,
    projections: &[Projection],
) -> Result<Option<B::Vector>, LoadError> {
    if projections.iter().all(|it| it.bias.is_none()) {
        return Ok(None);
    }
    let mut values = Vec::new();
    for projection in projections {
        match &projection.bias {
            Some(bias) => values.extend(bias.values()?),
            None => values.extend(vec![0.0; projection.weight.shape[0]]),
        }
    }
    Ok(Some(loader.backend.load_vector(&values)?))
}

/// With act-order the weights stay packed only if their columns are sorted by group, and one
/// product can do that if all its projections sort them alike. Returns the input for each sorted
/// column, or else leaves the projections as they were.
fn sort_columns(projections: &mut [Projection]) -> Result<Option<Vec<u32>>, LoadError> {
    let mut weights = Vec::new();
    let mut shared = None;
    for projection in &*projections {
        let Some((weight, inputs)) = projection.weight.sorted_by_group()? else {
            return Ok(None);
        };
        if *shared.get_or_insert_with(|| inputs.clone()) != inputs {
            return Ok(None);
        }
        weights.push(weight);
    }
    for (projection, weight) in projections.iter_mut().zip(weights) {
        projection.weight = weight;
    }
    Ok(shared)
}

/// Neighbours that their file has in one format become one part of the matrix.
fn parts<B: Backend>(
    loader: &mut Loader<B>,
    projections: &[Projection],
) -> Vec<(WeightFormat, Stacked)> {
    let kind = |projection: &Projection| (projection.weight.format, projection.tolerance);
    let stack = |run: &[Projection]| Stacked(run.iter().map(|it| it.weight.clone()).collect());
    let runs: Vec<_> = projections.chunk_by(|a, b| kind(a) == kind(b)).collect();
    let mut all_but_last = runs.iter().rev().skip(1);
    if all_but_last.any(|run| !stack(run).rows().is_multiple_of(PART_ROWS)) {
        // A back end cannot start a part in the middle of a panel, and f32 holds every format
        // exactly. Only small projections have such numbers of rows.
        let whole = stack(projections);
        let weights = whole.rows() * whole.columns();
        loader.spec.matrices.push(MatrixSpec {
            in_file: WeightFormat::F32,
            tolerance: Tolerance::Exact,
            weights,
            active_weights: weights,
            is_of_experts: false,
        });
        return vec![(WeightFormat::F32, whole)];
    }

    let mut parts = Vec::new();
    for run in runs {
        for projection in run {
            loader.register(&projection.weight, projection.tolerance);
        }
        let (in_file, tolerance) = kind(&run[0]);
        parts.push((loader.quantization.format(in_file, tolerance), stack(run)));
    }
    parts
}
