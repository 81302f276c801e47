//! The loop that runs steps on one thread, and the handle through which other threads reach it.

use std::sync::mpsc;

use reflexd_step::{Executor, Request, StepError};

use crate::{Listener, Scheduler};

type Submission = (Request, Box<dyn Listener>);

/// Submits requests from any thread.
#[derive(Clone)]
pub struct Engine(mpsc::Sender<Submission>);

/// The requests submitted and not yet seen by the scheduler.
pub struct Inbox(mpsc::Receiver<Submission>);

pub fn channel() -> (Engine, Inbox) {
    let (sender, receiver) = mpsc::channel();
    (Engine(sender), Inbox(receiver))
}

impl Engine {
    /// If the engine has stopped, the listener is dropped without an update.
    pub fn submit(&self, request: Request, listener: Box<dyn Listener>) {
        self.0.send((request, listener)).ok();
    }
}

impl Inbox {
    /// Serves requests on this thread, sleeping when there are none, until every [`Engine`] is dropped.
    ///
    /// A step that fails ends it too, since a GPU that has faulted fails every later one.
    pub fn serve(self, executor: &mut dyn Executor) -> Result<(), StepError> {
        let mut scheduler = Scheduler::new(executor.capacity());
        while let Ok((request, listener)) = self.0.recv() {
            scheduler.submit(request, listener);
            while !scheduler.is_idle() {
                for (request, listener) in self.0.try_iter() {
                    scheduler.submit(request, listener);
                }
                scheduler.step(executor)?;
            }
        }
        Ok(())
    }
}
