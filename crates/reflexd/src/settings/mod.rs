//! The settings of `reflexd serve`. A flag beats a `REFLEXD_*` variable, which beats the TOML file.

mod file;
mod values;

use std::net::IpAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use clap::Args;
use reflexd_cascade::{OnFailure, UpstreamConfig};
use reflexd_compute::KvFormat;
use reflexd_http::{KeyConfig, KeyOptions, Keys};
use reflexd_loader::{Device, LoadOptions};
use reflexd_model::{Placement, Quantization};
use reflexd_wire::Policy;
use serde::Deserialize;

pub(crate) use self::values::Switch;
use self::values::{KvBits, Quant, Restore, Tables};

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

const ACCESS: &str = "Access and limits";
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
    #[arg(
        long,
        env = "REFLEXD_TABLES",
        value_name = "auto|device|host|file",
        hide_possible_values = true
    )]
    tables: Option<Tables>,

    /// Guess tokens ahead from the prompt, earlier replies and grammars; replies stay the same [default: on]
    #[arg(
        long,
        env = "REFLEXD_SPECULATE",
        value_name = "on|off",
        hide_possible_values = true
    )]
    pub(crate) speculate: Option<Switch>,

    /// A Jinja file that replaces the model's chat template
    #[arg(long, env = "REFLEXD_CHAT_TEMPLATE", value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,

    /// The folder for the disk cache, the ledger and what is learned [default: $XDG_STATE_HOME/reflexd, or ~/.local/state/reflexd]
    #[arg(long, env = "REFLEXD_STATE_DIR", value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,

    /// A key that clients must send; repeat it, or join several with commas [default: no key is checked]
    #[arg(
        long,
        env = "REFLEXD_API_KEY",
        hide_env_values = true,
        value_name = "KEY",
        value_delimiter = ','
    )]
    #[arg(help_heading = ACCESS)]
    #[serde(default, deserialize_with = "file::one_or_several")]
    pub(crate) api_key: Vec<String>,

    /// Likewise, for a key that may also read /metrics and every key's figures
    #[arg(
        long,
        env = "REFLEXD_OPERATOR_KEY",
        hide_env_values = true,
        value_name = "KEY",
        value_delimiter = ','
    )]
    #[arg(help_heading = ACCESS)]
    #[serde(default, deserialize_with = "file::one_or_several")]
    pub(crate) operator_key: Vec<String>,

    #[arg(skip)]
    #[serde(default)]
    pub(crate) keys: Vec<KeyConfig>,

    /// The rate limit of each key that has none of its own [default: no limit]
    #[arg(long, env = "REFLEXD_REQUESTS_PER_MINUTE", value_name = "N", help_heading = ACCESS)]
    pub(crate) requests_per_minute: Option<NonZeroU32>,

    /// The daily budget of each key that has none of its own [default: no limit]
    #[arg(long, env = "REFLEXD_KEY_BUDGET_USD", value_name = "DOLLARS", help_heading = ACCESS)]
    pub(crate) key_budget_usd: Option<f64>,

    /// Listen beyond this machine although no key is set [default: false]
    #[arg(long, env = "REFLEXD_ALLOW_KEYLESS", value_name = "true|false", help_heading = ACCESS)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    pub(crate) allow_keyless: Option<bool>,

    /// A name by which clients reach a server with no key, besides localhost and addresses; repeatable
    #[arg(long, env = "REFLEXD_ALLOWED_HOST", value_name = "NAME", value_delimiter = ',', help_heading = ACCESS)]
    #[serde(default, deserialize_with = "file::one_or_several")]
    pub(crate) allowed_host: Vec<String>,

    /// The most replies and questions under way at once; further requests get a 429 [default: 1024]
    #[arg(long, env = "REFLEXD_MAX_QUEUE", value_name = "N", help_heading = ACCESS)]
    max_queue: Option<NonZeroUsize>,

    /// How long requests may go on after SIGTERM or Ctrl-C [default: 30]
    #[arg(long, env = "REFLEXD_DRAIN_SECONDS", value_name = "SECONDS", help_heading = ACCESS)]
    drain_seconds: Option<u32>,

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

    /// The folder for the disk cache, which replicas may share [default: `cache` in the state folder]
    #[arg(long, env = "REFLEXD_CACHE_DIR", value_name = "DIR", help_heading = CACHE)]
    pub(crate) cache_dir: Option<PathBuf>,

    /// The size of the cache on disk, from which prompts can be recovered; 0 turns it off [default: a tenth
    /// of the disk's free room, and at most 64GiB]
    #[arg(long, env = "REFLEXD_DISK_CACHE", value_name = "SIZE", help_heading = CACHE)]
    pub(crate) disk_cache: Option<ByteSize>,

    /// Remove what the disk cache holds once it has been unused for so many days; 0 keeps it [default: 7]
    #[arg(long, env = "REFLEXD_DISK_CACHE_DAYS", value_name = "DAYS", help_heading = CACHE)]
    disk_cache_days: Option<u16>,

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
    pub(crate) upstreams: Vec<UpstreamConfig>,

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

    /// When no upstream answers: the local answer, marked as degraded, or an error; auto gives a chat turn its
    /// draft if that is sound, and a decision an error [default: auto]
    #[arg(long, env = "REFLEXD_ON_FAILURE", value_name = "auto|degrade|error", help_heading = CASCADE)]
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
    let folder = |variable| {
        std::env::var_os(variable)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let usual = || {
        Some(
            folder("XDG_STATE_HOME")
                .or_else(|| Some(folder("HOME")?.join(".local/state")))?
                .join("reflexd"),
        )
    };
    given
        .or_else(usual)
        .context("HOME is not set, and there is no --state-dir")
}

