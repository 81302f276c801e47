//! The answer labels that a model can give in one token.

use std::collections::HashMap;

use reflexd_chat::Tokenizer;
use reflexd_step::Token;

const LONGEST_LABEL: &str = " Yes";

pub(super) struct Label {
    pub(super) text: String,
    /// The tokens that spell it, with a space before it and without.
    pub(super) tokens: Vec<Token>,
}

pub(super) struct Labels {
    /// `A` to `Z`, then pairs of letters.
    pub(super) letters: Vec<Label>,
    /// `Yes` and `No`, which small models follow far better than letters.
    pub(super) yes_and_no: Option<[Label; 2]>,
}

type TokensByText<'a> = HashMap<&'a [u8], Vec<Token>>;

impl Label {
    /// Returns `None` unless the text without a space is one token.
    fn find(text: String, vocabulary: &TokensByText<'_>) -> Option<Self> {
        let mut tokens = vocabulary.get(text.as_bytes())?.clone();
        if let Some(spaced) = vocabulary.get(format!(" {text}").as_bytes()) {
            tokens.extend(spaced);
        }
        Some(Self { text, tokens })
    }
}

impl Labels {
    pub(super) fn new(tokenizer: &Tokenizer) -> Self {
        let mut vocabulary = TokensByText::new();
        for (token, bytes) in tokenizer.entries() {
            if (1..=LONGEST_LABEL.len()).contains(&bytes.len()) {
                vocabulary.entry(bytes).or_default().push(token);
            }
        }

        let mut texts: Vec<String> = ('A'..='Z').map(String::from).collect();
        for first in 'A'..='Z' {
            for second in 'A'..='Z' {
                texts.push(String::from_iter([first, second]));
            }
        }
        let letters = texts
            .into_iter()
            .filter_map(|text| Label::find(text, &vocabulary))
            .collect();

        let yes = Label::find("Yes".into(), &vocabulary);
        let no = Label::find("No".into(), &vocabulary);
        let yes_and_no = match (yes, no) {
            (Some(yes), Some(no)) => Some([yes, no]),
            _ => None,
        };
        Self {
            letters,
            yes_and_no,
        }
    }
}
