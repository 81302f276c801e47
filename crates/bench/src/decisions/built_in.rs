//! Decisions that need no file: test reports, whose right answers follow from how they are made.

use fastrand::Rng;
use reflexd_user_files::labelled_rows;
use reflexd_wire::decisions::LabelledRow;
use serde_json::json;

/// The rows are the same in every run.
pub(super) fn rows(count: usize) -> anyhow::Result<Vec<LabelledRow>> {
    let question = json!({"type": "noul", "instructions": "Did all the tests pass?"});
    let mut random = Rng::with_seed(0);

    let mut rows = Vec::new();
    for build in 1..=count {
        let passed = random.u32(3..400);
        let failed = if random.bool() { 0 } else { random.u32(1..9) };
        let total = passed + failed;
        let verdict = if failed == 0 { "ok" } else { "FAILED" };
        let state = format!(
            "Build {build}\nrunning {total} tests\n\
             test result: {verdict}. {passed} passed; {failed} failed"
        );
        rows.push(LabelledRow {
            request: labelled_rows::decode(&state.into(), &question)?,
            label: usize::from(failed > 0),
        });
    }
    Ok(rows)
}
