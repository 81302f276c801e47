//! Every CPU kernel against the reference, on odd shapes and extreme values, with each instruction set.

mod blocks;
mod grid;
mod layers;
mod operations;
mod ragged;

use std::num::NonZeroUsize;

use reflexd_compute::WeightFormat::{Bf16, F16, F32, Q4_0, Q8_0};
use reflexd_compute::{Cpu, Heads, InstructionSet, Part, Reference, WeightFormat};

use self::blocks::{Blocks, FILE_FORMATS, largest_products};
use self::grid::{Grid, assert_close};
use self::layers::{RECURRENCES, mix, recur, recurrence_width};
use self::operations::{
    ACTIVATIONS, add_norm, attend, attend_at_8_bits, attend_to_memory, embed, embed_from_host,
    gate, gather, matmul, matmul_parts, norm_add, scale_and_cap,
};
use self::ragged::{FAMILIES, attend_in_families, attend_ragged};

const FORMATS: [WeightFormat; 5] = [F32, F16, Bf16, Q8_0, Q4_0];

fn cpus(threads: usize) -> [Cpu; 3] {
    [
        InstructionSet::best(),
        InstructionSet::best().narrow(),
        InstructionSet::PORTABLE,
    ]
    .map(|isa| Cpu::new(NonZeroUsize::new(threads).unwrap(), isa).unwrap())
}

/// Calls a function of a back end on the reference and on each CPU, and compares the results.
macro_rules! assert_like_reference {
    ($tolerance:expr, $function:ident($($argument:expr),*)) => {
        let expected = $function(&mut Reference::default(), $($argument),*);
        for mut cpu in cpus(3) {
            assert_close(&$function(&mut cpu, $($argument),*), &expected, $tolerance);
        }
    };
}

#[test]
fn lookups_return_the_rounded_weights_exactly() {
    let table = Grid::random(1, 37, 71, 3.0);
    let rows = [36, 0, 17, 17, 8, 31, 15, 16, 32, 7];
    for format in FORMATS {
        assert_like_reference!(0.0, embed(&table, format, &rows));
    }
    assert_like_reference!(0.0, gather(&table, &rows));
}

#[test]
fn quantizing_keeps_values_on_its_grid_and_rounds_to_the_nearest_level() {
    let on_grid =
        |level: fn(f32) -> f32| Grid::from_fn(1, 32, |_, column| 0.25 * level(column as f32));
    let bytes = on_grid(|column| 8.0 * column - 127.0);
    assert_eq!(
        embed(&mut Reference::default(), &bytes, Q8_0, &[0]).0,
        bytes.0
    );
    // With 8 as the extreme the scale is negative, and -8 is the level that does not exist.
    let between_levels = on_grid(|column| {
        if column == 0.0 {
            8.0
        } else {
            column % 15.0 - 7.6
        }
    });
    let nearest = on_grid(|column| {
        if column == 0.0 {
            8.0
        } else {
            (column % 15.0 - 8.0).max(-7.0)
        }
    });
    assert_eq!(
        embed(&mut Reference::default(), &between_levels, Q4_0, &[0]).0,
        nearest.0
    );
}

#[test]
fn matmul_matches_on_odd_shapes() {
    let shapes = [
        (1, 9, 1),
        (2, 17, 31),
        (3, 16, 32),
        (4, 33, 33),
        (5, 47, 100),
        (6, 130, 65),
        (19, 301, 577),
    ];
    for (format, (tokens, outputs, columns)) in FORMATS
        .into_iter()
        .flat_map(|format| shapes.map(|shape| (format, shape)))
    {
        let (x, weights) = (
            Grid::random(1, tokens, columns, 4.0),
            Grid::random(2, outputs, columns, 0.5),
        );
        let bias = Grid::random(3, 1, outputs, 1.0);
        assert_like_reference!(
            1e-4,
            matmul(
                &x,
                &weights,
                format,
                (tokens % 2 == 1).then_some(&bias.0[0])
            )
        );
    }
}

