//! Warnings about requests. A harness sends the same tools every turn, so each is logged once.

use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

/// Once this many different warnings have been logged, all are forgotten, to bound the memory.
const REMEMBERED: usize = 1024;

#[derive(Default)]
pub(crate) struct Warnings(Mutex<HashSet<String>>);

impl Warnings {
    pub(crate) fn log_once(&self, warning: &str) {
        let mut logged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if logged.len() == REMEMBERED {
            logged.clear();
        }
        if logged.insert(warning.to_owned()) {
            tracing::warn!("{warning}");
        }
    }
}
