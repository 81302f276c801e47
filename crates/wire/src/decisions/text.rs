//! Normalizes a question's text. Editors and web pages leave characters in it that nobody sees.

use unicode_normalization::{UnicodeNormalization, is_nfc};

const INVISIBLE: [char; 4] = ['\u{ad}', '\u{200b}', '\u{2060}', '\u{feff}'];
const NO_BREAK_SPACES: [char; 2] = ['\u{a0}', '\u{202f}'];

/// The text as the judge reads it. Its lines and their indentation are kept.
pub fn normalize_text(text: &str) -> String {
    let visible = text
        .replace(INVISIBLE, "")
        .replace(NO_BREAK_SPACES, " ")
        .replace("\r\n", "\n");
    let trimmed = visible.trim();
    if is_nfc(trimmed) {
        trimmed.to_owned()
    } else {
        trimmed.nfc().collect()
    }
}

/// Like [`normalize_text`], but texts that differ only in their white space also come out equal.
pub fn canonical(text: &str) -> String {
    let mut words = String::with_capacity(text.len());
    for word in normalize_text(text).split_whitespace() {
        if !words.is_empty() {
            words.push(' ');
        }
        words.push_str(word);
    }
    words
}

#[cfg(test)]
mod tests {
    use super::{canonical, normalize_text};

    #[test]
    fn texts_that_look_alike_are_alike() {
        let messy = "\u{feff} Cafe\u{301}\u{a0}or\r\n  tea? \n";
        assert_eq!(normalize_text(messy), "Café or\n  tea?");
        assert_eq!(canonical(messy), "Café or tea?");
    }
}
