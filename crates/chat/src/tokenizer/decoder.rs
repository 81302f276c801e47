//! Turns the entries of a vocabulary into the bytes that they stand for.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decoder {
    /// As in GPT-2, each byte is written as one printable character.
    ByteLevel,
    /// `▁` is a space, and `<0x0A>` is a byte.
    SentencePiece {
        /// Encoding puts a space before the text, which decoding removes.
        leading_space: bool,
    },
    /// An entry is its own text.
    Plain,
}

impl Decoder {
    /// Reads the `decoder` of a `tokenizer.json`.
    pub(super) fn from_json(decoder: &Value) -> Self {
        let steps = match decoder["decoders"].as_array() {
            Some(steps) => steps.as_slice(),
            None => std::slice::from_ref(decoder),
        };
        let find_step = |kind: &str| steps.iter().find(|step| step["type"] == kind);
        let has_step = |kind: &str| find_step(kind).is_some();

        if has_step("ByteLevel") {
            Self::ByteLevel
        } else if let Some(metaspace) = find_step("Metaspace") {
            Self::SentencePiece {
                leading_space: metaspace["prepend_scheme"] != "never",
            }
        } else if has_step("ByteFallback") || has_step("Replace") {
            Self::SentencePiece {
                leading_space: has_step("Strip"),
            }
        } else {
            Self::Plain
        }
    }

    pub(super) fn bytes(self, entry: &str) -> Vec<u8> {
        match self {
            Self::ByteLevel => {
                let bytes: Option<Vec<u8>> = entry.chars().map(byte_level_byte).collect();
                bytes.unwrap_or_else(|| entry.into())
            }
            Self::SentencePiece { .. } => match fallback_byte(entry) {
                Some(byte) => vec![byte],
                None => entry.replace('▁', " ").into_bytes(),
            },
            Self::Plain => entry.into(),
        }
    }
}

/// Reads an entry such as `<0x0A>`.
fn fallback_byte(entry: &str) -> Option<u8> {
    let hex = entry.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(hex, 16).ok()
}

/// Printable bytes stand for themselves. The others are numbered, in order, from U+0100 on.
fn byte_level_byte(character: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(character) {
        Ok(byte) if is_printable(&byte) => Some(byte),
        Ok(_) => None,
        Err(_) => (0..=u8::MAX)
            .filter(|byte| !is_printable(byte))
            .nth(character as usize - 0x100),
    }
}
