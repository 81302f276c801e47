//! What must hold of each of reflexd's parsers, whatever it is given. The seeded tests and
//! libFuzzer share these checks.

mod encoding;
mod entries;
mod fixtures;
mod gguf;
#[cfg(test)]
mod mutations;
mod output;
mod replies;
mod requests;
#[cfg(test)]
mod tests;

pub struct Target {
    pub name: &'static str,
    /// Panics if a property fails. Returns whether the parser got something out of the input.
    pub check: fn(&[u8]) -> bool,
    /// Returns valid inputs, from which others are derived.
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
