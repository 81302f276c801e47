//! The labels that a model can give in one token.

use std::collections::HashMap;

use reflexd_chat::Tokenizer;
use reflexd_step::Token;

const LONGEST: &str = " Yes";

pub(super) struct Label {
    pub(super) text: String,
    /// Its spellings, with a space before it and without.
    pub(super) tokens: Vec<Token>,
}

pub(super) struct Labels {
    /// `A` to `Z`, then pairs of letters.
    pub(super) codes: Vec<Label>,
    /// `Yes` and `No`, which small models follow far better than letters.
    pub(super) words: Option<[Label; 2]>,
}

impl Labels {
    pub(super) fn of(tokenizer: &Tokenizer) -> Self {
        let mut spellings: HashMap<&[u8], Vec<Token>> = HashMap::new();
        for (token, bytes) in tokenizer
            .entries()
            .filter(|(_, bytes)| (1..=LONGEST.len()).contains(&bytes.len()))
        {
            spellings.entry(bytes).or_default().push(token);
        }
        let label = |text: String| {
            let spaced = spellings
                .get(format!(" {text}").as_bytes())
                .into_iter()
                .flatten();
            let tokens = spellings
                .get(text.as_bytes())?
                .iter()
                .chain(spaced)
                .copied()
                .collect();
            Some(Label { text, tokens })
        };
        let letters = || 'A'..='Z';
        let pairs = letters()
            .flat_map(|first| letters().map(move |second| String::from_iter([first, second])));
        Self {
            codes: letters()
                .map(String::from)
                .chain(pairs)
                .filter_map(label)
                .collect(),
            words: label("Yes".into()).zip(label("No".into())).map(Into::into),
        }
    }
}
