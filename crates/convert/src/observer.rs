//! A back end that computes on the CPU, and records the keys and values on their way to the cache.
//! So the model that is watched is the one that is served, and has no hook for it.

use std::sync::Arc;

use reflexd_compute::{
    Activation, AdaptedRows, Backend, Batch, ComputeError, Convolution, Cpu, DeltaNetBuffers,
    DeltaNetShape, DeltaNetWeights, Draw, Drawn, ExpertBuffers, ExpertWeights, HeadNorms, Heads,
    HostRows, IndexWeights, KvFormat, LayerChanges, Norm, Part, Precision, Rope, Router,
    SharedExpert, SlotCopier, Values,
};

use crate::observations::Observations;

type Matrix = <Cpu as Backend>::Matrix;
type Vector = <Cpu as Backend>::Vector;
type Buffer = <Cpu as Backend>::Buffer;
type KvPool = <Cpu as Backend>::KvPool;
type States = <Cpu as Backend>::States;
type Routes = <Cpu as Backend>::Routes;
type Outcome<T> = Result<T, ComputeError>;

pub(crate) struct Observer {
    pub(crate) cpu: Cpu,
    pub(crate) observations: Observations,
    /// Where each token of the step is in the observations. Without it, nothing is recorded.
    pub(crate) places: Option<Vec<usize>>,
}

