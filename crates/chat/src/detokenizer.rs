//! Assembles a reply's bytes into text that is safe to send: whole characters, and no part of a
//! stop string.

/// Once it has `stopped_at` a string, it must be given no more bytes.
#[derive(Clone, Default)]
pub struct IncrementalDetokenizer {
    stop_strings: Vec<String>,
    /// The start of a character whose other bytes are yet to come.
    partial: Vec<u8>,
    /// Text that may turn out to be the start of a stop string.
    held: String,
    decoded_characters: usize,
    stopped_at: Option<String>,
}

impl IncrementalDetokenizer {
    pub fn new(stop: &[String]) -> Self {
        Self {
            stop_strings: stop
                .iter()
                .filter(|stop| !stop.is_empty())
                .cloned()
                .collect(),
            ..Self::default()
        }
    }

    /// Takes the next token's bytes, and returns the text that can be sent now.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend_from_slice(bytes);
        let complete_len = self.partial.len() - incomplete_suffix_len(&self.partial);
        self.decode(complete_len);

        let sendable_len = self.sendable_len();
        self.held.drain(..sendable_len).collect()
    }

    /// Returns whatever is still held back, at the end of the reply.
    pub fn finish(&mut self) -> String {
        if self.stopped_at.is_none() {
            self.decode(self.partial.len());
        }
        std::mem::take(&mut self.held)
    }

    pub fn stopped_at(&self) -> Option<&str> {
        self.stopped_at.as_deref()
    }

    /// The number of characters so far, sent or not.
    pub fn characters(&self) -> usize {
        self.decoded_characters
    }

    /// How much of the held text can no longer become part of a stop string.
    fn sendable_len(&self) -> usize {
        if self.stopped_at.is_some() {
            return self.held.len();
        }
        for (start, _) in self.held.char_indices() {
            let suffix = &self.held[start..];
            if self
                .stop_strings
                .iter()
                .any(|stop| stop.starts_with(suffix))
            {
                return start;
            }
        }
        self.held.len()
    }

    /// Moves `len` bytes to the held text. It goes one character at a time, so that the stop string
    /// which ends first is the one to fire.
    fn decode(&mut self, len: usize) {
        let bytes = self.partial.drain(..len);
        for character in String::from_utf8_lossy(bytes.as_slice()).chars() {
            self.held.push(character);
            self.decoded_characters += 1;

            let longest_match = self
                .stop_strings
                .iter()
                .filter(|stop| self.held.ends_with(*stop))
                .max_by_key(|stop| stop.len());
            if let Some(stop) = longest_match {
                self.held.truncate(self.held.len() - stop.len());
                self.stopped_at = Some(stop.clone());
                return;
            }
        }
    }
}

/// How many of the last bytes are the start of a character that more bytes could complete.
fn incomplete_suffix_len(bytes: &[u8]) -> usize {
    let Some(last_chunk) = bytes.utf8_chunks().last() else {
        return 0;
    };
    let invalid = last_chunk.invalid();
    match std::str::from_utf8(invalid) {
        Err(error) if error.error_len().is_none() => invalid.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::IncrementalDetokenizer;

    /// What is released after each piece, and then at the end.
    fn released(pieces: &[&[u8]], stop: &[&str]) -> Vec<String> {
        let stop: Vec<String> = stop.iter().map(|&stop| stop.into()).collect();
        let mut text = IncrementalDetokenizer::new(&stop);
        let mut released = Vec::new();
        for piece in pieces {
            if text.stopped_at().is_some() {
                break;
            }
            released.push(text.push(piece));
        }
        released.push(text.finish());
        released
    }

    #[test]
    fn a_split_emoji_waits_and_a_stray_byte_is_replaced() {
        let pieces: [&[u8]; 5] = [b"a\xf0\x9f", b"\xa6", b"\x80\xff", b"b\xe2", b"c\xe2\x82"];
        assert_eq!(
            released(&pieces, &[]),
            ["a", "", "🦀\u{fffd}", "b", "\u{fffd}c", "\u{fffd}"]
        );
    }

    #[test]
    fn a_possible_stop_is_held_until_it_is_decided() {
        assert_eq!(
            released(&[b"aEN", b"d E", b"N", b"D!", b"more"], &["END"]),
            ["a", "ENd ", "", "", ""]
        );
        assert_eq!(released(&[b"aEN"], &["END", ""]), ["a", "EN"]);
    }

    proptest! {
        #[test]
        fn the_text_does_not_depend_on_how_bytes_are_split(
            bytes in vec(select(&b"ab\xc3\xa9\xf0\x9f\xa6\x80"[..]), 0..40),
            piece_len in 1..5usize,
        ) {
            let pieces: Vec<&[u8]> = bytes.chunks(piece_len).collect();
            prop_assert_eq!(released(&pieces, &[]).concat(), String::from_utf8_lossy(&bytes));
            let stop = ["abab", "ba", "éa"];
            let unsplit = released(&[&bytes], &stop).concat();
            prop_assert_eq!(released(&pieces, &stop).concat(), unsplit);
        }
    }
}
