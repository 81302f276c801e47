//! `/metrics`, in the text format that Prometheus reads.

use std::fmt;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use reflexd_chat::LocalModel;
use reflexd_generate::{Counters, TierReport};

use super::app::App;
use super::stats::{Latencies, SOURCES};
use crate::log;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) async fn scrape(State(app): State<App>) -> impl IntoResponse {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Scrape(app)));
    let mut body = String::new();
    // Writing to a string cannot fail.
    text::encode(&mut body, &registry).ok();
    ([(CONTENT_TYPE, OPEN_METRICS)], body)
}

/// This reads every figure at the time of a scrape, so nothing is kept twice.
struct Scrape(App);

impl fmt::Debug for Scrape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let app = &self.0;
        let page = &mut Page(encoder);
        latencies(app, page)?;
        queue_and_log(app, page)?;
        requests_by_key(app, page)?;
        engines(app, page)?;
        cache_tiers(app, page)?;
        cascade(app, page)?;
        vllm_names(app, page)
    }
}

struct Page<'a>(DescriptorEncoder<'a>);

/// A counter or a gauge whose description is written, and whose samples follow.
struct Metric<'a> {
    encoder: MetricEncoder<'a>,
    kind: MetricType,
}

impl Page<'_> {
    fn counter<'a>(&'a mut self, name: &'a str, help: &str) -> Result<Metric<'a>, fmt::Error> {
        let kind = MetricType::Counter;
        let encoder = self.0.encode_descriptor(name, help, None, kind)?;
        Ok(Metric { encoder, kind })
    }

    fn gauge<'a>(&'a mut self, name: &'a str, help: &str) -> Result<Metric<'a>, fmt::Error> {
        let kind = MetricType::Gauge;
        let encoder = self.0.encode_descriptor(name, help, None, kind)?;
        Ok(Metric { encoder, kind })
    }

    fn histogram(&mut self, name: &str, help: &str, latencies: &Latencies) -> fmt::Result {
        let kind = MetricType::Histogram;
        latencies.encode(self.0.encode_descriptor(name, help, None, kind)?)
    }
}

impl Metric<'_> {
    fn sample(&mut self, labels: &[(&str, &str)], value: f64) -> fmt::Result {
        let mut sample = self.encoder.encode_family(&labels)?;
        match self.kind {
            MetricType::Counter => sample.encode_counter::<NoLabelSet, _, f64>(&value, None),
            _ => sample.encode_gauge(&value),
        }
    }

    fn by_model(mut self, app: &App, read: fn(&Counters) -> f64) -> fmt::Result {
        for (role, counters) in &loaded_models(app) {
            self.sample(&[("model", role)], read(counters))?;
        }
        Ok(())
    }

    fn by_draft_source(
        mut self,
        app: &App,
        read: fn(&Counters) -> Vec<(&'static str, u64)>,
    ) -> fmt::Result {
        for (role, counters) in &loaded_models(app) {
            for (source, tokens) in read(counters) {
                self.sample(&[("model", role), ("source", source)], tokens as f64)?;
            }
        }
        Ok(())
    }

    fn by_tier(
        mut self,
        tiers: &[(&str, TierReport)],
        read: fn(&TierReport) -> u64,
    ) -> fmt::Result {
        for (role, usage) in tiers {
            self.sample(&[("model", role), ("tier", usage.tier)], read(usage) as f64)?;
        }
        Ok(())
    }
}

/// The counters of each model that is loaded, under its label.
fn loaded_models(app: &App) -> Vec<(String, Counters)> {
    let mut labelled = vec![("served".to_owned(), app.models.first())];
    for model in &app.models.all()[1..] {
        labelled.push((format!("served:{}", model.name()), model));
    }
    if let Some(judge) = &app.separate_judge {
        labelled.push(("judge".to_owned(), judge));
    }
    let models = labelled.into_iter();
    models
        .filter_map(|(label, model)| Some((label, model.counters()?)))
        .collect()
}

fn latencies(app: &App, page: &mut Page<'_>) -> fmt::Result {
    let help = "The whole time of a request that succeeded.";
    page.histogram("reflexd_request_seconds", help, &app.stats.whole)?;

    let help = "The time until its first output.";
    page.histogram("reflexd_first_token_seconds", help, &app.stats.first_token)?;

    let help = "Its mean time for each later token.";
    page.histogram("reflexd_token_seconds", help, &app.stats.each_token)
}

fn queue_and_log(app: &App, page: &mut Page<'_>) -> fmt::Result {
    let help = "Replies and questions under way.";
    page.gauge("reflexd_queue_places", help)?
        .sample(&[], app.queue.taken_places() as f64)?;

    let help = "The most that there can be.";
    page.gauge("reflexd_queue_limit", help)?
        .sample(&[], app.queue.max_places() as f64)?;

    let help = "Lines that nobody was reading.";
    page.counter("reflexd_dropped_log_lines", help)?
        .sample(&[], log::dropped_lines() as f64)
}

fn requests_by_key(app: &App, page: &mut Page<'_>) -> fmt::Result {
    let by_key = app.stats.by_key();

    let mut metric = page.counter("reflexd_requests", "Requests that have ended.")?;
    for (key, stats) in by_key.iter() {
        for ((route, status), &count) in &stats.requests {
            let status = status.to_string();
            let labels = [("key", key.as_str()), ("route", route), ("status", &status)];
            metric.sample(&labels, count as f64)?;
        }
    }

    let help = "Where local replies got their prompts.";
    let mut metric = page.counter("reflexd_prompt_tokens", help)?;
    for (key, stats) in by_key.iter() {
        for (source, tokens) in SOURCES.into_iter().zip(stats.prompt_tokens) {
            metric.sample(&[("key", key), ("source", source)], tokens as f64)?;
        }
    }

    let help = "Local replies that the cache could have helped more.";
    let mut metric = page.counter("reflexd_cache_misses", help)?;
    for (key, stats) in by_key.iter() {
        for (reason, &count) in &stats.misses {
            metric.sample(&[("key", key), ("reason", reason)], count as f64)?;
        }
    }
    Ok(())
}