#[test]
fn every_type_of_a_file_is_kept_and_multiplied_as_it_is() {
    for format in FILE_FORMATS {
        let weights = Blocks::random(1, format, 37, 512);
        assert_like_reference!(0.0, embed(&weights, format, &[36, 0, 17, 15, 16]));
        let x = Grid::random(2, 30, 512, 4.0);
        assert_like_reference!(1e-3, matmul(&x, &weights, format, None));
        let [mut best, mut narrow, _] = cpus(2);
        let whole = matmul(&mut best, &x, &weights, format, None);
        for rows in [0..1, 1..3, 3..7, 7..13, 13..24, 2..27] {
            let [own, other] = [&mut best, &mut narrow]
                .map(|cpu| matmul(cpu, &x.part(rows.clone()), &weights, format, None));
            assert!(
                own.bits() == whole.part(rows).bits() && own.bits() == other.bits(),
                "{format:?}"
            );
        }
    }
}

#[test]
fn the_sum_over_a_long_block_does_not_overflow() {
    let weights = largest_products(3);
    for (tokens, large) in [(1, 256), (30, 256), (30, 16), (1, 1)] {
        let x = Grid::from_fn(tokens, 256, |token, column| {
            if column < large {
                1.0 + token as f32 * 0.37
            } else {
                0.0
            }
        });
        assert_like_reference!(1e-3, matmul(&x, &weights, weights.format, None));
    }
}

#[test]
fn a_matrix_may_have_parts_of_several_formats() {
    let [first, last] = [(WeightFormat::Q4K, 64), (WeightFormat::Q6K, 19)]
        .map(|(format, rows)| Blocks::random(1, format, rows, 256));
    let middle = Grid::random(2, 32, 256, 1.0);
    let parts = [
        Part {
            source: &first,
            format: first.format,
        },
        Part {
            source: &middle,
            format: F16,
        },
        Part {
            source: &last,
            format: last.format,
        },
    ];
    assert_like_reference!(1e-3, matmul_parts(&Grid::random(3, 9, 256, 1.0), &parts));
}

#[test]
fn experts_match_and_have_the_same_bits_in_any_batch() {
    for (format, count, chosen, width) in [
        (F32, 1, 1, 1),
        (Bf16, 5, 2, 37),
        (Q8_0, 40, 3, 70),
        (Q4_0, 4, 4, 64),
    ] {
        let weights: Vec<Grid> = (0..count)
            .map(|seed| Grid::random(seed as u64, width, width, 0.5))
            .collect();
        let experts: Vec<Part<'_>> = weights
            .iter()
            .map(|source| Part { source, format })
            .collect();
        let (x, logits) = (
            Grid::random(50, 29, width, 2.0),
            Grid::random(51, 29, count, 3.0),
        );
        assert_like_reference!(2e-4, mix(&x, &logits, &experts, chosen));
        let whole = mix(&mut cpus(1)[0], &x, &logits, &experts, chosen);
        assert_eq!(
            mix(
                &mut cpus(3)[0],
                &x.part(5..6),
                &logits.part(5..6),
                &experts,
                chosen
            )
            .bits(),
            whole.part(5..6).bits()
        );
    }
}

#[test]
fn an_expert_that_is_not_chosen_is_not_read() {
    let weights = [0.5, f32::NAN].map(|weight| Grid(vec![vec![weight]]));
    let experts = weights.each_ref().map(|source| Part {
        source,
        format: F32,
    });
    let out = mix(
        &mut cpus(1)[0],
        &Grid(vec![vec![4.0]]),
        &Grid(vec![vec![0.0, -100.0]]),
        &experts,
        1,
    );
    assert_eq!(out.0, [[4.0 * 0.25 + 4.0 * 0.5]]);
}

#[test]
fn recurrence_matches_and_has_the_same_bits_for_any_chunking_and_thread_count() {
    for shape in RECURRENCES {
        for scale in [2.0, 30.0, 0.0] {
            assert_like_reference!(
                1e-3,
                recur(
                    &Grid::random(1, 50, recurrence_width(shape), scale),
                    shape,
                    23
                )
            );
        }
        let x = Grid::random(2, 50, recurrence_width(shape), 2.0);
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(4)) {
            let whole = recur(&mut one, &x, shape, 50).bits();
            assert!(
                [1, 2, 17]
                    .iter()
                    .all(|&chunk| recur(&mut many, &x, shape, chunk).bits() == whole),
                "{shape:?}"
            );
        }
    }
}

