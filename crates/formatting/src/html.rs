//! Keeps text as text in a page.

/// The result is safe between tags, and in an attribute within double quotes.
pub(crate) fn escaped(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace(sets_direction, "")
}

/// One of these in a name could reverse the rest of the sentence that it stands in.
fn sets_direction(character: char) -> bool {
    matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
