//! Prefill and decode of random tokens, by depth and batch.

use std::ops::Range;
use std::time::{Duration, Instant};

use clap::Args;
use clap::builder::RangedU64ValueParser;
use futures_util::future::try_join_all;
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;

use super::client::{COMPLETIONS, Client, Exchange, Fault};
use super::costs::{MILLION, Prices, Tokens};
use super::pace::progress;
use super::report::{DeviceCeilings, Figure, Findings, Row, percentile};

/// Tokens that are neither special nor lone bytes in the usual vocabularies.
pub(super) const PLAIN_TOKENS: Range<u32> = 300..400;

const MAX_TOKENS: u64 = 1 << 20;

fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

#[derive(Args, Serialize)]
#[group(id = "workload")]
pub struct Options {
    /// Tokens that are in the context already
    #[arg(long, value_name = "TOKENS,…", value_delimiter = ',', default_value = "0,1024", value_parser = within(0, MAX_TOKENS))]
    depth: Vec<usize>,

    /// Requests at once
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "1,4", value_parser = within(1, 1024))]
    batch: Vec<usize>,

    /// Give all requests of a batch the same context, as the agents of one harness have
    #[arg(long)]
    shared: bool,

    /// The new tokens of each prompt
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = within(1, MAX_TOKENS))]
    prompt_tokens: usize,

    /// The tokens of each reply
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = within(1, MAX_TOKENS))]
    output_tokens: usize,

    /// Each rate is the median of this many
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = within(1, 1000))]
    runs: usize,
}

/// What this machine can do, and what the model asks of it.
pub struct Yardstick {
    pub ceilings: DeviceCeilings,
    pub demands: Demands,
    pub vocabulary: usize,
}

/// The least that a model must read and multiply.
pub struct Demands {
    /// What one token reads of the weights.
    pub weight_bytes: usize,
    /// The products with weights for each token.
    pub layer_products: usize,
    /// The further products for a token whose logits are needed.
    pub output_products: usize,
    pub is_quantized: bool,
    /// The products in attention for the token at each of the workload's `positions`.
    pub attention_products: Vec<usize>,
    /// What the token at each of those positions reads of the KV cache.
    pub cache_bytes: Vec<usize>,
}

impl Yardstick {
    /// The least time in which one request's products can be done.
    fn arithmetic_s(&self, positions: Range<usize>, logits: usize) -> f64 {
        let Self {
            ceilings, demands, ..
        } = self;
        let rate = if demands.is_quantized {
            ceilings.quantized_products_per_s
        } else {
            ceilings.float_products_per_s
        };
        let with_weights =
            positions.len() * demands.layer_products + logits * demands.output_products;
        with_weights as f64 / rate
            + demands.attention_products[positions].iter().sum::<usize>() as f64
                / ceilings.float_products_per_s
    }

    /// The least time in which a batch's steps can read the weights, and each page once.
    fn reading_s(&self, positions: Range<usize>, batch: usize, shared: usize) -> f64 {
        let shared_bytes = shared
            .checked_sub(1)
            .map_or(0, |last| self.demands.cache_bytes[last]);
        let step = |position| {
            self.demands.weight_bytes + batch * self.demands.cache_bytes[position]
                - (batch - 1) * shared_bytes
        };
        positions.map(|position| step(position) as f64).sum::<f64>() / self.ceilings.bytes_per_s
    }
}

/// The same work, done several times.
#[derive(Default)]
struct Timings {
    walls: Vec<Duration>,
    exchanges: Vec<Exchange>,
}

struct Session<'a> {
    client: &'a Client,
    vocabulary: Range<u32>,
    progress: ProgressBar,
}

impl Session<'_> {
    /// Unseeded, since a prompt that an earlier run left in the cache would not be computed.
    fn random(&self, tokens: usize) -> Vec<u32> {
        (0..tokens)
            .map(|_| fastrand::u32(self.vocabulary.clone()))
            .collect()
    }

    /// Adds `new` tokens to each context, and asks for all their replies at once.
    async fn time(
        &self,
        contexts: &[&[u32]],
        new: usize,
        length: usize,
        into: &mut Timings,
    ) -> Result<(), Fault> {
        let bodies: Vec<_> = contexts
            .iter()
            .map(|context| json!({"prompt": ([context, &self.random(new)[..]].concat())}))
            .collect();
        let ask = async |body| {
            let exchange = self.client.stream(COMPLETIONS, body, length, false).await?;
            self.progress.inc(1);
            match exchange.tokens.output {
                output if output == length as u64 => Ok(exchange),
                output => Err(format!(
                    "a reply had {output} tokens, not {length}; the context may be too short"
                )),
            }
        };
        let start = Instant::now();
        into.exchanges
            .extend(try_join_all(bodies.into_iter().map(ask)).await?);
        into.walls.push(start.elapsed());
        Ok(())
    }
}

