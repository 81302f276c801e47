//! The settings of `reflexd serve`. A flag beats a `REFLEXD_*` variable, which beats the TOML file.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use reflexd_cascade::{OnFailure, TierConfig};
use reflexd_compute::KvFormat;
use reflexd_model::{Placement, Quantization};
use reflexd_wire::Policy;
use serde::Deserialize;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

const CACHE: &str = "Cache";
const CASCADE: &str = "Cascade";

#[derive(Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    /// A preset, a folder, a GGUF file, or a Hugging Face hub id like owner/name or owner/name:Q4_K_M [default: HuggingFaceTB/SmolLM2-360M-Instruct]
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

    /// A cap on the length of every reply of the served model [default: none]
    #[arg(long, env = "REFLEXD_MAX_OUTPUT_TOKENS", value_name = "N")]
    pub(crate) max_output_tokens: Option<NonZeroUsize>,

    /// Where to compute; auto takes the first GPU if it is usable [default: auto]
    #[arg(long, env = "REFLEXD_DEVICE", value_name = "auto|cpu|cuda[:N]")]
    device: Option<Device>,

    /// Quantize the weights as they are loaded [default: none]
    #[arg(long, env = "REFLEXD_QUANT", ignore_case = true)]
    quant: Option<Quant>,

    /// Where to keep the tables that tokens index; auto goes by free memory [default: auto]
    #[arg(long, env = "REFLEXD_TABLES", value_name = "auto|device|host|file", hide_possible_values = true)]
    tables: Option<Tables>,

    /// Guess tokens ahead from the prompt, earlier replies and grammars; replies stay the same [default: on]
    #[arg(long, env = "REFLEXD_SPECULATE", value_name = "on|off", hide_possible_values = true)]
    pub(crate) speculate: Option<Switch>,

    /// A Jinja file that replaces the model's chat template
    #[arg(long, env = "REFLEXD_CHAT_TEMPLATE", value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,

    /// The folder for the disk cache, the ledger and what is learned [default: $XDG_STATE_HOME/reflexd, or ~/.local/state/reflexd]
    #[arg(long, env = "REFLEXD_STATE_DIR", value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,

    /// The size of the KV cache, as in 512MiB or 8GB [default: nine tenths of a GPU's free memory; on the CPU a
    /// quarter, or up to three quarters if one full context needs it]
    #[arg(long, env = "REFLEXD_KV_MEMORY", value_name = "SIZE", help_heading = CACHE)]
    pub(crate) kv_memory: Option<ByteSize>,

    /// The bits of each key and value; 8 holds almost twice the tokens, less exactly [default: 16]
    #[arg(long, env = "REFLEXD_KV_BITS", value_name = "16|8", hide_possible_values = true, help_heading = CACHE)]
    kv_bits: Option<KvBits>,

    /// Pinned memory for what a GPU evicts; 0 turns it off [default: a quarter of the free memory]
    #[arg(long, env = "REFLEXD_HOST_CACHE", value_name = "SIZE", help_heading = CACHE)]
    pub(crate) host_cache: Option<ByteSize>,

    /// The size of the cache in the state folder, from which prompts can be recovered; 0 turns it off [default: a tenth
    /// of the disk's free room, and at most 64GiB]
    #[arg(long, env = "REFLEXD_DISK_CACHE", value_name = "SIZE", help_heading = CACHE)]
    pub(crate) disk_cache: Option<ByteSize>,

    /// When to use the host and the disk; auto computes again where that is faster [default: auto]
    #[arg(long, env = "REFLEXD_RESTORE", value_name = "auto|always", hide_possible_values = true, help_heading = CACHE)]
    restore: Option<Restore>,

    /// A second model, named like the first, that makes the decisions [default: the served model]
    #[arg(long, env = "REFLEXD_JUDGE_MODEL", value_name = "MODEL", help_heading = CASCADE)]
    pub(crate) judge_model: Option<String>,

    /// A BERT model that learned heads may read, or none [default: sentence-transformers/all-MiniLM-L6-v2]
    #[arg(long, env = "REFLEXD_ENCODER_MODEL", value_name = "MODEL", help_heading = CASCADE)]
    pub(crate) encoder_model: Option<String>,

    /// The base URL of an OpenAI-compatible server to escalate to; its key is in REFLEXD_UPSTREAM_API_KEY
    #[arg(long, env = "REFLEXD_UPSTREAM", hide_env_values = true, value_name = "URL", help_heading = CASCADE)]
    pub(crate) upstream: Option<String>,

    /// The model to ask that server for
    #[arg(long, env = "REFLEXD_UPSTREAM_MODEL", value_name = "NAME", help_heading = CASCADE)]
    pub(crate) upstream_model: Option<String>,

    #[arg(skip)]
    #[serde(default)]
    pub(crate) upstreams: Vec<TierConfig>,

    /// The share of answers that may differ from the upstream's: fast 5%, balanced 2%, quality 0.6%; local never
    /// escalates [default: balanced]
    #[arg(long, env = "REFLEXD_POLICY", value_name = "local|fast|balanced|quality", help_heading = CASCADE)]
    pub(crate) policy: Option<Policy>,

    /// A share from 0.001 to 0.5, in place of the policy's own
    #[arg(long, env = "REFLEXD_MAX_LOSS", value_name = "SHARE", help_heading = CASCADE)]
    pub(crate) max_loss: Option<f64>,

    /// A fixed probability from 0 to 1 that keeps an answer local, with no certificate and no audits
    #[arg(long, env = "REFLEXD_THRESHOLD", value_name = "P", help_heading = CASCADE)]
    pub(crate) threshold: Option<f64>,

    /// The most to spend on upstreams in one UTC day [default: no limit]
    #[arg(long, env = "REFLEXD_DAILY_BUDGET_USD", value_name = "DOLLARS", help_heading = CASCADE)]
    pub(crate) daily_budget_usd: Option<f64>,

    /// When no upstream answers: the local answer, marked as degraded, or an error [default: degrade]
    #[arg(long, env = "REFLEXD_ON_FAILURE", value_name = "degrade|error", help_heading = CASCADE)]
    pub(crate) on_failure: Option<OnFailure>,

    /// The turns that follow an escalated one upstream without a draft [default: 3]
    #[arg(long, env = "REFLEXD_STICKY_TURNS", value_name = "N", help_heading = CASCADE)]
    pub(crate) sticky_turns: Option<usize>,

    /// The longest draft; a longer one is escalated [default: 2048]
    #[arg(long, env = "REFLEXD_DRAFT_TOKENS", value_name = "N", help_heading = CASCADE)]
    pub(crate) draft_tokens: Option<NonZeroUsize>,

    /// Keep every request and reply in the ledger, in full [default: false]
    #[arg(long, env = "REFLEXD_STORE_TRAJECTORIES", value_name = "true|false", help_heading = CASCADE)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub(crate) store_trajectories: Option<bool>,
}

