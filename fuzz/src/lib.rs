//! What must hold of each of reflexd's parsers, whatever it is given. Seeded tests and libFuzzer share these checks.

mod entries;
mod events;
mod gguf;
#[cfg(test)]
mod mutations;
mod output;
mod replies;
mod requests;

use std::path::{Path, PathBuf};

pub struct Target {
    pub name: &'static str,
    /// Panics if a property fails. Returns whether the parser got something out of the input.
    pub check: fn(&[u8]) -> bool,
    /// Good inputs.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub static TARGETS: [Target; 5] = [
    Target {
        name: "requests",
        check: requests::check,
        seeds: requests::seeds,
    },
    Target {
        name: "replies",
        check: replies::check,
        seeds: replies::seeds,
    },
    Target {
        name: "output",
        check: output::check,
        seeds: output::seeds,
    },
    Target {
        name: "gguf",
        check: gguf::check,
        seeds: gguf::seeds,
    },
    Target {
        name: "entries",
        check: entries::check,
        seeds: entries::seeds,
    },
];

fn tiny(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../models/tiny")
        .join(name)
}

/// In the files of seeds, a blank line stands between two.
fn paragraphs(text: &str) -> Vec<Vec<u8>> {
    text.trim_end().split("\n\n").map(Vec::from).collect()
}
