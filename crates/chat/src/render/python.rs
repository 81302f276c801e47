//! Writes values as Python does, because that is how they appear under `transformers`.

use minijinja::Value;
use minijinja::value::ValueKind;

use crate::escape::is_part_of_mark;

/// Python's `str`.
pub(super) fn to_str(value: &Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    if is_float && let Ok(number) = f64::try_from(value.clone()) {
        return format_float(number);
    }
    match value.kind() {
        ValueKind::Seq | ValueKind::Map => correct_repr(&value.to_string()),
        _ => value.to_string(),
    }
}

/// minijinja writes a list or a dict as Python's `repr` does, but for two things that this
/// corrects: the exponents of floats, and the characters in strings that cannot be printed.
fn correct_repr(mut repr: &str) -> String {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '.' || c == '-';
    let mut corrected = String::new();
    while let Some(first) = repr.chars().next() {
        if first == '\'' || first == '"' {
            let (string, rest) = repr.split_at(quoted_len(repr, first));
            escape_unprintable(string, &mut corrected);
            repr = rest;
        } else if is_in_word(first) {
            let word_len = repr.find(|c| !is_in_word(c)).unwrap_or(repr.len());
            let (word, rest) = repr.split_at(word_len);
            match word.parse::<f64>() {
                Ok(number) if word.contains('e') => corrected.push_str(&format_float(number)),
                _ => corrected.push_str(word),
            }
            repr = rest;
        } else {
            corrected.push(first);
            repr = &repr[first.len_utf8()..];
        }
    }
    corrected
}

/// The length of the string literal at the start of `text`, with both of its quotes.
fn quoted_len(text: &str, quote: char) -> usize {
    let mut after_backslash = false;
    for (index, character) in text.char_indices().skip(1) {
        if character == quote && !after_backslash {
            return index + 1;
        }
        after_backslash = character == '\\' && !after_backslash;
    }
    text.len()
}

fn escape_unprintable(text: &str, out: &mut String) {
    for character in text.chars() {
        if character.is_ascii() || is_part_of_mark(character) || is_printable(character) {
            out.push(character);
            continue;
        }
        let escape = match u32::from(character) {
            code @ ..=0xff => format!("\\x{code:02x}"),
            code @ ..=0xffff => format!("\\u{code:04x}"),
            code => format!("\\U{code:08x}"),
        };
        out.push_str(&escape);
    }
}

/// Rust and Python agree on which characters can be printed. Rust also escapes a combining mark at
/// the start of a string, so the character is tried after a space.
fn is_printable(character: char) -> bool {
    let text = format!(" {character}");
    text.escape_debug().eq(text.chars())
}

/// Python changes to an exponent at the same sizes as Rust's `Debug`, but gives it a sign and two
/// digits.
pub(super) fn format_float(number: f64) -> String {
    let text = format!("{number:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}
