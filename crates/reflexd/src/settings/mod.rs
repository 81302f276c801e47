//! The settings of `reflexd serve`. A flag overrides a `REFLEXD_*` variable, which overrides the
//! TOML file. The help of each setting is also its row in the manual.

mod adapters;
mod file;
mod folders;
#[cfg(test)]
mod manual;
mod mistakes;
mod models;
mod resolve;
mod values;

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{Args, Command};
use reflexd_cascade::{OnFailure, UpstreamConfig};
use reflexd_http::KeyConfig;
use reflexd_loader::Device;
use reflexd_wire::Policy;
use serde::Deserialize;

pub(crate) use self::folders::{cache_folder, state_folder};
use self::models::ModelTable;
pub(crate) use self::models::{NamedModel, check_model_name};
pub(crate) use self::resolve::{DEFAULT_HOST, DEFAULT_PORT};
pub(crate) use self::values::Switch;
use self::values::{Experts, KernelChoice, KvBits, Quant, Restore, Tables};

const ACCESS: &str = "Access and limits";
const CACHE: &str = "Cache";
const CASCADE: &str = "Cascade";
const RUNS: &str = "Runs";

#[derive(Args, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Settings {
    /// The model to serve: a preset, a folder, a GGUF file, or a Hugging Face hub id like
    /// `owner/name` or `owner/name:Q4_K_M` [default: ibm-granite/granite-4.0-350m]
    #[arg(env = "REFLEXD_MODEL")]
    pub(crate) model: Option<String>,

    /// Only the file can hold this list of models.
    #[arg(skip)]
    #[serde(default)]
    models: Vec<ModelTable>,

    /// What that list comes to, with the default model first. It is empty without one.
    #[arg(skip)]
    #[serde(skip)]
    pub(crate) named_models: Vec<NamedModel>,

    /// The most of the file's `[[models]]` that are loaded at once [default: as many as fit]
    #[arg(long, env = "REFLEXD_MAX_LOADED_MODELS", value_name = "N")]
    pub(crate) max_loaded_models: Option<NonZeroUsize>,

    /// Serve the LoRA adapter in this folder beside the model, for requests whose `model` is NAME;
    /// give it once for each adapter [default: none]
    #[arg(long, env = "REFLEXD_LORA", value_name = "NAME=PATH")]
    #[arg(value_delimiter = ',')]
    #[serde(default, deserialize_with = "file::one_or_several")]
    lora: Vec<String>,

    /// The address to listen on; any but loopback needs an API key or `--allow-keyless` [default:
    /// 127.0.0.1]
    #[arg(long, env = "REFLEXD_HOST")]
    host: Option<String>,

    /// The port to listen on; 0 picks a free one, which the log names [default: 8080]
    #[arg(long, env = "REFLEXD_PORT")]
    port: Option<u16>,

    /// A TOML file with any of these settings, as in `kv_memory = "2GiB"` [default: none]
    #[arg(long, env = "REFLEXD_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    /// The number of compute threads on the CPU; more than there are free cores is slower [default:
    /// one for each physical core]
    #[arg(long, env = "REFLEXD_THREADS", value_name = "N")]
    pub(crate) threads: Option<NonZeroUsize>,

    /// The most tokens in a prompt and its reply together [default: the model's own, or what the KV
    /// cache holds if that is less]
    #[arg(long, env = "REFLEXD_CONTEXT", value_name = "TOKENS")]
    pub(crate) context: Option<NonZeroUsize>,

    /// The most tokens in a reply of the served model, whatever the request asks for [default: no
    /// limit]
    #[arg(long, env = "REFLEXD_MAX_OUTPUT_TOKENS", value_name = "N")]
    pub(crate) max_output_tokens: Option<NonZeroUsize>,

    /// Where to compute; `auto` takes the first GPU if it is usable, and otherwise the CPU;
    /// `cuda:0,1` splits the layers over two GPUs [default: auto]
    #[arg(long, env = "REFLEXD_DEVICE", value_name = "auto|cpu|cuda[:N,...]")]
    device: Option<Device>,

    /// How a GPU's kernels are chosen: `auto` checks and times them at the first start, `plain`
    /// takes the simplest, and `untimed` those expected to be fastest, unchecked [default: auto]
    #[arg(long, env = "REFLEXD_KERNELS", ignore_case = true)]
    kernels: Option<KernelChoice>,

    /// Quantize the weights as they are loaded, unless they are quantized already [default: none]
    #[arg(long, env = "REFLEXD_QUANT", ignore_case = true)]
    quant: Option<Quant>,

    /// Where to keep a model's tables, whose rows are looked up by token; `auto` chooses by free
    /// memory [default: auto]
    #[arg(
        long,
        env = "REFLEXD_TABLES",
        value_name = "auto|device|host|file",
        hide_possible_values = true
    )]
    tables: Option<Tables>,

    /// Where a model on a GPU keeps its experts; with `host` the GPU holds only the most visited,
    /// and `auto` chooses that if they do not all fit [default: auto]
    #[arg(
        long,
        env = "REFLEXD_EXPERTS",
        value_name = "auto|device|host",
        hide_possible_values = true,
        ignore_case = true
    )]
    experts: Option<Experts>,

    /// Use speculative decoding, with guesses from the prompt, earlier replies, grammars and the
    /// model's MTP head; replies stay the same [default: on]
    #[arg(
        long,
        env = "REFLEXD_SPECULATE",
        value_name = "on|off",
        hide_possible_values = true
    )]
    pub(crate) speculate: Option<Switch>,

    /// Load the model's MTP head for speculative decoding, if it has one and that fits
    /// [default: on]
    #[arg(
        long,
        env = "REFLEXD_MTP",
        value_name = "on|off",
        hide_possible_values = true
    )]
    mtp: Option<Switch>,

    /// A Jinja file in the dialect of `transformers` that replaces the served model's chat template
    /// [default: the model's own]
    #[arg(long, env = "REFLEXD_CHAT_TEMPLATE", value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,

    /// The folder for the disk cache, the ledger, runs and what is learned [default:
    /// $XDG_STATE_HOME/reflexd, or ~/.local/state/reflexd]
    #[arg(long, env = "REFLEXD_STATE_DIR", value_name = "DIR")]
    pub(crate) state_dir: Option<PathBuf>,

    /// An API key that clients must send; repeat the flag or use commas for several, to which the
    /// file's `[[keys]]` are added [default: no key is checked]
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

    /// An API key that may also read `/metrics` and every key's figures; it can be repeated
    /// [default: none]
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

    /// Only the file can hold these named keys.
    #[arg(skip)]
    #[serde(default)]
    pub(crate) keys: Vec<KeyConfig>,

    /// The rate limit of each API key that has none of its own [default: no limit]
    #[arg(long, env = "REFLEXD_REQUESTS_PER_MINUTE", value_name = "N", help_heading = ACCESS)]
    pub(crate) requests_per_minute: Option<NonZeroU32>,

    /// The most that each API key may spend on upstreams in one UTC day, unless it has a budget of
    /// its own [default: no limit]
    #[arg(long, env = "REFLEXD_KEY_BUDGET_USD", value_name = "DOLLARS", help_heading = ACCESS)]
    pub(crate) key_budget_usd: Option<f64>,

    /// Listen beyond loopback although no API key is set, so that anyone who can reach the port is
    /// let in [default: false]
    #[arg(long, env = "REFLEXD_ALLOW_KEYLESS", value_name = "true|false", help_heading = ACCESS)]
    #[arg(num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    pub(crate) allow_keyless: Option<bool>,

    /// A host name by which clients may reach a server that has no API key; it can be repeated
    /// [default: only localhost and IP addresses]
    #[arg(long, env = "REFLEXD_ALLOWED_HOST", value_name = "NAME")]
    #[arg(value_delimiter = ',', help_heading = ACCESS)]
    #[serde(default, deserialize_with = "file::one_or_several")]
    pub(crate) allowed_host: Vec<String>,

    /// The most replies and questions under way at once; further requests get status 429 [default:
    /// 1024]
    #[arg(long, env = "REFLEXD_MAX_QUEUE", value_name = "N", help_heading = ACCESS)]
    max_queue: Option<NonZeroUsize>,

    /// How long the requests under way may go on after SIGTERM or Ctrl-C [default: 30]
    #[arg(long, env = "REFLEXD_DRAIN_SECONDS", value_name = "SECONDS", help_heading = ACCESS)]
    drain_seconds: Option<u32>,

    /// The size of the served model's KV cache on the device, as in `512MiB` or `8GB` [default:
    /// nine tenths of a GPU's free memory; on the CPU a quarter, or up to three quarters if one
    /// full context needs it]
    #[arg(long, env = "REFLEXD_KV_MEMORY", value_name = "SIZE", help_heading = CACHE)]
    pub(crate) kv_memory: Option<ByteSize>,

    /// The bits of each cached key and value; 8 holds almost twice the tokens, less exactly
    /// [default: 16]
    #[arg(long, env = "REFLEXD_KV_BITS", value_name = "16|8")]
    #[arg(hide_possible_values = true, help_heading = CACHE)]
    kv_bits: Option<KvBits>,

    /// The size of the pinned host memory that keeps what a GPU evicts; 0 turns it off, and it does
    /// nothing on the CPU [default: a quarter of the free memory]
    #[arg(long, env = "REFLEXD_HOST_CACHE", value_name = "SIZE", help_heading = CACHE)]
    pub(crate) host_cache: Option<ByteSize>,

    /// The folder for the disk cache, which replicas may share [default: `cache` in the state
    /// folder]
    #[arg(long, env = "REFLEXD_CACHE_DIR", value_name = "DIR", help_heading = CACHE)]
    pub(crate) cache_dir: Option<PathBuf>,

    /// The size of the KV cache on disk, from which the text of prompts can be recovered; 0 turns
    /// it off [default: a tenth of the disk's free room, and at most 64GiB]
    #[arg(long, env = "REFLEXD_DISK_CACHE", value_name = "SIZE", help_heading = CACHE)]
    pub(crate) disk_cache: Option<ByteSize>,

    /// Remove an entry of the disk cache once it has been unused for this many days; 0 keeps it
    /// until its room is needed [default: 7]
    #[arg(long, env = "REFLEXD_DISK_CACHE_DAYS", value_name = "DAYS", help_heading = CACHE)]
    disk_cache_days: Option<u16>,

    /// When to restore a prefix from the host or the disk; `auto` computes it again where that is
    /// faster [default: auto]
    #[arg(long, env = "REFLEXD_RESTORE", value_name = "auto|always")]
    #[arg(hide_possible_values = true, help_heading = CACHE)]
    restore: Option<Restore>,

    /// A second model that makes the decisions and judges drafts, on the same device and with the
    /// same `--quant` [default: the served model]
    #[arg(long, env = "REFLEXD_JUDGE_MODEL", value_name = "MODEL", help_heading = CASCADE)]
    pub(crate) judge_model: Option<String>,

    /// The sentence encoder for embeddings, learned heads and recall, or `none` [default:
    /// ibm-granite/granite-embedding-small-english-r2 for heads and recall, and
    /// sentence-transformers/all-MiniLM-L6-v2 for embeddings]
    #[arg(long, env = "REFLEXD_ENCODER_MODEL", value_name = "MODEL", help_heading = CASCADE)]
    pub(crate) encoder_model: Option<String>,

    /// The model to escalate to, at `openai`, `anthropic`, `gemini`, `deepseek` or `openrouter`;
    /// or the base URL of an OpenAI-compatible server, whose API key is read from
    /// `REFLEXD_UPSTREAM_API_KEY` [default: none]
    #[arg(long, env = "REFLEXD_UPSTREAM", hide_env_values = true)]
    #[arg(value_name = "PROVIDER/MODEL|URL", help_heading = CASCADE)]
    pub(crate) upstream: Option<String>,

    /// The name of the model to ask `--upstream` for [default: none]
    #[arg(long, env = "REFLEXD_UPSTREAM_MODEL", value_name = "NAME", help_heading = CASCADE)]
    pub(crate) upstream_model: Option<String>,

    /// Only the file can hold this list of upstreams.
    #[arg(skip)]
    #[serde(default)]
    pub(crate) upstreams: Vec<UpstreamConfig>,

    /// How many answers may differ from the upstream's: 5% for `fast`, 2% for `balanced` and 0.6%
    /// for `quality`, while `local` never escalates, and `shadow` always does and records what the
    /// others would have kept [default: balanced]
    #[arg(long, env = "REFLEXD_POLICY")]
    #[arg(value_name = "local|fast|balanced|quality|shadow")]
    #[arg(help_heading = CASCADE)]
    pub(crate) policy: Option<Policy>,

    /// The share of answers that may differ from the upstream's, from 0.001 to 0.5 [default: the
    /// policy's]
    #[arg(long, env = "REFLEXD_MAX_LOSS", value_name = "SHARE", help_heading = CASCADE)]
    pub(crate) max_loss: Option<f64>,

    /// A fixed probability from 0 to 1 at which an answer stays local, with no certificate and no
    /// audits [default: certified thresholds]
    #[arg(long, env = "REFLEXD_THRESHOLD", value_name = "P", help_heading = CASCADE)]
    pub(crate) threshold: Option<f64>,

    /// The most that the whole server may spend on upstreams in one UTC day [default: no limit]
    #[arg(long, env = "REFLEXD_DAILY_BUDGET_USD", value_name = "DOLLARS", help_heading = CASCADE)]
    pub(crate) daily_budget_usd: Option<f64>,

    /// What a client gets when no upstream answers: the local answer marked as degraded, or an
    /// error; `auto` degrades only a chat turn whose draft is sound [default: auto]
    #[arg(long, env = "REFLEXD_ON_FAILURE")]
    #[arg(value_name = "auto|degrade|error", help_heading = CASCADE)]
    pub(crate) on_failure: Option<OnFailure>,

    /// How many turns after an escalated one go straight upstream, without a local draft [default:
    /// 3]
    #[arg(long, env = "REFLEXD_STICKY_TURNS", value_name = "N", help_heading = CASCADE)]
    pub(crate) sticky_turns: Option<usize>,

    /// The most tokens in the local draft of a chat turn; a turn that needs more is escalated
    /// [default: 2048]
    #[arg(long, env = "REFLEXD_DRAFT_TOKENS", value_name = "N", help_heading = CASCADE)]
    pub(crate) draft_tokens: Option<NonZeroUsize>,

    /// Keep every request and reply in full, as runs that can be scored and exported [default:
    /// false]
    #[arg(long, env = "REFLEXD_STORE_TRAJECTORIES")]
    #[arg(value_name = "true|false", help_heading = RUNS)]
    #[arg(num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    pub(crate) store_trajectories: Option<bool>,

    /// Delete a run once it has had no step or reward for this many days; 0 keeps it [default: 0]
    #[arg(long, env = "REFLEXD_TRAJECTORY_DAYS", value_name = "DAYS", help_heading = RUNS)]
    pub(crate) trajectory_days: Option<u16>,

    /// A task whose runs get a briefing from similar past runs, unless a request says `"recall":
    /// false`; it can be repeated [default: none]
    #[arg(long, env = "REFLEXD_RECALL_TASK", value_name = "NAME")]
    #[arg(value_delimiter = ',', help_heading = RUNS)]
    #[serde(default, deserialize_with = "file::one_or_several")]
    pub(crate) recall_task: Vec<String>,

    /// The name of the upstream that writes briefings and playbooks from text which may leave this
    /// machine [default: local]
    #[arg(long, env = "REFLEXD_CURATOR", value_name = "NAME", help_heading = RUNS)]
    pub(crate) curator: Option<String>,

    /// Let recall send upstream the text of requests and runs that asked for a local model; that of
    /// the policy `local` is never sent [default: false]
    #[arg(long, env = "REFLEXD_RECALL_SHARES_LOCAL")]
    #[arg(value_name = "true|false", help_heading = RUNS)]
    #[arg(num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    pub(crate) recall_shares_local: Option<bool>,
}

impl Settings {
    /// Returns clap's definition of the settings, for code that goes through all of them.
    pub(crate) fn command() -> Command {
        Self::augment_args(Command::new("serve"))
    }
}
