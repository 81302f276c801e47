//! Every CUDA kernel against the reference, in both of the emulator's thread orders or on a real
//! GPU.
//!
//! On a real GPU run them one at a time: ending one back end can spoil a capture that another has
//! under way.

#[path = "../../../../tests/support/emulator.rs"]
mod driver;
mod faults;
#[path = "../../../compute/tests/support/mod.rs"]
mod support;

use std::sync::Once;

use fastrand::Rng;
use reflexd_compute::Precision::Full;
use reflexd_compute::WeightFormat::{Bf16, Q4_0, Q4K, Q5K, Q6K, Q8_0};
use reflexd_compute::{
    Adjustment, Backend, Draw, Heads, MatrixSource, Part, Reference, WeightFormat,
};
use reflexd_cuda::Cuda;

use self::support::attention::{
    Norms, assert_8_bits_take_effect, attend, attend_at_8_bits, attend_to_memory, heads,
};
use self::support::delta_net::{DELTA_NET_SHAPES, delta_net_width, gated_delta_net};
use self::support::experts::run_experts;
use self::support::host_rows::embed_from_host;
use self::support::matrix::{Matrix, assert_close, assert_only_row_is_nan, part};
use self::support::operations::{
    ACTIVATIONS, add_norm, embed, gate, gather, matmul, matmul_parts, norm_add, scale_and_cap,
};
use self::support::quantized::{FILE_FORMATS, QuantizedMatrix, largest_products};
use self::support::ragged::{SHARING_BATCHES, Steps, attend_on_shared_pages, attend_ragged};

const FORMATS: [WeightFormat; 3] = [Bf16, Q8_0, Q4_0];

/// This is half of the spacing of bf16 numbers, with room for the order of a sum.
const ONE_ROUNDING: f32 = 4e-3;

/// Queries, keys and weights are rounded to f16 on the way, too.
const ATTENTION_TOLERANCE: f32 = 1e-2;

/// This is small, so that these small shapes are worked on in pieces as large ones are.
const SCRATCH_BYTES: usize = 4 << 20;

/// The emulator's two devices run threads in opposite orders.
fn gpus() -> Vec<Cuda> {
    static KEEP_THE_CONTEXT: Once = Once::new();
    let driver = driver::driver();
    let open = |ordinal| Cuda::with_scratch(&driver.gpu(ordinal).unwrap(), SCRATCH_BYTES).unwrap();

    // A real context takes a second to make again, so one back end is leaked to keep it alive.
    KEEP_THE_CONTEXT.call_once(|| std::mem::forget(open(0)));
    let count = if driver::has_real_gpu() { 1 } else { 2 };
    (0..count).map(open).collect()
}

fn random(seed: u64, rows: usize, columns: usize, scale: f32) -> Matrix {
    Matrix::random(seed, rows, columns, scale).rounded_to_bf16()
}

/// Calls a function of a back end on the reference and on each GPU, and compares the results.
macro_rules! assert_like_reference {
    ($tolerance:expr, $function:ident($($argument:expr),*)) => {
        let expected = $function(&mut Reference::default(), $($argument),*);
        for mut gpu in gpus() {
            assert_close(&$function(&mut gpu, $($argument),*), &expected, $tolerance);
        }
    };
}

fn plain_draw(row: usize, temperature: f32, uniform: f64) -> Draw {
    Draw {
        row,
        adjustments: Vec::new(),
        allowed: None,
        temperature,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        uniform,
    }
}

fn bias(token: u32, bias: f32) -> Adjustment {
    Adjustment {
        token,
        penalty: 1.0,
        bias,
    }
}

/// Returns the drawn tokens as one row, in which -1 stands for none.
fn draw<B: Backend>(backend: &mut B, logits: &Matrix, draws: &[Draw]) -> Matrix {
    let mut buffer = logits.upload(backend, Full);
    backend.sample(&mut buffer, draws);
    let tokens = backend.finish().unwrap();
    let as_float = |token: Option<u32>| token.map_or(-1.0, |token| token as f32);
    Matrix(vec![tokens.into_iter().map(as_float).collect()])
}

