//! The part of a report that a workload fills in.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::row::Row;

/// Further messages are counted together, since they often differ only in a number.
const MAX_DISTINCT_ERRORS: usize = 10;

#[derive(Deserialize, Serialize)]
pub(crate) struct Findings {
    pub(super) mode: String,
    /// The mode's options, under the names of their fields.
    pub(crate) workload: Value,
    pub(crate) ceilings: Option<DeviceCeilings>,
    pub(crate) rows: Vec<Row>,
    /// Each message, with the number of times that it came.
    pub(crate) errors: BTreeMap<String, usize>,
}

/// The most that a device was measured to do. A product is one multiplication and one addition.
#[derive(Clone, Deserialize, Serialize)]
pub struct DeviceCeilings {
    pub device: String,
    pub bytes_per_s: f64,
    pub float_products_per_s: f64,
    pub quantized_products_per_s: f64,
}

impl Findings {
    pub(crate) fn new(mode: &str, workload: &impl Serialize) -> Self {
        Self {
            mode: mode.into(),
            workload: serde_json::to_value(workload).unwrap_or_default(),
            ceilings: None,
            rows: Vec::new(),
            errors: BTreeMap::new(),
        }
    }

    pub(crate) fn add_error(&mut self, mut error: String) {
        if self.errors.len() >= MAX_DISTINCT_ERRORS && !self.errors.contains_key(&error) {
            error = "other errors".into();
        }
        *self.errors.entry(error).or_default() += 1;
    }

    pub(crate) fn add_errors(&mut self, errors: impl IntoIterator<Item = String>) {
        for error in errors {
            self.add_error(error);
        }
    }
}
