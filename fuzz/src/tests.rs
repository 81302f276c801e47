//! The seeded tests, which run each target's check on its seeds and on damaged copies of them.

use std::panic::catch_unwind;

use fastrand::Rng;

use crate::TARGETS;
use crate::mutations::mutated_seed;

fn check_target(name: &str, cases: u64) {
    let target = TARGETS.iter().find(|target| target.name == name).unwrap();
    let seeds = (target.seeds)();
    for seed in &seeds {
        let is_accepted = (target.check)(seed);
        assert!(is_accepted, "a seed is refused: {}", seed.escape_ascii());
    }

    let mut accepted = 0;
    for case in 0..cases {
        let input = mutated_seed(&seeds, &mut Rng::with_seed(case));
        let Ok(is_accepted) = catch_unwind(|| (target.check)(&input)) else {
            panic!("case {case}: {}", input.escape_ascii());
        };
        accepted += u64::from(is_accepted);
    }

    let margin = cases / 20;
    assert!(
        (margin..cases - margin).contains(&accepted),
        "{accepted} of {cases} were accepted, which tests one side only"
    );
}

#[test]
fn requests() {
    check_target("requests", 3000);
}

#[test]
fn replies() {
    check_target("replies", 5000);
}

#[test]
fn output() {
    check_target("output", 5000);
}

#[test]
fn gguf() {
    check_target("gguf", 600);
}

#[test]
fn entries() {
    check_target("entries", 3000);
}
