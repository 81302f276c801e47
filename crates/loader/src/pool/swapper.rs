//! The thread that loads each model that is wanted, in turn, and unloads others to make room.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, ensure};
use tracing::{error, info};

use super::budget::{Budget, Candidate};
use super::roster::Roster;
use crate::engine;

pub(super) struct Swapper {
    budget: Budget,
    roster: Arc<Roster>,
}

impl Swapper {
    /// Loads the first model before it returns.
    pub(super) fn start(budget: Budget, roster: Arc<Roster>) -> anyhow::Result<()> {
        let swapper = Self { budget, roster };
        swapper.load(0)?;
        thread::Builder::new()
            .name("swapper".into())
            .spawn(move || swapper.run())
            .context("could not start the thread that loads models")?;
        Ok(())
    }

    fn run(self) {
        while let Some(model) = self.roster.next_wanted() {
            if let Err(error) = self.bring_in(model) {
                // The cause can name the server's folders, so only the log has it.
                let name = &self.candidate(model).name;
                error!(
                    "cannot load {name}: {}",
                    format!("{error:#}").escape_debug()
                );
                let cause = format!("{name} could not be loaded; see the server's log");
                self.roster.fail_waiting(model, &cause);
            }
            self.roster.resume();
        }
        for model in self.roster.loaded() {
            self.roster.unload(model);
        }
    }

    /// Does nothing more once nobody waits for the model.
    fn bring_in(&self, model: usize) -> anyhow::Result<()> {
        if self.roster.loaded().contains(&model) {
            return Ok(());
        }
        let candidate = self.candidate(model);
        ensure!(
            !candidate.checkpoint.has_changed(),
            "its files have changed since the server started; restart it"
        );

        while self.roster.is_awaited(model) {
            let blockers = self.in_the_way(model);
            if blockers.is_empty() {
                // A model that was drained in vain need not wait for this load.
                self.roster.resume();
                return self.load(model);
            }
            if let Some(idle) = self.roster.choose_idle(&blockers) {
                self.roster.unload(idle);
                let name = &self.candidate(idle).name;
                info!("unloaded {name} to make room for {}", candidate.name);
            }
        }
        Ok(())
    }

    fn in_the_way(&self, model: usize) -> Vec<usize> {
        let loaded = self.roster.loaded();
        let blockers = self.budget.in_the_way(model, &loaded);
        // Another program may have taken memory since the budget was made.
        if blockers.is_empty() && !loaded.is_empty() && !self.fits_now(model) {
            return loaded;
        }
        blockers
    }

    fn fits_now(&self, model: usize) -> bool {
        let candidate = self.candidate(model);
        let device = candidate.open_device();
        device.is_ok_and(|mut device| candidate.planning().plan(&mut device).is_ok())
    }

    fn load(&self, model: usize) -> anyhow::Result<()> {
        let candidate = self.candidate(model);
        let device = candidate.open_device()?;
        let started = engine::start(candidate.planning(), device, &candidate.name)?;

        let roster = Arc::clone(&self.roster);
        let watch = move || roster.vacate(model, started.stopped.blocking_recv().ok());
        thread::Builder::new()
            .name("engine-watch".into())
            .spawn(watch)
            .context("could not start a thread")?;
        self.roster.seat(model, started.running);
        Ok(())
    }

    fn candidate(&self, model: usize) -> &Candidate {
        &self.budget.allotments[model].candidate
    }
}

/// If this thread crashes, the server stops instead of leaving requests to wait for ever.
impl Drop for Swapper {
    fn drop(&mut self) {
        self.roster.close();
    }
}
