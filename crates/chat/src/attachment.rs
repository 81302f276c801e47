//! The parts of a message that are not text, and the notes that stand in for them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub kind: AttachmentKind,
    /// A web address, or a `data:` URL. It is empty if the request has no data that a model can
    /// take, as when it only names a file that its provider holds.
    pub url: String,
    pub file_name: Option<String>,
    /// How many bytes of its message's text come before it.
    pub offset: usize,
    /// The request's field that held it, which errors name.
    pub field: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttachmentKind {
    Image,
    Pdf,
    /// No model can be given it. It is sound, say, or a file of an unknown format.
    Unreadable,
}

impl AttachmentKind {
    /// The words that open a refusal. Claude Code looks for them, and only then takes the
    /// attachment out of its history.
    pub fn refusal_words(self) -> &'static str {
        match self {
            Self::Image => "Could not process image",
            Self::Pdf => "Could not process PDF",
            Self::Unreadable => "Could not process attachment",
        }
    }
}

impl Attachment {
    /// Whether an upstream might read it. The local model reads none.
    pub fn is_readable(&self) -> bool {
        self.kind != AttachmentKind::Unreadable && !self.url.is_empty()
    }

    /// What a model that cannot take the attachment sees in its place. It holds nothing that
    /// changes from one request to the next, so the prompt stays cached.
    pub fn note(&self) -> String {
        let what = match self.kind {
            AttachmentKind::Image => "An image",
            AttachmentKind::Pdf => "A PDF",
            AttachmentKind::Unreadable => "An attachment",
        };
        match &self.file_name {
            Some(name) => format!("[{what}, {name:?}, is left out, since you cannot read it.]"),
            None => format!("[{what} is left out, since you cannot read it.]"),
        }
    }
}
