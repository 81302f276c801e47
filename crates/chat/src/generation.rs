//! The exact tokens of a local reply, and the weights that wrote them.

use std::sync::Arc;

use reflexd_step::Token;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct Generation {
    pub weights: Weights,
    /// The choices of one prompt share this.
    pub prompt: Arc<[Token]>,
    /// Every token that was drawn, with reasoning, markup and the end token.
    pub tokens: Vec<Token>,
    /// There is one for each token if the query is recorded, and otherwise there are none.
    pub logprobs: Vec<f32>,
}

/// Stored runs and their exports hold this under these names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weights {
    pub model: String,
    /// The hash of the model's files and its quantization. A server that stores runs has one.
    pub fingerprint: Option<String>,
    pub adapter: Option<AdapterVersion>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterVersion {
    pub name: String,
    /// The hash of its content, since a name can be loaded again with other weights.
    pub digest: String,
}
