//! Guesses one sequence's next tokens, and learns how far its guesses can be trusted.

use std::collections::VecDeque;

use reflexd_step::Token;

use super::Archive;
use super::suffixes::Suffixes;
use crate::text::Text;

/// With the known token before them, these fill whole tiles of the CPU's products.
const MAX_DRAFT: usize = 23;

/// A match of so many tokens is followed without looking for a better one, and for so many tokens at most.
const SURE_LEN: usize = 12;
const LOOKAHEAD: usize = 256;

/// The index expects a reply of this length.
const REPLY_TOKENS: usize = 1024;

/// The shortest match of each class, and the chance that the next token matches too, until the sequence shows otherwise.
const CLASSES: [(usize, f32); 6] = [
    (0, 0.15),
    (3, 0.25),
    (4, 0.4),
    (6, 0.55),
    (10, 0.75),
    (20, 0.9),
];

/// A grammar forces bytes, which a model may spell in other tokens than were drafted.
const FORCED_CHANCE: f32 = 0.8;

/// A chance is the average of about so many guesses.
const MEMORY: f32 = 16.0;

fn class(len: usize) -> usize {
    CLASSES
        .iter()
        .rposition(|&(shortest, _)| len >= shortest)
        .unwrap_or(0)
}

fn learn(chance: &mut f32, was_right: bool) {
    *chance += (f32::from(was_right) - *chance) / MEMORY;
}

pub(crate) struct Drafter {
    suffixes: Suffixes,
    /// The length of the text when it was last seen.
    seen: usize,
    /// What followed the best match for the text's end, and the length of that match.
    sequel: VecDeque<Token>,
    len: usize,
    forced: VecDeque<Token>,
    chances: [f32; CLASSES.len()],
    forced_chance: f32,
}

impl Drafter {
    pub(crate) fn new(prompt: &[Token]) -> Self {
        let mut suffixes = Suffixes::new(prompt.len() + REPLY_TOKENS);
        suffixes.extend(prompt, 0);
        Self {
            suffixes,
            seen: prompt.len(),
            sequel: VecDeque::new(),
            len: 0,
            forced: VecDeque::new(),
            chances: CLASSES.map(|(_, chance)| chance),
            forced_chance: FORCED_CHANCE,
        }
    }

    /// Finding each costs a mask. One is always wanted, to learn from.
    pub(crate) fn forced_wanted(&self, price: f32) -> usize {
        worth_drafting(std::iter::repeat(self.forced_chance), price)
            .0
            .max(1)
    }

    /// The guesses that are worth their `price`, which is a share of the time that an undrafted token takes.
    pub(crate) fn draft(
        &mut self,
        text: &Text,
        archive: &Archive,
        forced: Vec<Token>,
        price: f32,
    ) -> Vec<Token> {
        self.catch_up(text);
        if self.len < SURE_LEN || self.sequel.is_empty() {
            self.search(text, archive);
        }
        self.forced = forced.into();
        let chances = (self.len..).map(|len| self.chances[class(len)]);
        let (repeated, repeated_gain) = worth_drafting(chances.take(self.sequel.len()), price);
        let (forced, forced_gain) =
            worth_drafting(self.forced.iter().map(|_| self.forced_chance), price);
        let (tokens, count) = if forced_gain > repeated_gain {
            (&self.forced, forced)
        } else {
            (&self.sequel, repeated)
        };
        tokens.iter().copied().take(count).collect()
    }

    /// Guesses are marked whether or not they were drafted, so that backing off does not blind it.
    fn catch_up(&mut self, text: &Text) {
        for &token in &text[std::mem::replace(&mut self.seen, text.len())..] {
            let is_repeated = mark(&mut self.sequel, token, &mut self.chances[class(self.len)]);
            self.len = if is_repeated { self.len + 1 } else { 0 };
            mark(&mut self.forced, token, &mut self.forced_chance);
        }
        self.suffixes.extend(text, 0);
    }

    fn search(&mut self, text: &Text, archive: &Archive) {
        let own = self.suffixes.find(text, text, 0, |_| true);
        let (len, sequel) = match (own, archive.find(text.root(), text)) {
            (own, Some((len, rest))) if own.is_none_or(|own| len > own.len) => {
                (len, rest.iter().copied().take(LOOKAHEAD).collect())
            }
            // A repeat that reaches the text's end goes round again.
            (Some(own), _) => (
                own.len,
                text[own.end..]
                    .iter()
                    .copied()
                    .cycle()
                    .take(LOOKAHEAD)
                    .collect(),
            ),
            _ => return,
        };
        if len > self.len || self.sequel.is_empty() {
            (self.len, self.sequel) = (len, sequel);
        }
    }
}

/// Says whether the first of the guesses was `token`. If not, the rest are void too.
fn mark(guesses: &mut VecDeque<Token>, token: Token, chance: &mut f32) -> bool {
    let Some(guess) = guesses.pop_front() else {
        return false;
    };
    learn(chance, guess == token);
    if guess != token {
        guesses.clear();
    }
    guess == token
}

/// How many guesses to draft for the most tokens in a given time, and that speed against drafting none.
fn worth_drafting(chances: impl Iterator<Item = f32>, price: f32) -> (usize, f32) {
    let (mut count, mut reached, mut tokens, mut time) = (0, 1.0, 1.0, 1.0);
    for chance in chances.take(MAX_DRAFT) {
        reached *= chance;
        if reached / price <= tokens / time {
            break;
        }
        (count, tokens, time) = (count + 1, tokens + reached, time + price);
    }
    (count, tokens / time)
}

#[cfg(test)]
mod tests {
    use super::{MAX_DRAFT, worth_drafting};

    #[test]
    fn a_draft_is_as_long_as_pays() {
        let count = |chance, price| worth_drafting(std::iter::repeat(chance), price).0;
        // At even odds, none to three guesses give 1, 1.5 / 1.1, 1.75 / 1.2 and 1.875 / 1.3 tokens in a unit of time.
        assert_eq!(
            [
                count(0.5, 0.1),
                count(0.5, 0.5),
                count(0.99, 0.01),
                count(1.0, 1.0)
            ],
            [2, 0, MAX_DRAFT, 0]
        );
    }
}
