//! A mixture of experts: many small feed-forward layers, of which each token takes a few.

use reflexd_checkpoint::{Fields, Stacked, Tensor};
use reflexd_compute::{Activation, Backend, Precision};

use super::linear::Linear;
use super::mlp::Mlp;
use crate::error::LoadError;
use crate::quantization::Tolerance;
use crate::spec::MatrixSpec;
use crate::step::{Routes, RoutesShape, Rows, RowsShape, Step};
use crate::weight_loader::Loader;

#[derive(Clone, Copy)]
pub(crate) struct MoeConfig {
    pub(crate) shape: RoutesShape,
    pub(crate) width: usize,
    /// Whether the weights of a token's experts are scaled to add up to one.
    pub(crate) norm_topk_prob: bool,
    /// The width of an expert that every token takes.
    pub(crate) shared_width: Option<usize>,
}

impl MoeConfig {
    /// Families differ in what they call the number of experts, and the number that a token takes.
    pub(crate) fn read(
        fields: &Fields,
        experts_field: &str,
        per_token_field: &str,
    ) -> Result<Self, String> {
        let experts = fields.count(experts_field)?;
        let width = fields.width("moe_intermediate_size")?;
        let experts_per_token = fields.get(per_token_field)?;
        if !(1..=experts).contains(&experts_per_token) {
            return Err(format!(
                "a token cannot take {experts_per_token} of {experts} experts"
            ));
        }
        Ok(Self {
            shape: RoutesShape {
                experts,
                experts_per_token,
            },
            width,
            norm_topk_prob: true,
            shared_width: None,
        })
    }
}

/// The usual block of experts, in the place of an MLP.
pub(crate) struct SparseMoe<B: Backend> {
    gate: Router<B>,
    experts: Experts<B>,
    shared: Option<SharedExpert<B>>,
}

struct SharedExpert<B: Backend> {
    mlp: Mlp<B>,
    /// Gives the logit of its weight.
    gate: Linear<B>,
}

impl<B: Backend> SparseMoe<B> {
    pub(crate) fn load(mut loader: Loader<B>, config: MoeConfig) -> Result<Self, LoadError> {
        let mut shared = None;
        if let Some(width) = config.shared_width {
            let gate = loader.projection("shared_expert_gate", loader.config.hidden_size, 1)?;
            shared = Some(SharedExpert {
                mlp: Mlp::load(loader.at("shared_expert"), width, Activation::Silu)?,
                gate: Linear::fuse(&mut loader, &[gate.exact()])?,
            });
        }
        let expert_scales = vec![1.0; config.shape.experts];
        Ok(Self {
            gate: Router::load(&mut loader, "gate", config, &expert_scales)?,
            experts: Experts::load(loader.at("experts"), config, Activation::Silu)?,
            shared,
        })
    }

    pub(crate) fn forward(&self, step: &mut Step<B>, x: &Rows<B>) -> Rows<B> {
        let routes = self.gate.forward(step, x);
        let Some(shared) = &self.shared else {
            return self.experts.forward(step, x, &routes, None);
        };
        let output = shared.mlp.forward_in(Precision::Full, step, x);
        let logit = shared.gate.forward_full(step, x);
        self.experts
            .forward(step, x, &routes, Some([&output, &logit]))
    }
}

/// Chooses each token's experts, and their weights.
pub(crate) struct Router<B: Backend> {
    proj: Linear<B>,
    weighting: reflexd_compute::Router<B::Vector>,
    shape: RoutesShape,
}

impl<B: Backend> Router<B> {
    /// `expert_scales` has a factor for each expert's output.
    pub(crate) fn load(
        loader: &mut Loader<B>,
        module: &str,
        config: MoeConfig,
        expert_scales: &[f32],
    ) -> Result<Self, LoadError> {
        let proj = loader.projection(module, loader.config.hidden_size, config.shape.experts)?;
        Ok(Self {
            proj: Linear::fuse(loader, &[proj.exact()])?,
            weighting: reflexd_compute::Router {
                renormalize: config.norm_topk_prob,
                expert_scales: loader.backend.load_vector(expert_scales)?,
            },
            shape: config.shape,
        })
    }

