//! The real scheduler under a fake executor, on a virtual clock: how much it reuses of real traces, and how long it plans.
//!
//!     cargo bench -p reflexd-engine --bench traces -- FOLDER
//!
//! The folder has the traces of callanjfox/kv-cache-tester. It fails if the tiers lose a point against unlimited room, or if
//! the policy of eviction does not beat LRU.

mod machine;
mod planning;
mod trace;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use self::machine::{Machine, Room};
use self::trace::Arrival;

/// The tokens that an H100 computes in a second, roughly: of a dense 8B model, and of a small mixture of experts.
const SPEEDS: [u32; 2] = [20_000, 100_000];

/// The share of the prompts' tokens that came from each tier, and that was written to the disk, in percent.
fn replay(arrivals: &[Arrival], room: Room, speed: u32, is_lru: bool) -> [f64; 4] {
    let (mut machine, mut coming) = (
        Machine::new(room, speed, is_lru),
        arrivals.iter().peekable(),
    );
    while let Some(next) = coming
        .peek()
        .map(|arrival| arrival.time)
        .or((!machine.is_idle()).then_some(Duration::MAX))
    {
        match next <= machine.now() {
            true => coming
                .next()
                .into_iter()
                .for_each(|arrival| machine.submit(arrival.request(), arrival.calls_a_tool)),
            false => drop(machine.step_or_wait_until(next)),
        }
    }
    let tokens: usize = arrivals.iter().map(|arrival| arrival.tokens).sum();
    machine
        .totals()
        .map(|reused| 100.0 * reused as f64 / tokens as f64)
}

/// Prints a table, and returns whether its figures are as they should be.
fn compare(arrivals: &[Arrival], speed: u32) -> bool {
    let on_device = |device| Room {
        device,
        host: 0,
        disk: 0,
    };
    let title = format!("% reused, at {speed} tokens/s");
    println!(
        "{title:<34}{:>8}{:>8}{:>8}{:>8}{:>8}",
        "all", "device", "host", "disk", "written"
    );
    let [unlimited, tiered, ours, lru] = [
        ("Unlimited", on_device(1 << 23), false),
        (
            "400,000 + 800,000 + 1,600,000",
            Room {
                device: 400_000,
                host: 800_000,
                disk: 1_600_000,
            },
            false,
        ),
        ("400,000", on_device(400_000), false),
        ("400,000, LRU", on_device(400_000), true),
    ]
    .map(|(name, room, is_lru)| {
        let [device, host, disk, written] = replay(arrivals, room, speed, is_lru);
        println!(
            "{name:<34}{:>8.1}{device:>8.1}{host:>8.1}{disk:>8.1}{written:>8.1}",
            device + host + disk
        );
        device + host + disk
    });
    println!();
    unlimited - tiered < 1.0 && ours > lru
}

fn main() -> ExitCode {
    let Some(folder) = std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with("--"))
    else {
        eprintln!("name the folder of traces, by an absolute path");
        return ExitCode::FAILURE;
    };
    let arrivals = trace::read_all(Path::new(&folder)).expect("the traces can be read");
    let outcomes = SPEEDS.map(|speed| compare(&arrivals, speed));
    planning::report();
    if outcomes.contains(&false) {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}
