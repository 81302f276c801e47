//! Opens a server's store of runs, and keeps it to its retention period.

use std::time::Duration;

use anyhow::Context;
use reflexd_experience::Runs;
use tokio::time::sleep;
use tracing::info;

use crate::settings::{Settings, state_folder};

const PRUNING_PAUSE: Duration = Duration::from_secs(60 * 60);
const SECONDS_IN_A_DAY: u64 = 24 * 60 * 60;

pub(crate) struct RunStore {
    runs: Option<Runs>,
    is_recording: bool,
}

impl RunStore {
    /// A server that stores no new runs still prunes the old ones, if it is told to.
    pub(crate) async fn open(settings: &Settings) -> anyhow::Result<Self> {
        let is_recording = settings.store_trajectories == Some(true);
        let days = settings.trajectory_days.unwrap_or(0);
        let mut store = Self {
            runs: None,
            is_recording,
        };
        if !is_recording && days == 0 {
            return Ok(store);
        }

        let folder = state_folder(settings.state_dir.clone())?;
        let runs = Runs::open(&folder).context("cannot keep runs; check --state-dir")?;
        if is_recording {
            info!("every request is kept in full, in {}", folder.display());
        }
        if days > 0 {
            let age = Duration::from_secs(u64::from(days) * SECONDS_IN_A_DAY);
            runs.prune(age).await;
            tokio::spawn(keep_pruning(runs.clone(), age));
        }
        store.runs = Some(runs);
        Ok(store)
    }

    /// Returns the store if requests are to be kept in it.
    pub(crate) fn for_recording(&self) -> Option<Runs> {
        self.runs.clone().filter(|_| self.is_recording)
    }

    pub(crate) async fn close(self) {
        if let Some(runs) = self.runs {
            runs.close().await;
        }
    }
}

async fn keep_pruning(runs: Runs, age: Duration) {
    loop {
        sleep(PRUNING_PAUSE).await;
        runs.prune(age).await;
    }
}
