//! The models, seed files and lists of protocols that several targets use.

use std::path::{Path, PathBuf};

use reflexd_wire::Protocol;
use reflexd_wire::upstream::Api;

pub(crate) const CHAT_PROTOCOLS: [Protocol; 3] =
    [Protocol::Chat, Protocol::Responses, Protocol::Messages];

pub(crate) const UPSTREAM_APIS: [Api; 3] = [Api::Chat, Api::Responses, Api::Messages];

/// The path of a file or a folder among the tiny models.
pub(crate) fn tiny_model(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../models/tiny")
        .join(name)
}

/// Splits a file of seeds at its blank lines.
pub(crate) fn split_seeds(text: &str) -> Vec<Vec<u8>> {
    text.trim_end().split("\n\n").map(Vec::from).collect()
}
