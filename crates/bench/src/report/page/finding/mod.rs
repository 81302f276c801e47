//! Says in a sentence or two what the runs found.

mod decisions;
mod raw;
mod replay;
mod sentence;
mod standing;
#[cfg(test)]
mod tests;

use reflexd_formatting::{counted, listed};

use self::sentence::{Sentence, quoted};
use super::noise::MIN_REQUESTS;
use super::runs::{Benchmark, Mode, Run};

/// Several benchmarks share the sentence, so each leaves its asides to its own section.
pub(super) fn of_page(benchmarks: &[Benchmark<'_>]) -> String {
    if let [benchmark] = benchmarks {
        return of_benchmark(benchmark);
    }
    let parts: Vec<String> = benchmarks.iter().map(|part| sentence(part).brief).collect();
    sentence::finished(&parts.join("; "))
}

pub(super) fn of_benchmark(benchmark: &Benchmark<'_>) -> String {
    sentence::finished(&sentence(benchmark).full)
}

/// What a mode has to say. Each function adds to a sentence that has its `opening`.
struct Wording {
    opening: &'static str,
    /// Describes a run that finished at least one task.
    alone: fn(&mut Sentence, &Run<'_>),
    /// Ranks two or more runs that finished the same work.
    ranked: fn(&mut Sentence, &[&Run<'_>]),
    /// A run's main figure, for when it is not ranked.
    summary: fn(&Run<'_>) -> Option<String>,
}

fn sentence(benchmark: &Benchmark<'_>) -> Sentence {
    let mode = benchmark.mode;
    let wording = match mode {
        Mode::Raw => raw::WORDING,
        Mode::Replay => replay::WORDING,
        Mode::Decisions => decisions::WORDING,
        Mode::Unknown => return Sentence::new("this release cannot judge runs of an unknown mode"),
    };
    let mut sentence = Sentence::new(wording.opening);
    match &benchmark.runs[..] {
        [run] if run.done(mode) == 0 => sentence.say(&failure(mode, run)),
        [run] => (wording.alone)(&mut sentence, run),
        runs => compare(&mut sentence, &wording, mode, runs),
    }
    sentence
}

fn compare(sentence: &mut Sentence, wording: &Wording, mode: Mode, runs: &[Run<'_>]) {
    // A failure shortens a run's work. In a raw run it only takes away a case.
    let is_rankable = |run: &&Run<'_>| {
        let is_whole = mode == Mode::Raw || run.failed(mode) == 0;
        is_whole && run.done(mode) > 0
    };
    let rankable: Vec<&Run<'_>> = runs.iter().filter(is_rankable).collect();
    let failures: Vec<String> = runs
        .iter()
        .filter(|run| run.failed(mode) > 0 || run.done(mode) == 0)
        .map(|run| failure(mode, run))
        .collect();

    if rankable.len() < 2 {
        let failures = listed(failures);
        sentence.say(&format!("the runs cannot be ranked, because {failures}"));
        summarize(sentence, wording, &rankable);
        return;
    }
    match obstacle(mode, &rankable) {
        Some(obstacle) => {
            sentence.say(&format!("the runs cannot be ranked, because {obstacle}"));
            summarize(sentence, wording, &rankable);
        }
        None => (wording.ranked)(sentence, &rankable),
    }
    if !failures.is_empty() {
        sentence.say(&format!(", while {}", listed(failures)));
    }
    if rankable.len() < runs.len() {
        sentence.aside("left out of the comparison");
    }
}

/// Why runs that did not fail still cannot be ranked.
fn obstacle(mode: Mode, runs: &[&Run<'_>]) -> Option<String> {
    let flags = mode.differing_flags(runs);
    if !flags.is_empty() {
        return Some(format!(
            "they were given different work by {}",
            listed(flags)
        ));
    }
    if mode == Mode::Raw {
        let has_none_in_common = raw::common_cases(runs).is_empty();
        return has_none_in_common.then(|| "they have no case in common".into());
    }

    // A file may have changed between two runs, under the same name.
    let requests = runs[0].timed_requests(mode)?;
    if runs
        .iter()
        .any(|run| run.timed_requests(mode) != Some(requests))
    {
        return Some("they had different numbers of requests".into());
    }
    if requests < MIN_REQUESTS {
        return Some(format!("each had only {}", counted(requests, "request")));
    }
    replay::wrote_unequally(runs).then(|| "their replies differed in length".into())
}

fn summarize(sentence: &mut Sentence, wording: &Wording, runs: &[&Run<'_>]) {
    let summary = |run: &&Run<'_>| Some(format!("{} {}", quoted(run), (wording.summary)(run)?));
    let summaries = listed(runs.iter().filter_map(summary));
    if !summaries.is_empty() {
        sentence.aside(&summaries);
    }
}

fn failure(mode: Mode, run: &Run<'_>) -> String {
    let name = quoted(run);
    let tried = counted(run.tried(mode), mode.task());
    match run.failed(mode) {
        0 => format!("{name} measured nothing"),
        failed => format!("{name} failed {failed} of its {tried}"),
    }
}
