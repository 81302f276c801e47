//! Starts tasks by concurrency or by arrival rate, and shows how far they are.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use tokio::time::{Instant, sleep_until};

#[derive(Args, Clone, Copy, Serialize)]
pub(super) struct Pace {
    /// Keep this many tasks going at once [default: 8 agents, or 1 decision]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,

    /// Or start this many a second, at random times, however many are going
    #[arg(long, value_name = "TASKS", conflicts_with = "concurrency", value_parser = rate)]
    rate: Option<f64>,
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate| (1e-4..=1e6).contains(rate))
        .ok_or("it must be from 0.0001 to 1000000")
}

pub(super) fn progress(requests: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} requests, {elapsed} {msg}");
    let bar = ProgressBar::new(requests as u64).with_finish(ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

impl Pace {
    pub(super) fn or_concurrency(self, usual: usize) -> Self {
        Self {
            concurrency: self
                .concurrency
                .or(NonZeroUsize::new(usual).filter(|_| self.rate.is_none())),
            ..self
        }
    }

    /// Returns the outcomes in any order, and the time until the last.
    pub(super) async fn run<T>(
        self,
        tasks: impl Iterator<Item = impl Future<Output = T>>,
    ) -> (Vec<T>, Duration) {
        let start = Instant::now();
        let outcomes = match self.rate {
            None => {
                stream::iter(tasks)
                    .buffer_unordered(self.concurrency.map_or(1, NonZeroUsize::get))
                    .collect()
                    .await
            }
            Some(rate) => {
                // Poisson arrivals, and the same ones for every server.
                let (mut random, mut next) = (fastrand::Rng::with_seed(0), start);
                let timed = tasks.map(|task| {
                    let due = next;
                    next += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / rate);
                    async move {
                        sleep_until(due).await;
                        task.await
                    }
                });
                join_all(timed).await
            }
        };
        (outcomes, start.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_rate_does_not_wait_for_slow_tasks_and_a_concurrency_does() {
        let most_at_once = async |pace: Pace| {
            let (going, start) = (Cell::new(0), Instant::now());
            let task = async |_| {
                let (before, began) = (going.replace(going.get() + 1), start.elapsed());
                sleep(Duration::from_secs(1000)).await;
                going.set(going.get() - 1);
                (before + 1, began.as_secs())
            };
            pace.run((0..400).map(task))
                .await
                .0
                .into_iter()
                .max()
                .unwrap()
        };
        assert_eq!(
            most_at_once(Pace {
                concurrency: NonZeroUsize::new(3),
                rate: None
            })
            .await
            .0,
            3
        );
        let (at_once, last_start) = most_at_once(Pace {
            concurrency: None,
            rate: Some(2.0),
        })
        .await;
        assert!(
            at_once == 400 && (170..230).contains(&last_start),
            "{at_once} {last_start}"
        );
    }
}
