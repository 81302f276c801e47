//! `reflexd journal`: the ledger as a summary, or as JSON lines.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::Args;
use jiff::civil::Date;
use reflexd_cascade::{Journal, RouteTotal, Spending};
use reflexd_chat::{LOCAL, Reason};

use crate::settings::{Settings, state_folder};
use crate::table::table;

#[derive(Args)]
pub(crate) struct Arguments {
    /// The server's folder for the ledger [default: $XDG_STATE_HOME/reflexd, or ~/.local/state/reflexd]
    #[arg(long, env = "REFLEXD_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,

    /// The server's TOML file, which may name that folder
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Leave out rows, and whole conversations, that are older than this UTC day
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,

    /// Keep to the rows of the API key with this name
    #[arg(long, value_name = "NAME")]
    key: Option<String>,

    /// Write a line of JSON for each decision and each routed chat turn
    #[arg(long)]
    jsonl: bool,

    /// Write a line of JSON for each stored conversation, with its requests and replies
    #[arg(long, conflicts_with = "jsonl")]
    trajectories: bool,
}

pub(crate) fn run(arguments: Arguments) -> anyhow::Result<()> {
    let file = arguments
        .config
        .as_deref()
        .map(Settings::read)
        .transpose()?;
    let folder = state_folder(arguments.state_dir.or(file.and_then(|file| file.state_dir)))?;
    let journal = Journal::open(&folder, arguments.since, arguments.key)?;
    let mut out = BufWriter::new(io::stdout().lock());
    let written = if arguments.jsonl {
        journal.export_entries(&mut out)?
    } else if arguments.trajectories {
        journal.export_trajectories(&mut out)?
    } else {
        out.write_all(summary(&journal.routes()?, &journal.spending()?).as_bytes())
    };
    match written.and_then(|()| out.flush()) {
        // Whoever reads has seen enough, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the output"),
    }
}

fn dollars(usd: f64) -> String {
    format!(
        "{}${:.4}",
        if usd <= -0.00005 { "-" } else { "" },
        usd.abs()
    )
}

fn dollars_if_known(usd: Option<f64>) -> String {
    usd.map_or("unknown".into(), dollars)
}

fn summary(routes: &[RouteTotal], spending: &[Spending]) -> String {
    let route = |total: &RouteTotal| {
        let [count, degraded, unanswered] =
            [total.count, total.degraded, total.unanswered].map(|n| n.to_string());
        let [cost, upstream_only] = [total.cost_usd, total.upstream_only_usd].map(dollars_if_known);
        let [kind, tier, reason] = [&total.kind, &total.tier, &total.reason].map(String::clone);
        [
            kind,
            tier,
            reason,
            count,
            degraded,
            unanswered,
            format!("{:.0}", total.mean_latency_ms),
            cost,
            upstream_only,
        ]
    };
    let header = [
        "Kind",
        "Tier",
        "Reason",
        "Count",
        "Degraded",
        "Unanswered",
        "Mean ms",
        "Cost",
        "Upstream only",
    ];
    let day = |day: &Spending| {
        let spent = Some(day.spent_usd).filter(|&usd| usd > 0.0 || day.unpriced_calls == 0);
        [
            day.day.clone(),
            day.tier.clone(),
            day.calls.to_string(),
            dollars_if_known(spent),
            dollars(day.reserved_usd),
        ]
    };
    let answered = |total: &RouteTotal| total.count - total.unanswered;
    let all: i64 = routes
        .iter()
        .filter(|total| total.reason != Reason::Audit.name())
        .map(answered)
        .sum();
    let local: i64 = routes
        .iter()
        .filter(|total| total.tier == LOCAL)
        .map(|total| answered(total) - total.degraded)
        .sum();
    let spent: f64 = spending.iter().map(|day| day.spent_usd).sum();
    let upstream_only: f64 = routes
        .iter()
        .filter_map(|total| total.upstream_only_usd)
        .sum();
    let unpriced: i64 = spending.iter().map(|day| day.unpriced_calls).sum();
    let leaving_out = match unpriced {
        0 => String::new(),
        1 => ", leaving out 1 call without prices".into(),
        calls => format!(", leaving out {calls} calls without prices"),
    };
    // Where the last upstream has no prices, nothing was estimated.
    let upstream_only = Some(upstream_only).filter(|&usd| usd > 0.0 || unpriced == 0);
    format!(
        "{}{}Kept local: {local} of {all} ({:.1}%)\nSpent: {}{leaving_out}\n\
         The last upstream alone, estimated: {}\nSaved: {}{leaving_out}\n",
        table(header, 3, routes.iter().map(route)),
        table(
            ["Day (UTC)", "Upstream", "Calls", "Spent", "Reserved"],
            2,
            spending.iter().map(day)
        ),
        100.0 * local as f64 / all.max(1) as f64,
        dollars(spent),
        dollars_if_known(upstream_only),
        dollars_if_known(upstream_only.map(|usd| usd - spent)),
    )
}
