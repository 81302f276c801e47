//! What a reader must know before trusting a benchmark's charts.

use reflexd_formatting::{counted, listed};

use super::noise::MIN_REQUESTS;
use super::runs::{Benchmark, Mode, Run};
use crate::report::figures::Figure;

pub(super) fn of(benchmark: &Benchmark<'_>) -> Vec<String> {
    let mode = benchmark.mode;
    let runs: Vec<&Run<'_>> = benchmark.runs.iter().collect();
    let mut cautions = Vec::new();
    for run in &runs {
        cautions.extend(errors(mode, run));
        cautions.extend(short_replies(run));
        cautions.extend(few_requests(mode, run));
    }

    let flags = mode.differing_flags(&runs);
    if !flags.is_empty() {
        cautions.push(format!(
            "The runs were given different work ({}), so a better bar need not mean a better \
             server. Their options are at the end of the page.",
            listed(flags)
        ));
    }
    cautions.extend(different_model_names(&runs));
    cautions.extend(provider_prices(&runs));
    cautions
}

fn errors(mode: Mode, run: &Run<'_>) -> Option<String> {
    let errors = &run.report.findings.errors;
    if errors.is_empty() {
        return None;
    }
    let messages: Vec<String> = errors
        .iter()
        .map(|(error, &count)| format!("“{error}” ({})", counted(count, "time")))
        .collect();
    let effect = if run.done(mode) == 0 && run.count(Figure::Requests) == 0 {
        "Nothing was finished, so it has no figures"
    } else {
        "Its figures leave them out, and so may look better than they should"
    };
    Some(format!(
        "Requests failed in the run “{}”. {effect}. The errors: {}.",
        run.name,
        messages.join("; ")
    ))
}

fn short_replies(run: &Run<'_>) -> Option<String> {
    let short = run.count(Figure::ShortReplies);
    (short > 0).then(|| {
        format!(
            "In the run “{}”, {short} of {} got a shorter reply than was asked for, which makes \
             it look faster.",
            run.name,
            counted(run.count(Figure::Requests), "request")
        )
    })
}

fn few_requests(mode: Mode, run: &Run<'_>) -> Option<String> {
    if mode == Mode::Raw && run.report.findings.workload["runs"] == 1 {
        return Some(format!(
            "The run “{}” timed each case only once, so chance has a large part in its figures.",
            run.name
        ));
    }
    let requests = run.timed_requests(mode)?;
    (1..MIN_REQUESTS).contains(&requests).then(|| {
        format!(
            "The run “{}” has only {}, so chance has a large part in its figures.",
            run.name,
            counted(requests, "answered request")
        )
    })
}

fn different_model_names(runs: &[&Run<'_>]) -> Option<String> {
    let model = |run: &Run<'_>| run.report.server.model.clone();
    if runs.iter().all(|run| model(run) == model(runs[0])) {
        return None;
    }
    let models = runs
        .iter()
        .map(|run| format!("“{}” has {}", run.name, model(run)));
    Some(format!(
        "The models' names differ: {}. One model can go by several names, so check that these \
         are the same before you put a gap down to the servers.",
        listed(models)
    ))
}

fn provider_prices(runs: &[&Run<'_>]) -> Option<String> {
    let estimates = [Figure::UpstreamUsdPerTask, Figure::UpstreamUsdPerMillion];
    let has_estimate = |run: &&Run<'_>| estimates.iter().any(|&cost| run.get(cost).is_some());
    runs.iter().any(has_estimate).then(|| {
        "A provider's prices are for its own model, which may be far more capable than the one \
         that was measured. So a lower cost here need not be a saving on the same work."
            .into()
    })
}
