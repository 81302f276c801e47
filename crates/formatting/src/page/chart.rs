//! What all charts have: colours, and a caption that says how to read them.

use crate::html::escaped;

/// This is Okabe and Ito's palette, which colour-blind readers can tell apart.
const PALETTE: [&str; 7] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#999999",
];

/// A place in the palette, which repeats.
#[derive(Clone, Copy)]
pub struct Colour(pub usize);

impl Colour {
    pub(super) fn css(self) -> &'static str {
        PALETTE[self.0 % PALETTE.len()]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Better {
    Higher,
    Lower,
}

pub(super) fn caption(title: &str, better: &str, meaning: &str) -> String {
    format!(
        "<figcaption><b>{}</b> <span class=\"better\">{}</span><p>{}</p></figcaption>\n",
        escaped(title),
        escaped(better),
        escaped(meaning)
    )
}