#[test]
fn matmul_neither_saturates_nor_underflows() {
    // Every product has the largest magnitude and, in the first rows, the same sign.
    let sign = |row: usize, column: usize| {
        if column.is_multiple_of(row + 1) {
            -1.0
        } else {
            1.0
        }
    };
    for format in FORMATS {
        for (weight, activation) in [
            (60_000.0, 1e25),
            (1.0, 1.0),
            (1e-5, 1e-20),
            (0.0, 1.0),
            (1.0, 0.0),
        ] {
            let weights = Grid::from_fn(18, 2048, |row, column| weight * sign(row, column));
            let x = Grid::from_fn(7, 2048, |row, column| activation * sign(row, column));
            assert_like_reference!(1e-4, matmul(&x, &weights, format, None));
        }
    }
}

#[test]
fn matmul_keeps_a_nan_visible_and_in_its_own_row() {
    let mut x = Grid::random(1, 3, 40, 1.0);
    x.0[1][35] = f32::NAN;
    for (format, mut cpu) in FORMATS
        .into_iter()
        .flat_map(|format| cpus(1).map(|cpu| (format, cpu)))
    {
        let out = matmul(&mut cpu, &x, &Grid::random(2, 20, 40, 1.0), format, None);
        assert!(
            out.0
                .iter()
                .enumerate()
                .all(|(row, values)| values.iter().all(|value| value.is_nan() == (row == 1)))
        );
    }
}

#[test]
fn matmul_has_the_same_bits_for_any_batch_and_thread_count() {
    let (x, weights) = (
        Grid::random(1, 20, 200, 4.0),
        Grid::random(2, 150, 200, 0.5),
    );
    for format in FORMATS {
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(5)) {
            let whole = matmul(&mut one, &x, &weights, format, None);
            for rows in (1..=7).map(|len| len..2 * len) {
                assert_eq!(
                    matmul(&mut many, &x.part(rows.clone()), &weights, format, None).bits(),
                    whole.part(rows).bits()
                );
            }
        }
    }
}

#[test]
fn add_norm_matches_on_odd_shapes_and_extreme_values() {
    for (rows, width, scale) in [
        (1, 1, 1.0),
        (3, 7, 1e-25),
        (19, 577, 1.0),
        (2, 64, 1e16),
        (2, 33, 0.0),
    ] {
        let (x, delta) = (
            Grid::random(1, rows, width, scale),
            Grid::random(2, rows, width, scale),
        );
        assert_like_reference!(1e-5, add_norm(&x, Some(&delta)));
        assert_like_reference!(1e-5, add_norm(&x, None));
    }
}

#[test]
fn gates_match_on_odd_shapes_and_extreme_values() {
    for (rows, width, scale) in [
        (1, 1, 1.0),
        (3, 13, 1e-15),
        (19, 1537, 8.0),
        (2, 64, 200.0),
        (2, 70, 1e15),
    ] {
        for activation in ACTIVATIONS {
            assert_like_reference!(
                1e-6,
                gate(activation, &Grid::random(1, rows, 2 * width, scale))
            );
        }
    }
}

#[test]
fn norm_add_and_the_cap_match_on_odd_shapes_and_extreme_values() {
    for (rows, groups, width, scale) in [(1, 1, 1, 1.0), (19, 5, 13, 3.0), (2, 1, 577, 1e16)] {
        let [x, delta] = [1, 2].map(|seed| Grid::random(seed, rows, groups * width, scale));
        assert_like_reference!(1e-5, norm_add(&x, &delta, groups));
        assert_like_reference!(1e-5, scale_and_cap(&x));
    }
    assert!(
        cpus(1)
            .iter_mut()
            .all(|cpu| scale_and_cap(cpu, &Grid(vec![vec![f32::NAN]])).0[0][0].is_nan())
    );
}

#[test]
fn rows_from_the_host_arrive_exactly() {
    assert_like_reference!(
        0.0,
        embed_from_host(&[vec![
            Grid::random(1, 9, 5, 1.0),
            Grid::random(2, 9, 70, 1.0)
        ]])
    );
}

