//! The kernel tests would notice a missing barrier or wait: the emulator leaves out each in turn, and a test must fail.

use std::ffi::OsStr;
use std::process::Command;
use std::{env, fs};

use crate::driver::repository;

/// Runs one test of this binary in a process of its own.
fn passes(test: &str, variable: &str, value: impl AsRef<OsStr>) -> bool {
    let runner = env::var("REFLEXD_TEST_RUNNER").unwrap_or_default();
    let mut command = Command::new("env");
    command
        .args(runner.split_whitespace())
        .arg(env::current_exe().unwrap())
        .args(["--exact", test]);
    let output = command
        .env(format!("REFLEXD_EMULATOR_{variable}"), value)
        .output()
        .unwrap();
    String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed")
}

#[test]
fn the_emulator_exposes_any_missing_barrier() {
    const TEST: &str = "a_case_for_every_barrier_matches";
    let is_barrier = |line: &str| {
        ["__syncthreads();", "__syncwarp();", "wait_for_copies();"].contains(&line.trim())
    };
    let mut sites = Vec::new();
    for file in fs::read_dir(repository().join("kernels"))
        .unwrap()
        .map(Result::unwrap)
    {
        let source = fs::read_to_string(file.path()).unwrap_or_default();
        let barriers = (1..)
            .zip(source.lines())
            .filter(|(_, line)| is_barrier(line));
        sites
            .extend(barriers.map(|(number, _)| format!("{}:{number}", file.file_name().display())));
    }
    assert!(sites.len() >= 7 && passes(TEST, "SKIP", "all.cu:1"));
    sites.retain(|site| passes(TEST, "SKIP", site));
    assert_eq!(sites, [""; 0], "these could go missing unnoticed");
}

#[test]
fn the_emulator_exposes_any_missing_wait_for_the_stream() {
    const TEST: &str = "a_case_for_every_wait_matches";
    let trace = tempfile::NamedTempFile::new().unwrap();
    assert!(passes(TEST, "TRACE", trace.path()));
    assert_eq!(
        fs::read_to_string(trace.path())
            .unwrap()
            .matches("cuStreamSynchronize")
            .count(),
        2
    );
    assert_eq!(
        [1, 2, 3].map(|wait| passes(TEST, "SKIP", format!("wait:{wait}"))),
        [false, false, true]
    );
}

#[test]
fn the_emulator_exposes_any_missing_wait_for_rows() {
    let skipped = [
        "nothing",
        "stream-waits-for-copy",
        "stream-waits-for-kernel",
        "host-waits-for-event",
    ];
    assert_eq!(
        skipped.map(|wait| passes("rows_from_the_host_match_exactly", "SKIP", wait)),
        [true, false, false, false]
    );
}
