//! Tells whether a model fits a device, and if not, which flags would make it.

use std::num::NonZeroUsize;
use std::path::Path;

use reflexd_compute::KvFormat;
use reflexd_model::{Checkpoint, Quantization};

use crate::device::OpenDevice;
use crate::lack::TooLittleMemory;
use crate::memory::{MemoryPlan, USEFUL_CONTEXT};
use crate::options::{LoadOptions, ModelRole};
use crate::planning::Planning;

/// Refuses what `load` would refuse for its configuration, its tensors' shapes and types, or its
/// size. No weight's value matters, so this can be asked before a download.
pub fn check_fit(
    options: &LoadOptions,
    device: &mut OpenDevice,
    name: &str,
    path: &Path,
    role: ModelRole,
) -> anyhow::Result<()> {
    let planning = Planning {
        options,
        checkpoint: &Checkpoint::open(path)?,
        role,
    };
    let plan = planning.check_fit(device)?;
    if role == ModelRole::Served && !planning.is_useful(&plan) {
        let context = plan.context;
        tracing::warn!("{name} will fit, but with a context of only {context} tokens");
    }
    Ok(())
}

/// Says where `load` would put each part of a served model. This too needs no weight's value.
pub fn describe_plan(
    options: &LoadOptions,
    device: &mut OpenDevice,
    path: &Path,
) -> anyhow::Result<Vec<String>> {
    let planning = Planning {
        options,
        checkpoint: &Checkpoint::open(path)?,
        role: ModelRole::Served,
    };
    planning.check_fit(device)?;

    let (plan, with_head) = planning.plan_and_choose_head(device)?;
    let mut lines = plan.describe(&device.short_names());
    match with_head {
        Ok(Some(_)) => lines.push("this includes the MTP head".into()),
        Ok(None) => {}
        Err(error) => lines.push(format!("the MTP head is not used: {error}")),
    }
    Ok(lines)
}

impl Planning<'_> {
    /// Plans the memory. A refusal names each flag that would make the model fit.
    pub(crate) fn check_fit(&self, device: &mut OpenDevice) -> anyhow::Result<MemoryPlan> {
        let mut plan = self.plan(device);
        if let Err(error) = &mut plan
            && let Some(lack) = error.downcast_mut::<TooLittleMemory>()
        {
            lack.cures.extend(self.experts_anywhere(device));
            lack.cures.extend(self.shorter_context(device));
            lack.cures.extend(self.fewer_kv_bits(device));
            lack.cures.extend(self.stronger_quantization(device));
        }
        Ok(plan?.memory)
    }

    fn experts_anywhere(&self, device: &mut OpenDevice) -> Option<String> {
        let changed = LoadOptions {
            experts: None,
            ..self.options.clone()
        };
        self.useful_context(device, &changed)?;
        Some("use --experts auto".into())
    }

    fn shorter_context(&self, device: &mut OpenDevice) -> Option<String> {
        let asked = self.options.context.map(NonZeroUsize::get)?;
        let changed = LoadOptions {
            context: None,
            ..self.options.clone()
        };
        let context = self.useful_context(device, &changed)?;
        (context < asked).then(|| format!("lower --context (it is {context} by default)"))
    }

    fn fewer_kv_bits(&self, device: &mut OpenDevice) -> Option<String> {
        let changed = LoadOptions {
            kv_format: KvFormat::Bits8,
            ..self.options.clone()
        };
        self.useful_context(device, &changed)?;
        Some("use --kv-bits 8".into())
    }

    /// Finds the mildest that is enough.
    fn stronger_quantization(&self, device: &mut OpenDevice) -> Option<String> {
        for quantization in [Quantization::Q8_0, Quantization::Q4_0] {
            let changed = LoadOptions {
                quantization,
                ..self.options.clone()
            };
            if self.useful_context(device, &changed).is_some() {
                return Some(format!("use --quant {}", changed.quantization_name()));
            }
        }
        None
    }

    /// Returns `None` unless, with these options, the model fits with a context worth having.
    fn useful_context(&self, device: &mut OpenDevice, options: &LoadOptions) -> Option<usize> {
        let planning = Planning { options, ..*self };
        let plan = planning.plan(device).ok()?.memory;
        planning.is_useful(&plan).then_some(plan.context)
    }

    fn is_useful(&self, plan: &MemoryPlan) -> bool {
        let useful = USEFUL_CONTEXT.min(self.checkpoint.config.trained_context);
        self.options.context.is_some() || plan.context >= useful
    }
}