fn engines(app: &App, page: &mut Page<'_>) -> fmt::Result {
    let help = "Sequences that wait for the engine.";
    page.gauge("reflexd_waiting", help)?
        .by_model(app, |model| model.stats.read().waiting as f64)?;

    let help = "Sequences that it is computing.";
    page.gauge("reflexd_running", help)?
        .by_model(app, |model| model.stats.read().running as f64)?;

    let help = "KV pages that they hold.";
    page.gauge("reflexd_leased_pages", help)?
        .by_model(app, |model| model.stats.read().leased_pages as f64)?;

    let help = "Prompt tokens that were computed.";
    page.counter("reflexd_prefilled_tokens", help)?
        .by_model(app, |model| model.stats.read().prefilled_tokens as f64)?;

    let help = "Tokens of replies and drafts.";
    page.counter("reflexd_generated_tokens", help)?
        .by_model(app, |model| model.generated_tokens() as f64)?;

    let help = "Tokens that were guessed ahead.";
    page.counter("reflexd_drafted_tokens", help)?
        .by_model(app, |model| model.drafts.drafted() as f64)?;

    let help = "Those of them that were right.";
    page.counter("reflexd_accepted_tokens", help)?
        .by_model(app, |model| model.drafts.accepted() as f64)?;

    let help = "Where the guesses came from.";
    page.counter("reflexd_drafted_tokens_by_source", help)?
        .by_draft_source(app, |model| model.drafts.drafted_by_source())?;

    let help = "Where the right ones came from.";
    page.counter("reflexd_accepted_tokens_by_source", help)?
        .by_draft_source(app, |model| model.drafts.accepted_by_source())?;

    let help = "Visits to experts in host memory, in steps of up to 256 tokens.";
    page.counter("reflexd_expert_routes", help)?
        .by_model(app, |model| model.experts.routes() as f64)?;

    let help = "Those of them whose expert was on the GPU too.";
    page.counter("reflexd_expert_hits", help)?
        .by_model(app, |model| model.experts.hits() as f64)?;

    let help = "Distinct tokens of each step whose rows came from off the device.";
    page.counter("reflexd_table_rows", help)?
        .by_model(app, |model| model.tables.rows() as f64)?;

    let help = "The size of those rows.";
    page.counter("reflexd_table_bytes", help)?
        .by_model(app, |model| model.tables.bytes() as f64)?;

    let help = "How long computing stood still for those that the host supplied.";
    page.counter("reflexd_table_wait_seconds", help)?
        .by_model(app, |model| model.tables.stall().as_secs_f64())
}

fn cache_tiers(app: &App, page: &mut Page<'_>) -> fmt::Result {
    let models = loaded_models(app);
    let mut tiers = Vec::new();
    for (role, counters) in &models {
        for usage in counters.tier_usage() {
            tiers.push((role.as_str(), usage));
        }
    }
    page.gauge("reflexd_kv_bytes", "What a tier of the cache holds.")?
        .by_tier(&tiers, |usage| usage.bytes)?;
    page.gauge("reflexd_kv_limit_bytes", "What it can hold.")?
        .by_tier(&tiers, |usage| usage.limit)
}

fn cascade(app: &App, page: &mut Page<'_>) -> fmt::Result {
    let totals = app.cascade.ledger().totals().clone();

    let help = "Questions and turns, by who answered and why.";
    let mut metric = page.counter("reflexd_routed", help)?;
    for ([key, kind, answered_by, reason, outcome], &count) in &totals.routes {
        let labels = [
            ("key", key.as_str()),
            ("kind", kind),
            ("tier", answered_by),
            ("reason", reason),
            ("outcome", outcome),
        ];
        metric.sample(&labels, count as f64)?;
    }

    let mut metric = page.counter("reflexd_spent_usd", "What upstreams cost.")?;
    for ([key, upstream], &usd) in &totals.spent_usd {
        metric.sample(&[("key", key), ("tier", upstream)], usd)?;
    }

    let help = "Calls to upstreams without prices.";
    let mut metric = page.counter("reflexd_unpriced_calls", help)?;
    for ([key, upstream], &calls) in &totals.unpriced_calls {
        metric.sample(&[("key", key), ("tier", upstream)], calls as f64)?;
    }

    let help = "What the last upstream alone would have cost.";
    let mut metric = page.counter("reflexd_upstream_only_usd", help)?;
    for (key, &usd) in &totals.upstream_only_usd {
        metric.sample(&[("key", key)], usd)?;
    }
    Ok(())
}

/// llm-d picks a replica by these figures, and looks for them under vLLM's names.
fn vllm_names(app: &App, page: &mut Page<'_>) -> fmt::Result {
    let model = app.models.first();
    let labels = [("model_name", model.name())];
    let stats = model.counters().map(|counters| counters.stats.read());
    let stats = stats.unwrap_or_default();

    let help = "Sequences that wait for the served model.";
    page.gauge("vllm:num_requests_waiting", help)?
        .sample(&labels, stats.waiting as f64)?;

    let help = "Sequences that it is computing.";
    page.gauge("vllm:num_requests_running", help)?
        .sample(&labels, stats.running as f64)?;

    let help = "Their share of its KV pages, from 0 to 1.";
    let share = stats.leased_pages as f64 / stats.pages.max(1) as f64;
    page.gauge("vllm:kv_cache_usage_perc", help)?
        .sample(&labels, share)
}