pub(crate) fn cache_folder(
    given: Option<PathBuf>,
    state_dir: Option<PathBuf>,
) -> anyhow::Result<PathBuf> {
    given.map_or_else(|| Ok(state_folder(state_dir)?.join("cache")), Ok)
}

impl Settings {
    /// On a free port of this machine, with no keys, and with a state folder of its own unless one is named.
    pub(crate) fn for_a_benchmark(self, state_dir: &Path) -> Self {
        let (api_key, operator_key, keys, requests_per_minute, key_budget_usd) = Default::default();
        let (host, port, state_dir) = (
            None,
            Some(0),
            self.state_dir.or_else(|| Some(state_dir.to_owned())),
        );
        Self {
            host,
            port,
            state_dir,
            api_key,
            operator_key,
            keys,
            requests_per_minute,
            key_budget_usd,
            ..self
        }
    }

    pub(crate) fn names_a_model(&self) -> bool {
        self.model.is_some()
    }

    pub(crate) fn shapes_the_model(&self) -> bool {
        let sizes = [self.kv_memory, self.host_cache, self.disk_cache]
            .iter()
            .any(Option::is_some);
        let choices = self.quant.is_some() || self.speculate.is_some() || self.kv_bits.is_some();
        self.names_a_model()
            || sizes
            || choices
            || self.threads.or(self.context).is_some()
            || self.device.is_some()
    }

    pub(crate) fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    pub(crate) fn judge_model(&self) -> &str {
        self.judge_model.as_deref().unwrap_or(self.model())
    }

    pub(crate) fn address(&self) -> (&str, u16) {
        (
            self.host.as_deref().unwrap_or("127.0.0.1"),
            self.port.unwrap_or(8080),
        )
    }

    pub(crate) fn is_on_loopback(&self) -> bool {
        let (host, _) = self.address();
        host == "localhost"
            || host
                .parse()
                .is_ok_and(|address: IpAddr| address.is_loopback())
    }

    pub(crate) fn has_key_budgets(&self) -> bool {
        self.key_budget_usd.is_some() || self.keys.iter().any(|key| key.daily_budget_usd.is_some())
    }

    pub(crate) fn max_queue(&self) -> usize {
        self.max_queue.map_or(1024, NonZeroUsize::get)
    }

    pub(crate) fn drain(&self) -> Duration {
        Duration::from_secs(self.drain_seconds.unwrap_or(30).into())
    }

    pub(crate) fn has_disk_cache(&self) -> bool {
        self.disk_cache != Some(ByteSize(0))
    }

    pub(crate) fn cache_folder(&self) -> anyhow::Result<PathBuf> {
        cache_folder(self.cache_dir.clone(), self.state_dir.clone())
    }

    pub(crate) fn load_options(&self) -> LoadOptions {
        let days = u64::from(self.disk_cache_days.unwrap_or(7));
        // The disk tier has the digests of the weights already, if there is one.
        let digest_folder = if self.has_disk_cache() {
            self.cache_folder()
        } else {
            state_folder(self.state_dir.clone())
        };
        LoadOptions {
            device: self.device.unwrap_or(Device::Auto),
            threads: self.threads,
            quantization: match self.quant {
                None | Some(Quant::None) => Quantization::None,
                Some(Quant::Q8_0) => Quantization::Q8_0,
                Some(Quant::Q4_0) => Quantization::Q4_0,
            },
            tables: match self.tables {
                None | Some(Tables::Auto) => None,
                Some(Tables::Device) => Some(Placement::Device),
                Some(Tables::Host) => Some(Placement::Host),
                Some(Tables::File) => Some(Placement::File),
            },
            chat_template: self.chat_template.clone(),
            context: self.context,
            max_output_tokens: self.max_output_tokens,
            speculates: !matches!(self.speculate, Some(Switch::Off)),
            kv_format: match self.kv_bits {
                None | Some(KvBits::Sixteen) => KvFormat::Bits16,
                Some(KvBits::Eight) => KvFormat::Bits8,
            },
            kv_memory: self.kv_memory,
            host_cache: self.host_cache,
            disk_cache: self.disk_cache,
            disk_cache_life: (days > 0).then(|| Duration::from_hours(24 * days)),
            always_restores: matches!(self.restore, Some(Restore::Always)),
            cache_folder: self.cache_folder().map_err(|error| error.to_string()),
            digest_folder: digest_folder.map_err(|error| error.to_string()),
        }
    }

    pub(crate) fn keys(&self) -> anyhow::Result<Keys> {
        Keys::new(&KeyOptions {
            api_key: &self.api_key,
            operator_key: &self.operator_key,
            keys: &self.keys,
            requests_per_minute: self.requests_per_minute,
            key_budget_usd: self.key_budget_usd,
        })
    }
}
