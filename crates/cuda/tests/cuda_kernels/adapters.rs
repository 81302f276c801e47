//! The changes of LoRA adapters, with several in one batch.

use reflexd_compute::Precision::{Full, Half};

use crate::rig::{ONE_ROUNDING, assert_like_reference, gpus, random};
use crate::support::adapters::{ADAPTED_SHAPES, MIXED_ROWS, adapt};

#[test]
fn mixed_adapters_match_the_reference_and_leave_other_rows_alone() {
    // A row of one number has nothing larger to measure a rounding against.
    for (inputs, outputs) in ADAPTED_SHAPES.into_iter().skip(1) {
        let x = random(3, 40, inputs, 1.0);
        let before = random(4, 40, outputs, 1.0);
        assert_like_reference!(2.0 * ONE_ROUNDING, adapt(&x, (&before, Full), MIXED_ROWS));
        assert_like_reference!(3.0 * ONE_ROUNDING, adapt(&x, (&before, Half), MIXED_ROWS));

        for mut gpu in gpus() {
            let after = adapt(&mut gpu, &x, (&before, Half), MIXED_ROWS);
            for rows in [4..5, 24..26, 39..40] {
                assert_eq!(after.slice(rows.clone()).bits(), before.slice(rows).bits());
            }
        }
    }
}

#[test]
fn adapting_one_row_reaches_every_barrier() {
    let x = random(3, 1, 2300, 1.0);
    let before = random(4, 1, 40, 1.0);
    assert_like_reference!(2.0 * ONE_ROUNDING, adapt(&x, (&before, Full), &[(0..1, 0)]));
}