    pub(crate) fn forward(&self, step: &mut Step<B>, x: &Rows<B>) -> Routes<B> {
        let logits = self.proj.forward_full(step, x);
        let mut routes = step.new_routes(self.shape);
        step.backend
            .route(step.batch, &logits, &self.weighting, &mut routes);
        routes
    }
}

/// Each matrix has one part for each expert.
pub(crate) struct Experts<B: Backend> {
    gate_proj: B::Matrix,
    up_proj: B::Matrix,
    down_proj: B::Matrix,
    activation: Activation,
    width: usize,
}

impl<B: Backend> Experts<B> {
    pub(crate) fn load(
        mut loader: Loader<B>,
        config: MoeConfig,
        activation: Activation,
    ) -> Result<Self, LoadError> {
        let hidden = loader.config.hidden_size;
        let width = config.width;
        Ok(Self {
            gate_proj: load_stack(&mut loader, "gate_proj", config.shape, [width, hidden])?,
            up_proj: load_stack(&mut loader, "up_proj", config.shape, [width, hidden])?,
            down_proj: load_stack(&mut loader, "down_proj", config.shape, [hidden, width])?,
            activation,
            width,
        })
    }

    /// The weighted sum of each token's experts. `shared` has the output of a further expert, and
    /// the logit of its weight.
    pub(crate) fn forward(
        &self,
        step: &mut Step<B>,
        x: &Rows<B>,
        routes: &Routes<B>,
        shared: Option<[&B::Buffer; 2]>,
    ) -> Rows<B> {
        let hidden = x.shape.width;
        let gate = routed_product(step, x, &self.gate_proj, routes, self.width);
        let up = routed_product(step, x, &self.up_proj, routes, self.width);
        let gated = step.gate(self.activation, &gate, &up, 0);
        let routed = routed_product(step, &gated, &self.down_proj, routes, hidden);
        let mut out = step.new_rows(hidden, Precision::Half);
        step.backend.combine(&routed, routes, shared, &mut out);
        out
    }
}

fn routed_product<B: Backend>(
    step: &mut Step<B>,
    x: &Rows<B>,
    experts: &B::Matrix,
    routes: &Routes<B>,
    outputs: usize,
) -> Rows<B> {
    let mut out = step.new_rows_of(RowsShape {
        rows_per_token: routes.shape.experts_per_token,
        width: outputs,
        precision: Precision::Half,
    });
    step.backend.matmul_routed(x, experts, routes, &mut out);
    out
}

/// One projection of all experts.
fn load_stack<B: Backend>(
    loader: &mut Loader<B>,
    projection: &str,
    routes: RoutesShape,
    shape: [usize; 2],
) -> Result<B::Matrix, LoadError> {
    let tensors = expert_tensors(loader, projection, routes.experts, shape)?;
    let in_file = tensors[0].format;
    let size = tensors[0].size();
    loader.spec.matrices.push(MatrixSpec {
        in_file,
        tolerance: Tolerance::FourBits,
        weights: size * routes.experts,
        active_weights: size * routes.experts_per_token,
    });
    let format = loader.quantization.format(in_file, Tolerance::FourBits);
    let parts: Vec<_> = tensors
        .into_iter()
        .map(|tensor| (format, Stacked(vec![tensor])))
        .collect();
    loader.upload(&parts)
}

/// A checkpoint has a tensor for each expert, or one for all, which may hold both the gate's rows
/// and those of `up_proj`.
fn expert_tensors<B: Backend>(
    loader: &Loader<B>,
    projection: &str,
    experts: usize,
    [rows, columns]: [usize; 2],
) -> Result<Vec<Tensor>, LoadError> {
    if loader.contains(projection) {
        let all = loader.tensor(projection, &[experts, rows, columns])?;
        return Ok((0..experts).map(|expert| all.matrix(expert)).collect());
    }
    if loader.contains("gate_up_proj") && projection != "down_proj" {
        let all = loader.tensor("gate_up_proj", &[experts, 2 * rows, columns])?;
        let first = if projection == "up_proj" { rows } else { 0 };
        let half = |expert| all.matrix(expert).rows(first..first + rows);
        return Ok((0..experts).map(half).collect());
    }
    let own = |expert| loader.tensor(&format!("{expert}.{projection}.weight"), &[rows, columns]);
    (0..experts).map(own).collect()
}
