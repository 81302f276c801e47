//! The two hot CPU kernels at about SmolLM2-135M's shapes, on all cores. An item is one multiply-add.
//!
//! `cargo bench --bench kernels`

use divan::Bencher;
use divan::counter::ItemsCount;
use reflexd_compute::WeightFormat::{Bf16, Q4_0, Q4K, Q5K, Q6K, Q8_0};
use reflexd_compute::{
    Backend, Batch, Cpu, HeadNorms, Heads, InstructionSet, MatrixSource, PAGE_TOKENS, Precision,
    Values, WeightFormat,
};

/// Each benchmark runs this many layers, so that its data come from memory as a real step's do.
const LAYERS: usize = 30;

struct Noise {
    rows: usize,
    columns: usize,
}

impl MatrixSource for Noise {
    fn rows(&self) -> usize {
        self.rows
    }

    fn columns(&self) -> usize {
        self.columns
    }

    fn read(&self, _first_row: usize, out: &mut [f32]) -> std::io::Result<()> {
        out.fill_with(|| fastrand::f32() - 0.5);
        Ok(())
    }
}

fn cpu() -> Cpu {
    Cpu::new(
        std::thread::available_parallelism().unwrap(),
        InstructionSet::best(),
    )
    .unwrap()
}

fn noise(cpu: &mut Cpu, rows: usize, columns: usize) -> <Cpu as Backend>::Buffer {
    let table = cpu
        .load_matrix(&Noise { rows, columns }, WeightFormat::F32)
        .unwrap();
    let mut buffer = cpu.buffer(rows, columns, Precision::Half).unwrap();
    cpu.embed(&table, &(0..rows as u32).collect::<Vec<_>>(), &mut buffer);
    buffer
}

#[divan::bench(args = [Bf16, Q8_0, Q4_0, Q4K, Q5K, Q6K], consts = [1, 8, 192], max_time = 2)]
fn feed_forward<const TOKENS: usize>(bencher: Bencher, format: WeightFormat) {
    let mut cpu = cpu();
    let shapes = [
        Noise {
            rows: 3072,
            columns: 512,
        },
        Noise {
            rows: 512,
            columns: 1536,
        },
    ];
    let mut buffers = shapes.each_ref().map(|shape| {
        (
            noise(&mut cpu, TOKENS, shape.columns),
            noise(&mut cpu, TOKENS, shape.rows),
        )
    });
    let layers = [(); LAYERS].map(|()| {
        shapes
            .each_ref()
            .map(|shape| cpu.load_matrix(shape, format).unwrap())
    });
    let weights: usize = shapes.iter().map(|shape| shape.rows * shape.columns).sum();
    bencher
        .counter(ItemsCount::new(LAYERS * TOKENS * weights))
        .bench_local(|| {
            for layer in &layers {
                layer
                    .iter()
                    .zip(&mut buffers)
                    .for_each(|(matrix, (x, out))| cpu.matmul(x, matrix, None, out));
            }
        });
}

#[divan::bench(args = [256, 3072], consts = [1, 256], max_time = 2)]
fn attention<const TOKENS: usize>(bencher: Bencher, depth: usize) {
    let mut cpu = cpu();
    let heads = Heads {
        query: 9,
        kv: 3,
        size: 64,
        window: None,
    };
    let pages = (depth + TOKENS).div_ceil(PAGE_TOKENS);
    let mut pool = cpu.kv_pool(&[heads; LAYERS], pages).unwrap();
    let mut batch = Batch::default();
    batch.push(0..depth + TOKENS, 0..pages as u32);
    let (mut qkv, rotations) = (
        noise(&mut cpu, batch.rows(), heads.qkv_width()),
        noise(&mut cpu, batch.rows(), heads.size),
    );
    (0..LAYERS).for_each(|layer| {
        cpu.rotate_and_store(
            &batch,
            &mut qkv,
            Values::Projected,
            &HeadNorms::NONE,
            &rotations,
            (&mut pool, layer),
        )
    });

    batch.clear();
    batch.push(depth..depth + TOKENS, 0..pages as u32);
    let (qkv, mut out) = (
        noise(&mut cpu, TOKENS, heads.qkv_width()),
        noise(&mut cpu, TOKENS, heads.query_width()),
    );
    let products = LAYERS * TOKENS * (depth + TOKENS.div_ceil(2)) * 2 * heads.query_width();
    bencher.counter(ItemsCount::new(products)).bench_local(|| {
        (0..LAYERS).for_each(|layer| cpu.attend(&batch, &qkv, &pool, layer, &mut out))
    });
}

fn main() {
    divan::main();
}
