//! Reads a model's files: `config.json`, safetensors, GGUF, adapters and judges' heads. This crate
//! knows no model families and no devices.
//!
//! Internal to reflexd. Its interface may change in any release.

mod array;
mod assembly;
mod error;
mod fields;
pub mod files;
mod generation;
pub mod gguf;
mod judge;
pub mod kev;
mod lora;
mod pytorch;
mod quantized;
mod safetensors;
mod stacked;
mod tensor;
mod tensors;

pub use error::FileError;
pub use fields::{Fields, MAX_COUNT, MAX_WIDTH, bounded};
pub use generation::GenerationDefaults;
pub use judge::{PointerHead, TrainedJudge};
pub use lora::LoraFactors;
pub use quantized::Scheme;
pub use stacked::{Dequantized, Stacked};
pub use tensor::Tensor;
pub use tensors::Tensors;
