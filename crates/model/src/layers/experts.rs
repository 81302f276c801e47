//! A mixture of experts: many small feed-forward layers, of which each token takes a few.

use reflexd_compute::{Activation, Backend, Router};

use super::{FeedForward, Linear, Pass};
use crate::LoadError;
use crate::config::Mixture;
use crate::loader::Loader;
use crate::tensors::Stacked;

const HAS_BUFFERS: &str = "a model with experts has these buffers";

pub(crate) struct Experts<B: Backend> {
    activation: Activation,
    logits: Linear<B>,
    router: Router<B::Vector>,
    gate: B::Matrix,
    up: B::Matrix,
    down: B::Matrix,
    /// An expert that every token takes, and the logit of its weight.
    shared: Option<(FeedForward<B>, Linear<B>)>,
}

impl<B: Backend> Experts<B> {
    /// `gains` has a factor for each expert's output.
    pub(crate) fn load(
        loader: &mut Loader<'_, B>,
        (prefix, router): (&str, &str),
        gains: &[f32],
        activation: Activation,
    ) -> Result<Self, LoadError> {
        let config = &loader.checkpoint.config;
        let (
            Mixture {
                count,
                width,
                normalizes,
                shared_width,
                ..
            },
            hidden,
        ) = (config.mixture(), config.hidden);
        let experts = format!("{prefix}.experts");
        let shared = shared_width.map(|width| {
            let expert = FeedForward::load(
                loader,
                &format!("{prefix}.shared_expert"),
                width,
                activation,
            )?;
            Ok::<_, LoadError>((
                expert,
                loader.linear(prefix, &[("shared_expert_gate", 1)], hidden)?,
            ))
        });
        Ok(Self {
            activation,
            shared: shared.transpose()?,
            logits: loader.linear(prefix, &[(router, count)], hidden)?,
            router: Router {
                normalizes,
                gains: loader.backend.load_vector(gains)?,
            },
            gate: load_all(loader, &experts, "gate_proj", [count, width, hidden])?,
            up: load_all(loader, &experts, "up_proj", [count, width, hidden])?,
            down: load_all(loader, &experts, "down_proj", [count, hidden, width])?,
        })
    }

    pub(crate) fn route(
        &self,
        Pass {
            backend,
            batch,
            routes,
            x,
            ..
        }: &mut Pass<'_, B>,
    ) {
        let (own, routes) = x.mixture.as_mut().zip(routes.as_mut()).expect(HAS_BUFFERS);
        self.logits.apply(backend, &x.normed, &mut own.logits);
        backend.route(batch, &own.logits, &self.router, routes);
    }

    /// Follows the last routes.
    pub(crate) fn apply(
        &self,
        Pass {
            backend, routes, x, ..
        }: &mut Pass<'_, B>,
    ) {
        let (own, routes) = x.mixture.as_mut().zip(routes.as_ref()).expect(HAS_BUFFERS);
        backend.matmul_routed(&x.normed, &self.gate, routes, &mut own.gating.gates);
        backend.matmul_routed(&x.normed, &self.up, routes, &mut own.up);
        backend.gate(
            self.activation,
            &own.gating.gates,
            &own.up,
            0,
            &mut own.gating.gated,
        );
        backend.matmul_routed(&own.gating.gated, &self.down, routes, &mut own.routed);
        if let Some((expert, logit)) = &self.shared {
            expert.apply_to(backend, &x.normed, &mut x.feed_forward, &mut own.dense);
            logit.apply(backend, &x.normed, &mut own.dense_logit);
        }
        backend.combine(
            &own.routed,
            routes,
            self.shared.as_ref().map(|_| [&own.dense, &own.dense_logit]),
            &mut x.delta,
        );
    }
}

/// One projection of all experts. Checkpoints have a tensor for each expert, or one for all, which may hold both the
/// gates and the `up` rows.
fn load_all<B: Backend>(
    loader: &mut Loader<'_, B>,
    prefix: &str,
    projection: &str,
    [count, rows, columns]: [usize; 3],
) -> Result<B::Matrix, LoadError> {
    let tensors = &loader.checkpoint.tensors;
    let (whole, fused) = (
        format!("{prefix}.{projection}"),
        format!("{prefix}.gate_up_proj"),
    );
    let expert = |index: usize| {
        if tensors.contains(&whole) {
            Ok(tensors.get(&whole, &[count, rows, columns])?.matrix(index))
        } else if tensors.contains(&fused) && projection != "down_proj" {
            let first = if projection == "up_proj" { rows } else { 0 };
            Ok(tensors
                .get(&fused, &[count, 2 * rows, columns])?
                .matrix(index)
                .rows(first..first + rows))
        } else {
            tensors.get(
                &format!("{prefix}.{index}.{projection}.weight"),
                &[rows, columns],
            )
        }
    };
    let experts = (0..count).map(expert).collect::<Result<Vec<_>, _>>()?;
    let format = loader.quantization.format(&whole, experts[0].format);
    loader.load_parts(
        experts
            .into_iter()
            .map(|expert| (format, Stacked(vec![expert])))
            .collect(),
    )
}
