//! The buffers of one step, allocated once. Layers of one shape share theirs.

use reflexd_compute::Precision::{self, Full, Half};
use reflexd_compute::{Heads, Values};

use crate::Config;
use crate::config::{Architecture, Mixture};

pub(crate) struct Activations<Buffer> {
    pub(crate) residual: Buffer,
    pub(crate) normed: Buffer,
    /// The last layer's output, which has yet to be added to the residual.
    pub(crate) delta: Buffer,
    /// One for each of the model's ways to rotate.
    pub(crate) rotations: Vec<Buffer>,
    pub(crate) attention: ByShape<(Heads, Values<()>), Attending<Buffer>>,
    pub(crate) feed_forward: ByShape<usize, Gating<Buffer>>,
    pub(crate) layer_inputs: Option<LayerInputs<Buffer>>,
    pub(crate) recurrence: Option<Recurring<Buffer>>,
    pub(crate) mixture: Option<Mixing<Buffer>>,
}

pub(crate) struct Recurring<Buffer> {
    pub(crate) projected: Buffer,
    pub(crate) strengths: Buffer,
    pub(crate) convolved: Buffer,
    pub(crate) out: Buffer,
}

pub(crate) struct Attending<Buffer> {
    pub(crate) qkv: Buffer,
    pub(crate) mixed: Buffer,
    pub(crate) memory: Option<Buffer>,
    pub(crate) gating: Option<Gating<Buffer>>,
}

pub(crate) struct Gating<Buffer> {
    pub(crate) gates: Buffer,
    pub(crate) gated: Buffer,
}

/// Gemma's per-layer embeddings. The first two have those of all layers side by side.
pub(crate) struct LayerInputs<Buffer> {
    pub(crate) projected: Buffer,
    pub(crate) combined: Buffer,
    pub(crate) gating: Gating<Buffer>,
}

pub(crate) struct Mixing<Buffer> {
    pub(crate) logits: Buffer,
    /// These three have a row for each route.
    pub(crate) gating: Gating<Buffer>,
    pub(crate) up: Buffer,
    pub(crate) routed: Buffer,
    /// The output of what every token takes.
    pub(crate) dense: Buffer,
    pub(crate) dense_logit: Buffer,
}

pub(crate) struct ByShape<Shape, T>(Vec<(Shape, T)>);

impl<Shape: Copy + PartialEq, T> ByShape<Shape, T> {
    fn new<E>(
        shapes: impl Iterator<Item = Shape>,
        mut make: impl FnMut(Shape) -> Result<T, E>,
    ) -> Result<Self, E> {
        let mut made: Vec<(Shape, T)> = Vec::new();
        for shape in shapes {
            if made.iter().all(|(known, _)| *known != shape) {
                made.push((shape, make(shape)?));
            }
        }
        Ok(Self(made))
    }

    pub(crate) fn of(&mut self, shape: Shape) -> &mut T {
        &mut self
            .0
            .iter_mut()
            .find(|(known, _)| *known == shape)
            .expect("every layer's shape has buffers")
            .1
    }
}

impl<Buffer> Activations<Buffer> {
    /// `make_rows` makes a buffer with so many rows for each token, of a width.
    pub(crate) fn new<E>(
        config: &Config,
        mut make_rows: impl FnMut(usize, usize, Precision) -> Result<Buffer, E>,
    ) -> Result<Self, E> {
        let mixing = |Mixture {
                          count,
                          chosen,
                          width,
                          ..
                      }| {
            Ok(Mixing {
                logits: make_rows(1, count, Full)?,
                gating: Gating {
                    gates: make_rows(chosen, width, Half)?,
                    gated: make_rows(chosen, width, Half)?,
                },
                up: make_rows(chosen, width, Half)?,
                routed: make_rows(chosen, config.hidden, Half)?,
                dense: make_rows(1, config.hidden, Full)?,
                dense_logit: make_rows(1, 1, Full)?,
            })
        };
        let mixture = config.experts.map(mixing).transpose()?;
        let mut make = |width, precision| make_rows(1, width, precision);
        let gating = |make: &mut dyn FnMut(usize, Precision) -> Result<Buffer, E>, gates, gated| {
            Ok(Gating {
                gates: make(gates, Half)?,
                gated: make(gated, Half)?,
            })
        };
        let shared_expert = config.experts.and_then(|mixture| mixture.shared_width);
        let widths = config
            .layers
            .iter()
            .filter_map(|layer| layer.intermediate)
            .chain(shared_expert);
        let recurrence = config.recurrence.map(|shape| {
            Ok(Recurring {
                projected: make(shape.channels() + shape.value_width(), Full)?,
                strengths: make(2 * shape.value_heads, Full)?,
                convolved: make(shape.channels(), Full)?,
                out: make(shape.value_width(), Half)?,
            })
        });
        // The residual adds up every layer's output, and scores magnify any error in queries and keys.
        Ok(Self {
            mixture,
            recurrence: recurrence.transpose()?,
            residual: make(config.hidden, Full)?,
            normed: make(config.hidden, Half)?,
            delta: make(config.hidden, Half)?,
            rotations: config
                .rotations
                .iter()
                .map(|rotation| make(2 * rotation.frequencies.len(), Full))
                .collect::<Result<_, _>>()?,
            attention: ByShape::new(
                config
                    .attention_layers()
                    .map(|(_, own)| (own.heads, own.values)),
                |(heads, values)| {
                    let (has_gate, width) = (
                        config.architecture.has_gated_attention(),
                        heads.query_width(),
                    );
                    Ok(Attending {
                        qkv: make(values.row_width(heads), Full)?,
                        mixed: make(width, Half)?,
                        memory: (values == Values::Remembered(()))
                            .then(|| make(heads.kv_width(), Half))
                            .transpose()?,
                        gating: has_gate
                            .then(|| gating(&mut make, width, width))
                            .transpose()?,
                    })
                },
            )?,
            feed_forward: ByShape::new(widths, |width| gating(&mut make, 2 * width, width))?,
            layer_inputs: match config.architecture {
                Architecture::Gemma4 {
                    layer_input: Some(layer_input),
                    ..
                } => Some(LayerInputs {
                    projected: make(config.layers.len() * layer_input, Half)?,
                    combined: make(config.layers.len() * layer_input, Half)?,
                    gating: gating(&mut make, layer_input, layer_input)?,
                }),
                _ => None,
            },
        })
    }
}

impl Activations<()> {
    /// For one token, on a back end that uses half precision where it may.
    pub(crate) fn row_bytes(config: &Config) -> usize {
        let mut bytes = 0;
        let count = |rows: usize, width: usize, precision| {
            bytes += rows * width * if precision == Full { 4 } else { 2 };
            Ok::<_, std::convert::Infallible>(())
        };
        let Ok(_) = Self::new(config, count);
        bytes
    }
}
