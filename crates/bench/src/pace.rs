//! Starts tasks at a fixed concurrency, or at an arrival rate.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, sleep_until};

#[derive(Args, Clone, Copy, Serialize)]
pub(crate) struct Pace {
    /// Keep this many tasks going at once [default: 8 agents, or 1 decision]
    #[arg(long, value_name = "N")]
    pub(crate) concurrency: Option<NonZeroUsize>,

    /// Or start this many a second, at random times, however many are going
    #[arg(long, value_name = "TASKS", conflicts_with = "concurrency", value_parser = parse_rate)]
    rate: Option<f64>,
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(rate) if (1e-4..=1e6).contains(&rate) => Ok(rate),
        _ => Err("it must be from 0.0001 to 1000000"),
    }
}

impl Pace {
    pub(crate) fn with_default_concurrency(mut self, concurrency: usize) -> Self {
        if self.concurrency.is_none() && self.rate.is_none() {
            self.concurrency = NonZeroUsize::new(concurrency);
        }
        self
    }

    /// Returns the tasks' outcomes in any order, and the time until the last one ended.
    pub(crate) async fn run<T>(
        self,
        tasks: impl Iterator<Item = impl Future<Output = T>>,
    ) -> (Vec<T>, Duration) {
        let start = Instant::now();
        let outcomes = match self.rate {
            Some(rate) => run_at_rate(tasks, rate, start).await,
            None => {
                let concurrency = self.concurrency.map_or(1, NonZeroUsize::get);
                let running = stream::iter(tasks).buffer_unordered(concurrency);
                running.collect().await
            }
        };
        (outcomes, start.elapsed())
    }
}

/// Arrivals are a Poisson process. It is seeded, so that every server gets the same ones.
async fn run_at_rate<T>(
    tasks: impl Iterator<Item = impl Future<Output = T>>,
    rate: f64,
    start: Instant,
) -> Vec<T> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut due = start;
    let mut scheduled = Vec::new();
    for task in tasks {
        scheduled.push(async move {
            sleep_until(due).await;
            task.await
        });
        let gap_s = -(1.0 - random.f64()).ln() / rate;
        due += Duration::from_secs_f64(gap_s);
    }
    join_all(scheduled).await
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::time::sleep;

    use super::*;

    struct Load {
        most_at_once: usize,
        last_start_s: u64,
    }

    /// Runs 400 tasks that take 1,000 seconds each.
    async fn run_slow_tasks(pace: Pace) -> Load {
        let start = Instant::now();
        let running = Cell::new(0);
        let most_at_once = Cell::new(0);
        let task = async |_| {
            let start_s = start.elapsed().as_secs();
            running.set(running.get() + 1);
            most_at_once.set(most_at_once.get().max(running.get()));
            sleep(Duration::from_secs(1000)).await;
            running.set(running.get() - 1);
            start_s
        };

        let (starts_s, _) = pace.run((0..400).map(task)).await;
        Load {
            most_at_once: most_at_once.get(),
            last_start_s: starts_s.into_iter().max().unwrap(),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_concurrency_waits_for_slow_tasks() {
        let pace = Pace {
            concurrency: NonZeroUsize::new(3),
            rate: None,
        };
        assert_eq!(run_slow_tasks(pace).await.most_at_once, 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_rate_does_not_wait_for_slow_tasks() {
        let pace = Pace {
            concurrency: None,
            rate: Some(2.0),
        };
        let load = run_slow_tasks(pace).await;
        assert_eq!(load.most_at_once, 400);
        let last_start_s = load.last_start_s;
        assert!((170..230).contains(&last_start_s), "{last_start_s}");
    }
}
