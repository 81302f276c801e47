//! Every CUDA kernel against the reference, in both of the emulator's thread orders or on a real GPU.
//!
//! On a real GPU run them one at a time: ending one back end can spoil a capture that another has under way.

mod blocks;
#[path = "../support/emulator.rs"]
mod driver;
mod faults;
mod grid;
mod layers;
mod operations;
mod ragged;

use std::sync::Once;

use half::bf16;
use reflexd_compute::Precision::Full;
use reflexd_compute::WeightFormat::{Bf16, Q4_0, Q4K, Q5K, Q6K, Q8_0};
use reflexd_compute::{
    Adjustment, Backend, Draw, Heads, MatrixSource, Part, Reference, WeightFormat,
};
use reflexd_cuda::Cuda;

use self::blocks::{Blocks, FILE_FORMATS, largest_products};
use self::grid::{Grid, assert_close};
use self::layers::{RECURRENCES, mix, recur, recurrence_width};
use self::operations::{
    ACTIVATIONS, add_norm, attend, attend_at_8_bits, attend_to_memory, embed, embed_from_host,
    gate, gather, matmul, matmul_parts, norm_add, scale_and_cap,
};
use self::ragged::{FAMILIES, attend_in_families, attend_ragged};

const FORMATS: [WeightFormat; 3] = [Bf16, Q8_0, Q4_0];

/// Half of the spacing of bf16 numbers, with room for the order of a sum.
const ONE_ROUNDING: f32 = 4e-3;

/// Queries, keys and weights are rounded to f16 on the way, too.
const ATTENTION_TOLERANCE: f32 = 1e-2;

/// Little, so that these small shapes are worked on in pieces as large ones are.
const SCRATCH_BYTES: usize = 4 << 20;

/// The emulator's two devices run threads in opposite orders.
fn gpus() -> Vec<Cuda> {
    static KEEP_THE_CONTEXT: Once = Once::new();
    let (driver, count) = (driver::driver(), if driver::has_real_gpu() { 1 } else { 2 });
    // A real one takes a second to make again.
    KEEP_THE_CONTEXT
        .call_once(|| std::mem::forget(Cuda::with_scratch(&driver.gpu(0).unwrap(), SCRATCH_BYTES)));
    (0..count)
        .map(|ordinal| Cuda::with_scratch(&driver.gpu(ordinal).unwrap(), SCRATCH_BYTES).unwrap())
        .collect()
}

