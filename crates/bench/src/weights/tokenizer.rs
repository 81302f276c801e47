//! Makes up a byte-level BPE tokenizer of any size, with a chat template.

use serde_json::{Map, Value, json};

const CONTROL_TOKENS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];
const CHAT_TEMPLATE: &str = "{% for message in messages %}\
    <|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Byte-level BPE spells a space with this character.
const SPACE: char = 'Ġ';
const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyz";

struct Vocabulary {
    /// The text of each token, in the order of their ids.
    tokens: Vec<String>,
    merges: Vec<String>,
}

/// After the control tokens and the bytes come runs of letters, shortest first, so that every
/// token has a text.
fn vocabulary(size: usize) -> Vocabulary {
    // Bytes that cannot be printed are spelt with the characters from 256 up.
    let bytes = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}');
    let mut tokens = CONTROL_TOKENS.map(String::from).to_vec();
    tokens.extend(bytes.map(String::from));

    // Each stem in turn is merged with every letter, and each result becomes a later stem.
    let mut stems = vec![SPACE.to_string()];
    stems.extend(('a'..='z').map(String::from));
    let mut merges = Vec::new();
    while tokens.len() < size {
        let stem = &stems[merges.len() / LETTERS.len()];
        let letter = char::from(LETTERS[merges.len() % LETTERS.len()]);
        let merged = format!("{stem}{letter}");
        merges.push(format!("{stem} {letter}"));
        stems.push(merged.clone());
        tokens.push(merged);
    }
    Vocabulary { tokens, merges }
}

fn control_token(id: usize, text: &str) -> Value {
    json!({
        "id": id,
        "content": text,
        "special": true,
        "single_word": false,
        "lstrip": false,
        "rstrip": false,
        "normalized": false,
    })
}

/// The contents of `tokenizer.json`.
pub(super) fn tokenizer_json(size: usize) -> Value {
    let Vocabulary { tokens, merges } = vocabulary(size);
    let ids: Map<String, Value> = tokens
        .into_iter()
        .enumerate()
        .map(|(id, text)| (text, json!(id)))
        .collect();
    let control_tokens: Value = CONTROL_TOKENS
        .into_iter()
        .enumerate()
        .map(|(id, text)| control_token(id, text))
        .collect();
    let byte_level = json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": true,
        "use_regex": true,
    });

    json!({
        "version": "1.0",
        "added_tokens": control_tokens,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    })
}

/// The contents of `tokenizer_config.json`.
pub(super) fn config_json() -> Value {
    json!({
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": CONTROL_TOKENS[1],
        "chat_template": CHAT_TEMPLATE,
    })
}
