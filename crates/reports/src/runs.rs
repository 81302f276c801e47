//! Sets out the stored runs, for the terminal and as JSON.

use reflexd_experience::{
    Briefing, ExportTotals, RunPlaybook, RunSummary, RunText, StepSummary, message_body,
};
use reflexd_formatting::{counted, dollars_if_known, indented, printable, table};
use serde_json::{Value, json};

const NONE: &str = "-";

fn or_none(text: Option<&str>) -> String {
    printable(text.filter(|text| !text.is_empty()).unwrap_or(NONE))
}

pub fn run_table(runs: &[RunSummary]) -> String {
    if runs.is_empty() {
        return "There are no such runs.\n".to_owned();
    }
    let header = [
        "run",
        "task",
        "key",
        "started",
        "steps",
        "calls",
        "tokens in",
        "tokens out",
        "cost",
        "reward",
    ];
    let rows = runs.iter().map(|run| {
        [
            printable(&run.run),
            or_none(run.task.as_deref()),
            or_none(Some(&run.key)),
            run.started.clone(),
            run.steps.to_string(),
            run.calls.to_string(),
            run.input_tokens.to_string(),
            run.output_tokens.to_string(),
            dollars_if_known(run.cost_usd),
            run.reward.map_or(NONE.into(), |reward| reward.to_string()),
        ]
    });
    table(header, 4, rows)
}

fn step_table(steps: &[StepSummary]) -> String {
    let header = [
        "step",
        "route",
        "outcome",
        "tier",
        "reason",
        "calls",
        "tokens in",
        "cached",
        "tokens out",
        "cost",
    ];
    let rows = (1..).zip(steps).map(|(number, step): (u32, _)| {
        let remark = if step.superseded { ", sent again" } else { "" };
        [
            number.to_string(),
            printable(&step.path),
            format!("{}{remark}", step.outcome),
            or_none(step.tier.as_deref()),
            or_none(step.reason.as_deref()),
            step.calls.to_string(),
            step.input_tokens.to_string(),
            step.cached_tokens.to_string(),
            step.output_tokens.to_string(),
            dollars_if_known(step.cost_usd),
        ]
    });
    table(header, 5, rows)
}

fn briefing_text(briefing: &Briefing) -> String {
    let report = &briefing.report;
    match (&briefing.notes, &report.cause) {
        (Some(notes), _) => {
            let curator = or_none(report.curator.as_deref());
            let runs = or_none(Some(&report.runs.join(", ")));
            format!("curator: {curator}\nfrom: {runs}\n{notes}")
        }
        (None, Some(cause)) => format!("It failed. {cause}"),
        (None, None) => "No run was similar.".to_owned(),
    }
}

fn playbook_text(playbook: &RunPlaybook) -> String {
    let name = format!("{}@{}", playbook.name, playbook.version);
    match (&playbook.own_instructions, &playbook.cause) {
        (Some(none), _) if none.is_empty() => format!("{name}, which found nothing that applies."),
        (Some(instructions), _) => format!("{name}, which wrote for this run:\n{instructions}"),
        (None, Some(cause)) => format!("{name}, which failed to write one for this run. {cause}"),
        (None, None) => name,
    }
}

pub fn run_report(run: &RunSummary, steps: &[StepSummary], contents: &RunText) -> String {
    let mut text = run_table(std::slice::from_ref(run));
    if let Some(note) = &run.note {
        text += &format!("note:\n{}\n", indented(note));
    }
    if let Some(playbook) = &contents.playbook {
        text += &format!("playbook:\n{}\n", indented(&playbook_text(playbook)));
    }
    if let Some(briefing) = &contents.briefing {
        text += &format!("briefing:\n{}\n", indented(&briefing_text(briefing)));
    }
    if !contents.recalled_by.is_empty() {
        let names = contents.recalled_by.join("\n");
        text += &format!("recalled by:\n{}\n", indented(&names));
    }
    text += &step_table(steps);

    for message in &contents.transcript.messages {
        if !message.reasoning.is_empty() {
            text += &format!("reasoning:\n{}", indented(&message.reasoning));
        }
        text += &format!("{}:\n{}", message.role.name(), indented(&message.text));
        for call in &message.calls {
            text += &indented(&format!("{}({})", call.name, call.arguments));
        }
    }
    text
}

/// A reader who may not see the run's text gets no `contents`.
pub fn run_body(run: &RunSummary, steps: &[StepSummary], contents: Option<&RunText>) -> Value {
    let mut body = json!(run);
    body["timeline"] = json!(steps);
    body["messages"] = match contents {
        Some(text) => text.transcript.messages.iter().map(message_body).collect(),
        None => Value::Null,
    };
    body["recall"] = Value::Null;
    if let Some(briefing) = contents.and_then(|text| text.briefing.as_ref()) {
        body["recall"] = json!(briefing.report);
        body["recall"]["briefing"] = json!(briefing.notes);
    }
    body["playbook"] = json!(contents.map(|text| &text.playbook));
    body["recalled_by"] = json!(contents.map(|text| &text.recalled_by));
    body
}

/// Says what an export has written, and what it has left out.
pub fn export_summary(totals: &ExportTotals) -> String {
    let lines = counted(totals.lines, "line");
    let mut summary = format!("Wrote {lines} from {}.", counted(totals.runs, "run"));
    let of_other_tiers = "of other tiers, of upstreams with `learn = false`, \
                          or of an older ledger's upstreams that --tier does not name";
    for (count, noun, why) in [
        (totals.steps_left_out, "step", of_other_tiers),
        (totals.unscored_steps, "step", "that came after a reward"),
        (
            totals.replies_not_taken,
            "answer",
            "that the client passed over",
        ),
    ] {
        if count > 0 {
            summary += &format!(" Left out {} {why}.", counted(count, noun));
        }
    }
    summary
}
