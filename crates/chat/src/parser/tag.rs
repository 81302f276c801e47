//! Finds a tag that has only partly arrived.

/// Where the longest suffix of `text` begins that is also a prefix of `tag`. Tags are ASCII.
pub(super) fn partial_tag_start(text: &str, tag: &str) -> usize {
    let matched_len = (0..=tag.len())
        .rev()
        .find(|&len| text.ends_with(&tag[..len]))
        .unwrap_or(0);
    text.len() - matched_len
}
