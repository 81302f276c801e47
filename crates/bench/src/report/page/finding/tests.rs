//! Findings for saved runs whose figures are simple enough to judge by hand.

use serde_json::{Value, json};

use crate::report::Report;
use crate::report::page::{render, runs};

fn saved(name: &str, mode: &str, rows: Value) -> Value {
    json!({
        "format": 1, "name": name, "time": "", "measured_by": "", "prices": {},
        "machine": {"cpu": "", "kernels": "", "cores": 1, "memory_bytes": 1, "system": ""},
        "server": {"software": "", "model": ""},
        "mode": mode, "workload": {}, "errors": {}, "rows": rows,
    })
}

/// Sets a field of a saved run, or one of its first row's figures.
fn with(mut run: Value, key: &str, value: Value) -> Value {
    match run.get_mut(key) {
        Some(field) => *field = value,
        None => run["rows"][0]["figures"][key] = value,
    }
    run
}

fn reports(runs: &[Value]) -> Vec<Report> {
    let parse = |run: &Value| Report::parse(&run.to_string()).unwrap();
    runs.iter().map(parse).collect()
}

fn finding(saved: &[Value]) -> String {
    super::of_page(&runs::benchmarks(&reports(saved)))
}

/// Eight conversations, of which `failed` fail.
fn replay(name: &str, wall_s: f64, first_token_ms: f64, failed: u32) -> Value {
    let figures = json!({
        "wall_s": wall_s, "first_token_p50_ms": first_token_ms, "output_tokens": 1000,
        "tasks": 8 - failed, "failures": failed, "requests": 4 * (8 - failed),
    });
    saved(
        name,
        "replay",
        json!([{"name": "agents", "figures": figures}]),
    )
}

#[track_caller]
fn assert_replay(runs: &[Value], expected: &str) {
    let expected = format!("In a test of agent conversations, {expected}.");
    assert_eq!(finding(runs), expected);
}

#[test]
fn one_replay_is_described_with_its_failures() {
    let wait = "and the replies that it gave typically started after 1,250 ms";
    assert_replay(
        &[replay("a", 12.34, 1250.0, 0)],
        &format!("“a” finished 8 conversations in 12.3 s, {wait}"),
    );
    assert_replay(
        &[replay("a", 12.34, 1250.0, 2)],
        &format!("“a” failed 2 of its 8 conversations, {wait}"),
    );
    assert_replay(
        &[replay("a", 1.0, 1.0, 8)],
        "“a” failed 8 of its 8 conversations",
    );
}

#[test]
fn each_figure_has_its_own_winner() {
    assert_replay(
        &[replay("a", 25.0, 100.0, 0), replay("b", 10.0, 111.0, 0)],
        "“b” finished soonest (10.0 s against 25.0 s for “a”), and “a” typically started its \
         replies soonest (100 ms against 111 ms for “b”)",
    );
}

#[test]
fn a_tie_and_a_lead_within_a_tenth_have_no_winner() {
    assert_replay(
        &[
            replay("a", 10.9, 100.0, 0),
            replay("b", 10.0, 100.0, 0),
            replay("c", 11.1, 100.0, 0),
        ],
        "“a” and “b” led, but were too close to call on total time (10.9 s and 10.0 s), and “a”, \
         “b” and “c” were too close to call on the typical wait for a reply to start (100 ms, \
         100 ms and 100 ms)",
    );
}

#[test]
fn a_run_does_not_win_by_failing() {
    let quitter = || replay("q", 1.0, 1.0, 3);
    assert_replay(
        &[quitter(), replay("a", 10.0, 100.0, 0)],
        "the runs cannot be ranked, because “q” failed 3 of its 8 conversations (“a” finished 8 \
         conversations in 10.0 s)",
    );
    assert_replay(
        &[
            quitter(),
            replay("a", 10.0, 100.0, 0),
            replay("b", 20.0, 200.0, 0),
        ],
        "“a” finished soonest (10.0 s against 20.0 s for “b”), and typically started its \
         replies soonest (100 ms against 200 ms for “b”), while “q” failed 3 of its 8 \
         conversations (left out of the comparison)",
    );
}

