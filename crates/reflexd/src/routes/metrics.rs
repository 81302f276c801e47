//! `/metrics`, in the text format that Prometheus reads.

use std::fmt;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge, Histogram};
use prometheus_client::registry::Registry;
use reflexd_chat::LocalModel;
use reflexd_generate::{Counters, Fill};

use super::App;
use super::traffic::SOURCES;
use crate::log;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Reads everything at the time of a scrape.
struct Scrape(App);

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn add<'a, const N: usize>(
        &mut self,
        (kind, name, help): (MetricType, &str, &str),
        labels: [&str; N],
        samples: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        samples.into_iter().try_for_each(|(values, value)| {
            let labels: Vec<(&str, &str)> = labels.into_iter().zip(values).collect();
            let mut sample = family.encode_family(&labels)?;
            match kind {
                Counter => sample.encode_counter::<NoLabelSet, _, f64>(&value, None),
                _ => sample.encode_gauge(&value),
            }
        })
    }
}

impl Scrape {
    fn requests(&self, page: &mut Page<'_>) -> fmt::Result {
        let App { traffic, queue, .. } = &self.0;
        for (name, help, latencies) in [
            (
                "reflexd_request_seconds",
                "The whole time of a request that succeeded.",
                &traffic.whole,
            ),
            (
                "reflexd_first_token_seconds",
                "The time until its first output.",
                &traffic.first_token,
            ),
            (
                "reflexd_token_seconds",
                "Its mean time for each later token.",
                &traffic.each_token,
            ),
        ] {
            latencies.encode(page.0.encode_descriptor(name, help, None, Histogram)?)?;
        }
        let (taken, limit) = queue.taken_and_limit();
        page.add(
            (
                Gauge,
                "reflexd_queue_places",
                "Replies and questions under way.",
            ),
            [],
            [([], taken as f64)],
        )?;
        page.add(
            (Gauge, "reflexd_queue_limit", "The most that there can be."),
            [],
            [([], limit as f64)],
        )?;
        let dropped = [([], log::dropped_lines() as f64)];
        page.add(
            (
                Counter,
                "reflexd_dropped_log_lines",
                "Lines that nobody was reading.",
            ),
            [],
            dropped,
        )?;

        let tallies = traffic.tallies();
        let (mut requests, mut tokens, mut misses) = (Vec::new(), Vec::new(), Vec::new());
        for (key, tally) in tallies.iter().map(|(key, tally)| (key.as_str(), tally)) {
            requests.extend(
                tally
                    .requests
                    .iter()
                    .map(|((route, status), n)| (key, route, status.to_string(), *n as f64)),
            );
            tokens.extend(
                SOURCES
                    .into_iter()
                    .zip(tally.prompt_tokens)
                    .map(|(source, n)| ([key, source], n as f64)),
            );
            misses.extend(
                tally
                    .misses
                    .iter()
                    .map(|(reason, n)| ([key, *reason], *n as f64)),
            );
        }
        let requests = requests
            .iter()
            .map(|(key, route, status, n)| ([*key, route.as_str(), status.as_str()], *n));
        page.add(
            (Counter, "reflexd_requests", "Requests that have ended."),
            ["key", "route", "status"],
            requests,
        )?;
        page.add(
            (
                Counter,
                "reflexd_prompt_tokens",
                "Where local replies got their prompts.",
            ),
            ["key", "source"],
            tokens,
        )?;
        page.add(
            (
                Counter,
                "reflexd_cache_misses",
                "Local replies that the cache could have helped more.",
            ),
            ["key", "reason"],
            misses,
        )
    }

