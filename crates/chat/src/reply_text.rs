//! Assembles a reply's bytes into text that is safe to send: whole characters, and no part of a stop string.

/// Once it has `stopped_at` a string, it must be given no more bytes.
#[derive(Clone, Default)]
pub struct ReplyText {
    stop: Vec<String>,
    /// The start of a character whose other bytes are yet to come.
    partial: Vec<u8>,
    /// Text that may turn out to be the start of a stop string.
    held: String,
    decoded_characters: usize,
    stopped_at: Option<String>,
}

impl ReplyText {
    pub fn new(stop: &[String]) -> Self {
        Self {
            stop: stop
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
        let last_invalid = self
            .partial
            .utf8_chunks()
            .last()
            .map_or(&[][..], |chunk| chunk.invalid());
        let may_complete =
            std::str::from_utf8(last_invalid).is_err_and(|error| error.error_len().is_none());
        self.decode(self.partial.len() - if may_complete { last_invalid.len() } else { 0 });

        let may_start_stop = |&start: &usize| {
            self.stop
                .iter()
                .any(|stop| stop.starts_with(&self.held[start..]))
        };
        let held_from = self
            .held
            .char_indices()
            .map(|(start, _)| start)
            .find(may_start_stop);
        let end = held_from
            .filter(|_| self.stopped_at.is_none())
            .unwrap_or(self.held.len());
        self.held.drain(..end).collect()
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

    /// Moves bytes to the held text, one character at a time so that the stop string which ends first is the one to fire.
    fn decode(&mut self, len: usize) {
        for character in String::from_utf8_lossy(self.partial.drain(..len).as_slice()).chars() {
            self.held.push(character);
            self.decoded_characters += 1;
            if let Some(longest) = self
                .stop
                .iter()
                .filter(|stop| self.held.ends_with(*stop))
                .max_by_key(|stop| stop.len())
            {
                self.held.truncate(self.held.len() - longest.len());
                self.stopped_at = Some(longest.clone());
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::ReplyText;

    /// What is released after each piece, and then at the end.
    fn released(pieces: &[&[u8]], stop: &[&str]) -> Vec<String> {
        let mut text = ReplyText::new(&stop.iter().map(|&stop| stop.into()).collect::<Vec<_>>());
        let mut released: Vec<String> = pieces
            .iter()
            .map_while(|piece| text.stopped_at().is_none().then(|| text.push(piece)))
            .collect();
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
            bytes in prop::collection::vec(prop::sample::select(&b"ab\xc3\xa9\xf0\x9f\xa6\x80"[..]), 0..40),
            piece in 1..5usize,
        ) {
            let pieces: Vec<&[u8]> = bytes.chunks(piece).collect();
            prop_assert_eq!(released(&pieces, &[]).concat(), String::from_utf8_lossy(&bytes));
            let stop = ["abab", "ba", "éa"];
            prop_assert_eq!(released(&pieces, &stop).concat(), released(&[&bytes], &stop).concat());
        }
    }
}