#[test]
fn lookups_return_the_rounded_weights_exactly() {
    let table = random(1, 37, 2101, 3.0);
    let rows = [36, 0, 17, 17, 8, 31, 15, 16, 32, 7];
    for format in FORMATS {
        assert_like_reference!(0.0, embed(&table, format, &rows));
    }
    assert_like_reference!(0.0, gather(&table, &rows));
}

#[test]
fn a_matrix_larger_than_the_upload_buffer_arrives_whole() {
    let table = Matrix::from_fn(4200, 4096, |row, column| ((row + 3 * column) % 251) as f32);
    let rows = [0, 2047, 2048, 4095, 4096, 4199];
    let expected = Matrix(rows.map(|row| table.0[row as usize].clone()).to_vec());
    assert_close(&embed(&mut gpus()[0], &table, Bf16, &rows), &expected, 0.0);
}

/// The token counts reach both fused quantized kernels, and expansion for cuBLAS.
#[test]
fn matmul_matches_on_odd_shapes() {
    let shapes = [
        (1, 9, 1),
        (2, 17, 31),
        (3, 16, 64),
        (8, 33, 1100),
        (9, 47, 100),
        (33, 130, 65),
        (64, 31, 577),
        (67, 70, 72),
    ];
    for (tokens, outputs, columns) in shapes {
        let x = random(1, tokens, columns, 4.0);
        let weights = random(2, outputs, columns, 0.5);
        let bias = random(3, 1, outputs, 1.0);
        let bias = (tokens % 2 == 1).then_some(&bias.0[0][..]);

        // An even number of outputs is rounded to bf16, and so are weights that are expanded.
        let is_exact = outputs % 2 == 1 && tokens <= 64;
        let tolerance = if is_exact { 1e-4 } else { 2.0 * ONE_ROUNDING };
        for format in FORMATS {
            assert_like_reference!(tolerance, matmul(&x, &weights, format, bias));
        }
    }
}

#[test]
fn every_type_of_a_file_matches() {
    assert_like_reference!(0.0, embed(&largest_products(1), Q6K, &[0]));
    for format in FILE_FORMATS {
        let weights = QuantizedMatrix::random(1, format, 37, 768);
        // The K-quants are rounded to bf16 as they are used, and the rarer types to eight bits as
        // they are loaded.
        let is_kept = [Q8_0, Q4_0].contains(&format);
        let tolerance = if is_kept { 1e-6 } else { 2.0 * ONE_ROUNDING };
        assert_like_reference!(tolerance, embed(&weights, format, &[36, 0, 17, 15, 16]));

        for tokens in [1, 19, 65] {
            let tolerance = if is_kept && tokens <= 64 {
                1e-4
            } else {
                3.0 * ONE_ROUNDING
            };
            let x = random(2, tokens, 768, 4.0);
            assert_like_reference!(tolerance, matmul(&x, &weights, format, None));
        }
    }
}

#[test]
fn a_matrix_may_have_parts_of_several_formats() {
    let first = QuantizedMatrix::random(1, Q4K, 64, 256);
    let middle = random(2, 32, 256, 1.0);
    let last = QuantizedMatrix::random(1, Q6K, 19, 256);
    let parts = [
        part(&first, first.format),
        part(&middle, Bf16),
        part(&last, last.format),
    ];
    for tokens in [3, 70] {
        let x = random(3, tokens, 256, 1.0);
        assert_like_reference!(2.0 * ONE_ROUNDING, matmul_parts(&x, &parts));
    }
}

