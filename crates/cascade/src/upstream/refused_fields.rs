//! Remembers the fields that an upstream has refused, so that later requests leave them out.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use reflexd_wire::upstream::RefusedField;

use super::request::UpstreamRequest;

const MAX_REMEMBERED: usize = 64;

/// A refusal is forgotten after this long, since the model behind a name can change.
const TIME_TO_LIVE: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct RefusedFields(Mutex<VecDeque<(RefusedField, Instant)>>);

impl RefusedFields {
    pub(super) fn remove_from(&self, request: &mut UpstreamRequest) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|(_, since)| since.elapsed() < TIME_TO_LIVE);
        for (refused_field, _) in known.iter() {
            request.apply(refused_field);
        }
    }

    /// Takes only refused fields that led to an answer. If none came, the refusal was about
    /// something else.
    pub(super) fn remember(&self, upstream: &str, refused_fields: Vec<RefusedField>) {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for refused_field in refused_fields {
            let field = refused_field.field();
            if known.iter().all(|(other, _)| other.field() != field) {
                tracing::warn!("the upstream {upstream} refuses `{field}`, so it is asked without");
            }
            known.push_front((refused_field, Instant::now()));
            known.truncate(MAX_REMEMBERED);
        }
    }
}
