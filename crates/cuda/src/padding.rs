//! The few sizes that small steps are padded to, so that one CUDA graph serves many steps.

/// Larger steps need no graph. They keep the device busy for longer than it takes to launch their
/// kernels one by one.
pub(crate) const MAX_GRAPH_ROWS: usize = 256;

pub(crate) fn padded_rows(rows: usize) -> usize {
    match rows {
        ..=8 => rows.next_power_of_two(),
        9..=MAX_GRAPH_ROWS => rows.next_multiple_of(8),
        _ => rows,
    }
}