#[test]
fn unequal_or_scant_work_is_not_ranked() {
    let a = || replay("a", 10.0, 100.0, 0);
    let b = |key, value| with(replay("b", 20.0, 200.0, 0), key, value);
    let cases = [
        (
            a(),
            b("workload", json!({"turns": 2})),
            "they were given different work by --turns",
        ),
        (
            a(),
            b("requests", json!(16)),
            "they had different numbers of requests",
        ),
        (
            a(),
            b("output_tokens", json!(1030)),
            "their replies differed in length",
        ),
        (
            with(a(), "requests", json!(9)),
            b("requests", json!(9)),
            "each had only 9 requests",
        ),
    ];
    for (a, b, reason) in cases {
        assert_replay(
            &[a, b],
            &format!(
                "the runs cannot be ranked, because {reason} (“a” finished 8 conversations in \
                 10.0 s and “b” finished 8 conversations in 20.0 s)"
            ),
        );
    }
}

#[test]
fn a_schedule_of_arrivals_is_not_taken_for_speed() {
    let scheduled = |name, wall_s, token_ms: f64| {
        let run = with(replay(name, wall_s, 1.0, 0), "workload", json!({"rate": 1}));
        with(run, "time_per_token_p50_ms", json!(token_ms))
    };
    let finding = finding(&[scheduled("a", 10.0, 9.0), scheduled("b", 20.0, 3.0)]);
    assert!(
        finding.contains("“b” took the least time to write a token"),
        "{finding}"
    );
}

