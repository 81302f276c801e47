//! The models that heads read. Each is known by a fingerprint of its content, since a name can be given other weights.

use super::subject::digest;

type Encode = dyn Fn(&str) -> Result<Sentence, String> + Send + Sync;

#[derive(Default)]
pub struct Models {
    pub judge: String,
    /// The served model, whose drafts are a question of their own.
    pub drafter: String,
    pub encoder: Option<Encoder>,
}

pub struct Encoder {
    pub fingerprint: String,
    pub encode: Box<Encode>,
}

/// A state, as the encoder sees it.
#[derive(Default)]
pub struct Sentence {
    pub vector: Vec<f32>,
    /// The state goes on past what the encoder has read.
    pub is_cut: bool,
}

impl Models {
    /// Of the judge and the encoder together.
    pub(super) fn fingerprint(&self) -> String {
        digest([
            &*self.judge,
            self.encoder
                .as_ref()
                .map_or("", |encoder| &encoder.fingerprint),
        ])
    }
}
