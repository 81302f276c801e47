//! The real scheduler under a fake executor, on a virtual clock: how much it reuses of real traces,
//! and how long it takes to plan a step.
//!
//!     cargo bench -p reflexd-engine --bench traces -- FOLDER
//!
//! The folder has the traces of callanjfox/kv-cache-tester. The benchmark fails if the tiers lose a
//! percentage point against unlimited room, or if the policy of eviction does not beat LRU.

mod machine;
mod planning;
mod trace;
mod world;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use self::machine::{Eviction, Machine};
use self::trace::Arrival;
use self::world::TierSizes;

/// Roughly the tokens that an H100 computes in a second, of a dense 8B model and of a small mixture
/// of experts.
const SPEEDS: [u32; 2] = [20_000, 100_000];

const UNLIMITED: TierSizes = TierSizes {
    device: 1 << 23,
    host: 0,
    disk: 0,
};
const DEVICE_ONLY: TierSizes = TierSizes {
    device: 400_000,
    host: 0,
    disk: 0,
};
const TIERED: TierSizes = TierSizes {
    device: 400_000,
    host: 800_000,
    disk: 1_600_000,
};

fn replay(machine: &mut Machine, arrivals: &[Arrival]) {
    for arrival in arrivals {
        while machine.now() < arrival.time {
            machine.step_or_wait_until(arrival.time);
        }
        machine.submit(arrival.request(), arrival.calls_a_tool);
    }
    while !machine.is_idle() {
        machine.step_or_wait_until(Duration::MAX);
    }
}

/// Replays the arrivals and prints a row of the table. Returns the percentage of the prompts'
/// tokens that were reused.
fn measure(name: &str, mut machine: Machine, arrivals: &[Arrival]) -> f64 {
    replay(&mut machine, arrivals);

    let prompt_tokens: usize = arrivals.iter().map(|arrival| arrival.num_tokens).sum();
    let percent = |tokens: usize| 100.0 * tokens as f64 / prompt_tokens as f64;
    let reused = machine.reused();
    let all = percent(reused.tokens());
    println!(
        "{name:<34}{all:>8.1}{:>8.1}{:>8.1}{:>8.1}{:>8.1}",
        percent(reused.device),
        percent(reused.host),
        percent(reused.disk),
        percent(machine.tokens_written_to_disk())
    );
    all
}

/// Prints a table, and returns whether its figures are as they should be.
fn compare(arrivals: &[Arrival], speed: u32) -> bool {
    let title = format!("% reused, at {speed} tokens/s");
    println!(
        "{title:<34}{:>8}{:>8}{:>8}{:>8}{:>8}",
        "all", "device", "host", "disk", "written"
    );

    let row = |name, sizes, eviction| measure(name, Machine::new(sizes, speed, eviction), arrivals);
    let unlimited = row("Unlimited", UNLIMITED, Eviction::WithGrace);
    let tiered = row("400,000 + 800,000 + 1,600,000", TIERED, Eviction::WithGrace);
    let with_grace = row("400,000", DEVICE_ONLY, Eviction::WithGrace);
    let plain_lru = row("400,000, LRU", DEVICE_ONLY, Eviction::PlainLru);
    println!();

    unlimited - tiered < 1.0 && with_grace > plain_lru
}

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let Some(folder) = arguments.find(|argument| !argument.starts_with("--")) else {
        eprintln!("name the folder of traces, by an absolute path");
        return ExitCode::FAILURE;
    };
    let arrivals = trace::read_all(Path::new(&folder)).expect("the traces can be read");

    let mut exit_code = ExitCode::SUCCESS;
    for speed in SPEEDS {
        if !compare(&arrivals, speed) {
            exit_code = ExitCode::FAILURE;
        }
    }
    planning::report();
    exit_code
}