/// The token counts reach both sizes of tile, and a step that is padded.
#[test]
fn experts_match() {
    for (format, count, top_k, width) in [
        (Bf16, 1, 1, 1),
        (Bf16, 5, 2, 37),
        (Q8_0, 300, 3, 20),
        (Q4_0, 4, 4, 70),
    ] {
        let weights: Vec<Matrix> = (0..count)
            .map(|seed| random(seed as u64, width, width, 0.5))
            .collect();
        let experts: Vec<Part<'_>> = weights.iter().map(|source| part(source, format)).collect();
        for tokens in [1, 3, 70] {
            let x = random(500, tokens, width, 2.0);
            let logits = random(501, tokens, count, 3.0);
            assert_like_reference!(
                5.0 * ONE_ROUNDING,
                run_experts(&x, &logits, &experts, top_k)
            );
        }
    }
    for format in [Q4K, Q5K, Q6K] {
        let weights = [1, 2, 3].map(|seed| QuantizedMatrix::random(seed, format, 256, 256));
        let experts = weights.each_ref().map(|source| part(source, format));
        let x = random(4, 5, 256, 1.0);
        let logits = random(5, 5, 3, 1.0);
        assert_like_reference!(5.0 * ONE_ROUNDING, run_experts(&x, &logits, &experts, 2));
    }
}

#[test]
fn delta_net_matches() {
    for shape in DELTA_NET_SHAPES {
        for (scale, chunk) in [(2.0, 1), (2.0, 2), (30.0, 23), (0.0, 30)] {
            let x = random(1, 30, delta_net_width(shape), scale);
            assert_like_reference!(2.0 * ONE_ROUNDING, gated_delta_net(&x, shape, chunk));
        }
    }
}

#[test]
fn quantized_weights_larger_than_the_scratch_memory_are_expanded_in_pieces() {
    for (format, outputs) in [(Q8_0, 2101), (Q4_0, 2100)] {
        let x = random(1, 65, 1024, 4.0);
        let weights = random(2, outputs, 1024, 0.5);
        assert_like_reference!(2.0 * ONE_ROUNDING, matmul(&x, &weights, format, None));
    }
}

#[test]
fn matmul_keeps_a_nan_visible_and_in_its_own_row() {
    let mut x = random(1, 3, 40, 1.0);
    x.0[1][35] = f32::NAN;
    let weights = random(2, 20, 40, 1.0);
    for format in FORMATS {
        for mut gpu in gpus() {
            assert_only_row_is_nan(&matmul(&mut gpu, &x, &weights, format, None), 1);
        }
    }
}

#[test]
fn add_norm_matches_on_odd_shapes_and_extreme_values() {
    for (rows, width, scale) in [
        (1, 1, 1.0),
        (3, 7, 1e-25),
        (19, 577, 1.0),
        (2, 4099, 1e16),
        (2, 33, 0.0),
    ] {
        let x = random(1, rows, width, scale);
        let delta = random(2, rows, width, scale);
        assert_like_reference!(ONE_ROUNDING, add_norm(&x, Some(&delta)));
        assert_like_reference!(ONE_ROUNDING, add_norm(&x, None));
    }
}

#[test]
fn gates_match_on_odd_shapes_and_extreme_values() {
    for (rows, width, scale) in [
        (1, 1, 1.0),
        (3, 13, 1e-15),
        (19, 2056, 8.0),
        (2, 64, 200.0),
        (2, 70, 1e15),
    ] {
        let gate_up = random(1, rows, 2 * width, scale);
        for activation in ACTIVATIONS {
            assert_like_reference!(ONE_ROUNDING, gate(activation, &gate_up));
        }
    }
}

#[test]
fn norm_add_and_the_cap_match_on_odd_shapes_and_extreme_values() {
    for (rows, groups, width, scale) in [
        (1, 1, 1, 1.0),
        (19, 5, 13, 3.0),
        (3, 4, 256, 1.0),
        (2, 1, 2101, 1e16),
    ] {
        let x = random(1, rows, groups * width, scale);
        let delta = random(2, rows, groups * width, scale);
        assert_like_reference!(1e-5, norm_add(&x, &delta, groups));
        assert_like_reference!(1e-5, scale_and_cap(&x));
    }
}

