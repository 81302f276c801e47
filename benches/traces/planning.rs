//! The real time of a step around the executor: planning it, and committing it.

use std::time::Duration;

use reflexd_step::{Request, Token};

use crate::machine::{Machine, Room};

const REQUESTS: usize = 256;
const CACHED_TOKENS: usize = 1 << 20;
const NEW_TOKENS: usize = 100;
const STEPS: usize = 3000;

/// Each request that ends is followed by another on its trunk. Replies have from 50 to 305 tokens.
fn step_times(trunks: usize) -> Vec<Duration> {
    let mut machine = Machine::new(
        Room {
            device: CACHED_TOKENS * 5 / 4,
            host: CACHED_TOKENS,
            disk: 0,
        },
        20_000,
        false,
    );
    let trunk = |index: usize| vec![Token(index as u32); CACHED_TOKENS / trunks];
    (0..trunks).for_each(|index| {
        machine.submit(
            Request {
                prompt: trunk(index),
                ..Request::default()
            },
            false,
        )
    });
    while !machine.is_idle() {
        machine.step_or_wait_until(machine.now());
    }
    machine.take_ended();
    let (mut owed, mut submitted, mut times) = (REQUESTS, 0, Vec::new());
    for step in 0..2 * STEPS {
        for _ in 0..owed {
            let prompt = [
                trunk(submitted % trunks),
                vec![Token((trunks + submitted) as u32); NEW_TOKENS],
            ]
            .concat();
            machine.submit(
                Request {
                    prompt,
                    max_tokens: 50 + submitted % REQUESTS,
                    ..Request::default()
                },
                true,
            );
            submitted += 1;
        }
        let time = machine.step_or_wait_until(machine.now());
        // In between, the pool fills and starts to evict.
        times.extend((step == 0 || step >= STEPS).then_some(time));
        owed = machine.take_ended();
    }
    times
}

pub(crate) fn report() {
    println!(
        "{:<34}{:>8}{:>8}{:>16}",
        "A step of 256 requests, ms", "median", "99%", "all arriving"
    );
    for trunks in [REQUESTS, 16] {
        let mut times: Vec<f64> = step_times(trunks)
            .iter()
            .map(|time| time.as_secs_f64() * 1e3)
            .collect();
        let first = times.remove(0);
        times.sort_by(f64::total_cmp);
        let name = format!("{trunks} prefixes of {} tokens", CACHED_TOKENS / trunks);
        println!(
            "{name:<34}{:>8.2}{:>8.2}{first:>16.1}",
            times[STEPS / 2],
            times[STEPS * 99 / 100]
        );
    }
}
