//! Fills in the defaults, and turns the settings into the options that other crates take.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use reflexd_compute::KvFormat;
use reflexd_http::{KeyOptions, Keys};
use reflexd_loader::{Device, ExpertPlacement, Kernels, LoadOptions};
use reflexd_model::{Placement, Quantization};

use super::Settings;
use super::folders::{cache_folder, state_folder};
use super::values::{Experts, KernelChoice, KvBits, Quant, Restore, Switch, Tables};

pub(crate) const DEFAULT_HOST: &str = "127.0.0.1";
pub(crate) const DEFAULT_PORT: u16 = 8080;
const DEFAULT_MODEL: &str = "ibm-granite/granite-4.0-350m";

impl Settings {
    /// Listens on a free port of loopback with no keys, and uses `state_dir` unless one is named.
    pub(crate) fn for_a_benchmark(self, state_dir: &Path) -> Self {
        Self {
            host: None,
            port: Some(0),
            state_dir: self.state_dir.or_else(|| Some(state_dir.to_owned())),
            api_key: Vec::new(),
            operator_key: Vec::new(),
            keys: Vec::new(),
            requests_per_minute: None,
            key_budget_usd: None,
            ..self
        }
    }

    pub(crate) fn names_a_model(&self) -> bool {
        self.model.is_some()
    }

    /// Whether the user has said anything about which model to run, or how.
    pub(crate) fn shapes_the_model(&self) -> bool {
        self.names_a_model()
            || self.device.is_some()
            || self.threads.is_some()
            || self.context.is_some()
            || self.quant.is_some()
            || self.experts.is_some()
            || self.speculate.is_some()
            || self.mtp.is_some()
            || self.kv_bits.is_some()
            || self.kv_memory.is_some()
            || self.host_cache.is_some()
            || self.disk_cache.is_some()
    }

    pub(crate) fn model(&self) -> &str {
        self.model.as_deref().unwrap_or(DEFAULT_MODEL)
    }

    pub(crate) fn judge_model(&self) -> &str {
        self.judge_model.as_deref().unwrap_or(self.model())
    }

    pub(crate) fn host(&self) -> &str {
        self.host.as_deref().unwrap_or(DEFAULT_HOST)
    }

    pub(crate) fn port(&self) -> u16 {
        self.port.unwrap_or(DEFAULT_PORT)
    }

    pub(crate) fn is_on_loopback(&self) -> bool {
        let host = self.host();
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
        let kernel_folder = state_folder(self.state_dir.clone()).map(|state| state.join("kernels"));
        LoadOptions {
            device: self.device.clone().unwrap_or(Device::Auto),
            kernels: match self.kernels {
                None | Some(KernelChoice::Auto) => Kernels::Auto,
                Some(KernelChoice::Plain) => Kernels::Plain,
                Some(KernelChoice::Untimed) => Kernels::Untimed,
            },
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
            experts: match self.experts {
                None | Some(Experts::Auto) => None,
                Some(Experts::Device) => Some(ExpertPlacement::Device),
                Some(Experts::Host) => Some(ExpertPlacement::Host),
            },
            chat_template: self.chat_template.clone(),
            context: self.context,
            max_output_tokens: self.max_output_tokens,
            speculates: !matches!(self.speculate, Some(Switch::Off)),
            uses_mtp_head: !matches!(self.mtp, Some(Switch::Off)),
            kv_format: match self.kv_bits {
                None | Some(KvBits::Sixteen) => KvFormat::Bits16,
                Some(KvBits::Eight) => KvFormat::Bits8,
            },
            kv_memory: self.kv_memory,
            kv_ceiling: None,
            host_cache: self.host_cache,
            disk_cache: self.disk_cache,
            disk_cache_life: (days > 0).then(|| Duration::from_hours(24 * days)),
            always_restores: matches!(self.restore, Some(Restore::Always)),
            cache_folder: self.cache_folder().map_err(|error| error.to_string()),
            kernel_folder: kernel_folder.map_err(|error| error.to_string()),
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
