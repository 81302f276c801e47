//! The models whose outputs heads read. Each is known by a fingerprint of its content, since the
//! same name can be given to other weights.

use super::digest::digest;

type Encode = dyn Fn(&str) -> Result<StateEmbedding, String> + Send + Sync;

#[derive(Default)]
pub struct Models {
    /// The judge's fingerprint.
    pub judge: String,
    /// The fingerprint of the served model, whose drafts are a question of their own.
    pub drafter: String,
    pub encoder: Option<Encoder>,
}

pub struct Encoder {
    pub fingerprint: String,
    pub encode: Box<Encode>,
}

/// The encoder's embedding of a state.
#[derive(Default)]
pub struct StateEmbedding {
    pub vector: Vec<f32>,
    /// The state goes on past what the encoder has read.
    pub is_truncated: bool,
}

impl Models {
    /// The fingerprint of the judge and the encoder together.
    pub(super) fn fingerprint(&self) -> String {
        let encoder = self
            .encoder
            .as_ref()
            .map_or("", |encoder| &encoder.fingerprint);
        digest([self.judge.as_str(), encoder])
    }
}
