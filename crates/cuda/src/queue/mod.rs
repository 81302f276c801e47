//! Collects a step's work, and gives it to the device all at once: one upload, the commands or their graph, one wait.

mod command;
mod feed;
mod graphs;
mod staging;

use std::ops::Range;
use std::sync::Arc;

use reflexd_compute::{ComputeError, HostRows};

pub(crate) use self::command::{Argument, arguments};
use self::command::{Command, Placement};
use self::feed::Feed;
use self::graphs::Graphs;
use self::staging::Staging;
use crate::cublas::{Cublas, Product};
use crate::driver::{Stream, failure};
use crate::module::{Module, Rows, Value};

/// Larger steps keep the device busy for longer than it takes to launch their kernels one by one.
pub(crate) const MAX_GRAPH_ROWS: usize = 256;

/// Steps are padded to a few sizes, so that they recur.
pub(crate) fn padded_rows(rows: usize) -> usize {
    match rows {
        ..=8 => rows.next_power_of_two(),
        9..=MAX_GRAPH_ROWS => rows.next_multiple_of(8),
        _ => rows,
    }
}

pub(crate) struct Queue {
    commands: Vec<Command>,
    may_recur: bool,
    graphs: Graphs,
    feed: Option<Feed>,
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
        let (staging, stream) = (Staging::new(stream)?, Arc::clone(stream));
        Ok(Self {
            commands: Vec::new(),
            may_recur: true,
            graphs: Graphs::default(),
            feed: None,
            staging,
            cublas,
            module,
            stream,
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

    /// Launches at least `threads` threads for each of `rows` rows, which are the grid's second dimension.
    pub(crate) fn launch_rows(
        &mut self,
        kernel: &'static str,
        threads: usize,
        rows: usize,
        arguments: Vec<Argument>,
    ) {
        self.launch(
            kernel,
            [threads.div_ceil(self.module.threads(kernel)), rows],
            arguments,
        );
    }

    pub(crate) fn multiply(&mut self, product: Product) {
        self.commands.push(Command::Multiply(product));
    }

    pub(crate) fn open_feed(
        &mut self,
        widths: &[usize],
        max_rows: usize,
    ) -> Result<(), ComputeError> {
        self.feed = Some(Feed::new(&self.stream, widths, max_rows)?);
        Ok(())
    }

    /// Makes the next command wait for a table's rows. Returns where it will find them.
    pub(crate) fn receive(&mut self, rows: &Arc<dyn HostRows>, table: usize) -> Rows {
        self.may_recur &= rows.count() <= MAX_GRAPH_ROWS;
        self.feed.as_mut().expect("the feed has been opened").order(
            rows,
            table,
            self.commands.len(),
        )
    }

    pub(crate) fn expect(&mut self, rows: &Arc<dyn HostRows>) -> Result<(), ComputeError> {
        let is_idle = self.commands.is_empty();
        self.feed
            .as_mut()
            .map_or(Ok(()), |feed| feed.expect(rows, is_idle))
            .map_err(failure)
    }

    /// Keeps this step from taking the place of a useful graph.
    pub(crate) fn will_not_recur(&mut self) {
        self.may_recur = false;
    }

    /// Starts the commands, calls `then` to add to the stream, waits, and appends the staged results to `results`.
    pub(crate) fn run(
        &mut self,
        then: impl FnOnce() -> Result<(), ComputeError>,
        results: &mut Vec<u32>,
    ) -> Result<(), ComputeError> {
        let outcome = self
            .start()
            .and_then(|()| then())
            .and_then(|()| self.staging.collect(results));
        let outcome = outcome.and(
            self.feed
                .as_mut()
                .map_or(Ok(()), Feed::settle)
                .map_err(failure),
        );
        self.commands.clear();
        self.staging.clear();
        self.may_recur = true;
        outcome
    }

    fn start(&mut self) -> Result<(), ComputeError> {
        if self.commands.is_empty() {
            return Ok(());
        }
        let placement = self.staging.start_upload()?;
        // The host has a part in each wait for rows, so a graph ends there.
        let mut issued = 0;
        while let Some(next) = self.feed.as_ref().and_then(Feed::next_order) {
            self.issue(issued..next, placement)?;
            issued = next;
            if self
                .feed
                .as_mut()
                .map_or(Ok(false), Feed::deliver)
                .map_err(failure)?
            {
                issued += 1;
                self.issue(next..issued, placement)?;
                self.feed
                    .iter()
                    .try_for_each(Feed::release)
                    .map_err(failure)?;
            }
        }
        self.issue(issued..self.commands.len(), placement)?;
        self.feed
            .iter_mut()
            .try_for_each(Feed::move_on)
            .map_err(failure)
    }

    fn issue(&mut self, range: Range<usize>, placement: Placement) -> Result<(), ComputeError> {
        let commands = &self.commands[range];
        let issue = || {
            commands.iter().try_for_each(|command| match command {
                Command::Launch {
                    kernel,
                    grid,
                    shared_bytes,
                    arguments,
                } => {
                    let values: Vec<Value> = arguments
                        .iter()
                        .map(|argument| argument.resolve(placement))
                        .collect();
                    self.module
                        .launch(kernel, *grid, *shared_bytes, &values)
                        .map_err(failure)
                }
                Command::Multiply(product) => self.cublas.multiply(product),
            })
        };
        if self.may_recur && !commands.is_empty() {
            self.graphs.run(&self.stream, placement, commands, issue)
        } else {
            issue()
        }
    }
}