/// Each case has a depth, a prefill rate and a decode rate.
fn raw(name: &str, cases: &[(u32, u32, u32)]) -> Value {
    let row = |&(depth, prefill, decode): &(u32, u32, u32)| {
        let figures = json!({"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode});
        json!({"name": format!("depth {depth}, batch 1"), "figures": figures})
    };
    saved(name, "raw", cases.iter().map(row).collect())
}

#[test]
fn raw_runs_are_ranked_case_by_case() {
    let a = || raw("a", &[(0, 3000, 100), (1, 2000, 50), (2, 1000, 40)]);
    let b = raw(
        "b",
        &[(2, 500, 42), (1, 500, 60), (0, 1000, 80), (9, 9000, 900)],
    );
    let failing = with(raw("c", &[(7, 100, 10)]), "errors", json!({"too long": 2}));
    let cases = [
        (
            vec![a()],
            "“a” read prompts at 1,000 to 3,000 tokens a second and wrote replies at 40.0 to 100, \
             depending on the load.",
        ),
        (
            vec![failing.clone()],
            "“c” read prompts at 100 tokens a second and wrote replies at 10.0, but failed 2 of \
             its 3 cases.",
        ),
        (
            vec![a(), b],
            "over 3 cases in common, “a” was fastest at reading prompts in each case (2.0 to 4.0 \
             times as fast as the next), and “a” was fastest at writing replies in 1 case and “b” \
             in 1 case (with 1 too close to call).",
        ),
        (
            vec![a(), a()],
            "over 3 cases in common, the lead at reading prompts was too close",
        ),
        (
            vec![a(), failing],
            "the runs cannot be ranked, because they have no case in common",
        ),
    ];
    for (runs, expected) in cases {
        let finding = finding(&runs);
        let expected = format!("In a test of raw speed, {expected}");
        assert!(finding.starts_with(&expected), "{finding}");
    }
}

fn decisions_row(name: &str, tasks: u32, accuracy: f64, failures: u32) -> Value {
    let figures = json!({
        "tasks": tasks, "accuracy": accuracy, "failures": failures,
        "latency_p50_ms": 20, "fee_share": 0.25,
    });
    json!({"name": name, "figures": figures})
}

fn decisions(name: &str, tasks: u32, accuracy: f64) -> Value {
    saved(
        name,
        "decisions",
        json!([decisions_row("decisions", tasks, accuracy, 0)]),
    )
}

/// Of 20, the intervals of 90% and 60% are 70% to 97% and 39% to 78%. Of 100, they are 83% to 94%
/// and 50% to 69%.
#[test]
fn a_gap_in_accuracy_counts_only_on_enough_decisions() {
    let of = |tasks| {
        let by_chat = with(
            decisions("a", tasks, 0.6),
            "workload",
            json!({"route": "chat"}),
        );
        finding(&[decisions("b", tasks, 0.9), by_chat])
    };
    assert!(of(20).contains("“b” and “a” were too close to call on right answers (90% and 60%)"));
    assert!(of(100).contains("“b” was right most often (90% against 60% for “a”)"));
}

#[test]
fn a_cascade_is_held_against_its_upstream_unless_either_failed() {
    let fees = "of its upstream model alone. It typically took about as long, and paid 25% of \
                that model's fees, not counting spot checks, which cost extra";
    let cases = [
        (0, 0.5, 0, format!("which is better than the 50% {fees}")),
        (0, 0.8, 0, format!("which is the same as the 80% {fees}")),
        (
            0,
            0.85,
            0,
            format!("which is too close to call against the 85% {fees}"),
        ),
        (0, 0.99, 0, format!("which is worse than the 99% {fees}")),
        (
            0,
            0.5,
            1,
            "but its upstream model had failures, so the two are not compared".into(),
        ),
        (1, 0.5, 0, "but failed to answer 1 other question".into()),
    ];
    for (failures, upstream_accuracy, upstream_failures, expected) in cases {
        let rows = json!([
            decisions_row("decisions", 100, 0.8, failures),
            decisions_row("upstream only", 100, upstream_accuracy, upstream_failures),
        ]);
        assert_eq!(
            finding(&[saved("a", "decisions", rows)]),
            format!("On questions with known answers, “a” got 80 of 100 right (80%), {expected}.")
        );
    }
}

/// The upstream takes 20 ms.
#[test]
fn a_cascade_says_whether_it_was_slower_than_its_upstream() {
    for (tasks, latency_ms, expected) in [
        (100, 86, "It typically took 4.3 times as long, and paid"),
        (100, 8, "It typically answered 2.5 times as fast, and paid"),
        (5, 86, "alone. It paid"),
    ] {
        let rows = json!([
            decisions_row("decisions", tasks, 0.8, 0),
            decisions_row("upstream only", tasks, 0.8, 0),
        ]);
        let run = saved("a", "decisions", rows);
        let finding = finding(&[with(run, "latency_p50_ms", json!(latency_ms))]);
        assert!(finding.contains(expected), "{finding}");
    }
}

/// Against 10 ms, 33 and 20 are clearly slower, and 10.5 is too close to call.
#[test]
fn a_raw_winner_is_named_where_it_was_slower_to_start() {
    let run = |name, rate, waits: [f64; 3]| {
        let mut run = raw(name, &[(0, rate, rate), (1, rate, rate), (2, rate, rate)]);
        for (index, wait) in waits.into_iter().enumerate() {
            run["rows"][index]["figures"]["cached_first_token_p50_ms"] = json!(wait);
        }
        run
    };
    let loser = || run("a", 100, [10.0; 3]);
    let slower = finding(&[loser(), run("b", 200, [20.0, 33.0, 10.5])]);
    let expected = ", but after a known prompt “b” was slower to start replying in 2 of 3 cases \
                    (taking up to 3.3 times as long).";
    assert!(slower.ends_with(expected), "{slower}");
    assert!(!finding(&[loser(), run("b", 200, [5.0; 3])]).contains("but"));
}

#[track_caller]
fn assert_page(saved: &[Value], present: &[&str], absent: &[&str]) {
    let page = render(&reports(saved));
    for text in present {
        assert!(page.contains(text), "{text} is not in {page}");
    }
    for text in absent {
        assert!(!page.contains(text), "{text} is in {page}");
    }
}

/// With all 13 right, the lower end is 13 / (13 + 1.96²).
#[test]
fn local_accuracy_has_its_count_and_range() {
    let run = with(decisions("a", 100, 0.28), "kept_share", json!(0.13));
    let run = with(run, "kept_accuracy", json!(1));
    assert_page(&[run], &["100% of 13 (77.2%\u{a0}to\u{a0}100%)"], &[]);
}

#[test]
fn a_percentile_of_too_few_requests_is_called_the_slowest() {
    let run = |requests: u32| {
        let run = with(replay("a", 1.0, 1.0, 0), "requests", json!(requests));
        with(run, "first_token_p99_ms", json!(266))
    };
    assert_page(&[run(16)], &["Slowest", "266 ms (of 16)"], &["99% were"]);
    assert_page(&[run(100)], &["99% were"], &["Slowest"]);
    assert_page(&[run(16), run(100)], &["Slowest", "99% were"], &[]);
}

#[test]
fn cautions_claim_only_what_is_known() {
    let failing = |failed| with(replay("a", 1.0, 1.0, failed), "errors", json!({"no": 1}));
    assert_page(&[failing(1)], &["may look better"], &[]);
    assert_page(&[failing(8)], &["it has no figures"], &["may look better"]);

    let run = || replay("a", 1.0, 1.0, 0);
    let renamed = with(run(), "server", json!({"software": "", "model": "./m"}));
    assert_page(&[run(), renamed], &["names differ"], &["different models"]);

    let priced = with(run(), "upstream_usd_per_task", json!(0.02));
    assert_page(&[priced], &["need not be a saving"], &[]);
    assert_page(&[run()], &[], &["need not be a saving"]);
}

#[test]
fn a_missing_bar_has_its_reason() {
    let priced = with(replay("a", 1.0, 1.0, 0), "usd_per_task", json!(0.01));
    let runs = [priced, replay("b", 1.0, 1.0, 0), replay("c", 1.0, 1.0, 8)];
    assert_page(&runs, &["no machine price given", "nothing answered"], &[]);
}

#[test]
fn shares_of_ceilings_do_not_rank_runs() {
    let run = || {
        with(
            raw("a", &[(0, 1, 1)]),
            "prefill_share_of_arithmetic",
            json!(0.3),
        )
    };
    assert_page(&[run(), run()], &["Not a ranking"], &[]);
    assert_page(&[run()], &[], &["Not a ranking"]);
}

#[test]
fn several_modes_share_one_sentence() {
    assert_eq!(
        finding(&[decisions("a", 40, 0.875), replay("a", 1.0, 1.0, 8)]),
        "On questions with known answers, “a” got 35 of 40 right, and typically answered in \
         20.0 ms; in a test of agent conversations, “a” failed 8 of its 8 conversations."
    );
}

#[test]
fn a_run_that_answered_nothing_has_no_bars() {
    let page = render(&reports(&[replay("a", 1.0, 1.0, 8)]));
    assert!(!page.contains("<figure"), "{page}");
}

#[test]
fn a_saved_run_with_absurd_figures_still_gives_a_page() {
    for mode in ["raw", "replay", "decisions", "newer"] {
        for value in [
            json!(0),
            json!(-1),
            json!(1e308),
            json!(1e-308),
            json!("text"),
        ] {
            let figures: Value = crate::report::figures::Figure::ALL
                .iter()
                .map(|figure| (figure.key(), value.clone()))
                .collect();
            let run = saved("", mode, json!([{"name": "", "figures": figures}]));
            let run = with(run, "errors", json!({"a": u64::MAX, "b": 1}));
            let whole = with(run.clone(), "failures", json!(0));
            let empty = with(saved("", mode, json!([])), "workload", json!(7));
            for runs in [
                vec![run],
                vec![whole.clone(), whole, empty.clone()],
                vec![empty],
            ] {
                assert!(render(&reports(&runs)).contains(".</h1>"));
            }
        }
    }
}
