//! Says how many rows to add to a file, so that a policy can be certified.

use reflexd_cascade::{ROWS_PER_SAMPLED_ROW, Shortfall, min_sampled_rows};
use reflexd_formatting::counted;

#[derive(Clone, Copy)]
pub(super) struct RowCounts {
    pub(super) in_file: usize,
    pub(super) tested: usize,
    /// These were held out, but were too long to be tested.
    pub(super) unscored: usize,
}

pub(super) fn rows_to_add(shortfall: &Shortfall<'_>, counts: RowCounts) -> String {
    let missing = shortfall.needed.saturating_sub(shortfall.rows);
    if shortfall.answer.is_some() {
        return format!("Add at least {} with that label.", counted(missing, "row"));
    }

    let to_hold_out = shortfall.needed + counts.unscored;
    // A large file is tested in full only if its rows' options vary, and then it stays so.
    let is_all_tested = counts.tested + counts.unscored == counts.in_file;
    let min_tested = min_sampled_rows();
    let stays_all_tested = to_hold_out <= min_tested || counts.in_file > min_tested;
    if is_all_tested && stays_all_tested {
        return format!("Add at least {}.", counted(missing, "row"));
    }
    let more = (ROWS_PER_SAMPLED_ROW * to_hold_out).saturating_sub(counts.in_file);
    format!(
        "Add about {}, since only a third of a file that large is tested.",
        counted(more.max(missing), "row")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 848 test rows are a third of 2,544.
    #[test]
    fn the_rows_to_add_allow_for_the_share_that_is_tested() {
        for (in_file, tested, answer, rows, needed, expected) in [
            (60, 60, None, 60, 100, "Add at least 40 rows."),
            (150, 150, None, 150, 253, "Add at least 103 rows."),
            (150, 150, None, 150, 848, "Add about 2,394 rows,"),
            (520, 253, None, 253, 848, "Add about 2,024 rows,"),
            (520, 520, None, 520, 848, "Add at least 328 rows."),
            (400, 253, Some("a"), 5, 49, "Add at least 44 rows with"),
        ] {
            let shortfall = Shortfall {
                answer,
                rows,
                needed,
            };
            let counts = RowCounts {
                in_file,
                tested,
                unscored: 0,
            };
            let advice = rows_to_add(&shortfall, counts);
            assert!(advice.starts_with(expected), "{advice}");
        }
    }
}
