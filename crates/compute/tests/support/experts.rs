//! A mixture of experts, as a function from matrices to a matrix.

use reflexd_compute::Precision::{Full, Half};
use reflexd_compute::{Backend, Batch, MatrixSource, PAGE_TOKENS, Part, Router};

use super::matrix::Matrix;

/// Sends each token through `top_k` experts twice over, so the experts must be square. If `top_k`
/// is odd, the token's own row also stands in for a shared expert.
pub(crate) fn run_experts<B: Backend>(
    backend: &mut B,
    x: &Matrix,
    logits: &Matrix,
    experts: &[Part<'_>],
    top_k: usize,
) -> Matrix {
    let tokens = x.rows();
    let width = x.columns();
    let mut batch = Batch::default();
    batch.push(0..tokens, 0..tokens.div_ceil(PAGE_TOKENS) as u32);

    let expert_scales: Vec<f32> = (0..experts.len())
        .map(|expert| 1.0 + (expert % 3) as f32)
        .collect();
    let router = Router {
        renormalize: top_k > 2,
        expert_scales: backend.load_vector(&expert_scales).unwrap(),
    };
    let matrix = backend.load_parts(experts).unwrap();
    let mut routes = backend.routes(tokens, experts.len(), top_k).unwrap();

    let input = x.upload(backend, Half);
    let logits = logits.upload(backend, Full);
    // A GPU pads a step's tokens before it routes them.
    let max_routes = tokens.next_multiple_of(8) * top_k;
    let mut once = backend.buffer(max_routes, width, Half).unwrap();
    let mut twice = backend.buffer(max_routes, width, Half).unwrap();
    let mut out = backend.buffer(tokens, width, Half).unwrap();

    backend.route(&batch, &logits, &router, &mut routes);
    backend.matmul_routed(&input, &matrix, &routes, &mut once);
    backend.matmul_routed(&once, &matrix, &routes, &mut twice);
    let shared = (top_k % 2 == 1).then_some([&input, &logits]);
    backend.combine(&twice, &routes, shared, &mut out);
    Matrix::download(backend, &out, tokens)
}
