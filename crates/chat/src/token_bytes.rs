//! Turns the entries of a vocabulary into the bytes that they stand for.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// GPT-2's: each byte is written as one printable character.
    ByteLevel,
    /// SentencePiece's: `▁` is a space and `<0x0A>` a byte.
    Pieces {
        /// Encoding puts a space before the text, which decoding removes.
        leading_space: bool,
    },
    Plain,
}

impl Spelling {
    /// Reads the `decoder` of a `tokenizer.json`.
    pub(crate) fn of(decoder: &Value) -> Self {
        let steps = decoder["decoders"]
            .as_array()
            .map_or(std::slice::from_ref(decoder), Vec::as_slice);
        let step = |kind: &str| steps.iter().find(|step| step["type"] == kind);
        if step("ByteLevel").is_some() {
            Self::ByteLevel
        } else if let Some(metaspace) = step("Metaspace") {
            Self::Pieces {
                leading_space: metaspace["prepend_scheme"] != "never",
            }
        } else if step("ByteFallback").or(step("Replace")).is_some() {
            Self::Pieces {
                leading_space: step("Strip").is_some(),
            }
        } else {
            Self::Plain
        }
    }

    pub(crate) fn bytes(self, entry: &str) -> Vec<u8> {
        let decoded = match self {
            Self::ByteLevel => entry.chars().map(byte_level_byte).collect(),
            Self::Pieces { .. } => {
                let hex = entry
                    .strip_prefix("<0x")
                    .and_then(|rest| rest.strip_suffix('>'));
                let byte = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok());
                Some(byte.map_or_else(|| entry.replace('▁', " ").into_bytes(), |byte| vec![byte]))
            }
            Self::Plain => None,
        };
        decoded.unwrap_or_else(|| entry.into())
    }
}

/// Printable bytes stand for themselves. The others are numbered, in order, from U+0100 on.
fn byte_level_byte(character: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX)
            .filter(|byte| !is_printable(byte))
            .nth(character as usize - 0x100),
    }
}
