//! Decodes the requests that load and unload a LoRA adapter, which are spelt as in vLLM.

use std::path::PathBuf;

use reflexd_chat::ApiError;

use crate::body::parse_object;
use crate::field::Field;

pub const NAME: &str = "lora_name";
pub const PATH: &str = "lora_path";

pub struct Load {
    pub name: String,
    pub path: PathBuf,
    /// Whether it may take the place of an adapter of the same name.
    pub may_replace: bool,
}

pub fn decode_load(body: &[u8]) -> Result<Load, ApiError> {
    let body = parse_object(body)?;
    let request = Field::root(&body);
    Ok(Load {
        name: request.require(NAME)?.string()?.to_owned(),
        path: request.require(PATH)?.string()?.into(),
        may_replace: request.flag("load_inplace")?,
    })
}

/// Returns the adapter's name.
pub fn decode_unload(body: &[u8]) -> Result<String, ApiError> {
    let body = parse_object(body)?;
    Ok(Field::root(&body).require(NAME)?.string()?.to_owned())
}