impl Options {
    /// The positions in a context that the workload can reach.
    pub fn positions(&self) -> Range<usize> {
        let deepest = self.depth.iter().copied().max().unwrap_or(0);
        0..deepest + self.prompt_tokens.max(self.output_tokens)
    }

    pub(super) async fn run(
        &self,
        client: &Client,
        prices: Prices,
        yardstick: Option<&Yardstick>,
    ) -> Findings {
        // The last tokens of a vocabulary are often special.
        let vocabulary = yardstick.map_or(PLAIN_TOKENS, |yardstick| {
            match yardstick.vocabulary as u32 {
                size if size < 2 * PLAIN_TOKENS.end => size / 2..size,
                size => PLAIN_TOKENS.start..size / 4 * 3,
            }
        });
        let requests = self.depth.len() * self.batch.iter().sum::<usize>() * (1 + 2 * self.runs);
        let session = Session {
            client,
            vocabulary,
            progress: progress(requests),
        };
        let mut findings = Findings::new("raw", self);
        findings.ceilings = yardstick.map(|yardstick| yardstick.ceilings.clone());
        for &depth in &self.depth {
            let mut contexts = Vec::new();
            for &batch in &self.batch {
                let name = format!("depth {depth}, batch {batch}");
                session.progress.set_message(name.clone());
                let distinct = if self.shared { 1 } else { batch };
                contexts.resize_with(contexts.len().max(distinct), || session.random(depth));
                let contexts: Vec<&[u32]> = (0..batch)
                    .map(|index| &contexts[index % distinct][..])
                    .collect();
                match self.time(&session, &contexts).await {
                    Ok(timings) => findings.rows.push(self.row(
                        Row::new(&name),
                        [depth, batch],
                        timings,
                        prices,
                        yardstick,
                    )),
                    Err(fault) => findings.fail(format!("{name}: {fault}")),
                }
            }
        }
        findings
    }

    async fn time(
        &self,
        session: &Session<'_>,
        contexts: &[&[u32]],
    ) -> Result<[Timings; 2], Fault> {
        let [mut warming, mut prefill, mut decode] = Default::default();
        session
            .time(contexts, 1, self.output_tokens.min(8), &mut warming)
            .await?;
        for _ in 0..self.runs {
            session
                .time(contexts, self.prompt_tokens, 1, &mut prefill)
                .await?;
            session
                .time(contexts, 1, self.output_tokens, &mut decode)
                .await?;
        }
        Ok([prefill, decode])
    }

    fn row(
        &self,
        mut row: Row,
        [depth, batch]: [usize; 2],
        [prefill, decode]: [Timings; 2],
        prices: Prices,
        yardstick: Option<&Yardstick>,
    ) -> Row {
        let phases = [
            (
                &prefill,
                self.prompt_tokens,
                [
                    Figure::PrefillRate,
                    Figure::ColdFirstToken,
                    Figure::UsdPerMillionPrefilled,
                ],
            ),
            (
                &decode,
                self.output_tokens,
                [
                    Figure::DecodeRate,
                    Figure::CachedFirstToken,
                    Figure::UsdPerMillionOutput,
                ],
            ),
        ];
        let [prefill_s, decode_s] = phases.map(|(timings, tokens, [rate, first_token, price])| {
            let (wall, tokens) = (
                percentile(timings.walls.clone(), 50).unwrap_or_default(),
                (batch * tokens) as f64,
            );
            row.set(rate, tokens / wall.as_secs_f64());
            row.set_median(
                first_token,
                timings.exchanges.iter().map(Exchange::first_token),
            );
            row.set(
                price,
                prices.machine(wall).map(|usd| usd / tokens * MILLION),
            );
            wall.as_secs_f64()
        });
        row.set_percentiles(
            Figure::BETWEEN_TOKENS,
            decode.exchanges.iter().flat_map(Exchange::gaps),
        );
        if depth > 0 {
            row.set(
                Figure::HitRate,
                decode
                    .exchanges
                    .iter()
                    .map(|exchange| exchange.tokens)
                    .sum::<Tokens>()
                    .hit_rate(),
            );
        }
        if let Some(yardstick) = yardstick {
            let (prompt, reply) = (
                depth..depth + self.prompt_tokens,
                depth..depth + self.output_tokens,
            );
            let shared = if self.shared { depth } else { 0 };
            row.set(
                Figure::PrefillArithmetic,
                batch as f64 * yardstick.arithmetic_s(prompt, 1) / prefill_s,
            );
            row.set(
                Figure::DecodeBandwidth,
                yardstick.reading_s(reply.clone(), batch, shared) / decode_s,
            );
            row.set(
                Figure::DecodeArithmetic,
                batch as f64 * yardstick.arithmetic_s(reply, self.output_tokens) / decode_s,
            );
        }
        row
    }
}