/// The large steps go twice round the ring of slots. The small ones take one copy, and become
/// graphs.
#[test]
fn rows_from_the_host_match_exactly() {
    let widths = [5, 64, 70, 8, 1, 130, 12, 12, 12, 33];
    let mut steps = Vec::new();
    for (step, rows) in (0..).zip([300, 257, 4, 256, 1, 2, 400]) {
        let mut tables = Vec::new();
        for (table, width) in (0..).zip(widths) {
            tables.push(random(step * 10 + table, rows, width, 1.0));
        }
        steps.push(tables);
    }
    assert_like_reference!(0.0, embed_from_host(&steps));
}

/// These cover each kernel's own head size, sizes that need padding, groups that do and do not
/// divide a tile, and windows.
const ATTENTION_SHAPES: [Heads; 10] = [
    heads(9, 3, 64, None),
    heads(8, 2, 128, None),
    heads(2, 1, 256, Some(150)),
    heads(2, 2, 2, None),
    heads(4, 2, 18, Some(1)),
    heads(7, 1, 96, Some(45)),
    heads(20, 1, 16, None),
    heads(1, 1, 144, None),
    heads(2, 1, 512, None),
    heads(3, 1, 260, Some(40)),
];

#[test]
fn attention_matches_chunk_by_chunk_on_scattered_and_copied_pages() {
    for (index, heads) in ATTENTION_SHAPES.into_iter().enumerate() {
        let qkv = random(1, 171, heads.qkv_width(), 2.0);
        let norms = if index % 2 == 1 {
            Norms::All
        } else {
            Norms::None
        };
        assert_like_reference!(ATTENTION_TOLERANCE, attend(&qkv, heads, norms, 85));
        assert_like_reference!(
            ATTENTION_TOLERANCE,
            attend_to_memory(&qkv.slice(0..35), heads)
        );
    }
}

/// The GPU keeps its ranges as f32, so a number may round to the level next to the reference's.
#[test]
fn attention_at_8_bits_matches() {
    for heads in ATTENTION_SHAPES {
        let qkv = random(1, 71, heads.qkv_width(), 2.0);
        assert_like_reference!(3.0 * ATTENTION_TOLERANCE, attend_at_8_bits(&qkv, heads, 35));
    }
}

#[test]
fn the_8_bit_format_takes_effect() {
    for mut gpu in gpus() {
        assert_8_bits_take_effect(&mut gpu);
    }
}

#[test]
fn attention_matches_on_ragged_batches() {
    let mixed = [700..701, 0..1, 5..75, 31..33, 0..33, 64..65, 400..420];
    let decode = [1500..1501, 32..33, 31..32];
    for heads in ATTENTION_SHAPES {
        for spans in [&mixed[..], &decode, &mixed[6..]] {
            assert_like_reference!(ATTENTION_TOLERANCE, attend_ragged(heads, spans));
        }
    }
}

#[test]
fn attention_matches_on_shared_pages() {
    for heads in ATTENTION_SHAPES {
        for spans in SHARING_BATCHES {
            assert_like_reference!(
                ATTENTION_TOLERANCE,
                attend_on_shared_pages(heads, spans, Steps::One)
            );
        }
    }
}

#[test]
fn attention_survives_values_beyond_and_below_sixteen_bits() {
    let heads = heads(2, 1, 128, None);
    // At 30, scores are hundreds apart, far beyond what `exp` can take unshifted, and rounding a
    // key moves them by tenths.
    for (scale, tolerance) in [(30.0, 0.25), (1e-6, ATTENTION_TOLERANCE), (0.0, 0.0)] {
        let qkv = random(2, 70, heads.qkv_width(), scale);
        assert_like_reference!(tolerance, attend(&qkv, heads, Norms::None, 69));
    }

    let huge = random(2, 70, heads.qkv_width(), 1e6);
    for mut gpu in gpus() {
        let saturated = attend(&mut gpu, &huge, heads, Norms::None, 69);
        for value in saturated.0.iter().flatten() {
            assert!(value.abs() <= 65_536.0, "{value} is not saturated");
        }
    }
}