    fn engines(&self, page: &mut Page<'_>) -> fmt::Result {
        let mut add = |metric, read: fn(&Counters) -> f64| {
            page.add(
                metric,
                ["model"],
                self.0
                    .counters
                    .iter()
                    .map(|(role, counters)| ([*role], read(counters))),
            )
        };
        add(
            (
                Gauge,
                "reflexd_waiting",
                "Sequences that wait for the engine.",
            ),
            |of| of.occupancy.read().waiting as f64,
        )?;
        add(
            (Gauge, "reflexd_running", "Sequences that it is computing."),
            |of| of.occupancy.read().running as f64,
        )?;
        add(
            (Gauge, "reflexd_leased_pages", "KV pages that they hold."),
            |of| of.occupancy.read().leased_pages as f64,
        )?;
        add(
            (
                Counter,
                "reflexd_prefilled_tokens",
                "Prompt tokens that were computed.",
            ),
            |of| of.occupancy.read().prefilled_tokens as f64,
        )?;
        add(
            (
                Counter,
                "reflexd_generated_tokens",
                "Tokens of replies and drafts.",
            ),
            |of| of.generated_tokens() as f64,
        )?;
        add(
            (
                Counter,
                "reflexd_drafted_tokens",
                "Tokens that were guessed ahead.",
            ),
            |of| of.drafts.drafted() as f64,
        )?;
        add(
            (
                Counter,
                "reflexd_accepted_tokens",
                "Those of them that were right.",
            ),
            |of| of.drafts.accepted() as f64,
        )?;
        add(
            (
                Counter,
                "reflexd_table_rows",
                "Distinct tokens of each step whose rows came from off the device.",
            ),
            |of| of.tables.rows() as f64,
        )?;
        add(
            (Counter, "reflexd_table_bytes", "The size of those rows."),
            |of| of.tables.bytes() as f64,
        )?;
        add(
            (
                Counter,
                "reflexd_table_wait_seconds",
                "How long computing stood still for them.",
            ),
            |of| of.tables.stall().as_secs_f64(),
        )?;

        let fills = self
            .0
            .counters
            .iter()
            .flat_map(|(role, of)| of.fills().into_iter().map(|fill| (*role, fill)));
        let fills: Vec<(&str, Fill)> = fills.collect();
        let mut add = |metric, read: fn(&Fill) -> u64| {
            page.add(
                metric,
                ["model", "tier"],
                fills
                    .iter()
                    .map(|(role, fill)| ([*role, fill.tier], read(fill) as f64)),
            )
        };
        add(
            (Gauge, "reflexd_kv_bytes", "What a tier of the cache holds."),
            |fill| fill.bytes,
        )?;
        add(
            (Gauge, "reflexd_kv_limit_bytes", "What it can hold."),
            |fill| fill.limit,
        )
    }

    fn cascade(&self, page: &mut Page<'_>) -> fmt::Result {
        let totals = self.0.cascade.ledger().totals().clone();
        let routes = totals
            .routes
            .iter()
            .map(|(labels, n)| (labels.each_ref().map(String::as_str), *n as f64));
        let labels = ["key", "kind", "tier", "reason", "outcome"];
        page.add(
            (
                Counter,
                "reflexd_routed",
                "Questions and turns, by who answered and why.",
            ),
            labels,
            routes,
        )?;
        let spent = totals
            .spent_usd
            .iter()
            .map(|(labels, usd)| (labels.each_ref().map(String::as_str), *usd));
        page.add(
            (Counter, "reflexd_spent_usd", "What upstreams cost."),
            ["key", "tier"],
            spent,
        )?;
        let unpriced = totals
            .unpriced_calls
            .iter()
            .map(|(labels, calls)| (labels.each_ref().map(String::as_str), *calls as f64));
        page.add(
            (
                Counter,
                "reflexd_unpriced_calls",
                "Calls to upstreams without prices.",
            ),
            ["key", "tier"],
            unpriced,
        )?;
        let alone = totals
            .upstream_only_usd
            .iter()
            .map(|(key, usd)| ([key.as_str()], *usd));
        page.add(
            (
                Counter,
                "reflexd_upstream_only_usd",
                "What the last upstream alone would have cost.",
            ),
            ["key"],
            alone,
        )
    }

    /// llm-d picks a replica by these, and looks for vLLM's names.
    fn for_schedulers(&self, page: &mut Page<'_>) -> fmt::Result {
        let (name, now) = (self.0.model.name(), self.0.model.counters.occupancy.read());
        [
            (
                "vllm:num_requests_waiting",
                "Sequences that wait for the served model.",
                now.waiting as f64,
            ),
            (
                "vllm:num_requests_running",
                "Sequences that it is computing.",
                now.running as f64,
            ),
            (
                "vllm:kv_cache_usage_perc",
                "Their share of its KV pages, from 0 to 1.",
                now.leased_pages as f64 / now.pages as f64,
            ),
        ]
        .into_iter()
        .try_for_each(|(metric, help, value)| {
            page.add((Gauge, metric, help), ["model_name"], [([name], value)])
        })
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut page = Page(encoder);
        [
            Self::requests,
            Self::engines,
            Self::cascade,
            Self::for_schedulers,
        ]
        .iter()
        .try_for_each(|part| part(self, &mut page))
    }
}

pub(super) async fn scrape(State(app): State<App>) -> impl IntoResponse {
    let (mut registry, mut body) = (Registry::default(), String::new());
    registry.register_collector(Box::new(Scrape(app)));
    // Writing to a string cannot fail.
    text::encode(&mut body, &registry).ok();
    ([(CONTENT_TYPE, OPEN_METRICS)], body)
}
