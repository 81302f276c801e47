//! The finding of labelled decisions.

use reflexd_formatting::{Better, counted, percent};

use super::Wording;
use super::sentence::{Sentence, quoted};
use super::standing::{Contest, time_contest};
use crate::report::figures::Figure;
use crate::report::page::noise;
use crate::report::page::runs::{Mode, Run};
use crate::report::page::units::Unit;
use crate::report::row::Row;

pub(super) const WORDING: Wording = Wording {
    opening: "on questions with known answers, ",
    alone,
    ranked,
    summary,
};

const ACCURACY: Contest = Contest {
    figure: Figure::Accuracy,
    unit: Unit::Share(""),
    better: Better::Higher,
    won: "was right most often",
    subject: "right answers",
};
const LATENCY: Contest = time_contest(
    Figure::Latency50,
    Unit::Milliseconds,
    "typically answered soonest",
    "the typical wait",
);

fn summary(run: &Run<'_>) -> Option<String> {
    let done = run.done(Mode::Decisions);
    let right = (run.get(Figure::Accuracy)? * done as f64).round();
    Some(format!("got {right} of {done} right"))
}

fn alone(sentence: &mut Sentence, run: &Run<'_>) {
    let (Some(summary), Some(accuracy)) = (summary(run), run.get(Figure::Accuracy)) else {
        sentence.say(&format!("{} has no figure for right answers", quoted(run)));
        return;
    };
    sentence.say(&format!("{} {summary}", quoted(run)));
    sentence.aside(&percent(accuracy));

    let failed = run.failed(Mode::Decisions);
    if failed > 0 {
        let failed = counted(failed, "other question");
        sentence.say(&format!(", but failed to answer {failed}"));
    } else if let Some(comparison) = against_upstream(run, accuracy) {
        sentence.say(&comparison);
    } else if let Some(latency) = run.get(Figure::Latency50) {
        let latency = Unit::Milliseconds.format(latency);
        sentence.say(&format!(", and typically answered in {latency}"));
    }
}

fn against_upstream(run: &Run<'_>, accuracy: f64) -> Option<String> {
    let upstream = run.upstream_row()?;
    if upstream.get(Figure::Failures)? > 0.0 {
        return Some(", but its upstream model had failures, so the two are not compared".into());
    }
    let alone = upstream.get(Figure::Accuracy)?;
    let count = run.done(Mode::Decisions) as f64;
    let relation = if accuracy == alone {
        "the same as"
    } else if noise::shares_are_close(accuracy, alone, count) {
        "too close to call against"
    } else if accuracy > alone {
        "better than"
    } else {
        "worse than"
    };

    let alone = percent(alone);
    let text = format!(", which is {relation} the {alone} of its upstream model alone");
    let costs = [wait_against(run, upstream), fees_against(run)];
    let costs: Vec<String> = costs.into_iter().flatten().collect();
    if costs.is_empty() {
        return Some(text);
    }
    Some(format!("{text}. It {}", costs.join(", and ")))
}

fn wait_against(run: &Run<'_>, upstream: &Row) -> Option<String> {
    if run.done(Mode::Decisions) < noise::MIN_REQUESTS {
        return None;
    }
    let own = run.get(Figure::Latency50)?;
    let alone = upstream.get(Figure::Latency50)?;
    Some(if noise::are_close(own, alone) {
        "typically took about as long".into()
    } else if own > alone {
        format!("typically took {:.1} times as long", own / alone)
    } else {
        format!("typically answered {:.1} times as fast", alone / own)
    })
}

fn fees_against(run: &Run<'_>) -> Option<String> {
    let share = percent(run.get(Figure::FeeShare)?);
    Some(format!(
        "paid {share} of that model's fees, not counting spot checks, which cost extra"
    ))
}

fn ranked(sentence: &mut Sentence, runs: &[&Run<'_>]) {
    ACCURACY.tell(sentence, runs);
    sentence.say(", and ");
    LATENCY.tell(sentence, runs);
}