#[test]
fn attention_ignores_a_nan_at_a_later_position() {
    let heads = ATTENTION_SHAPES[0];
    let mut qkv = random(1, 21, heads.qkv_width(), 2.0);
    qkv.0[20].fill(f32::NAN);
    for mut gpu in gpus() {
        let alone = attend(&mut gpu, &qkv.slice(0..20), heads, Norms::None, 20);
        let with_nan = attend(&mut gpu, &qkv, heads, Norms::None, 21);
        assert_eq!(with_nan.slice(0..20).bits(), alone.bits());
    }
}

/// A draw with random settings. Every second row has adjustments, and every third has a mask.
fn random_draw(rng: &mut Rng, row: usize, vocabulary: usize) -> Draw {
    let mut draw = plain_draw(row, 0.0, 0.0);
    if row % 2 == 1 {
        for token in (0..vocabulary as u32).step_by(4).take(2000) {
            draw.adjustments.push(Adjustment {
                token,
                penalty: 1.5,
                bias: [-1.0, f32::NEG_INFINITY, 4.0][token as usize % 3],
            });
        }
    }
    if row.is_multiple_of(3) {
        let words = (0..vocabulary.div_ceil(32)).map(|_| rng.u32(..) | 2);
        draw.allowed = Some(words.collect());
    }
    draw.top_k = [0, 0, 1, 3, 40, usize::MAX][rng.usize(..6)];
    draw.top_p = [1.0, 1.0, 0.9, 0.3, 0.0][rng.usize(..5)];
    draw.min_p = [0.0, 0.0, 0.05, 1.0][rng.usize(..4)];
    draw.temperature = [0.0, 0.3, 0.7, 1.0, 2.0][rng.usize(..5)];
    draw.uniform = rng.f64();
    draw
}

#[test]
fn draws_match_for_every_setting() {
    let mut rng = Rng::with_seed(1);
    // As bf16, many logits are tied. The large vocabulary needs more than the scratch memory.
    for (rows, vocabulary) in [(24, 5), (24, 421), (9, 151_001)] {
        let draws: Vec<Draw> = (0..rows)
            .rev()
            .map(|row| random_draw(&mut rng, row, vocabulary))
            .collect();
        let flat = random(2, rows, vocabulary, 1.0);
        let peaked = |row: usize, token: usize| 30.0 * flat.0[row][token].powi(9);
        let logits = Matrix::from_fn(rows, vocabulary, peaked).rounded_to_bf16();
        assert_like_reference!(0.0, draw(&logits, &draws));
    }
}

#[test]
fn draws_survive_extreme_settings_and_refuse_what_is_not_finite() {
    let mut logits = random(1, 7, 50, 3.0);
    logits.0[0][49] = f32::NAN;
    logits.0[1][0] = f32::INFINITY;
    logits.0[2][7] = f32::NEG_INFINITY;
    let all_banned = Draw {
        adjustments: (0..50)
            .map(|token| bias(token, f32::NEG_INFINITY))
            .collect(),
        ..plain_draw(6, 1.0, 0.5)
    };
    let draws = [
        plain_draw(0, 1.0, 0.5),
        plain_draw(1, 1.0, 0.5),
        plain_draw(2, 1.0, 0.5),
        plain_draw(3, 1.0, 0.0),
        plain_draw(4, 1.0, 1.0 - f64::EPSILON),
        plain_draw(5, 1e-40, 0.0),
        all_banned,
    ];

    let tokens = draw(&mut Reference::default(), &logits, &draws);
    assert_eq!(tokens.0[0][..5], [-1.0, -1.0, -1.0, 0.0, 49.0]);
    assert_like_reference!(0.0, draw(&logits, &draws));
}

