//! Says in one sentence what a calibration found.

use reflexd_cascade::Shortfall;
use reflexd_formatting::{counted, percent, with_commas};

use super::outcome::{PolicyOutcome, Shares};

/// `outcomes` go from the loosest policy to the strictest. The sentence is about the default one,
/// which is what a server does unless it is told otherwise.
pub(super) fn sentence(outcomes: &[PolicyOutcome<'_>; 3], tested: usize) -> String {
    let [loosest, default, _] = outcomes;
    if tested == 0 {
        return "No row could be tested, so nothing is known about this question yet.".into();
    }
    let test = format!("In a test on {}", counted(tested, "labelled row"));
    if let Some(success) = success(default, tested) {
        return format!("{test}, reflexd {success}, the default.");
    }

    let failure = match &default.result {
        Ok(certified) => format!(
            "reflexd was {} sure enough to answer by itself within the default limit of {} \
             wrong answers",
            if certified.shares.kept == 0.0 {
                "never"
            } else {
                "seldom"
            },
            percent(default.budget)
        ),
        Err(shortfall) => format!(
            "there was too little data to guarantee the default limit of {} wrong answers \
             (that {})",
            percent(default.budget),
            need(shortfall)
        ),
    };
    if let Some(success) = outcomes.iter().find_map(|outcome| success(outcome, tested)) {
        return format!("{test}, {failure}, but reflexd {success}.");
    }
    if let Some((name, kept)) = outcomes
        .iter()
        .find_map(|outcome| few_kept(outcome, tested))
    {
        return format!(
            "This question is not ready for reflexd to answer by itself: under the policy \
             “{name}” it {kept}, and {failure}."
        );
    }
    match &loosest.result {
        Err(shortfall) if default.result.is_err() => format!(
            "There is too little labelled data to guarantee reflexd's own answers to this \
             question: even the loosest limit, of {} wrong answers, {}.",
            percent(loosest.budget),
            need(shortfall)
        ),
        _ => format!("{test}, {failure}, and no policy let reflexd answer any row."),
    }
}

/// What a policy achieved, if it is of use.
fn success(outcome: &PolicyOutcome<'_>, tested: usize) -> Option<String> {
    let Shares { kept, loss } = outcome.certified()?.shares;
    if !outcome.is_useful() {
        return None;
    }
    Some(format!(
        "answered {} ({}) by itself and got {} of those wrong, which is {} of all rows \
         and within the {} allowed by the policy “{}”",
        rows(kept, tested),
        percent(kept),
        rows(loss, tested),
        percent(loss),
        percent(outcome.budget),
        outcome.name
    ))
}

/// The name of a policy that kept any row, and what came of that.
fn few_kept(outcome: &PolicyOutcome<'_>, tested: usize) -> Option<(&'static str, String)> {
    let shares = outcome.certified()?.shares;
    (shares.kept > 0.0).then(|| (outcome.name, answered_only(shares, tested)))
}

pub(super) fn answered_only(shares: Shares, tested: usize) -> String {
    format!(
        "answered only {} of {} and got {} wrong",
        rows(shares.kept, tested),
        counted(tested, "test row"),
        rows(shares.loss, tested)
    )
}

fn rows(share: f64, tested: usize) -> String {
    with_commas(&format!("{:.0}", share * tested as f64))
}

pub(super) fn need(shortfall: &Shortfall<'_>) -> String {
    let needed = counted(shortfall.needed, "test row");
    let rows = shortfall.rows;
    match shortfall.answer {
        Some(answer) => format!("needs {needed} labelled “{answer}”, and has {rows}"),
        None => format!("needs {needed}, and has {rows}"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::outcome::Certified;
    use super::*;

    type Outcome = Result<Certified, Shortfall<'static>>;

    fn keeps(kept: f64, loss: f64) -> Outcome {
        Ok(Certified {
            threshold: 0.9,
            audited: 0.5,
            shares: Shares { kept, loss },
        })
    }

    fn lacks(answer: Option<&'static str>, rows: usize, needed: usize) -> Outcome {
        Err(Shortfall {
            answer,
            rows,
            needed,
        })
    }

    fn finding(tested: usize, fast: Outcome, balanced: Outcome) -> String {
        let policies = [
            ("fast", 0.05, fast),
            ("balanced", 0.02, balanced),
            ("quality", 0.006, lacks(None, tested, 848)),
        ];
        let outcomes = policies.map(|(name, budget, result)| PolicyOutcome {
            name,
            is_default: name == "balanced",
            budget,
            result,
        });
        sentence(&outcomes, tested)
    }

    #[test]
    fn the_default_policy_is_reported_although_a_looser_one_keeps_more() {
        assert_eq!(
            finding(500, keeps(0.9, 0.03), keeps(0.75, 0.004)),
            "In a test on 500 labelled rows, reflexd answered 375 (75%) by itself and \
             got 2 of those wrong, which is 0.4% of all rows and within the 2% allowed by the \
             policy “balanced”, the default."
        );
    }

    #[test]
    fn a_looser_policy_is_named_only_after_the_default_has_failed() {
        assert_eq!(
            finding(200, keeps(0.5, 0.01), lacks(None, 200, 253)),
            "In a test on 200 labelled rows, there was too little data to guarantee the default \
             limit of 2% wrong answers (that needs 253 test rows, and has 200), but reflexd \
             answered 100 (50%) by itself and got 2 of those wrong, which is 1% of all \
             rows and within the 5% allowed by the policy “fast”."
        );
    }

    #[test]
    fn a_certificate_that_keeps_nothing_is_no_success() {
        assert_eq!(
            finding(300, keeps(0.0, 0.0), keeps(0.0, 0.0)),
            "In a test on 300 labelled rows, reflexd was never sure enough to answer by itself \
             within the default limit of 2% wrong answers, and no policy let reflexd answer any \
             row."
        );
    }

    #[test]
    fn a_limit_that_is_met_by_answering_almost_nothing_is_no_success() {
        let one = 1.0 / 150.0;
        assert_eq!(
            finding(150, keeps(one, one), lacks(None, 150, 253)),
            "This question is not ready for reflexd to answer by itself: under the policy “fast” \
             it answered only 1 of 150 test rows and got 1 wrong, and there was too little data \
             to guarantee the default limit of 2% wrong answers (that needs 253 test rows, and \
             has 150)."
        );
        let seldom = finding(500, keeps(0.04, 0.01), keeps(0.01, 0.0));
        assert!(
            seldom.contains("only 20 of 500 test rows and got 5 wrong, and reflexd was seldom"),
            "{seldom}"
        );
    }

    #[test]
    fn too_few_rows_are_counted_in_all_or_by_their_label() {
        let opening = "There is too little labelled data to guarantee reflexd's own answers to \
                       this question: even the loosest limit, of 5% wrong answers, needs";
        assert_eq!(
            finding(60, lacks(None, 60, 100), lacks(None, 60, 253)),
            format!("{opening} 100 test rows, and has 60.")
        );
        let stop = Some("stop");
        assert_eq!(
            finding(253, lacks(stop, 5, 18), lacks(stop, 5, 49)),
            format!("{opening} 18 test rows labelled “stop”, and has 5.")
        );
        let nothing = finding(0, lacks(None, 0, 100), lacks(None, 0, 253));
        assert!(nothing.starts_with("No row could be tested"), "{nothing}");
    }
}
