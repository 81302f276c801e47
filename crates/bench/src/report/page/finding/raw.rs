//! The finding of prefill and decode, over all their cases.

use std::cmp::Reverse;

use reflexd_formatting::{Better, counted, listed};

use super::Wording;
use super::sentence::{Sentence, quoted};
use super::standing::best_first;
use crate::report::figures::Figure;
use crate::report::page::noise;
use crate::report::page::runs::{Mode, Run};
use crate::report::page::units::number;

pub(super) const WORDING: Wording = Wording {
    opening: "in a test of raw speed, ",
    alone,
    ranked,
    summary,
};

/// The waits that a winner may lose on, each with the words for it.
const WAITS: [(Figure, &str); 2] = [
    (Figure::ColdFirstToken, "a new prompt"),
    (Figure::CachedFirstToken, "a known prompt"),
];

/// A clear lead in one case.
struct Win {
    run: usize,
    /// The winner's rate, over that of the next run.
    ratio: f64,
}

/// As in `40 to 120`, or one number if both ends read the same.
fn range(values: impl Iterator<Item = f64> + Clone, format: fn(f64) -> String) -> Option<String> {
    let low = format(values.clone().reduce(f64::min)?);
    let high = format(values.reduce(f64::max)?);
    if low == high {
        return Some(low);
    }
    Some(format!("{low} to {high}"))
}

fn summary(run: &Run<'_>) -> Option<String> {
    let rates = |figure| range(run.rows().iter().filter_map(|row| row.get(figure)), number);
    Some(format!(
        "read prompts at {} tokens a second and wrote replies at {}",
        rates(Figure::PrefillRate)?,
        rates(Figure::DecodeRate)?
    ))
}

fn alone(sentence: &mut Sentence, run: &Run<'_>) {
    let summary = summary(run).unwrap_or_else(|| "has no figure for speed".into());
    sentence.say(&format!("{} {summary}", quoted(run)));
    if run.done(Mode::Raw) > 1 {
        sentence.say(", depending on the load");
    }
    let failed = run.failed(Mode::Raw);
    if failed > 0 {
        let tried = counted(run.tried(Mode::Raw), "case");
        sentence.say(&format!(", but failed {failed} of its {tried}"));
    }
}

/// The names of the cases that every run has.
pub(super) fn common_cases<'a>(runs: &[&'a Run<'_>]) -> Vec<&'a str> {
    let mut cases = Vec::new();
    for row in runs.iter().take(1).flat_map(|run| run.rows()) {
        let name = row.name.as_str();
        if runs.iter().all(|run| run.row(name).is_some()) && !cases.contains(&name) {
            cases.push(name);
        }
    }
    cases
}

fn ranked(sentence: &mut Sentence, runs: &[&Run<'_>]) {
    let cases = common_cases(runs);
    sentence.say(&format!(
        "over {} in common, ",
        counted(cases.len(), "case")
    ));
    tell(
        sentence,
        runs,
        &cases,
        Figure::PrefillRate,
        "reading prompts",
    );
    sentence.say(", and ");
    tell(
        sentence,
        runs,
        &cases,
        Figure::DecodeRate,
        "writing replies",
    );
    for leader in leaders(runs, &cases) {
        tell_longer_waits(sentence, runs, &cases, runs[leader]);
    }
}

/// The runs with the most wins, which a reader would take for the best.
fn leaders(runs: &[&Run<'_>], cases: &[&str]) -> Vec<usize> {
    let mut wins = vec![0; runs.len()];
    for figure in [Figure::PrefillRate, Figure::DecodeRate] {
        for win in cases.iter().filter_map(|case| win(runs, case, figure)) {
            wins[win.run] += 1;
        }
    }
    let most = wins.iter().copied().fold(1, usize::max);
    (0..runs.len()).filter(|&run| wins[run] == most).collect()
}

fn tell_longer_waits(sentence: &mut Sentence, runs: &[&Run<'_>], cases: &[&str], run: &Run<'_>) {
    for (figure, prompt) in WAITS {
        let lag = |case: &&str| {
            let wait = |run: &&Run<'_>| run.row(case)?.get(figure);
            let own = wait(&run)?;
            let least = runs.iter().filter_map(wait).fold(own, f64::min);
            (!noise::are_close(own, least)).then_some(own / least)
        };
        let lags: Vec<f64> = cases.iter().filter_map(lag).collect();
        let Some(worst) = lags.iter().copied().reduce(f64::max) else {
            continue;
        };
        sentence.say(&format!(
            ", but after {prompt} {} was slower to start replying in {} of {}",
            quoted(run),
            lags.len(),
            counted(cases.len(), "case")
        ));
        sentence.aside(&format!("taking up to {worst:.1} times as long"));
    }
}

fn win(runs: &[&Run<'_>], case: &str, figure: Figure) -> Option<Win> {
    let rates = runs.iter().map(|run| run.row(case)?.get(figure));
    let [(run, best), (_, next), ..] = best_first(rates, Better::Higher)?[..] else {
        return None;
    };
    let ratio = best / next;
    (!noise::are_close(best, next)).then_some(Win { run, ratio })
}

fn tell(sentence: &mut Sentence, runs: &[&Run<'_>], cases: &[&str], figure: Figure, work: &str) {
    let wins: Vec<Win> = cases
        .iter()
        .filter_map(|case| win(runs, case, figure))
        .collect();
    let Some(first) = wins.first() else {
        sentence.say(&format!("the lead at {work} was too close to call"));
        return;
    };

    let wins_of = |run: usize| wins.iter().filter(|win| win.run == run).count();
    if wins_of(first.run) == cases.len() {
        let ratios = wins.iter().map(|win| win.ratio);
        let ratios = range(ratios, |ratio| format!("{ratio:.1}")).unwrap_or_default();
        let predicate = format!("was fastest at {work} in each case");
        sentence.clause(quoted(runs[first.run]), &predicate);
        sentence.aside(&format!("{ratios} times as fast as the next"));
        return;
    }

    let mut winners: Vec<usize> = (0..runs.len()).filter(|&run| wins_of(run) > 0).collect();
    winners.sort_by_key(|&run| Reverse(wins_of(run)));
    let mut parts = Vec::new();
    for index in winners {
        let name = quoted(runs[index]);
        let won = counted(wins_of(index), "case");
        if parts.is_empty() {
            parts.push(format!("{name} was fastest at {work} in {won}"));
        } else {
            parts.push(format!("{name} in {won}"));
        }
    }
    sentence.say(&listed(parts));
    let close = cases.len() - wins.len();
    if close > 0 {
        sentence.aside(&format!("with {close} too close to call"));
    }
}
