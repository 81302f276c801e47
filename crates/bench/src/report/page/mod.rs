//! Shows runs as one page, for a reader who has not seen the manual.

mod about;
mod bars;
mod cautions;
mod charts;
mod finding;
mod measures;
mod noise;
mod options;
mod runs;
mod units;

use reflexd_formatting::Page;

use self::runs::Benchmark;
use super::Report;

pub(crate) fn render(reports: &[Report]) -> String {
    let benchmarks = runs::benchmarks(reports);
    let mut page = Page::new("reflexd benchmark report", &finding::of_page(&benchmarks));
    page.paragraph(about::REFLEXD);
    for benchmark in &benchmarks {
        if benchmarks.len() > 1 {
            page.heading(about::title(benchmark.mode));
            page.finding(&finding::of_benchmark(benchmark));
        }
        add_benchmark(&mut page, benchmark);
    }

    page.heading("What was run");
    for benchmark in &benchmarks {
        for run in &benchmark.runs {
            page.subheading(&format!("{}: {}", about::title(benchmark.mode), run.name));
            page.terms(&about::run_terms(benchmark.mode, run));
        }
    }
    page.finish()
}

fn add_benchmark(page: &mut Page, benchmark: &Benchmark<'_>) {
    page.paragraph(about::method(benchmark.mode));
    for caution in cautions::of(benchmark) {
        page.caution(&caution);
    }
    let has_upstream = benchmark
        .runs
        .iter()
        .any(|run| run.upstream_row().is_some());
    if benchmark.runs.len() > 1 || has_upstream {
        page.paragraph(&noise::explanation(benchmark.mode));
    }
    page.bar_charts(&charts::of(benchmark));
}
