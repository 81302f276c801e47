//! Checks that the kernel tests would notice a missing barrier or wait. The emulator leaves out
//! each in turn, and a test must then fail.

use std::ffi::OsStr;
use std::process::Command;
use std::{env, fs};

use crate::driver::repository;

const BARRIERS: [&str; 3] = ["__syncthreads()", "__syncwarp()", "wait_for_copies()"];

/// Runs one test of this binary in a process of its own, with a setting for the emulator.
fn passes(test: &str, setting: &str, value: impl AsRef<OsStr>) -> bool {
    let runner = env::var("REFLEXD_TEST_RUNNER").unwrap_or_default();
    let output = Command::new("env")
        .args(runner.split_whitespace())
        .arg(env::current_exe().unwrap())
        .args(["--exact", test])
        .env(format!("REFLEXD_EMULATOR_{setting}"), value)
        .output()
        .unwrap();

    // A test that never started must not be taken for one that noticed a fault.
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        report.contains("running 1 test"),
        "{test} did not run: {report}"
    );
    report.contains("ok. 1 passed")
}

/// Every call of a barrier in the kernels, as `file:line`.
fn barrier_sites() -> Vec<String> {
    let mut sites = Vec::new();
    for entry in fs::read_dir(repository().join("kernels")).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().into_string().unwrap();
        if !name.ends_with(".cu") && !name.ends_with(".cuh") {
            continue;
        }
        let source = fs::read_to_string(entry.path()).unwrap();
        for (number, line) in (1..).zip(source.lines()) {
            if calls_a_barrier(line) {
                sites.push(format!("{name}:{number}"));
            }
        }
    }
    sites
}

/// A barrier counts even if it shares its line with other code or with a comment.
fn calls_a_barrier(line: &str) -> bool {
    let code = line.split_once("//").map_or(line, |(code, _)| code);
    BARRIERS
        .iter()
        .any(|barrier| code.contains(&format!("{barrier};")))
}

#[test]
fn the_emulator_exposes_any_missing_barrier() {
    const TEST: &str = "a_case_for_every_barrier_matches";
    let mut sites = barrier_sites();
    assert!(sites.len() >= 12, "only these were found: {sites:?}");
    // This line has no barrier, so nothing is left out.
    assert!(passes(TEST, "SKIP", "all.cu:1"));

    sites.retain(|site| passes(TEST, "SKIP", site));
    assert!(
        sites.is_empty(),
        "these could go missing unnoticed: {sites:?}"
    );
}

#[test]
fn the_emulator_exposes_any_missing_wait_for_the_stream() {
    const TEST: &str = "a_case_for_every_wait_matches";
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(passes(TEST, "TRACE", file.path()));
    let trace = fs::read_to_string(file.path()).unwrap();
    assert_eq!(trace.matches("cuStreamSynchronize").count(), 2);

    assert!(!passes(TEST, "SKIP", "wait:1"));
    assert!(!passes(TEST, "SKIP", "wait:2"));
    assert!(passes(TEST, "SKIP", "wait:3"));
}

#[test]
fn the_emulator_exposes_any_missing_wait_for_rows() {
    const TEST: &str = "rows_from_the_host_match_exactly";
    assert!(passes(TEST, "SKIP", "nothing"));
    for wait in [
        "stream-waits-for-copy",
        "stream-waits-for-kernel",
        "host-waits-for-event",
    ] {
        assert!(
            !passes(TEST, "SKIP", wait),
            "{wait} could go missing unnoticed"
        );
    }
}
