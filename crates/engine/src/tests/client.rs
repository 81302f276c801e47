//! A listener that keeps its updates for the test.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use reflexd_step::Token;

use crate::{Ending, Listener, Reuse, Update};

#[derive(Clone, Default)]
pub(super) struct Client {
    updates: Arc<Mutex<Vec<Update>>>,
    gone: Arc<AtomicBool>,
    awaits_tool: Arc<AtomicBool>,
}

impl Listener for Client {
    fn send(&mut self, update: Update) {
        assert_eq!(self.ending(), None, "an update came after the ending");
        self.updates.lock().unwrap().push(update);
    }

    fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    fn awaits_tool(&self) -> bool {
        self.awaits_tool.load(Ordering::Relaxed)
    }
}

impl Client {
    pub(super) fn leave(&self) {
        self.gone.store(true, Ordering::Relaxed);
    }

    pub(super) fn set_awaits_tool(&self, awaits: bool) {
        self.awaits_tool.store(awaits, Ordering::Relaxed);
    }

    fn select<T>(&self, select: impl Fn(&Update) -> Option<T>) -> Vec<T> {
        self.updates
            .lock()
            .unwrap()
            .iter()
            .filter_map(select)
            .collect()
    }

    pub(super) fn reply(&self) -> Vec<Token> {
        self.select(|update| {
            if let Update::Generated(pick) = update {
                Some(pick.token)
            } else {
                None
            }
        })
    }

    pub(super) fn scored(&self) -> Vec<Token> {
        self.select(|update| {
            if let Update::Scored(pick) = update {
                Some(pick.token)
            } else {
                None
            }
        })
    }

    pub(super) fn ending(&self) -> Option<Ending> {
        self.select(|update| {
            if let Update::Ended(ending) = update {
                Some(ending.clone())
            } else {
                None
            }
        })
        .pop()
    }

    pub(super) fn cached_tokens(&self) -> Option<usize> {
        self.reuse().map(|reuse| reuse.tokens())
    }

    pub(super) fn reuse(&self) -> Option<Reuse> {
        let mut starts = self.select(|update| {
            if let Update::Started(reuse) = update {
                Some(*reuse)
            } else {
                None
            }
        });
        assert!(starts.len() <= 1, "a request started twice");
        starts.pop()
    }
}
