//! What the user has asked of a model and its caches.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use reflexd_compute::KvFormat;
use reflexd_model::{Placement, Quantization};
use serde::Deserialize;

/// Where an `Option` is `None`, the loader chooses by the model and the machine.
#[derive(Clone)]
pub struct LoadOptions {
    pub device: Device,
    pub kernels: Kernels,
    pub threads: Option<NonZeroUsize>,
    pub quantization: Quantization,
    pub tables: Option<Placement>,
    pub experts: Option<ExpertPlacement>,
    pub chat_template: Option<PathBuf>,
    pub context: Option<NonZeroUsize>,
    pub max_output_tokens: Option<NonZeroUsize>,
    pub speculates: bool,
    /// Whether speculation may use the model's MTP head.
    pub uses_mtp_head: bool,
    pub kv_format: KvFormat,
    pub kv_memory: Option<ByteSize>,
    /// Without `kv_memory`, the cache takes no more than this unless the context needs it.
    pub kv_ceiling: Option<usize>,
    pub host_cache: Option<ByteSize>,
    pub disk_cache: Option<ByteSize>,
    /// How long an unused entry stays on disk. With `None` it stays until its room is needed.
    pub disk_cache_life: Option<Duration>,
    /// Whether to use the host and the disk even where computing again would be faster.
    pub always_restores: bool,
    /// The disk tier's folder, or the reason why there is none.
    pub cache_folder: Result<PathBuf, String>,
    /// The folder that remembers the digests of models' files, or the reason why there is none.
    pub digest_folder: Result<PathBuf, String>,
    /// The folder for a GPU's choices of kernels, or the reason why there is none.
    pub kernel_folder: Result<PathBuf, String>,
}

/// How a GPU's kernels are chosen.
#[derive(Clone, Copy)]
pub enum Kernels {
    Auto,
    Plain,
    Untimed,
}

/// Where a model on a GPU keeps its experts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExpertPlacement {
    Device,
    Host,
}

/// What a model is loaded for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ModelRole {
    /// The context, the chat template and the options of the cache apply only to this model.
    #[default]
    Served,
    /// A second model that only makes decisions. It is loaded first, and leaves most of the
    /// memory to the served one.
    Judge,
}

impl LoadOptions {
    /// These names go into the hashes of stored heads and cache entries, so they must not change.
    pub fn quantization_name(&self) -> &'static str {
        match self.quantization {
            Quantization::None => "none",
            Quantization::Q8_0 => "q8_0",
            Quantization::Q4_0 => "q4_0",
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub enum Device {
    Auto,
    Cpu,
    /// The numbers of one or more GPUs, in the order of their layers.
    Cuda(Vec<usize>),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(vec![0])),
            _ if text.starts_with("cuda:") => parse_ordinals(text).map(Self::Cuda),
            _ => Err(DEVICE_SYNTAX),
        }
    }
}

const DEVICE_SYNTAX: &str =
    "a device is auto, cpu, cuda, cuda:N for the GPU numbered N, or cuda:N,M for several";

/// Takes `cuda:0,1`, and `cuda:0, cuda:1` too.
fn parse_ordinals(text: &str) -> Result<Vec<usize>, &'static str> {
    let mut ordinals = Vec::new();
    for part in text.split(',').map(str::trim) {
        let number = part.strip_prefix("cuda:").unwrap_or(part);
        let ordinal = number.parse().map_err(|_| DEVICE_SYNTAX)?;
        if ordinals.contains(&ordinal) {
            return Err("a GPU is named twice");
        }
        ordinals.push(ordinal);
    }
    Ok(ordinals)
}

impl TryFrom<String> for Device {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
