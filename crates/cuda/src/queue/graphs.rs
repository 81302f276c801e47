//! CUDA graphs of steps that recur.
//!
//! A graph is found by comparing whole command lists, so a replay always does exactly what was asked.

use std::sync::Arc;

use reflexd_compute::ComputeError;

use super::command::{Command, Placement};
use crate::driver::{Graph, Stream, failure};

/// A few for each batch size that occurs.
const CAPACITY: usize = 128;

struct Known {
    placement: Placement,
    commands: Vec<Command>,
    graph: Option<Graph>,
}

/// Most recently used first.
#[derive(Default)]
pub(super) struct Graphs(Vec<Known>);

impl Graphs {
    /// Has the effect of `issue`, which must put `commands` on the stream.
    ///
    /// They are captured on their second occurrence. The first has let cuBLAS load its kernels.
    pub(super) fn run(
        &mut self,
        stream: &Arc<Stream>,
        placement: Placement,
        commands: &[Command],
        issue: impl FnOnce() -> Result<(), ComputeError>,
    ) -> Result<(), ComputeError> {
        let Some(index) = self
            .0
            .iter()
            .position(|known| known.placement == placement && known.commands == commands)
        else {
            self.0.truncate(CAPACITY - 1);
            self.0.insert(
                0,
                Known {
                    placement,
                    commands: commands.to_vec(),
                    graph: None,
                },
            );
            return issue();
        };
        self.0[..=index].rotate_right(1);
        let graph = match &mut self.0[0].graph {
            Some(graph) => graph,
            none => none.insert(Graph::capture(stream, issue)?),
        };
        graph.launch().map_err(failure)
    }
}
