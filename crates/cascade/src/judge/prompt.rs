//! The text that the judge reads. A small model favours a place in the list, so each question is put in several orders.

use reflexd_wire::decisions::{Alternative, Kind, Question};

use super::labels::{Label, Labels};
use crate::text::{canonical, tidy};

/// Up to so many options, each takes each place once. More are shown forwards and backwards.
const MAX_ROTATED: usize = 4;

/// A question this many times as long as its state goes first, since it is then the part worth finding in the cache.
const LONG_QUESTION: usize = 4;

/// A question with its options in one order.
pub(super) struct Wording<'a> {
    question: String,
    request: String,
    /// For each option, in the client's order.
    pub(super) labels: Vec<&'a Label>,
}

/// `None` if the model has too few labels.
pub(super) fn wordings<'a>(question: &Question, labels: &'a Labels) -> Option<Vec<Wording<'a>>> {
    let wording = |order: Vec<usize>| match &labels.words {
        Some(words) if question.kind == Kind::YesOrNo => Some(in_words(question, &order, words)),
        _ => Some(in_codes(question, &order, labels.codes.get(..order.len())?)),
    };
    orders(question).into_iter().map(wording).collect()
}

fn orders(question: &Question) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..question.options.len()).collect();
    if question.kind == Kind::Choice {
        // The order that the client happened to use then changes nothing.
        order.sort_by_cached_key(|&option| {
            (
                canonical(&question.options[option].name),
                &question.options[option].name,
            )
        });
    }
    if question.kind == Kind::Choice && order.len() <= MAX_ROTATED {
        return (0..order.len())
            .map(|first| [&order[first..], &order[..first]].concat())
            .collect();
    }
    vec![order.clone(), order.into_iter().rev().collect()]
}

fn in_words<'a>(question: &Question, order: &[usize], words: &'a [Label; 2]) -> Wording<'a> {
    let described = order
        .iter()
        .filter(|&&option| !tidy(&question.options[option].description).is_empty());
    let lines = described.map(|&option| {
        format!(
            "{}: {}",
            words[option].text,
            tidy(&question.options[option].description)
        )
    });
    Wording {
        question: list(question, lines),
        request: format!(
            "Answer {} or {}.",
            words[order[0]].text, words[order[1]].text
        ),
        labels: words.iter().collect(),
    }
}

fn in_codes<'a>(question: &Question, order: &[usize], codes: &'a [Label]) -> Wording<'a> {
    let line = |(&option, code): (&usize, &Label)| {
        let Alternative { name, description } = &question.options[option];
        match (tidy(name), tidy(description)) {
            (name, description) if description.is_empty() => format!("{}. {name}", code.text),
            (_, description) if question.kind == Kind::Score => {
                format!("{}. {description}", code.text)
            }
            (name, description) => format!("{}. {name}: {description}", code.text),
        }
    };
    let mut labels: Vec<(&usize, &Label)> = order.iter().zip(codes).collect();
    labels.sort_by_key(|(option, _)| **option);
    Wording {
        question: list(question, order.iter().zip(codes).map(line)),
        request: "Answer with the letter of the best option.".into(),
        labels: labels.into_iter().map(|(_, label)| label).collect(),
    }
}

/// An option's further lines are indented, so that none passes for another option.
fn list(question: &Question, lines: impl Iterator<Item = String>) -> String {
    let instructions = tidy(&question.instructions);
    let instructions = if instructions.is_empty() {
        "Which fits best?"
    } else {
        &instructions
    };
    lines.fold(format!("Question: {instructions}"), |text, line| {
        text + "\n" + &line.replace('\n', "\n   ")
    })
}

/// The state between tags that it cannot close itself.
pub(super) fn enclose(state: &str) -> String {
    format!(
        "<state>\n{}\n</state>",
        state.replace("</state>", "<\\/state>")
    )
}

impl Wording<'_> {
    /// This depends on no other question, so a question gets the same answer alone and among others.
    pub(super) fn about(&self, enclosed_state: &str) -> String {
        let Self {
            question, request, ..
        } = self;
        match question.len() > LONG_QUESTION * enclosed_state.len() {
            true => format!("{question}\n\n{enclosed_state}\n\n{request}"),
            false => format!("{enclosed_state}\n\n{question}\n\n{request}"),
        }
    }

    /// For a state that the conversation so far is.
    pub(super) fn alone(&self) -> String {
        format!("{}\n\n{}", self.question, self.request)
    }
}
