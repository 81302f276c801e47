//! Collects a step's work, and gives it to the device all at once: one upload, the commands or
//! their graph, one wait.

mod command;
mod graphs;
mod host_rows;
mod staging;

use std::ops::Range;
use std::sync::Arc;

use reflexd_compute::{ComputeError, HostRows};

pub(crate) use self::command::{Argument, arguments};
use self::command::{Command, Placement};
use self::graphs::Graphs;
use self::host_rows::{Needed, RowUploader};
use self::staging::Staging;
use crate::cublas::{Cublas, Gemm};
use crate::driver::{Stream, failure};
use crate::module::{Module, Rows};
use crate::padding::MAX_GRAPH_ROWS;

pub(crate) struct Queue {
    commands: Vec<Command>,
    /// Whether this step is likely to come again, so that a graph of it pays.
    use_graph: bool,
    graphs: Graphs,
    /// Only a model with tables off the device has one.
    uploader: Option<RowUploader>,
    pub(crate) staging: Staging,
    pub(crate) cublas: Cublas,
    pub(crate) module: Module,
    stream: Arc<Stream>,
}

impl Queue {
    pub(crate) fn new(
        stream: &Arc<Stream>,
        module: Module,
        cublas: Cublas,
    ) -> Result<Self, ComputeError> {
        Ok(Self {
            commands: Vec::new(),
            use_graph: true,
            graphs: Graphs::default(),
            uploader: None,
            staging: Staging::new(stream)?,
            cublas,
            module,
            stream: Arc::clone(stream),
        })
    }

    pub(crate) fn launch(
        &mut self,
        kernel: &'static str,
        grid: [usize; 2],
        arguments: Vec<Argument>,
    ) {
        self.launch_with_shared_memory(kernel, grid, 0, arguments);
    }

    pub(crate) fn launch_with_shared_memory(
        &mut self,
        kernel: &'static str,
        grid: [usize; 2],
        shared_bytes: usize,
        arguments: Vec<Argument>,
    ) {
        self.commands.push(Command::Launch {
            kernel,
            grid,
            shared_bytes,
            arguments,
        });
    }

    /// Launches at least `threads` threads for each of `rows` rows, which are the grid's second
    /// dimension.
    pub(crate) fn launch_rows(
        &mut self,
        kernel: &'static str,
        threads: usize,
        rows: usize,
        arguments: Vec<Argument>,
    ) {
        let blocks = threads.div_ceil(self.module.threads(kernel));
        self.launch(kernel, [blocks, rows], arguments);
    }

    pub(crate) fn multiply(&mut self, product: Gemm) {
        self.commands.push(Command::Multiply(product));
    }

    pub(crate) fn prepare_for_host_rows(
        &mut self,
        widths: &[usize],
        max_rows: usize,
    ) -> Result<(), ComputeError> {
        self.uploader = Some(RowUploader::new(&self.stream, widths, max_rows)?);
        Ok(())
    }

    /// Makes the next command wait for a table's rows. Returns where it will find them.
    pub(crate) fn await_host_rows(&mut self, rows: &Arc<dyn HostRows>, table: usize) -> Rows {
        if rows.count() > MAX_GRAPH_ROWS {
            self.skip_graph();
        }
        let commands = self.commands.len();
        self.uploader().schedule_wait(rows, table, commands)
    }

    pub(crate) fn expect_host_rows(
        &mut self,
        rows: &Arc<dyn HostRows>,
    ) -> Result<(), ComputeError> {
        let Some(uploader) = &mut self.uploader else {
            return Ok(());
        };
        if self.commands.is_empty() {
            uploader.expect_while_idle(rows).map_err(failure)?;
        } else {
            uploader.expect_after_this_step(rows);
        }
        Ok(())
    }

    /// Says that this step is unlikely to come again, which keeps it from taking the place of a
    /// useful graph.
    pub(crate) fn skip_graph(&mut self) {
        self.use_graph = false;
    }

    /// Starts the commands, calls `then` to add to the stream, waits, and appends the staged
    /// results to `results`.
    pub(crate) fn run(
        &mut self,
        then: impl FnOnce() -> Result<(), ComputeError>,
        results: &mut Vec<u32>,
    ) -> Result<(), ComputeError> {
        let outcome = self.run_to_end(then, results);

        // The queue must be ready for the next step even if this one has failed.
        let reported = match &mut self.uploader {
            Some(uploader) => uploader.after_step().map_err(failure),
            None => Ok(()),
        };
        self.commands.clear();
        self.staging.clear();
        self.use_graph = true;
        outcome.and(reported)
    }

    fn run_to_end(
        &mut self,
        then: impl FnOnce() -> Result<(), ComputeError>,
        results: &mut Vec<u32>,
    ) -> Result<(), ComputeError> {
        self.start()?;
        then()?;
        self.staging.collect(results)
    }

    fn start(&mut self) -> Result<(), ComputeError> {
        if self.commands.is_empty() {
            return Ok(());
        }
        let placement = self.staging.start_upload()?;

        // The host has a part in each wait for rows, so a graph ends there.
        let mut issued = 0;
        while let Some(next) = self.uploader.as_ref().and_then(RowUploader::next_wait) {
            self.issue(issued..next, placement)?;
            issued = next;
            if self.uploader().issue_wait().map_err(failure)? == Needed::ForOneCommand {
                self.issue(issued..issued + 1, placement)?;
                issued += 1;
                self.uploader().release().map_err(failure)?;
            }
        }

        self.issue(issued..self.commands.len(), placement)?;
        if let Some(uploader) = &mut self.uploader {
            uploader.after_issue().map_err(failure)?;
        }
        Ok(())
    }

    fn uploader(&mut self) -> &mut RowUploader {
        self.uploader
            .as_mut()
            .expect("`prepare_for_host_rows` has been called")
    }

    /// Puts some of the commands on the stream, as a graph if that pays.
    fn issue(&mut self, range: Range<usize>, placement: Placement) -> Result<(), ComputeError> {
        let commands = &self.commands[range];
        let issue = || {
            for command in commands {
                command.issue(&self.module, &self.cublas, placement)?;
            }
            Ok(())
        };
        if self.use_graph && !commands.is_empty() {
            self.graphs.run(&self.stream, placement, commands, issue)
        } else {
            issue()
        }
    }
}