/// Group sizes from 1 to 7, head sizes that need padding, and windows shorter and longer than a segment.
const ATTENTION_SHAPES: [Heads; 6] = [
    Heads {
        query: 2,
        kv: 2,
        size: 2,
        window: None,
    },
    Heads {
        query: 4,
        kv: 2,
        size: 18,
        window: Some(1),
    },
    Heads {
        query: 3,
        kv: 1,
        size: 64,
        window: None,
    },
    Heads {
        query: 4,
        kv: 1,
        size: 34,
        window: Some(45),
    },
    Heads {
        query: 5,
        kv: 1,
        size: 8,
        window: Some(270),
    },
    Heads {
        query: 7,
        kv: 1,
        size: 16,
        window: None,
    },
];

#[test]
fn attention_matches_on_odd_shapes() {
    for (index, heads) in ATTENTION_SHAPES.into_iter().enumerate() {
        let qkv = Grid::random(1, 531, heads.qkv_width(), 2.0);
        // A normalized key may round to the neighbouring 16-bit value, which moves its score.
        let (normed, tolerance) = if index % 2 == 1 {
            (true, 5e-3)
        } else {
            (false, 2e-5)
        };
        assert_like_reference!(tolerance, attend(&qkv, heads, normed, 101));
        assert_like_reference!(5e-3, attend_to_memory(&qkv.part(0..70), heads));
    }
}

#[test]
fn attention_at_8_bits_matches_and_has_the_same_bits_for_any_chunking() {
    for heads in ATTENTION_SHAPES {
        let qkv = Grid::random(1, 300, heads.qkv_width(), 2.0);
        assert_like_reference!(5e-3, attend_at_8_bits(&qkv, heads, 101));
        for mut cpu in cpus(2) {
            assert!(
                attend_at_8_bits(&mut cpu, &qkv, heads, 1).bits()
                    == attend_at_8_bits(&mut cpu, &qkv, heads, 77).bits()
            );
        }
    }
}

#[test]
fn attention_survives_values_beyond_and_below_sixteen_bits() {
    let heads = Heads {
        query: 2,
        kv: 1,
        size: 128,
        window: None,
    };
    // At 30, scores are hundreds apart, far beyond what `exp` can take unshifted.
    for scale in [1e6, 30.0, 1e-6, 0.0] {
        assert_like_reference!(
            1e-3,
            attend(
                &Grid::random(2, 270, heads.qkv_width(), scale),
                heads,
                false,
                67
            )
        );
    }
}

#[test]
fn attention_ignores_a_nan_at_a_later_position() {
    let heads = ATTENTION_SHAPES[2];
    let mut qkv = Grid::random(1, 21, heads.qkv_width(), 2.0);
    for mut cpu in cpus(1) {
        let alone = attend(&mut cpu, &qkv.part(0..20), heads, false, 20);
        qkv.0[20].fill(f32::NAN);
        assert_eq!(
            attend(&mut cpu, &qkv, heads, false, 21).part(0..20).bits(),
            alone.bits()
        );
    }
}

#[test]
fn attention_has_the_same_bits_for_any_chunking_and_thread_count() {
    for heads in ATTENTION_SHAPES {
        let qkv = Grid::random(3, 560, heads.qkv_width(), 2.0);
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(4)) {
            let whole = attend(&mut one, &qkv, heads, true, 560).bits();
            for chunk in [1, 5, 77] {
                assert!(
                    attend(&mut many, &qkv, heads, true, chunk).bits() == whole,
                    "{heads:?} in chunks of {chunk}"
                );
            }
        }
    }
}

#[test]
fn attention_on_shared_pages_has_the_bits_of_each_sequence_alone() {
    for heads in ATTENTION_SHAPES {
        assert_like_reference!(5e-3, attend_ragged(heads, &[700..701, 0..1, 5..75]));
        for spans in FAMILIES {
            assert_like_reference!(5e-3, attend_in_families(heads, spans, true));
            let [mut best, mut narrow, _] = cpus(3);
            let alone = attend_in_families(&mut narrow, heads, spans, false).bits();
            assert!(
                attend_in_families(&mut best, heads, spans, true).bits() == alone,
                "{heads:?}"
            );
        }
    }
}
