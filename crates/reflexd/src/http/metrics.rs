//! `/metrics`, in the text format that Prometheus reads.

use std::fmt;
use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::routing::{MethodRouter, get};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::App;
use crate::local::Counters;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Those of each model, with its role: `served` or `judge`.
#[derive(Debug)]
pub(crate) struct Metrics(pub(crate) Vec<(&'static str, Counters)>);

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut counter = |name, help, read: fn(&Counters) -> f64| {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            self.0.iter().try_for_each(|(role, counters)| {
                family
                    .encode_family(&[("model", *role)])?
                    .encode_counter::<[(&str, &str); 0], _, f64>(&read(counters), None)
            })
        };
        counter("table_rows", "Distinct tokens of each step whose rows came from off the device.", |each| {
            each.tables.rows() as f64
        })?;
        counter("table_bytes", "The size of those rows.", |each| each.tables.bytes() as f64)?;
        counter("table_wait_seconds", "How long computing stood still for them.", |each| {
            each.tables.stall().as_secs_f64()
        })?;
        counter("drafted_tokens", "Tokens that were guessed ahead.", |each| each.drafts.drafted() as f64)?;
        counter("accepted_tokens", "Those of them that were right.", |each| each.drafts.accepted() as f64)
    }
}

pub(super) fn route(metrics: Metrics) -> MethodRouter<App> {
    let mut registry = Registry::with_prefix("reflexd");
    registry.register_collector(Box::new(metrics));
    let registry = Arc::new(registry);
    get(async move || {
        let mut body = String::new();
        // Writing to a string cannot fail.
        text::encode(&mut body, &registry).ok();
        ([(CONTENT_TYPE, OPEN_METRICS)], body)
    })
}
