//! Reads the user's cases, and sets some aside.

use std::path::Path;

use anyhow::{Context, ensure};
use reflexd_user_files::text_file;

const MIN_CASES: usize = 8;
const MAX_FILE_BYTES: u64 = 64 << 20;

/// A case is passed in a variable, which Linux limits to twice this.
const MAX_CASE_BYTES: usize = 64 << 10;

pub struct Cases {
    /// A model reads the runs of these.
    pub(crate) training: Vec<String>,
    /// These decide whether a proposal is kept.
    pub(crate) validation: Vec<String>,
    /// These are run only once the search is over.
    pub(crate) held_out: Vec<String>,
}

impl Cases {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            ensure!(!path.is_dir(), "it is a folder");
            let is_small = path.metadata()?.len() < MAX_FILE_BYTES;
            ensure!(is_small, "it must be under {} MiB", MAX_FILE_BYTES >> 20);
            Self::parse(&text_file::read_start(path, MAX_FILE_BYTES)?)
        };
        read().with_context(|| format!("cannot use the cases in {}", path.display()))
    }

    /// Cases are split by their hash, so the order of the lines has no say in which are held out.
    fn parse(text: &str) -> anyhow::Result<Self> {
        let mut cases = Vec::new();
        for (index, line) in text.lines().map(str::trim).enumerate() {
            ensure!(
                line.len() <= MAX_CASE_BYTES && !line.contains('\0'),
                "line {}: a case may have at most {MAX_CASE_BYTES} bytes, and no NUL",
                index + 1
            );
            if !line.is_empty() {
                cases.push(line.to_owned());
            }
        }
        cases.sort_by_cached_key(|case| *blake3::hash(case.as_bytes()).as_bytes());
        cases.dedup();
        ensure!(
            cases.len() >= MIN_CASES,
            "it needs at least {MIN_CASES} different cases, one on each line, and has {}",
            cases.len()
        );

        let mut validation = cases.split_off(cases.len() / 2);
        let held_out = validation.split_off(validation.len() / 2);
        Ok(Self {
            training: cases,
            validation,
            held_out,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Cases;

    fn parts(text: &str) -> [Vec<String>; 3] {
        let cases = Cases::parse(text).unwrap();
        [cases.training, cases.validation, cases.held_out]
    }

    #[test]
    fn order_blanks_and_repeats_do_not_move_a_case() {
        let lines: Vec<String> = (0..20).map(|number| format!("case {number}")).collect();
        let clean = parts(&lines.join("\n"));
        assert_eq!(clean.each_ref().map(Vec::len), [10, 5, 5]);

        let untidy = lines
            .iter()
            .rev()
            .chain(&lines)
            .map(|line| format!(" {line}\t\n\n"));
        assert_eq!(parts(&untidy.collect::<String>()), clean);
    }
}
