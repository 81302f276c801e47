//! The finding of agents' conversations.

use reflexd_formatting::counted;

use super::Wording;
use super::sentence::{Sentence, quoted};
use super::standing::{Contest, time_contest};
use crate::report::figures::Figure;
use crate::report::page::runs::{Mode, Run};
use crate::report::page::units::Unit;

/// Runs whose replies differ by more than this share of their tokens did not do the same work.
const MAX_OUTPUT_GAP: f64 = 0.02;

pub(super) const WORDING: Wording = Wording {
    opening: "in a test of agent conversations, ",
    alone,
    ranked,
    summary,
};

const TOTAL_TIME: Contest = time_contest(
    Figure::Wall,
    Unit::Seconds,
    "finished soonest",
    "total time",
);
const WRITING: Contest = time_contest(
    Figure::TimePerToken,
    Unit::Milliseconds,
    "took the least time to write a token",
    "the time to write a token",
);
const STARTING: Contest = time_contest(
    Figure::FirstToken50,
    Unit::Milliseconds,
    "typically started its replies soonest",
    "the typical wait for a reply to start",
);

fn summary(run: &Run<'_>) -> Option<String> {
    let done = counted(run.done(Mode::Replay), "conversation");
    let time = Unit::Seconds.format(run.get(Figure::Wall)?);
    Some(format!("finished {done} in {time}"))
}

fn alone(sentence: &mut Sentence, run: &Run<'_>) {
    let outcome = match summary(run) {
        Some(summary) if run.failed(Mode::Replay) == 0 => format!("{} {summary}", quoted(run)),
        _ => super::failure(Mode::Replay, run),
    };
    sentence.say(&outcome);
    if let Some(wait) = run.get(Figure::FirstToken50) {
        let wait = Unit::Milliseconds.format(wait);
        sentence.say(&format!(
            ", and the replies that it gave typically started after {wait}"
        ));
    }
}

fn ranked(sentence: &mut Sentence, runs: &[&Run<'_>]) {
    // At a fixed rate of arrivals, the total time is mostly that of the schedule.
    let is_scheduled = runs[0].report.findings.workload["rate"].is_number();
    let contest = if is_scheduled { WRITING } else { TOTAL_TIME };
    contest.tell(sentence, runs);
    sentence.say(", and ");
    STARTING.tell(sentence, runs);
}

pub(super) fn wrote_unequally(runs: &[&Run<'_>]) -> bool {
    let tokens = || runs.iter().filter_map(|run| run.get(Figure::OutputTokens));
    let fewest = tokens().fold(f64::INFINITY, f64::min);
    tokens().any(|count| count > fewest * (1.0 + MAX_OUTPUT_GAP))
}