pub(crate) fn state_folder(given: Option<PathBuf>) -> anyhow::Result<PathBuf> {
    let folder = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let usual =
        || Some(folder("XDG_STATE_HOME").or_else(|| Some(folder("HOME")?.join(".local/state")))?.join("reflexd"));
    given.or_else(usual).context("HOME is not set, and there is no --state-dir")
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

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Tables {
    Auto,
    Device,
    Host,
    File,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(try_from = "i64")]
enum KvBits {
    #[value(name = "16")]
    Sixteen,
    #[value(name = "8")]
    Eight,
}

impl TryFrom<i64> for KvBits {
    type Error = &'static str;

    fn try_from(bits: i64) -> Result<Self, Self::Error> {
        <Self as ValueEnum>::from_str(&bits.to_string(), false).map_err(|_| "kv_bits must be 16 or 8")
    }
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Restore {
    Auto,
    Always,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Switch {
    On,
    Off,
}

impl Settings {
    /// Fills in what the flags and variables left unset from the file that `--config` names.
    pub(crate) fn with_config_file(self) -> anyhow::Result<Self> {
        let Some(path) = &self.config else { return Ok(self) };
        let file = Self::read(path)?;
        // A model's name is for the URL beside it, so a URL from a flag takes neither that nor the tiers from the file.
        let (file_model, upstreams) =
            if self.upstream.is_some() { (None, Vec::new()) } else { (file.upstream_model, file.upstreams) };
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
            tables: self.tables.or(file.tables),
            speculate: self.speculate.or(file.speculate),
            kv_memory: self.kv_memory.or(file.kv_memory),
            kv_bits: self.kv_bits.or(file.kv_bits),
            host_cache: self.host_cache.or(file.host_cache),
            disk_cache: self.disk_cache.or(file.disk_cache),
            restore: self.restore.or(file.restore),
            chat_template: self.chat_template.or(file.chat_template),
            state_dir: self.state_dir.or(file.state_dir),
            judge_model: self.judge_model.or(file.judge_model),
            encoder_model: self.encoder_model.or(file.encoder_model),
            upstream: self.upstream.or(file.upstream),
            upstream_model: self.upstream_model.or(file_model),
            upstreams,
            policy: self.policy.or(file.policy),
            max_loss: self.max_loss.or(file.max_loss),
            threshold: self.threshold.or(file.threshold),
            daily_budget_usd: self.daily_budget_usd.or(file.daily_budget_usd),
            on_failure: self.on_failure.or(file.on_failure),
            sticky_turns: self.sticky_turns.or(file.sticky_turns),
            draft_tokens: self.draft_tokens.or(file.draft_tokens),
            store_trajectories: self.store_trajectories.or(file.store_trajectories),
        })
    }

    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        let mut settings: Self = toml::from_str(&text).map_err(|error| {
            let line = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default().matches('\n').count();
            let header = text.lines().nth(line).unwrap_or_default().trim();
            let is_misspelt = header.starts_with('[')
                && header.contains("upstream")
                && !header.contains("[upstreams.")
                && !header.contains("[[upstreams]]");
            let hint = if is_misspelt { "; a tier starts with [[upstreams]]" } else { "" };
            anyhow!("{}: line {}: {}{hint}", path.display(), line + 1, error.message())
        })?;
        // No shell has expanded it, and it would become a folder named `~`.
        if let Some(Ok(below_home)) = settings.state_dir.as_ref().map(|folder| folder.strip_prefix("~")) {
            settings.state_dir =
                Some(std::env::home_dir().context("state_dir starts with ~, but there is no home")?.join(below_home));
        }
        Ok(settings)
    }

    /// On a free port of this machine, and with a state folder of its own unless one is named.
    pub(crate) fn for_a_benchmark(self, state_dir: &Path) -> Self {
        Self { host: None, port: Some(0), state_dir: self.state_dir.or_else(|| Some(state_dir.to_owned())), ..self }
    }

    pub(crate) fn names_a_model(&self) -> bool {
        self.model.is_some()
    }

    pub(crate) fn shapes_the_model(&self) -> bool {
        let sizes = [self.kv_memory, self.host_cache, self.disk_cache].iter().any(Option::is_some);
        let choices = self.quant.is_some() || self.speculate.is_some() || self.kv_bits.is_some();
        self.names_a_model() || sizes || choices || self.threads.or(self.context).is_some() || self.device.is_some()
    }

    pub(crate) fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    pub(crate) fn judge_model(&self) -> &str {
        self.judge_model.as_deref().unwrap_or(self.model())
    }

    /// Stored heads depend on these.
    pub(crate) fn quantization_name(&self) -> &'static str {
        match self.quantization() {
            Quantization::None => "none",
            Quantization::Q8_0 => "q8_0",
            Quantization::Q4_0 => "q4_0",
        }
    }

    pub(crate) fn address(&self) -> (&str, u16) {
        (self.host.as_deref().unwrap_or("127.0.0.1"), self.port.unwrap_or(8080))
    }

    pub(crate) fn is_on_loopback(&self) -> bool {
        let (host, _) = self.address();
        host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }

    pub(crate) fn device(&self) -> Device {
        self.device.unwrap_or(Device::Auto)
    }

    pub(crate) fn kv_format(&self) -> KvFormat {
        match self.kv_bits {
            None | Some(KvBits::Sixteen) => KvFormat::Bits16,
            Some(KvBits::Eight) => KvFormat::Bits8,
        }
    }

    pub(crate) fn speculates(&self) -> bool {
        !matches!(self.speculate, Some(Switch::Off))
    }

    pub(crate) fn always_restores(&self) -> bool {
        matches!(self.restore, Some(Restore::Always))
    }

    /// `None` for `auto`.
    pub(crate) fn tables(&self) -> Option<Placement> {
        match self.tables? {
            Tables::Auto => None,
            Tables::Device => Some(Placement::Device),
            Tables::Host => Some(Placement::Host),
            Tables::File => Some(Placement::File),
        }
    }

    pub(crate) fn quantization(&self) -> Quantization {
        match self.quant {
            None | Some(Quant::None) => Quantization::None,
            Some(Quant::Q8_0) => Quantization::Q8_0,
            Some(Quant::Q4_0) => Quantization::Q4_0,
        }
    }
}
