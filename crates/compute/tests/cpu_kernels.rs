//! Every CPU kernel against the reference, on odd shapes and extreme values, with each instruction
//! set.

mod support;

use std::num::NonZeroUsize;

use reflexd_compute::WeightFormat::{Bf16, F16, F32, Fp8, Int4, Mxfp4, Nvfp4, Q4_0, Q8_0};
use reflexd_compute::{
    Cpu, Heads, InstructionSet, MatrixSource, Part, Precision, Reference, WeightFormat,
};

use self::support::adapters::{ADAPTED_SHAPES, MIXED_ROWS, adapt};
use self::support::attention::{
    Norms, assert_8_bits_take_effect, attend, attend_at_8_bits, attend_to_memory, heads,
};
use self::support::delta_net::{DELTA_NET_SHAPES, delta_net_width, gated_delta_net};
use self::support::experts::run_experts;
use self::support::host_rows::embed_from_host;
use self::support::index::{attend_indexed, indexed};
use self::support::matrix::{Matrix, assert_close, assert_only_row_is_nan, part};
use self::support::operations::{
    ACTIVATIONS, add_norm, embed, gate, gather, matmul, matmul_parts, norm_add, scale_and_cap,
};
use self::support::quantized::{
    QuantizedMatrix, assert_expands_like_gguf, every_exponent, largest_products,
};
use self::support::ragged::{SHARING_BATCHES, Steps, attend_on_shared_pages, attend_ragged};
use self::support::streams::{STREAM_SHAPES, convolve, join_rows, mix_and_inject, spread};

const FORMATS: [WeightFormat; 5] = [F32, F16, Bf16, Q8_0, Q4_0];

fn cpu(threads: usize, isa: InstructionSet) -> Cpu {
    Cpu::new(NonZeroUsize::new(threads).unwrap(), isa).unwrap()
}

/// One back end for each instruction set. The first two differ only on a CPU with AVX-512.
fn cpus(threads: usize) -> [Cpu; 3] {
    let best = InstructionSet::best();
    [best, best.narrow(), InstructionSet::PORTABLE].map(|isa| cpu(threads, isa))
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
    let table = Matrix::random(1, 37, 71, 3.0);
    let rows = [36, 0, 17, 17, 8, 31, 15, 16, 32, 7];
    for format in FORMATS {
        assert_like_reference!(0.0, embed(&table, format, &rows));
    }
    assert_like_reference!(0.0, gather(&table, &rows));
}

#[test]
fn quantizing_keeps_values_on_its_grid_and_rounds_to_the_nearest_level() {
    fn quarters(levels: impl Fn(usize) -> f32) -> Matrix {
        Matrix::from_fn(1, 32, |_, column| 0.25 * levels(column))
    }
    let reference = &mut Reference::default();

    let bytes = quarters(|column| 8.0 * column as f32 - 127.0);
    assert_eq!(embed(reference, &bytes, Q8_0, &[0]).0, bytes.0);

    // With 8 as the extreme the scale is negative, and -8 is the level that does not exist.
    let between_levels = quarters(|column| match column {
        0 => 8.0,
        _ => column as f32 % 15.0 - 7.6,
    });
    let nearest = quarters(|column| match column {
        0 => 8.0,
        _ => (column as f32 % 15.0 - 8.0).max(-7.0),
    });
    assert_eq!(embed(reference, &between_levels, Q4_0, &[0]).0, nearest.0);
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
    for (tokens, outputs, columns) in shapes {
        let x = Matrix::random(1, tokens, columns, 4.0);
        let weights = Matrix::random(2, outputs, columns, 0.5);
        let bias = Matrix::random(3, 1, outputs, 1.0);
        let bias = (tokens % 2 == 1).then_some(&bias.0[0][..]);
        for format in FORMATS {
            assert_like_reference!(1e-4, matmul(&x, &weights, format, bias));
        }
    }
}