/// Values that bf16 holds, so that both back ends start from the same.
fn random(seed: u64, rows: usize, columns: usize, scale: f32) -> Grid {
    let grid = Grid::random(seed, rows, columns, scale);
    Grid::from_fn(rows, columns, |row, column| {
        bf16::from_f32(grid.0[row][column]).to_f32()
    })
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

fn plain_draw(row: usize, temperature: f32, chance: f64) -> Draw {
    Draw {
        row,
        adjustments: Vec::new(),
        allowed: None,
        temperature,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        chance,
    }
}

/// One row of tokens, in which -1 stands for none.
fn draw<B: Backend>(backend: &mut B, logits: &Grid, draws: &[Draw]) -> Grid {
    let mut buffer = logits.upload(backend, Full);
    backend.draw(&mut buffer, draws);
    Grid(vec![
        backend
            .finish()
            .unwrap()
            .into_iter()
            .map(|token| token.map_or(-1.0, |token| token as f32))
            .collect(),
    ])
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
    let table = Grid::from_fn(4200, 4096, |row, column| ((row + 3 * column) % 251) as f32);
    let rows = [0, 2047, 2048, 4095, 4096, 4199];
    let expected = Grid(rows.map(|row| table.0[row as usize].clone()).to_vec());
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
    for (format, (tokens, outputs, columns)) in FORMATS
        .into_iter()
        .flat_map(|format| shapes.map(|shape| (format, shape)))
    {
        let (x, weights, bias) = (
            random(1, tokens, columns, 4.0),
            random(2, outputs, columns, 0.5),
            random(3, 1, outputs, 1.0),
        );
        let is_exact = outputs % 2 == 1 && tokens <= 64;
        let tolerance = if is_exact { 1e-4 } else { 2.0 * ONE_ROUNDING };
        assert_like_reference!(
            tolerance,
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
fn every_type_of_a_file_matches() {
    assert_like_reference!(0.0, embed(&largest_products(1), Q6K, &[0]));
    for format in FILE_FORMATS {
        let weights = Blocks::random(1, format, 37, 768);
        // The K-quants are rounded to bf16 as they are used, and the rarer types to eight bits as they are loaded.
        let is_kept = [Q8_0, Q4_0].contains(&format);
        assert_like_reference!(
            if is_kept { 1e-6 } else { 2.0 * ONE_ROUNDING },
            embed(&weights, format, &[36, 0, 17, 15, 16])
        );
        for tokens in [1, 19, 65] {
            let tolerance = if is_kept && tokens <= 64 {
                1e-4
            } else {
                3.0 * ONE_ROUNDING
            };
            assert_like_reference!(
                tolerance,
                matmul(&random(2, tokens, 768, 4.0), &weights, format, None)
            );
        }
    }
}

#[test]
fn a_matrix_may_have_parts_of_several_formats() {
    let [first, last] =
        [(Q4K, 64), (Q6K, 19)].map(|(format, rows)| Blocks::random(1, format, rows, 256));
    let middle = random(2, 32, 256, 1.0);
    let parts = [
        Part {
            source: &first,
            format: first.format,
        },
        Part {
            source: &middle,
            format: Bf16,
        },
        Part {
            source: &last,
            format: last.format,
        },
    ];
    for tokens in [3, 70] {
        assert_like_reference!(
            2.0 * ONE_ROUNDING,
            matmul_parts(&random(3, tokens, 256, 1.0), &parts)
        );
    }
}

/// The token counts reach both sizes of tile, and a step that is padded.
#[test]
fn experts_match() {
    for (format, count, chosen, width) in [
        (Bf16, 1, 1, 1),
        (Bf16, 5, 2, 37),
        (Q8_0, 300, 3, 20),
        (Q4_0, 4, 4, 70),
    ] {
        let weights: Vec<Grid> = (0..count)
            .map(|seed| random(seed as u64, width, width, 0.5))
            .collect();
        let experts: Vec<Part<'_>> = weights
            .iter()
            .map(|source| Part { source, format })
            .collect();
        for tokens in [1, 3, 70] {
            let (x, logits) = (
                random(500, tokens, width, 2.0),
                random(501, tokens, count, 3.0),
            );
            assert_like_reference!(5.0 * ONE_ROUNDING, mix(&x, &logits, &experts, chosen));
        }
    }
    for format in [Q4K, Q5K, Q6K] {
        let weights = [1, 2, 3].map(|seed| Blocks::random(seed, format, 256, 256));
        let experts = weights.each_ref().map(|source| Part { source, format });
        assert_like_reference!(
            5.0 * ONE_ROUNDING,
            mix(&random(4, 5, 256, 1.0), &random(5, 5, 3, 1.0), &experts, 2)
        );
    }
}

#[test]
fn recurrence_matches() {
    for shape in RECURRENCES {
        for (scale, chunk) in [(2.0, 1), (2.0, 2), (30.0, 23), (0.0, 30)] {
            assert_like_reference!(
                2.0 * ONE_ROUNDING,
                recur(&random(1, 30, recurrence_width(shape), scale), shape, chunk)
            );
        }
    }
}

#[test]
fn quantized_weights_larger_than_the_scratch_memory_are_expanded_in_pieces() {
    for (format, outputs) in [(Q8_0, 2101), (Q4_0, 2100)] {
        let (x, weights) = (random(1, 65, 1024, 4.0), random(2, outputs, 1024, 0.5));
        assert_like_reference!(2.0 * ONE_ROUNDING, matmul(&x, &weights, format, None));
    }
}

#[test]
fn matmul_keeps_a_nan_visible_and_in_its_own_row() {
    let mut x = random(1, 3, 40, 1.0);
    x.0[1][35] = f32::NAN;
    for (format, mut gpu) in FORMATS
        .into_iter()
        .flat_map(|format| gpus().into_iter().map(move |gpu| (format, gpu)))
    {
        let out = matmul(&mut gpu, &x, &random(2, 20, 40, 1.0), format, None);
        assert!(
            out.0
                .iter()
                .enumerate()
                .all(|(row, values)| values.iter().all(|value| value.is_nan() == (row == 1)))
        );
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
        let (x, delta) = (random(1, rows, width, scale), random(2, rows, width, scale));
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
        for activation in ACTIVATIONS {
            assert_like_reference!(
                ONE_ROUNDING,
                gate(activation, &random(1, rows, 2 * width, scale))
            );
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
        let [x, delta] = [1, 2].map(|seed| random(seed, rows, groups * width, scale));
        assert_like_reference!(1e-5, norm_add(&x, &delta, groups));
        assert_like_reference!(1e-5, scale_and_cap(&x));
    }
}

/// Steps that go twice round the ring, and steps that take one copy and come to be graphs.
#[test]
fn rows_from_the_host_match_exactly() {
    let widths = [5, 64, 70, 8, 1, 130, 12, 12, 12, 33];
    let step = |(index, rows): (u64, _)| {
        (0..)
            .zip(widths)
            .map(|(table, width)| random(index * 10 + table, rows, width, 1.0))
            .collect()
    };
    let steps: Vec<Vec<Grid>> = (0..).zip([300, 257, 4, 256, 1, 2, 400]).map(step).collect();
    assert_like_reference!(0.0, embed_from_host(&steps));
}

/// Each kernel's own head size, sizes that need padding, groups that do and do not divide a tile, and windows.
const ATTENTION_SHAPES: [Heads; 10] = [
    Heads {
        query: 9,
        kv: 3,
        size: 64,
        window: None,
    },
    Heads {
        query: 8,
        kv: 2,
        size: 128,
        window: None,
    },
    Heads {
        query: 2,
        kv: 1,
        size: 256,
        window: Some(150),
    },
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
        query: 7,
        kv: 1,
        size: 96,
        window: Some(45),
    },
    Heads {
        query: 20,
        kv: 1,
        size: 16,
        window: None,
    },
    Heads {
        query: 1,
        kv: 1,
        size: 144,
        window: None,
    },
    Heads {
        query: 2,
        kv: 1,
        size: 512,
        window: None,
    },
    Heads {
        query: 3,
        kv: 1,
        size: 260,
        window: Some(40),
    },
];

#[test]
fn attention_matches_chunk_by_chunk_on_scattered_and_copied_pages() {
    for (index, heads) in ATTENTION_SHAPES.into_iter().enumerate() {
        let qkv = random(1, 171, heads.qkv_width(), 2.0);
        assert_like_reference!(ATTENTION_TOLERANCE, attend(&qkv, heads, index % 2 == 1, 85));
        assert_like_reference!(
            ATTENTION_TOLERANCE,
            attend_to_memory(&qkv.part(0..35), heads)
        );
    }
}

/// The GPU keeps its ranges as f32, so a number may round to the level next to the reference's.
#[test]
fn attention_at_8_bits_matches() {
    for heads in ATTENTION_SHAPES {
        assert_like_reference!(
            3.0 * ATTENTION_TOLERANCE,
            attend_at_8_bits(&random(1, 71, heads.qkv_width(), 2.0), heads, 35)
        );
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
        for spans in FAMILIES {
            assert_like_reference!(ATTENTION_TOLERANCE, attend_in_families(heads, spans, true));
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
    // At 30, scores are hundreds apart, far beyond what `exp` can take unshifted, and rounding a key moves them by tenths.
    for (scale, tolerance) in [(30.0, 0.25), (1e-6, ATTENTION_TOLERANCE), (0.0, 0.0)] {
        assert_like_reference!(
            tolerance,
            attend(&random(2, 70, heads.qkv_width(), scale), heads, false, 69)
        );
    }
    for mut gpu in gpus() {
        let saturated = attend(
            &mut gpu,
            &random(2, 70, heads.qkv_width(), 1e6),
            heads,
            false,
            69,
        );
        assert!(
            saturated
                .0
                .iter()
                .flatten()
                .all(|value| value.abs() <= 65_536.0)
        );
    }
}

#[test]
fn attention_ignores_a_nan_at_a_later_position() {
    let heads = ATTENTION_SHAPES[0];
    let mut qkv = random(1, 21, heads.qkv_width(), 2.0);
    for mut gpu in gpus() {
        let alone = attend(&mut gpu, &qkv.part(0..20), heads, false, 20);
        qkv.0[20].fill(f32::NAN);
        assert_eq!(
            attend(&mut gpu, &qkv, heads, false, 21).part(0..20).bits(),
            alone.bits()
        );
    }
}

#[test]
fn draws_match_for_every_setting() {
    let mut rng = fastrand::Rng::with_seed(1);
    // As bf16, many logits are tied. The large vocabulary needs more than the scratch memory.
    for (rows, vocabulary) in [(24, 5), (24, 421), (9, 151_001_usize)] {
        let draw_for = |row| {
            let adjust = |token| Adjustment {
                token,
                penalty: 1.5,
                bias: [-1.0, f32::NEG_INFINITY, 4.0][token as usize % 3],
            };
            Draw {
                adjustments: (0..vocabulary as u32)
                    .step_by(4)
                    .take(row % 2 * 2000)
                    .map(adjust)
                    .collect(),
                allowed: (row % 3 == 0).then(|| {
                    (0..vocabulary.div_ceil(32))
                        .map(|_| rng.u32(..) | 2)
                        .collect()
                }),
                top_k: [0, 0, 1, 3, 40, usize::MAX][rng.usize(..6)],
                top_p: [1.0, 1.0, 0.9, 0.3, 0.0][rng.usize(..5)],
                min_p: [0.0, 0.0, 0.05, 1.0][rng.usize(..4)],
                ..plain_draw(row, [0.0, 0.3, 0.7, 1.0, 2.0][rng.usize(..5)], rng.f64())
            }
        };
        let draws: Vec<Draw> = (0..rows).rev().map(draw_for).collect();
        let flat = random(2, rows, vocabulary, 1.0);
        let logits = Grid::from_fn(rows, vocabulary, |row, token| {
            bf16::from_f32(30.0 * flat.0[row][token].powi(9)).to_f32()
        });
        assert_like_reference!(0.0, draw(&logits, &draws));
    }
}

#[test]
fn draws_survive_extreme_settings_and_refuse_what_is_not_finite() {
    let mut logits = random(1, 7, 50, 3.0);
    (logits.0[0][49], logits.0[1][0], logits.0[2][7]) =
        (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    let banned = (0..50)
        .map(|token| Adjustment {
            token,
            penalty: 1.0,
            bias: f32::NEG_INFINITY,
        })
        .collect();
    let mut draws = [0, 1, 2].map(|row| plain_draw(row, 1.0, 0.5)).to_vec();
    draws.extend([
        plain_draw(3, 1.0, 0.0),
        plain_draw(4, 1.0, 1.0 - f64::EPSILON),
        plain_draw(5, 1e-40, 0.0),
    ]);
    draws.push(Draw {
        adjustments: banned,
        ..plain_draw(6, 1.0, 0.5)
    });
    assert_eq!(
        draw(&mut Reference::default(), &logits, &draws).0[0][..5],
        [-1.0, -1.0, -1.0, 0.0, 49.0]
    );
    assert_like_reference!(0.0, draw(&logits, &draws));
}

#[test]
fn a_replayed_step_takes_its_new_inputs() {
    let table = Grid::from_fn(50, 50, |row, column| f32::from(column == 49 - row));
    for mut gpu in gpus() {
        let (matrix, mut logits) = (
            gpu.load_matrix(&table, Bf16).unwrap(),
            gpu.buffer(4, table.columns(), Full).unwrap(),
        );
        // Three rows and four are one size of step. The large table of the last moves the staged inputs.
        for (first, len, adjustments) in
            [(0, 3, 0), (5, 3, 0), (10, 4, 1), (15, 3, 0), (20, 3, 50)].repeat(2)
        {
            let rows: Vec<u32> = (first..first + len).collect();
            gpu.embed(&matrix, &rows, &mut logits);
            let unchanged = vec![
                Adjustment {
                    token: 0,
                    penalty: 1.0,
                    bias: 0.0
                };
                adjustments * adjustments
            ];
            let draw = |row| Draw {
                adjustments: unchanged.clone(),
                ..plain_draw(row, 0.0, 0.0)
            };
            gpu.draw(&mut logits, &(0..rows.len()).map(draw).collect::<Vec<_>>());
            assert_eq!(
                gpu.finish().unwrap(),
                rows.iter().map(|row| Some(49 - row)).collect::<Vec<_>>()
            );
        }
    }
}

/// Small, since `faults` runs it once for each barrier.
#[test]
fn a_case_for_every_barrier_matches() {
    assert_like_reference!(ONE_ROUNDING, add_norm(&random(1, 2, 600, 1.0), None));
    assert_like_reference!(
        1e-4,
        matmul(
            &random(1, 2, 600, 1.0),
            &random(2, 33, 600, 1.0),
            Q8_0,
            None
        )
    );
    assert_like_reference!(
        ATTENTION_TOLERANCE,
        attend_ragged(ATTENTION_SHAPES[0], &[200..201, 0..40])
    );
    assert_like_reference!(
        ATTENTION_TOLERANCE,
        attend_ragged(ATTENTION_SHAPES[8], &[40..41, 0..1])
    );
    let weights: Vec<Grid> = (0..70).map(|seed| random(seed, 2, 2, 1.0)).collect();
    let experts: Vec<Part<'_>> = weights
        .iter()
        .map(|source| Part {
            source,
            format: Bf16,
        })
        .collect();
    assert_like_reference!(
        0.1,
        mix(&random(1, 20, 2, 1.0), &random(2, 20, 70, 1.0), &experts, 4)
    );
    let shape = RECURRENCES[1];
    assert_like_reference!(
        2.0 * ONE_ROUNDING,
        recur(&random(1, 3, recurrence_width(shape), 2.0), shape, 2)
    );
    let adjustments = (0..100)
        .rev()
        .map(|token| Adjustment {
            token,
            penalty: 1.0,
            bias: token as f32 * 9.0,
        })
        .collect();
    let draws = [
        Draw {
            adjustments,
            ..plain_draw(0, 0.0, 0.0)
        },
        plain_draw(1, 1.0, 0.5),
    ];
    assert_like_reference!(0.0, draw(&random(1, 2, 600, 1.0), &draws));
}

/// Likewise for each wait: two uploads share the pinned buffer, and the host needs a step's result.
#[test]
fn a_case_for_every_wait_matches() {
    let gpu = &mut gpus()[0];
    let tables = [3, 5].map(|best| {
        gpu.load_matrix(
            &Grid::from_fn(1, 8, |_, token| f32::from(token == best)),
            Bf16,
        )
        .unwrap()
    });
    let mut logits = gpu.buffer(1, 8, Full).unwrap();
    gpu.embed(&tables[0], &[0], &mut logits);
    gpu.draw(&mut logits, &[plain_draw(0, 0.0, 0.0)]);
    assert_eq!(gpu.finish().unwrap(), [Some(3)]);
}