#[test]
fn a_replayed_step_takes_its_new_inputs() {
    let table = Matrix::from_fn(50, 50, |row, column| f32::from(column == 49 - row));
    for mut gpu in gpus() {
        let matrix = gpu.load_matrix(&table, Bf16).unwrap();
        let mut logits = gpu.buffer(4, table.columns(), Full).unwrap();

        // Three rows and four are one size of step. The last step has so many adjustments that the
        // staged inputs move to larger memory.
        let steps = [(0, 3, 0), (5, 3, 0), (10, 4, 1), (15, 3, 0), (20, 3, 2500)];
        for (first, len, adjustments) in steps.repeat(2) {
            let rows: Vec<u32> = (first..first + len).collect();
            let greedy = |row| Draw {
                adjustments: vec![bias(0, 0.0); adjustments],
                ..plain_draw(row, 0.0, 0.0)
            };
            let draws: Vec<Draw> = (0..rows.len()).map(greedy).collect();
            gpu.embed(&matrix, &rows, &mut logits);
            gpu.sample(&mut logits, &draws);

            let expected: Vec<_> = rows.iter().map(|row| Some(49 - row)).collect();
            assert_eq!(gpu.finish().unwrap(), expected);
        }
    }
}

/// The cases are small, since `faults` runs this test once for each barrier.
#[test]
fn a_case_for_every_barrier_matches() {
    let x = random(1, 2, 600, 1.0);
    let weights = random(2, 33, 600, 1.0);
    assert_like_reference!(ONE_ROUNDING, add_norm(&x, None));
    assert_like_reference!(1e-4, matmul(&x, &weights, Q8_0, None));

    let narrow = ATTENTION_SHAPES[0];
    let wide = ATTENTION_SHAPES[8];
    assert_like_reference!(
        ATTENTION_TOLERANCE,
        attend_ragged(narrow, &[200..201, 0..40])
    );
    assert_like_reference!(ATTENTION_TOLERANCE, attend_ragged(wide, &[40..41, 0..1]));

    let weights: Vec<Matrix> = (0..70).map(|seed| random(seed, 2, 2, 1.0)).collect();
    let experts: Vec<Part<'_>> = weights.iter().map(|source| part(source, Bf16)).collect();
    let x = random(1, 20, 2, 1.0);
    let logits = random(2, 20, 70, 1.0);
    assert_like_reference!(0.1, run_experts(&x, &logits, &experts, 4));

    let shape = DELTA_NET_SHAPES[1];
    let x = random(1, 3, delta_net_width(shape), 2.0);
    assert_like_reference!(2.0 * ONE_ROUNDING, gated_delta_net(&x, shape, 2));

    let biases = (0..100).rev().map(|token| bias(token, token as f32 * 9.0));
    let biased = Draw {
        adjustments: biases.collect(),
        ..plain_draw(0, 0.0, 0.0)
    };
    let draws = [biased, plain_draw(1, 1.0, 0.5)];
    assert_like_reference!(0.0, draw(&random(1, 2, 600, 1.0), &draws));
}

/// `faults` runs this test once for each of its two waits. One is needed because two uploads share
/// the pinned buffer, and the other because the host needs the step's result.
#[test]
fn a_case_for_every_wait_matches() {
    let gpu = &mut gpus()[0];
    let one_hot = |best| Matrix::from_fn(1, 8, |_, token| f32::from(token == best));
    let table = gpu.load_matrix(&one_hot(3), Bf16).unwrap();
    gpu.load_matrix(&one_hot(5), Bf16).unwrap();

    let mut logits = gpu.buffer(1, 8, Full).unwrap();
    gpu.embed(&table, &[0], &mut logits);
    gpu.sample(&mut logits, &[plain_draw(0, 0.0, 0.0)]);
    assert_eq!(gpu.finish().unwrap(), [Some(3)]);
}