#[test]
fn random_blocks_decode_as_in_llama_cpp() {
    assert_expands_like_gguf(|weights| {
        let mut decoded = Matrix::from_fn(weights.rows(), weights.columns(), |_, _| f32::NAN);
        for (row, out) in decoded.0.iter_mut().enumerate() {
            weights.read(row, out).unwrap();
        }
        decoded
    });
}

#[test]
fn random_blocks_are_looked_up_as_in_llama_cpp() {
    let mut cpu = cpu(1, InstructionSet::best());
    assert_expands_like_gguf(|weights| {
        let rows: Vec<u32> = (0..weights.rows() as u32).collect();
        embed(&mut cpu, weights, weights.format, &rows)
    });
}

/// Checks that random weights of this format are kept exactly, are multiplied as the reference
/// does, and give the same bits with every size of tile, on AVX2 and on AVX-512.
fn assert_kept_and_multiplied(format: WeightFormat, columns: usize) {
    println!("{format:?}, {columns} columns");
    let weights = QuantizedMatrix::random(1, format, 37, columns);
    assert_like_reference!(0.0, embed(&weights, format, &[36, 0, 17, 15, 16]));

    let x = Matrix::random(2, 30, columns, 4.0);
    let bias = Matrix::random(3, 1, 37, 9.0);
    let bias = Some(&bias.0[0][..]);
    assert_like_reference!(1e-3, matmul(&x, &weights, format, bias));

    let whole = matmul(
        &mut cpu(1, InstructionSet::best()),
        &x,
        &weights,
        format,
        bias,
    );
    let [mut best, mut narrow, _] = cpus(2);
    for rows in [0..1, 1..3, 3..6, 3..7, 7..13, 13..24, 2..27] {
        let input = x.slice(rows.clone());
        let expected = whole.slice(rows).bits();
        for cpu in [&mut best, &mut narrow] {
            assert!(matmul(cpu, &input, &weights, format, bias).bits() == expected);
        }
    }
}

#[test]
fn every_type_of_a_file_is_kept_and_multiplied_as_it_is() {
    for format in WeightFormat::QUANTIZED {
        assert_kept_and_multiplied(format, 768);
    }
}

#[test]
fn a_row_may_end_within_a_long_block() {
    assert_kept_and_multiplied(Mxfp4, 2880);
    for format in [Nvfp4, Fp8, Int4] {
        for columns in [5, 96, 512 + 37] {
            assert_kept_and_multiplied(format, columns);
        }
    }
}

#[test]
fn mxfp4_keeps_every_exponent() {
    let weights = every_exponent();
    let rows: Vec<u32> = (0..weights.rows() as u32).collect();
    assert_like_reference!(0.0, embed(&weights, Mxfp4, &rows));
}

