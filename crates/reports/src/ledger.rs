//! Sums up the ledger: who answered, and what that cost.

use reflexd_cascade::{RouteTotal, Spending};
use reflexd_chat::{LOCAL, Reason};
use reflexd_formatting::{dollars, dollars_if_known, table};

pub fn ledger_summary(routes: &[RouteTotal], spending: &[Spending]) -> String {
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
    let mut text = table(header, 3, routes.iter().map(route_row));
    let header = ["Day (UTC)", "Upstream", "Calls", "Spent", "Reserved"];
    text += &table(header, 2, spending.iter().map(spending_row));
    text += &kept_local(routes);
    text += &savings(routes, spending);
    text
}

fn route_row(total: &RouteTotal) -> [String; 9] {
    [
        total.kind.clone(),
        total.answered_by.clone(),
        total.reason.clone(),
        total.count.to_string(),
        total.degraded.to_string(),
        total.unanswered.to_string(),
        format!("{:.0}", total.mean_latency_ms),
        dollars_if_known(total.cost_usd),
        dollars_if_known(total.upstream_only_usd),
    ]
}

fn spending_row(day: &Spending) -> [String; 5] {
    let is_known = day.spent_usd > 0.0 || day.unpriced_calls == 0;
    [
        day.day.clone(),
        day.upstream.clone(),
        day.calls.to_string(),
        dollars_if_known(is_known.then_some(day.spent_usd)),
        dollars(day.reserved_usd),
    ]
}

fn kept_local(routes: &[RouteTotal]) -> String {
    let mut all = 0;
    let mut local = 0;
    for total in routes {
        if Reason::WITHOUT_A_CLIENT
            .map(Reason::name)
            .contains(&&*total.reason)
        {
            continue;
        }
        let answered = total.count - total.unanswered;
        all += answered;
        if total.answered_by == LOCAL {
            local += answered - total.degraded;
        }
    }
    let percent = 100.0 * local as f64 / all.max(1) as f64;
    format!("Kept local: {local} of {all} ({percent:.1}%)\n")
}

fn savings(routes: &[RouteTotal], spending: &[Spending]) -> String {
    let spent: f64 = spending.iter().map(|day| day.spent_usd).sum();
    let unpriced: i64 = spending.iter().map(|day| day.unpriced_calls).sum();
    let leaving_out = match unpriced {
        0 => String::new(),
        1 => ", leaving out 1 call without prices".into(),
        calls => format!(", leaving out {calls} calls without prices"),
    };

    // Without an upstream, or where the last one has no prices, nothing was estimated.
    let estimate: f64 = routes
        .iter()
        .filter_map(|total| total.upstream_only_usd)
        .sum();
    let has_estimates = routes.iter().any(|total| total.upstream_only_usd.is_some());
    let is_known = estimate > 0.0 || (has_estimates && unpriced == 0);
    let upstream_only = is_known.then_some(estimate);
    format!(
        "Spent: {}{leaving_out}\n\
         The last upstream alone, estimated: {}\n\
         Saved: {}{leaving_out}\n",
        dollars(spent),
        dollars_if_known(upstream_only),
        dollars_if_known(upstream_only.map(|usd| usd - spent)),
    )
}

#[cfg(test)]
mod tests {
    use super::{RouteTotal, savings};

    #[test]
    fn without_an_upstream_the_saving_is_unknown() {
        let kept = RouteTotal {
            kind: "decision".into(),
            answered_by: "local".into(),
            reason: "no_upstream".into(),
            count: 1,
            degraded: 0,
            unanswered: 0,
            mean_latency_ms: 1.0,
            cost_usd: Some(0.0),
            upstream_only_usd: None,
        };
        let text = savings(&[kept], &[]);
        assert!(
            text.contains("estimated: unknown\nSaved: unknown"),
            "{text}"
        );
    }
}
