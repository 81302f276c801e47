//! Measures the real time that a step takes around the executor, to plan it and to commit it.
//!
//! Planning a step of 256 requests over a million cached tokens takes a median of 0.19 ms, or 0.91
//! ms if they share 16 long prefixes.

use std::time::Duration;

use reflexd_step::{Request, Token};

use crate::machine::{Eviction, Machine};
use crate::world::TierSizes;

const REQUESTS: usize = 256;
/// The shared prefixes have this many tokens together.
const CACHED_TOKENS: usize = 1 << 20;
/// Each prompt has this many tokens of its own after its prefix.
const NEW_TOKENS: usize = 100;
const TIMED_STEPS: usize = 3000;
/// During these steps the pool fills and starts to evict.
const WARM_UP_STEPS: usize = 3000;

/// Keeps `REQUESTS` requests running. Each that ends is followed by another.
struct Workload {
    machine: Machine,
    num_prefixes: usize,
    num_submitted: usize,
    /// How many requests the next step must submit first.
    num_missing: usize,
}

impl Workload {
    /// Returns once the shared prefixes are cached.
    fn new(num_prefixes: usize) -> Self {
        let sizes = TierSizes {
            device: CACHED_TOKENS * 5 / 4,
            host: CACHED_TOKENS,
            disk: 0,
        };
        let mut machine = Machine::new(sizes, 20_000, Eviction::WithGrace);
        for index in 0..num_prefixes {
            let request = Request {
                prompt: prefix(index, num_prefixes),
                ..Request::default()
            };
            machine.submit(request, false);
        }
        while !machine.is_idle() {
            machine.step_or_wait_until(machine.now());
        }
        machine.take_num_ended();

        Self {
            machine,
            num_prefixes,
            num_submitted: 0,
            num_missing: REQUESTS,
        }
    }

    /// Replies have from 50 to 305 tokens.
    fn submit_next(&mut self) {
        let index = self.num_submitted;
        self.num_submitted += 1;

        let mut prompt = prefix(index % self.num_prefixes, self.num_prefixes);
        let own_token = Token((self.num_prefixes + index) as u32);
        prompt.extend([own_token; NEW_TOKENS]);
        let request = Request {
            prompt,
            max_tokens: 50 + index % REQUESTS,
            ..Request::default()
        };
        self.machine.submit(request, true);
    }

    /// Returns the real time that the step took.
    fn step(&mut self) -> Duration {
        for _ in 0..self.num_missing {
            self.submit_next();
        }
        let time = self.machine.step_or_wait_until(self.machine.now());
        self.num_missing = self.machine.take_num_ended();
        time
    }
}

fn prefix(index: usize, num_prefixes: usize) -> Vec<Token> {
    vec![Token(index as u32); CACHED_TOKENS / num_prefixes]
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub(crate) fn report() {
    println!(
        "{:<34}{:>8}{:>8}{:>16}",
        "A step of 256 requests, ms", "median", "99%", "all arriving"
    );
    for num_prefixes in [REQUESTS, 16] {
        let mut workload = Workload::new(num_prefixes);
        let all_arriving = workload.step();
        for _ in 1..WARM_UP_STEPS {
            workload.step();
        }

        let mut times = Vec::with_capacity(TIMED_STEPS);
        for _ in 0..TIMED_STEPS {
            times.push(workload.step());
        }
        times.sort();

        let prefix_tokens = CACHED_TOKENS / num_prefixes;
        let name = format!("{num_prefixes} prefixes of {prefix_tokens} tokens");
        println!(
            "{name:<34}{:>8.2}{:>8.2}{:>16.1}",
            milliseconds(times[TIMED_STEPS / 2]),
            milliseconds(times[TIMED_STEPS * 99 / 100]),
            milliseconds(all_arriving)
        );
    }
}