#[test]
fn the_sum_over_a_long_block_does_not_overflow() {
    let weights = largest_products(3);
    for (tokens, large) in [(1, 256), (30, 256), (30, 16), (1, 1)] {
        let x = Matrix::from_fn(tokens, 256, |token, column| {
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
    let first = QuantizedMatrix::random(1, WeightFormat::Q4K, 64, 256);
    let middle = Matrix::random(2, 32, 256, 1.0);
    let last = QuantizedMatrix::random(1, WeightFormat::Q6K, 19, 256);
    let grid = QuantizedMatrix::random(1, WeightFormat::Iq2S, 32, 256);
    let bytes = QuantizedMatrix::random(1, Fp8, 32, 256);
    let parts = [
        part(&first, first.format),
        part(&grid, grid.format),
        part(&bytes, bytes.format),
        part(&middle, F16),
        part(&last, last.format),
    ];
    assert_like_reference!(1e-3, matmul_parts(&Matrix::random(3, 9, 256, 1.0), &parts));
}

#[test]
fn experts_match_and_have_the_same_bits_in_any_batch() {
    for (format, count, top_k, width) in [
        (F32, 1, 1, 1),
        (Bf16, 5, 2, 37),
        (Q8_0, 40, 3, 70),
        (Q4_0, 4, 4, 64),
    ] {
        let weights: Vec<Matrix> = (0..count)
            .map(|seed| Matrix::random(seed as u64, width, width, 0.5))
            .collect();
        let experts: Vec<Part<'_>> = weights.iter().map(|source| part(source, format)).collect();
        let x = Matrix::random(50, 29, width, 2.0);
        let logits = Matrix::random(51, 29, count, 3.0);
        assert_like_reference!(2e-4, run_experts(&x, &logits, &experts, top_k));

        let mut one = cpu(1, InstructionSet::best());
        let mut many = cpu(3, InstructionSet::best());
        let whole = run_experts(&mut one, &x, &logits, &experts, top_k);
        let alone = run_experts(
            &mut many,
            &x.slice(5..6),
            &logits.slice(5..6),
            &experts,
            top_k,
        );
        assert_eq!(alone.bits(), whole.slice(5..6).bits());
    }
}

#[test]
fn experts_may_have_formats_that_are_expanded() {
    let x = Matrix::random(50, 29, 96, 2.0);
    let logits = Matrix::random(51, 29, 3, 3.0);
    for format in [Mxfp4, Nvfp4, Fp8] {
        let weights = [1, 2, 3].map(|seed| QuantizedMatrix::random(seed, format, 96, 96));
        let experts = weights.each_ref().map(|source| part(source, format));
        assert_like_reference!(1e-3, run_experts(&x, &logits, &experts, 2));
    }
}

#[test]
fn an_expert_that_is_not_chosen_is_not_read() {
    let half = Matrix(vec![vec![0.5]]);
    let poisoned = Matrix(vec![vec![f32::NAN]]);
    // The first expert takes its three projections from the first three.
    let experts = [&half, &half, &half, &poisoned].map(|source| part(source, F32));
    let x = Matrix(vec![vec![4.0]]);
    let logits = Matrix(vec![vec![100.0, 0.0, 0.0, 0.0]]);

    let mut cpu = cpu(1, InstructionSet::best());
    let out = run_experts(&mut cpu, &x, &logits, &experts, 1);
    let silu_of_two = 1.761_594;
    let expected = silu_of_two * 2.0 * 0.5 + 4.0 * 0.5;
    assert_close(&out, &Matrix(vec![vec![expected]]), 1e-5);
}

#[test]
fn recurrence_matches_and_has_the_same_bits_for_any_chunking_and_thread_count() {
    for shape in DELTA_NET_SHAPES {
        for scale in [2.0, 30.0, 0.0] {
            let x = Matrix::random(1, 50, delta_net_width(shape), scale);
            assert_like_reference!(1e-3, gated_delta_net(&x, shape, 23));
        }

        let x = Matrix::random(2, 50, delta_net_width(shape), 2.0);
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(4)) {
            let whole = gated_delta_net(&mut one, &x, shape, 50).bits();
            for chunk in [1, 2, 17] {
                let chunked = gated_delta_net(&mut many, &x, shape, chunk).bits();
                assert!(chunked == whole, "{shape:?} in chunks of {chunk}");
            }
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
            let weights = Matrix::from_fn(18, 2048, |row, column| weight * sign(row, column));
            let x = Matrix::from_fn(7, 2048, |row, column| activation * sign(row, column));
            assert_like_reference!(1e-4, matmul(&x, &weights, format, None));
        }
    }
}

#[test]
fn matmul_keeps_a_nan_visible_and_in_its_own_row() {
    let mut x = Matrix::random(1, 3, 40, 1.0);
    x.0[1][35] = f32::NAN;
    let weights = Matrix::random(2, 20, 40, 1.0);
    for format in FORMATS {
        for mut cpu in cpus(1) {
            assert_only_row_is_nan(&matmul(&mut cpu, &x, &weights, format, None), 1);
        }
    }
}

#[test]
fn matmul_has_the_same_bits_for_any_batch_and_thread_count() {
    let x = Matrix::random(1, 20, 200, 4.0);
    let weights = Matrix::random(2, 150, 200, 0.5);
    for format in FORMATS {
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(5)) {
            let whole = matmul(&mut one, &x, &weights, format, None);
            for rows in (1..=7).map(|len| len..2 * len) {
                let out = matmul(&mut many, &x.slice(rows.clone()), &weights, format, None);
                assert_eq!(out.bits(), whole.slice(rows).bits());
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
        let x = Matrix::random(1, rows, width, scale);
        let delta = Matrix::random(2, rows, width, scale);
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
        let gate_up = Matrix::random(1, rows, 2 * width, scale);
        for activation in ACTIVATIONS {
            assert_like_reference!(1e-6, gate(activation, &gate_up));
        }
    }
}

#[test]
fn norm_add_and_the_cap_match_on_odd_shapes_and_extreme_values() {
    for (rows, groups, width, scale) in [(1, 1, 1, 1.0), (19, 5, 13, 3.0), (2, 1, 577, 1e16)] {
        let x = Matrix::random(1, rows, groups * width, scale);
        let delta = Matrix::random(2, rows, groups * width, scale);
        assert_like_reference!(1e-5, norm_add(&x, &delta, groups));
        assert_like_reference!(1e-5, scale_and_cap(&x));
    }
    for mut cpu in cpus(1) {
        let out = scale_and_cap(&mut cpu, &Matrix(vec![vec![f32::NAN]]));
        assert!(out.0[0][0].is_nan());
    }
}

#[test]
fn rows_from_the_host_arrive_exactly() {
    let tables = vec![Matrix::random(1, 9, 5, 1.0), Matrix::random(2, 9, 70, 1.0)];
    let steps = [tables];
    assert_like_reference!(0.0, embed_from_host(&steps));
}

/// These cover group sizes from 1 to 7, head sizes that need padding, and windows shorter and
/// longer than a segment.
const ATTENTION_SHAPES: [Heads; 6] = [
    heads(2, 2, 2, None),
    heads(4, 2, 18, Some(1)),
    heads(3, 1, 64, None),
    heads(4, 1, 34, Some(45)),
    heads(5, 1, 8, Some(270)),
    heads(7, 1, 16, None),
];

#[test]
fn attention_matches_on_odd_shapes() {
    for (index, heads) in ATTENTION_SHAPES.into_iter().enumerate() {
        let qkv = Matrix::random(1, 531, heads.qkv_width(), 2.0);
        // A normalized key may round to the neighbouring 16-bit value, which moves its score.
        let (norms, tolerance) = if index % 2 == 1 {
            (Norms::All, 5e-3)
        } else {
            (Norms::None, 2e-5)
        };
        assert_like_reference!(tolerance, attend(&qkv, heads, norms, 101));
        assert_like_reference!(5e-3, attend_to_memory(&qkv.slice(0..70), heads));
    }
}

#[test]
fn attention_at_8_bits_matches_and_has_the_same_bits_for_any_chunking() {
    for heads in ATTENTION_SHAPES {
        let qkv = Matrix::random(1, 300, heads.qkv_width(), 2.0);
        assert_like_reference!(5e-3, attend_at_8_bits(&qkv, heads, 101));
        for mut cpu in cpus(2) {
            let one_by_one = attend_at_8_bits(&mut cpu, &qkv, heads, 1).bits();
            let chunked = attend_at_8_bits(&mut cpu, &qkv, heads, 77).bits();
            assert!(one_by_one == chunked, "{heads:?}");
        }
    }
}

#[test]
fn the_8_bit_format_takes_effect() {
    for mut cpu in cpus(1) {
        assert_8_bits_take_effect(&mut cpu);
    }
}

#[test]
fn attention_survives_values_beyond_and_below_sixteen_bits() {
    let heads = heads(2, 1, 128, None);
    // At 30, scores are hundreds apart, far beyond what `exp` can take unshifted.
    for scale in [1e6, 30.0, 1e-6, 0.0] {
        let qkv = Matrix::random(2, 270, heads.qkv_width(), scale);
        assert_like_reference!(1e-3, attend(&qkv, heads, Norms::None, 67));
    }
}

#[test]
fn attention_ignores_a_nan_at_a_later_position() {
    let heads = ATTENTION_SHAPES[2];
    let mut qkv = Matrix::random(1, 21, heads.qkv_width(), 2.0);
    qkv.0[20].fill(f32::NAN);
    for mut cpu in cpus(1) {
        let alone = attend(&mut cpu, &qkv.slice(0..20), heads, Norms::None, 20);
        let with_nan = attend(&mut cpu, &qkv, heads, Norms::None, 21);
        assert_eq!(with_nan.slice(0..20).bits(), alone.bits());
    }
}

#[test]
fn attention_has_the_same_bits_for_any_chunking_and_thread_count() {
    for heads in ATTENTION_SHAPES {
        let qkv = Matrix::random(3, 560, heads.qkv_width(), 2.0);
        for (mut one, mut many) in cpus(1).into_iter().zip(cpus(4)) {
            let whole = attend(&mut one, &qkv, heads, Norms::All, 560).bits();
            for chunk in [1, 5, 77] {
                let chunked = attend(&mut many, &qkv, heads, Norms::All, chunk).bits();
                assert!(chunked == whole, "{heads:?} in chunks of {chunk}");
            }
        }
    }
}

#[test]
fn attention_on_shared_pages_has_the_bits_of_each_sequence_alone() {
    for heads in ATTENTION_SHAPES {
        assert_like_reference!(5e-3, attend_ragged(heads, &[700..701, 0..1, 5..75]));
        for spans in SHARING_BATCHES {
            assert_like_reference!(5e-3, attend_on_shared_pages(heads, spans, Steps::One));
            let [mut best, mut narrow, _] = cpus(3);
            let alone =
                attend_on_shared_pages(&mut narrow, heads, spans, Steps::OneForEachSequence);
            let together = attend_on_shared_pages(&mut best, heads, spans, Steps::One);
            assert!(together.bits() == alone.bits(), "{heads:?}");
        }
    }
}

#[test]
fn mixed_adapters_match() {
    for (inputs, outputs) in ADAPTED_SHAPES {
        let x = Matrix::random(3, 40, inputs, 1.0);
        let before = Matrix::random(4, 40, outputs, 1.0);
        assert_like_reference!(1e-4, adapt(&x, (&before, Precision::Full), MIXED_ROWS));
    }
}

#[test]
fn residual_streams_match() {
    for (count, width) in STREAM_SHAPES {
        let x = Matrix::random(9, 6, count * width, 2.0);
        assert_like_reference!(1e-5, mix_and_inject(&x, count));
        assert_like_reference!(1e-5, spread(&x, count));
        assert_like_reference!(0.0, join_rows(&x, 3));
    }
}

#[test]
fn convolutions_match_in_chunks_of_any_size() {
    let x = Matrix::random(9, 23, 37, 2.0);
    for (taps, chunk) in [
        ((4, 3), 1),
        ((4, 3), 5),
        ((4, 3), 23),
        ((2, 1), 2),
        ((1, 1), 7),
    ] {
        assert_like_reference!(1e-6, convolve(&x, taps, chunk));
    }
}

#[test]
fn indexed_attention_matches() {
    for (heads, chunk) in [
        (indexed(4, 3), 7),
        (indexed(1, 5), 100),
        (indexed(32, 1), 1),
    ] {
        let qkv = Matrix::random(9, 100, heads.qkv_width(), 1.0);
        assert_like_reference!(1e-3, attend_indexed(&qkv, heads, chunk));
    }
}
