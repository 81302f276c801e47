//! LoRA adapters that a request chooses, which hide behind `Linear`.
//!
//! A [`Lora`] has an adapter's factors under the names of `transformers`. Each linear layer has a
//! [`LinearSpec`], which says where it has put those modules' inputs and outputs. From the two comes
//! what a back end adds to the layer's product.

mod loaded;
mod lora;
mod placement;

pub(crate) use self::loaded::{LoadedAdapters, StepAdapters};
pub(crate) use self::lora::open;
pub(crate) use self::placement::{FusedPart, LinearSpec, Origin};
