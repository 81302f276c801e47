//! A back end that holds and computes nothing.
//!
//! A model is loaded on it and run once as soon as its files are opened. That checks the name
//! and shape of each tensor that it asks for, and tells how much memory it needs, before any matrix
//! is read.

use std::sync::Arc;

use reflexd_compute::{
    Activation, AdaptedRows, Backend, Batch, ComputeError, Convolution, DeltaNetBuffers,
    DeltaNetShape, DeltaNetWeights, Draw, Drawn, ExpertBuffers, ExpertWeights, HeadNorms, Heads,
    HostRows, IndexWeights, KvFormat, LayerChanges, Norm, Part, Precision, Rope, Router,
    SharedExpert, SlotCopier, Values,
};

use crate::adapters::StepAdapters;
use crate::decoder::Decoder;
use crate::error::LoadError;
use crate::kv_cache::{CacheSize, KvCache, SideLayers};
use crate::spec::Spec;
use crate::step::{Hidden, KeptInputs, Step, Workspace, WorkspaceShapes};
use crate::tables::{Placement, Tables};

pub(crate) struct DryRun;

/// The buffers that the decoder's forward pass takes.
pub(crate) fn workspace_shapes(
    decoder: &dyn Decoder<DryRun>,
    spec: &Spec,
) -> Result<WorkspaceShapes, LoadError> {
    shapes_of(spec, |step| decoder.forward(step))
}

/// The buffers that a short step takes, or `None` if the decoder has no MTP head.
pub(crate) fn short_workspace_shapes(
    decoder: &dyn Decoder<DryRun>,
    spec: &Spec,
) -> Result<Option<WorkspaceShapes>, LoadError> {
    let Some(mtp) = decoder.as_mtp() else {
        return Ok(None);
    };
    let shapes = shapes_of(spec, |step| {
        step.kept = Some(KeptInputs::default());
        let hidden = decoder.forward(step);
        let inputs = step.kept.take().unwrap_or_default();
        decoder.rewind(step, &inputs, &hidden);
        let previous = step.gather(mtp.input(&hidden), &[]);
        mtp.draft(step, previous)
    });
    shapes.map(Some)
}

fn shapes_of(
    spec: &Spec,
    run: impl FnOnce(&mut Step<DryRun>) -> Hidden<DryRun>,
) -> Result<WorkspaceShapes, LoadError> {
    let backend = &mut DryRun;
    let workspace = Workspace::new(backend, &WorkspaceShapes::default(), 1)?;
    let tables = Tables::load(
        backend,
        &spec.tables,
        Placement::Device.into(),
        1,
        Arc::default(),
    )?;
    let mut cache = KvCache::new(
        backend,
        spec,
        SideLayers::of(spec),
        CacheSize { pages: 1, side: 1 },
        1,
    )?;
    let hidden = run(&mut Step {
        inbox: None,
        backend,
        batch: &Batch::default(),
        tokens: &[],
        adapters: StepAdapters::default(),
        needs_logits: true,
        tables: &tables,
        cache: &mut cache,
        workspace: &workspace,
        kept: None,
    });
    Ok(workspace.shapes(hidden.residual.shape.width))
}

type Done = Result<(), ComputeError>;

/// Defines methods that ignore their arguments.
macro_rules! do_nothing {
    ($(fn $name:ident($($argument:ty),*);)*) => {
        $(fn $name(&mut self, $(_: $argument),*) {})*
    };
}

impl Backend for DryRun {
    type Matrix = ();
    type Vector = ();
    type Buffer = ();
    type KvPool = ();
    type States = ();
    type Routes = ();
    type Adapter = ();

    do_nothing! {
        fn set_kv_format(KvFormat);
        fn copy_page(&mut (), u32, u32);
        fn embed(&(), &[u32], &mut ());
        fn embed_from_host(&Arc<dyn HostRows>, usize, &[u32], &mut ());
        fn gather(&(), &[u32], &mut ());
        fn gather_columns(&(), &(), &mut ());
        fn concat_rows(&(), &(), &mut ());
        fn join_rows(&Batch, &(), &mut ());
        fn convolve(&Batch, &(), &Convolution<()>, &mut (), &mut ());
        fn add(&mut (), &());
        fn add_norm(&mut (), Option<&()>, &Norm<()>, &mut ());
        fn norm_add(&mut (), &(), &Norm<()>, f32);
        fn norm_streams(&(), usize, &Norm<()>, &mut ());
        fn mix_streams(&(), &(), &mut ());
        fn inject(&mut (), &(), &());
        fn spread(&(), &(), &(), &mut ());
        fn scale(&mut (), f32);
        fn soft_cap(&mut (), f32);
        fn matmul(&(), &(), Option<&()>, &mut ());
        fn matmul_gated(&(), &(), Option<&()>, Activation, &mut (), &mut ());
        fn adapt(&[AdaptedRows<'_, ()>], usize, &(), &mut ());
        fn route(&Batch, &(), &Router<()>, &mut ());
        fn run_experts(&(), &ExpertWeights<(), ()>, &(), ExpertBuffers<'_, ()>);
        fn combine(&(), &(), Option<SharedExpert<'_, ()>>, &mut ());
        fn gate(Activation, &(), &(), usize, &mut ());
        fn rope_table(&Batch, &Rope<()>, &mut ());
        fn rope_and_store(&Batch, &mut (), Values<&mut ()>, &HeadNorms<()>, &(), (&mut (), usize));
        fn attend(&Batch, &(), &(), usize, Option<&()>, &mut ());
        fn store_index(&Batch, &mut (), &(), &IndexWeights<()>, (&mut (), usize));
        fn attend_indexed(&Batch, &(), &(), (&(), usize), &mut ());
        fn gated_delta_net(&Batch, &DeltaNetWeights<()>, (&mut (), usize), DeltaNetBuffers<'_, ()>);
        fn sample(&(), &(), &[Draw]);
    }

    fn load_parts(&mut self, _: &[Part<'_>]) -> Done {
        Ok(())
    }

    fn load_vector(&mut self, _: &[f32]) -> Done {
        Ok(())
    }

    fn load_adapter(&mut self, _: LayerChanges) -> Done {
        Ok(())
    }

    fn buffer(&mut self, _: usize, _: usize, _: Precision) -> Done {
        Ok(())
    }

    fn kv_pool(&mut self, _: &[Heads], _: usize) -> Done {
        Ok(())
    }

    fn states(&mut self, _: DeltaNetShape, _: usize, _: usize, _: usize) -> Done {
        Ok(())
    }

    fn routes(&mut self, _: usize, _: usize, _: usize) -> Done {
        Ok(())
    }

    fn numerics(&self) -> String {
        String::new()
    }

    fn page_bytes(&self, _: &[Heads]) -> usize {
        0
    }

    fn state_bytes(&self, _: DeltaNetShape) -> usize {
        0
    }

    fn page_copier(&self, (): &()) -> Result<Box<dyn SlotCopier>, ComputeError> {
        Ok(Box::new(Vec::new()))
    }

    fn state_copier(&self, (): &()) -> Result<Box<dyn SlotCopier>, ComputeError> {
        Ok(Box::new(Vec::new()))
    }

    fn read(&mut self, (): &(), _: usize) -> Result<&[f32], ComputeError> {
        Ok(&[])
    }

    fn upload(&mut self, _: &[f32], (): &mut ()) -> Done {
        Ok(())
    }

    fn finish(&mut self) -> Result<Vec<Option<Drawn>>, ComputeError> {
        Ok(Vec::new())
    }
}
