//! The values that settings choose between.

use std::str::FromStr;

use clap::ValueEnum;
use serde::Deserialize;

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
                let ordinal = text
                    .strip_prefix("cuda:")
                    .and_then(|ordinal| ordinal.parse().ok());
                ordinal
                    .map(Self::Cuda)
                    .ok_or("a device is auto, cpu, cuda, or cuda:N for the GPU numbered N")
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
pub(super) enum Quant {
    None,
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Tables {
    Auto,
    Device,
    Host,
    File,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(try_from = "i64")]
pub(super) enum KvBits {
    #[value(name = "16")]
    Sixteen,
    #[value(name = "8")]
    Eight,
}

impl TryFrom<i64> for KvBits {
    type Error = &'static str;

    fn try_from(bits: i64) -> Result<Self, Self::Error> {
        <Self as ValueEnum>::from_str(&bits.to_string(), false)
            .map_err(|_| "kv_bits must be 16 or 8")
    }
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(super) enum Restore {
    Auto,
    Always,
}

#[derive(Clone, Copy, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Switch {
    On,
    Off,
}
