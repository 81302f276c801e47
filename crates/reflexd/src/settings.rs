//! The settings of `reflexd serve`. A flag beats a `REFLEXD_*` variable, which beats the TOML file.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use reflexd_model::Quantization;
use serde::Deserialize;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

#[derive(Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    /// A Hugging Face hub id or a folder [default: HuggingFaceTB/SmolLM2-360M-Instruct]
    #[arg(env = "REFLEXD_MODEL")]
    model: Option<String>,

    /// The address to listen on [default: 127.0.0.1]
    #[arg(long, env = "REFLEXD_HOST")]
    host: Option<String>,

    /// The port to listen on; 0 picks a free one [default: 8080]
    #[arg(long, env = "REFLEXD_PORT")]
    port: Option<u16>,

    /// A TOML file with any of these settings, as in `kv_memory = "2GiB"`
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    /// Compute threads, on the CPU [default: one for each physical core]
    #[arg(long, env = "REFLEXD_THREADS", value_name = "N")]
    pub(crate) threads: Option<NonZeroUsize>,

    /// The most tokens in a prompt and its reply together [default: the model's own, or what the KV cache holds]
    #[arg(long, env = "REFLEXD_CONTEXT", value_name = "TOKENS")]
    pub(crate) context: Option<NonZeroUsize>,

    /// A cap on the length of every reply [default: none]
    #[arg(long, env = "REFLEXD_MAX_OUTPUT_TOKENS", value_name = "N")]
    pub(crate) max_output_tokens: Option<NonZeroUsize>,

    /// Where to compute; auto takes the first GPU if it is usable [default: auto]
    #[arg(long, env = "REFLEXD_DEVICE", value_name = "auto|cpu|cuda[:N]")]
    device: Option<Device>,

    /// Quantize the weights as they are loaded [default: none]
    #[arg(long, env = "REFLEXD_QUANT", ignore_case = true)]
    quant: Option<Quant>,

    /// The size of the KV cache, as in 512MiB or 8GB [default: nine tenths of a GPU's free memory; on the CPU a
    /// quarter, or up to three quarters if one full context needs it]
    #[arg(long, env = "REFLEXD_KV_MEMORY", value_name = "SIZE")]
    pub(crate) kv_memory: Option<ByteSize>,

    /// A Jinja file that replaces the model's chat template
    #[arg(long, env = "REFLEXD_CHAT_TEMPLATE", value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(crate) enum Device {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                let ordinal = text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
                ordinal.map(Self::Cuda).ok_or("a device is auto, cpu, cuda, or cuda:N for the GPU numbered N")
            }
        }
    }
}

impl TryFrom<String> for Device {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Quant {
    None,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

impl Settings {
    /// Fills in what the flags and variables left unset from the file that `--config` names.
    pub(crate) fn with_config_file(self) -> anyhow::Result<Self> {
        let Some(path) = &self.config else { return Ok(self) };
        let file = Self::read(path).with_context(|| path.display().to_string())?;
        Ok(Self {
            model: self.model.or(file.model),
            host: self.host.or(file.host),
            port: self.port.or(file.port),
            config: self.config,
            threads: self.threads.or(file.threads),
            context: self.context.or(file.context),
            max_output_tokens: self.max_output_tokens.or(file.max_output_tokens),
            device: self.device.or(file.device),
            quant: self.quant.or(file.quant),
            kv_memory: self.kv_memory.or(file.kv_memory),
            chat_template: self.chat_template.or(file.chat_template),
        })
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path)?;
        toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            anyhow!("line {}: {}", 1 + before.matches('\n').count(), error.message())
        })
    }

    pub(crate) fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    pub(crate) fn address(&self) -> (&str, u16) {
        (self.host.as_deref().unwrap_or("127.0.0.1"), self.port.unwrap_or(8080))
    }

    pub(crate) fn device(&self) -> Device {
        self.device.unwrap_or(Device::Auto)
    }

    pub(crate) fn quantization(&self) -> Quantization {
        match self.quant {
            None | Some(Quant::None) => Quantization::None,
            Some(Quant::Q8_0) => Quantization::Q8_0,
            Some(Quant::Q4_0) => Quantization::Q4_0,
        }
    }
}
