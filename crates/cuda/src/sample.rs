//! Draws tokens on the device, so that logits need not cross the bus.

use bytemuck::{Pod, Zeroable};
use reflexd_compute::{Draw, Precision};

use crate::buffer::{Buffer, CHUNK};
use crate::driver::DeviceMemory;
use crate::queue::{Argument, Queue, arguments, padded_rows};

/// What the kernel draws from a row that is not finite.
pub(crate) const NO_TOKEN: u32 = u32::MAX;

/// `Draw` in `kernels/sample.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    row: i32,
    adjustment_table: i32,
    adjustments: i32,
    allowed_table: i32,
    temperature: f32,
    top_k: i32,
    top_p: f32,
    min_p: f32,
    chance: f32,
}

/// A token and its weight.
const CANDIDATE_BYTES: usize = 8;

/// The tokens that each thread takes.
fn list_length(queue: &Queue, vocabulary: usize) -> usize {
    vocabulary
        .div_ceil(queue.module.threads("sample"))
        .next_multiple_of(CHUNK)
}

/// What one draw needs.
pub(crate) fn scratch_bytes(queue: &Queue, vocabulary: usize) -> usize {
    queue.module.threads("sample") * list_length(queue, vocabulary) * CANDIDATE_BYTES
}

/// The tokens become results of the step.
pub(crate) fn draw(queue: &mut Queue, scratch: &DeviceMemory, logits: &Buffer, draws: &[Draw]) {
    assert_eq!(logits.precision, Precision::Full);
    let vocabulary = logits.width;
    let list_length = list_length(queue, vocabulary);
    for draws in draws.chunks(scratch.bytes / scratch_bytes(queue, vocabulary)) {
        let record = |draw: &Draw| {
            assert!(
                draw.row < logits.rows
                    && draw
                        .adjustments
                        .iter()
                        .all(|change| (change.token as usize) < vocabulary)
            );
            Record {
                row: draw.row as i32,
                adjustment_table: queue.staging.table(&draw.adjustments),
                adjustments: draw.adjustments.len() as i32,
                allowed_table: draw.allowed.as_ref().map_or(-1, |bits| {
                    queue.staging.table(&bits[..vocabulary.div_ceil(32)])
                }),
                temperature: draw.temperature,
                top_k: if draw.top_k < vocabulary {
                    draw.top_k as i32
                } else {
                    0
                },
                top_p: draw.top_p,
                min_p: draw.min_p,
                chance: draw.chance as f32,
            }
        };
        let (records, count): (Vec<Record>, _) =
            (draws.iter().map(record).collect(), padded_rows(draws.len()));
        let records = queue.staging.records(
            &records,
            count,
            Record {
                row: -1,
                ..Record::zeroed()
            },
        );
        let tokens = queue.staging.results(draws.len(), count);
        let arguments = arguments![
            logits.view(),
            vocabulary,
            records,
            Argument::Tables,
            scratch.address,
            list_length,
            tokens
        ];
        queue.launch("sample", [count, 1], arguments);
    }
}
