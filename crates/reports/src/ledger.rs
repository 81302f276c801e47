//! Sums up the ledger: who answered, and what that cost.

use reflexd_cascade::{RouteTotal, Spending};
use reflexd_chat::{LOCAL, Reason};
use reflexd_formatting::table;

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

pub fn ledger_summary(routes: &[RouteTotal], spending: &[Spending]) -> String {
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
