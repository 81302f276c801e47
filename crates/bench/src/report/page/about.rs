//! Says what each mode does, and how each run was made.

use reflexd_formatting::with_commas;

use super::measures::TOTALS;
use super::options::in_words;
use super::runs::{Mode, Run};
use super::units::number;
use crate::report::ServerInfo;
use crate::report::findings::DeviceCeilings;
use crate::report::notes::{machine_note, price_notes};

pub(super) const REFLEXD: &str = "reflexd is a server that runs language models on your own \
                                  machine. Its benchmark, which made this page, can also \
                                  measure other servers.";

pub(super) fn title(mode: Mode) -> &'static str {
    match mode {
        Mode::Raw => "Raw speed",
        Mode::Replay => "Agent conversations",
        Mode::Decisions => "Decisions",
        Mode::Unknown => "Another benchmark",
    }
}

pub(super) fn method(mode: Mode) -> &'static str {
    match mode {
        Mode::Raw => {
            "This benchmark times a language model server on random text, as it reads a prompt \
             and as it writes a reply. Text is counted in tokens, which are words or parts of \
             words. Each case has a number of requests at once, and a length of context: the \
             earlier text that a request carries on from."
        }
        Mode::Replay => {
            "This benchmark plays the conversations of AI agents against a language model \
             server. Each turn is one request, whose prompt is the whole conversation so far. \
             Text is counted in tokens, which are words or parts of words. It measures speed, \
             and not how good the replies are."
        }
        Mode::Decisions => {
            "This benchmark asks a language model server for decisions: questions with a fixed \
             set of answers, of which the right one is known. A server may answer locally, by \
             itself, or pay a larger model elsewhere, which is called its upstream."
        }
        Mode::Unknown => "The figures that this release knows are shown below.",
    }
}

pub(super) fn run_terms(mode: Mode, run: &Run<'_>) -> Vec<(String, String)> {
    let report = run.report;
    let ceilings = report.findings.ceilings.as_ref().map(ceilings);
    let terms = [
        ("Server and model", server(&report.server)),
        ("Work done", totals(mode, run)),
        (
            "The benchmark's options",
            in_words(&report.findings.workload),
        ),
        ("The machine that sent the requests", machine_note(report)),
        (
            "The most that the device can do",
            ceilings.unwrap_or_default(),
        ),
        ("Prices that were given", price_notes(report).join(". ")),
    ];
    terms
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(term, text)| (term.to_owned(), text))
        .collect()
}

fn server(server: &ServerInfo) -> String {
    let settings = server.settings.as_ref().map(in_words);
    let place = server.url.clone().or(settings).unwrap_or_default();
    format!(
        "{} with the model “{}” ({place})",
        server.software, server.model
    )
}

fn ceilings(ceilings: &DeviceCeilings) -> String {
    let billions = |rate: f64| number(rate / 1e9);
    format!(
        "Each second, {} can read {} GB of memory, and do {} billion multiplications with \
         additions, or {} billion if the model's weights are compressed (quantized)",
        ceilings.device,
        billions(ceilings.bytes_per_s),
        billions(ceilings.float_products_per_s),
        billions(ceilings.quantized_products_per_s)
    )
}

fn totals(mode: Mode, run: &Run<'_>) -> String {
    let mut totals = Vec::new();
    for (figure, label) in TOTALS {
        if let Some(value) = run.get(figure) {
            let label = label.replace("task", mode.task());
            totals.push(format!("{label}: {}", with_commas(&figure.format(value))));
        }
    }
    totals.join("; ")
}
