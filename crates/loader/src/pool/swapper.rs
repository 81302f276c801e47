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
            self.bring_in(model);
            self.roster.drain_only(&[]);
        }
        for model in self.roster.loaded() {
            self.roster.unload(model);
        }
    }

    /// Does nothing more once nobody waits for the model.
    fn bring_in(&self, model: usize) {
        let name = &self.candidate(model).name;
        let mut awaited = Vec::new();
        while self.is_missing(model) {
            let victims = self.victims(model);
            self.roster.drain_only(&victims);
            if victims.is_empty() {
                return self.load_or_fail(model);
            }
            if self.roster.await_idle(&victims) {
                for victim in victims {
                    self.roster.unload(victim);
                    info!(
                        "unloaded {} to make room for {name}",
                        self.candidate(victim).name
                    );
                }
                continue;
            }

            for victim in victims {
                if !awaited.contains(&victim) {
                    awaited.push(victim);
                    info!("{name} waits for {} to finish", self.candidate(victim).name);
                }
            }
            self.bring_in_what_fits();
        }
    }

    /// A small model need not wait for the long reply that a large one is waiting for.
    fn bring_in_what_fits(&self) {
        for model in self.roster.wanted() {
            if self.is_missing(model) && self.victims(model).is_empty() {
                self.load_or_fail(model);
            }
        }
    }

    fn is_missing(&self, model: usize) -> bool {
        self.roster.is_awaited(model) && !self.roster.loaded().contains(&model)
    }

    fn victims(&self, model: usize) -> Vec<usize> {
        // Its load will fail, so nothing need make room for it.
        if self.candidate(model).checkpoint.has_changed() {
            return Vec::new();
        }
        let loaded = self.roster.loaded();
        let mut victims = self.budget.victims(model, &loaded);
        // Another program may have taken memory since the budget was made.
        if victims.is_empty() && !loaded.is_empty() && !self.fits_now(model) {
            victims.push(loaded[0]);
        }
        victims
    }

    fn load_or_fail(&self, model: usize) {
        if let Err(error) = self.load(model) {
            // The cause can name the server's folders, so only the log has it.
            let name = &self.candidate(model).name;
            let cause = format!("{error:#}");
            error!("cannot load {name}: {}", cause.escape_debug());
            let message = format!("{name} could not be loaded; see the server's log");
            self.roster.fail_waiting(model, &message);
        }
    }

    fn fits_now(&self, model: usize) -> bool {
        let candidate = self.candidate(model);
        let device = candidate.open_device();
        device.is_ok_and(|mut device| candidate.planning().plan(&mut device).is_ok())
    }

    fn load(&self, model: usize) -> anyhow::Result<()> {
        let candidate = self.candidate(model);
        ensure!(
            !candidate.checkpoint.has_changed(),
            "its files have changed since the server started; restart it"
        );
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
