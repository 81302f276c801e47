//! Loads a checkpoint's weights, opens its cache's tiers and starts the engine's thread.

use std::sync::Arc;

use anyhow::Context;
use reflexd_compute::KvFormat;
use reflexd_engine::Engine;
use reflexd_generate::{Counters, RunningEngine};
use reflexd_kv_block::Store;
use reflexd_model::Stages;
use reflexd_step::{Executor, StepError};
use tokio::sync::oneshot;
use tracing::{info, warn};

use crate::device::OpenDevice;
use crate::executor::LoadedExecutor;
use crate::options::{LoadOptions, ModelRole};
use crate::plan::Plan;
use crate::planning::Planning;
use crate::tiers;

/// This wakes however the engine's thread ends, once its memory is free. It has a value only if a
/// step failed.
pub type EngineStopped = oneshot::Receiver<StepError>;

pub(crate) struct StartedEngine {
    pub(crate) running: RunningEngine,
    pub(crate) stopped: EngineStopped,
    pub(crate) context: usize,
}

pub(crate) fn start(
    planning: Planning<'_>,
    mut device: OpenDevice,
    name: &str,
) -> anyhow::Result<StartedEngine> {
    let Planning {
        options,
        checkpoint,
        role,
    } = planning;
    planning.check_fit(&mut device)?;

    let device_name = device.name();
    let gpu_names = device.short_names();
    let loaded = LoadedExecutor::load(planning, device)?;
    match role {
        ModelRole::Served => info!("loaded {name} on {device_name}"),
        ModelRole::Judge => info!("loaded {name}, the judge, on {device_name}"),
    }
    for line in loaded.plan.describe(&gpu_names) {
        info!("{line}");
    }
    warn_of_limits(options, &loaded.plan);

    let cache = loaded.device_cache()?;
    let page_bytes = cache.page_bytes();
    let store = match role {
        ModelRole::Served => tiers::open(options, checkpoint, cache)?,
        // A judge's prompts are never stored.
        ModelRole::Judge => None,
    };
    let (engine, stopped) = spawn_engine(loaded.stages, store.clone(), options.speculates)?;
    let counters = Counters::new(
        &engine,
        store,
        page_bytes,
        loaded.table_metrics,
        loaded.expert_metrics,
    );
    Ok(StartedEngine {
        running: RunningEngine { counters, engine },
        stopped,
        context: loaded.plan.memory.context,
    })
}

fn spawn_engine(
    mut executor: Stages,
    store: Option<Arc<dyn Store>>,
    speculates: bool,
) -> anyhow::Result<(Engine, EngineStopped)> {
    let (engine, inbox) = reflexd_engine::channel(executor.capacity(), store, speculates);
    let (stop, stopped) = oneshot::channel();
    let run = move || match inbox.serve(&mut executor) {
        Ok(()) => drop(executor),
        Err(error) => drop(stop.send(error)),
    };
    std::thread::Builder::new()
        .name("engine".into())
        .spawn(run)
        .context("could not start the engine's thread")?;
    Ok((engine, stopped))
}

fn warn_of_limits(options: &LoadOptions, plan: &Plan) {
    if plan.is_on_a_gpu() && plan.cpu_layers() > 0 {
        warn!(
            "the model is too big for the GPU, so the CPU runs {} of its layers, which is slower; \
             a smaller file, --quant, --kv-bits 8 or a shorter --context leaves it fewer",
            plan.cpu_layers()
        );
    }

    let needs = &plan.needs;
    let context = plan.memory.context;
    let trained = needs.trained_context;
    if context > trained {
        warn!(
            "--context is beyond the {trained} tokens that the model was trained for, \
             so long prompts will get poor replies"
        );
    } else if context < trained && needs.context.is_none() {
        let cure = match needs.kv_bytes {
            Some(_) => "raise --kv-memory",
            None if plan.can_give_way => "--context raises it, at some cost in speed",
            None if needs.role == ModelRole::Served && options.kv_format == KvFormat::Bits16 => {
                "free memory, or use --kv-bits 8 or smaller weights"
            }
            None => "free memory, or use smaller weights",
        };
        warn!(
            "the KV cache limits the context to {context} of the model's {trained} tokens; {cure}"
        );
    }
}
