//! `reflexd bench raw`: times prefill and decode of random tokens, by depth and batch size.

pub(crate) mod roofline;
mod summary;

use std::ops::Range;
use std::time::{Duration, Instant};

use clap::Args;
use clap::builder::RangedU64ValueParser;
use futures_util::future::try_join_all;
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::{Value, json};

use self::roofline::Roofline;
use crate::client::errors::RequestError;
use crate::client::stream::Reply;
use crate::client::{COMPLETIONS, Client, Length, PLAIN_TOKENS};
use crate::costs::Prices;
use crate::progress::progress_bar;
use crate::report::findings::Findings;

const MAX_TOKENS: u64 = 1 << 20;
const WARM_UP_OUTPUT_TOKENS: usize = 8;

fn within(min: u64, max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(min..=max)
}

#[derive(Args, Serialize)]
#[group(id = "workload")]
pub struct Options {
    /// Tokens that are in the context already
    #[arg(
        long,
        value_name = "TOKENS,…",
        value_delimiter = ',',
        default_value = "0,1024",
        value_parser = within(0, MAX_TOKENS)
    )]
    depth: Vec<usize>,

    /// Requests at once
    #[arg(
        long,
        value_name = "N,…",
        value_delimiter = ',',
        default_value = "1,4",
        value_parser = within(1, 1024)
    )]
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

/// The work that one row of the report measures. Its token counts are for each request.
#[derive(Clone, Copy)]
struct Case {
    depth: usize,
    batch: usize,
    /// How much of the context is the same in all requests of the batch.
    shared_tokens: usize,
    prompt_tokens: usize,
    output_tokens: usize,
}

/// The times of one batch of requests, over several runs.
#[derive(Default)]
struct Timings {
    walls: Vec<Duration>,
    replies: Vec<Reply>,
}

#[derive(Default)]
struct CaseTimings {
    prefill: Timings,
    decode: Timings,
}

impl Case {
    fn name(self) -> String {
        format!("depth {}, batch {}", self.depth, self.batch)
    }
}

/// The token ids that prompts are drawn from.
fn token_range(roofline: Option<&Roofline>) -> Range<u32> {
    let Some(roofline) = roofline else {
        return PLAIN_TOKENS;
    };
    let size = roofline.vocabulary as u32;
    if size < 2 * PLAIN_TOKENS.end {
        size / 2..size
    } else {
        // The last tokens of a vocabulary are often special.
        PLAIN_TOKENS.start..size / 4 * 3
    }
}

impl Options {
    /// The positions in a context that the workload can reach.
    pub fn positions(&self) -> Range<usize> {
        let deepest = self.depth.iter().copied().max().unwrap_or(0);
        0..deepest + self.prompt_tokens.max(self.output_tokens)
    }

    /// Each batch is sent once to warm up, and then twice for each run.
    fn request_count(&self) -> usize {
        let batched: usize = self.batch.iter().sum();
        self.depth.len() * batched * (1 + 2 * self.runs)
    }

    fn case(&self, depth: usize, batch: usize) -> Case {
        Case {
            depth,
            batch,
            shared_tokens: if self.shared { depth } else { 0 },
            prompt_tokens: self.prompt_tokens,
            output_tokens: self.output_tokens,
        }
    }

    pub(crate) async fn run(
        &self,
        client: &Client,
        prices: Prices,
        roofline: Option<&Roofline>,
    ) -> Findings {
        let session = Session {
            client,
            token_range: token_range(roofline),
            runs: self.runs,
            progress: progress_bar(self.request_count()),
        };
        let mut findings = Findings::new("raw", self);
        findings.ceilings = roofline.map(|roofline| roofline.ceilings.clone());

        for &depth in &self.depth {
            // The batch sizes of one depth reuse their contexts, so that each is prefilled once.
            let mut contexts = Vec::new();
            for &batch in &self.batch {
                let distinct = if self.shared { 1 } else { batch };
                while contexts.len() < distinct {
                    contexts.push(session.random_tokens(depth));
                }
                let batch_contexts: Vec<&[u32]> = (0..batch)
                    .map(|index| contexts[index % distinct].as_slice())
                    .collect();

                let case = self.case(depth, batch);
                session.progress.set_message(case.name());
                match session.time_case(case, &batch_contexts).await {
                    Ok(timings) => {
                        let row = summary::row(case, &timings, prices, roofline);
                        findings.rows.push(row);
                    }
                    Err(error) => findings.add_error(format!("{}: {error}", case.name())),
                }
            }
        }
        findings
    }
}

struct Session<'a> {
    client: &'a Client,
    token_range: Range<u32>,
    runs: usize,
    progress: ProgressBar,
}

impl Session<'_> {
    /// These are not seeded, since a prompt that an earlier run left in the server's cache would
    /// not be computed.
    fn random_tokens(&self, count: usize) -> Vec<u32> {
        (0..count)
            .map(|_| fastrand::u32(self.token_range.clone()))
            .collect()
    }

    async fn time_case(
        &self,
        case: Case,
        contexts: &[&[u32]],
    ) -> Result<CaseTimings, RequestError> {
        // The warm-up puts the contexts into the server's cache.
        let warm_up_tokens = case.output_tokens.min(WARM_UP_OUTPUT_TOKENS);
        self.time_batch(contexts, 1, warm_up_tokens, &mut Timings::default())
            .await?;

        let mut timings = CaseTimings::default();
        for _ in 0..self.runs {
            self.time_batch(contexts, case.prompt_tokens, 1, &mut timings.prefill)
                .await?;
            self.time_batch(contexts, 1, case.output_tokens, &mut timings.decode)
                .await?;
        }
        Ok(timings)
    }

    /// Adds `new_tokens` random tokens to each context, and asks for all their replies at once.
    async fn time_batch(
        &self,
        contexts: &[&[u32]],
        new_tokens: usize,
        output_tokens: usize,
        timings: &mut Timings,
    ) -> Result<(), RequestError> {
        let mut requests = Vec::new();
        for context in contexts {
            let mut prompt = context.to_vec();
            prompt.extend(self.random_tokens(new_tokens));
            requests.push(self.complete(json!({"prompt": prompt}), output_tokens));
        }

        let start = Instant::now();
        let replies = try_join_all(requests).await?;
        timings.walls.push(start.elapsed());
        timings.replies.extend(replies);
        Ok(())
    }

    async fn complete(&self, body: Value, output_tokens: usize) -> Result<Reply, RequestError> {
        let length = Length::Exactly(output_tokens);
        let reply = self.client.stream(COMPLETIONS, body, length).await?;
        self.progress.inc(1);

        let received = reply.usage.output;
        if received != output_tokens as u64 {
            return Err(format!(
                "a reply had {received} tokens, not {output_tokens}; the context may be too short"
            ));
        }
        Ok(reply)
    }
}