/// Defines methods that the CPU answers.
macro_rules! delegate {
    ($(fn $name:ident(&self $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {
        $(fn $name(&self $(, $argument: $type)*) -> $result {
            self.cpu.$name($($argument),*)
        })*
    };
    ($(fn $name:ident(&mut self $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)*) => {
        $(fn $name(&mut self $(, $argument: $type)*) $(-> $result)? {
            self.cpu.$name($($argument),*)
        })*
    };
}

impl Backend for Observer {
    type Matrix = Matrix;
    type Vector = Vector;
    type Buffer = Buffer;
    type KvPool = KvPool;
    type States = States;
    type Routes = Routes;
    type Adapter = LayerChanges;

    fn rope_and_store(
        &mut self,
        batch: &Batch,
        qkv: &mut Buffer,
        values: Values<&mut Buffer>,
        norms: &HeadNorms<Vector>,
        rope_table: &Buffer,
        (pool, layer): (&mut KvPool, usize),
    ) {
        if let Some(places) = &self.places {
            self.observations.add(layer, places, |row| qkv.row(row));
        }
        self.cpu
            .rope_and_store(batch, qkv, values, norms, rope_table, (pool, layer));
    }

    fn read<'a>(&'a mut self, buffer: &'a Buffer, row: usize) -> Outcome<&'a [f32]> {
        self.cpu.read(buffer, row)
    }

    delegate! {
        fn numerics(&self) -> String;
        fn page_bytes(&self, layers: &[Heads]) -> usize;
        fn page_copier(&self, pool: &KvPool) -> Outcome<Box<dyn SlotCopier>>;
        fn state_bytes(&self, shape: DeltaNetShape) -> usize;
        fn state_copier(&self, states: &States) -> Outcome<Box<dyn SlotCopier>>;
    }

    delegate! {
        fn load_parts(&mut self, parts: &[Part<'_>]) -> Outcome<Matrix>;
        fn load_vector(&mut self, values: &[f32]) -> Outcome<Vector>;
        fn load_adapter(&mut self, changes: LayerChanges) -> Outcome<LayerChanges>;
        fn buffer(&mut self, rows: usize, width: usize, precision: Precision) -> Outcome<Buffer>;
        fn set_kv_format(&mut self, format: KvFormat);
        fn kv_pool(&mut self, layers: &[Heads], pages: usize) -> Outcome<KvPool>;
        fn copy_page(&mut self, pool: &mut KvPool, from: u32, to: u32);
        fn states(&mut self, shape: DeltaNetShape, layers: usize, carried_width: usize,
            slots: usize) -> Outcome<States>;
        fn routes(&mut self, rows: usize, experts: usize, top_k: usize) -> Outcome<Routes>;
        fn embed(&mut self, table: &Matrix, rows: &[u32], out: &mut Buffer);
        fn embed_from_host(&mut self, rows: &Arc<dyn HostRows>, table: usize, order: &[u32],
            out: &mut Buffer);
        fn gather(&mut self, x: &Buffer, rows: &[u32], out: &mut Buffer);
        fn gather_columns(&mut self, x: &Buffer, columns: &Vector, out: &mut Buffer);
        fn concat_rows(&mut self, left: &Buffer, right: &Buffer, out: &mut Buffer);
        fn join_rows(&mut self, batch: &Batch, x: &Buffer, out: &mut Buffer);
        fn convolve(&mut self, batch: &Batch, x: &Buffer, convolution: &Convolution<Vector>,
            states: &mut States, out: &mut Buffer);
        fn add(&mut self, x: &mut Buffer, delta: &Buffer);
        fn add_norm(&mut self, residual: &mut Buffer, x: Option<&Buffer>, norm: &Norm<Vector>,
            out: &mut Buffer);
        fn norm_add(&mut self, residual: &mut Buffer, x: &Buffer, norm: &Norm<Vector>, factor: f32);
        fn norm_streams(&mut self, x: &Buffer, count: usize, norm: &Norm<Vector>, out: &mut Buffer);
        fn mix_streams(&mut self, logits: &Buffer, x: &Buffer, out: &mut Buffer);
        fn inject(&mut self, streams: &mut Buffer, delta: &Buffer, logits: &Buffer);
        fn spread(&mut self, keys: &Buffer, queries: &Buffer, value: &Buffer, out: &mut Buffer);
        fn scale(&mut self, x: &mut Buffer, factor: f32);
        fn soft_cap(&mut self, x: &mut Buffer, cap: f32);
        fn matmul(&mut self, x: &Buffer, weights: &Matrix, bias: Option<&Vector>, out: &mut Buffer);
        fn route(&mut self, batch: &Batch, x: &Buffer, router: &Router<Vector>, out: &mut Routes);
        fn matmul_gated(&mut self, x: &Buffer, weights: &Matrix, bias: Option<&Vector>,
            activation: Activation, gate_up: &mut Buffer, out: &mut Buffer);
        fn adapt(&mut self, adapted: &[AdaptedRows<'_, LayerChanges>], layer: usize, x: &Buffer,
            out: &mut Buffer);
        fn run_experts(&mut self, x: &Buffer, experts: &ExpertWeights<Matrix, Vector>,
            routes: &Routes, rows: ExpertBuffers<'_, Buffer>);
        fn combine(&mut self, routed: &Buffer, routes: &Routes,
            shared: Option<SharedExpert<'_, Buffer>>, out: &mut Buffer);
        fn gate(&mut self, activation: Activation, gates: &Buffer, values: &Buffer, first: usize,
            out: &mut Buffer);
        fn rope_table(&mut self, batch: &Batch, rope: &Rope<Vector>, out: &mut Buffer);
        fn attend(&mut self, batch: &Batch, qkv: &Buffer, pool: &KvPool, layer: usize,
            sinks: Option<&Vector>, out: &mut Buffer);
        fn store_index(&mut self, batch: &Batch, queries: &mut Buffer, keys: &Buffer,
            weights: &IndexWeights<Vector>, pages: (&mut KvPool, usize));
        fn attend_indexed(&mut self, batch: &Batch, qkv: &Buffer, queries: &Buffer,
            pages: (&KvPool, usize), out: &mut Buffer);
        fn gated_delta_net(&mut self, batch: &Batch, rule: &DeltaNetWeights<Vector>,
            states: (&mut States, usize), rows: DeltaNetBuffers<'_, Buffer>);
        fn sample(&mut self, logits: &Buffer, hidden: &Buffer, draws: &[Draw]);
        fn upload(&mut self, numbers: &[f32], buffer: &mut Buffer) -> Outcome<()>;
        fn finish(&mut self) -> Outcome<Vec<Option<Drawn>>>;
    }
}
