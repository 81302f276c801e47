//! Recurrent states on the device, in the layout of `kernels/recurrence.cu`.

use bytemuck::{Pod, Zeroable};
use reflexd_compute::{
    Batch, ComputeError, DeltaNetBuffers, DeltaNetShape, DeltaNetWeights, Sequence,
};

use crate::buffer::{Buffer, CHUNK};
use crate::copier::Stripe;
use crate::driver::Address;
use crate::padding::padded_rows;
use crate::queue::{Argument, Queue, arguments};

// These two mirror the constants in `kernels/recurrence.cu`.
const MAX_KEYS: usize = 128;
const COLUMN_LANES: usize = MAX_KEYS / (2 * CHUNK);

/// A sequence's rows, and the slots that its state comes from and goes to. This mirrors `Run` in
/// `kernels/recurrence.cu`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Run {
    first_row: i32,
    rows: i32,
    from: i32,
    to: i32,
}

/// A step's sequences on the device.
#[derive(Clone, Copy)]
pub(crate) struct StagedRuns {
    /// The run that each row belongs to.
    of_rows: Argument,
    /// Each run once, padded to `count`.
    all: Argument,
    count: usize,
}

impl StagedRuns {
    pub(crate) fn new(queue: &mut Queue, batch: &Batch) -> Self {
        let run = |Sequence { rows, state, .. }: &Sequence| Run {
            first_row: rows.start as i32,
            rows: rows.len() as i32,
            from: state.from.map_or(-1, u32::cast_signed),
            to: state.to.cast_signed(),
        };
        let of_rows: Vec<Run> = (0..batch.rows())
            .map(|row| run(batch.sequence_of(row)))
            .collect();
        let all: Vec<Run> = batch.sequences().iter().map(run).collect();
        let count = padded_rows(all.len());
        Self {
            of_rows: queue
                .staging
                .records(&of_rows, padded_rows(of_rows.len()), Run::default()),
            all: queue.staging.records(&all, count, Run::default()),
            count,
        }
    }
}

/// The recurrent states. Each layer's slots lie together.
pub struct States {
    shape: DeltaNetShape,
    layers: usize,
    pub(crate) slots: usize,
    address: Address,
}

fn history_floats(shape: DeltaNetShape) -> usize {
    ((shape.conv_kernel - 1) * shape.channels()).next_multiple_of(MAX_KEYS)
}

pub(crate) fn state_bytes(shape: DeltaNetShape) -> usize {
    (history_floats(shape) + shape.value_width() * MAX_KEYS) * size_of::<f32>()
}

impl States {
    /// `allocate` reserves a number of bytes, and returns their address.
    pub(crate) fn new(
        shape: DeltaNetShape,
        layers: usize,
        slots: usize,
        allocate: impl FnOnce(usize) -> Result<Address, ComputeError>,
    ) -> Result<Self, ComputeError> {
        if shape.key_size > MAX_KEYS {
            return Err(ComputeError::Device(format!(
                "the GPU kernels take recurrent keys of up to {MAX_KEYS} numbers, \
                 not of {}; use --device cpu",
                shape.key_size
            )));
        }
        Ok(Self {
            shape,
            layers,
            slots,
            address: allocate(layers * slots * state_bytes(shape))?,
        })
    }

    fn stripe(&self, layer: usize) -> Stripe {
        let slot_bytes = state_bytes(self.shape);
        Stripe {
            address: self.address + (layer * self.slots * slot_bytes) as Address,
            slot_bytes,
        }
    }

    pub(crate) fn stripes(&self) -> Vec<Stripe> {
        (0..self.layers).map(|layer| self.stripe(layer)).collect()
    }

    pub(crate) fn gated_delta_net(
        &self,
        queue: &mut Queue,
        runs: StagedRuns,
        weights: &DeltaNetWeights<Buffer>,
        layer: usize,
        buffers: DeltaNetBuffers<'_, Buffer>,
    ) {
        let DeltaNetBuffers {
            projected,
            strengths,
            convolved,
            out,
        } = buffers;
        let shape = self.shape;
        let DeltaNetShape {
            key_heads,
            value_heads,
            key_size,
            value_size,
            conv_kernel,
            interleaves_heads,
        } = shape;
        let rows = projected.rows;
        let channels = shape.channels();
        let slot_floats = state_bytes(shape) / size_of::<f32>();
        let history = self.stripe(layer).address;
        let columns = history + (history_floats(shape) * size_of::<f32>()) as Address;
        let projected = projected.view();
        let x = convolved.reshape(rows, channels);

        let arguments = arguments![
            projected,
            runs.of_rows,
            history,
            slot_floats,
            weights.convolution.address,
            conv_kernel,
            key_heads,
            key_size,
            channels,
            x
        ];
        let row_blocks = 2 * key_heads + shape.value_width().div_ceil(MAX_KEYS);
        queue.launch("convolve", [row_blocks, rows], arguments);

        let arguments = arguments![
            projected,
            runs.all,
            history,
            slot_floats,
            conv_kernel,
            channels
        ];
        queue.launch_rows("remember_inputs", channels, runs.count, arguments);

        let arguments = arguments![
            x,
            strengths.view(),
            runs.all,
            columns,
            slot_floats,
            weights.rates.address,
            weights.biases.address,
            key_heads,
            key_size,
            value_heads,
            value_size,
            usize::from(interleaves_heads)
        ];
        let threads = shape.value_width() * COLUMN_LANES;
        queue.launch_rows("delta_rule", threads, runs.count, arguments);

        let arguments = arguments![
            x,
            2 * shape.key_width(),
            projected,
            channels,
            weights.norm.gain.address,
            weights.norm.epsilon,
            value_size,
            out.reshape(rows, shape.value_width())
        ];
        queue.launch("gated_norm", [value_heads, rows], arguments);
    }
}
