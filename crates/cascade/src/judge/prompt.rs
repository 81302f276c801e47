//! The text that the judge reads. A small model is biased towards some positions in a list, so
//! each question is asked with several permutations of its options.

use reflexd_wire::decisions::{Question, QuestionKind, canonical, normalize_text};

use super::labels::{Label, Labels};

/// Up to this many options are rotated, so that each takes each position once. More are shown
/// forwards and backwards.
const MAX_ROTATED_OPTIONS: usize = 4;

/// A question that is this many times as long as its state goes before it, since the question is
/// then the part worth finding in the prefix cache.
const LONG_QUESTION_RATIO: usize = 4;

/// A question with its options in one order.
pub(super) struct QuestionPrompt<'a> {
    question: String,
    answer_format: String,
    /// The label of each option, in the client's order.
    pub(super) labels: Vec<&'a Label>,
}

/// Returns a prompt for each permutation, or `None` if the model has too few labels.
pub(super) fn prompts<'a>(
    question: &Question,
    labels: &'a Labels,
) -> Option<Vec<QuestionPrompt<'a>>> {
    let mut prompts = Vec::new();
    for order in permutations(question) {
        let prompt = match &labels.yes_and_no {
            Some(words) if question.kind == QuestionKind::YesOrNo => {
                with_words(question, &order, words)
            }
            _ => with_letters(question, &order, labels.letters.get(..order.len())?),
        };
        prompts.push(prompt);
    }
    Some(prompts)
}

fn permutations(question: &Question) -> Vec<Vec<usize>> {
    let mut order: Vec<usize> = (0..question.options.len()).collect();
    if question.kind == QuestionKind::Choice {
        // The options are sorted, so that the order the client happened to use changes nothing.
        order.sort_by_cached_key(|&option| {
            let name = &question.options[option].name;
            (canonical(name), name)
        });
        if order.len() <= MAX_ROTATED_OPTIONS {
            return (0..order.len())
                .map(|first| [&order[first..], &order[..first]].concat())
                .collect();
        }
    }
    let reversed = order.iter().rev().copied().collect();
    vec![order, reversed]
}

fn with_words<'a>(
    question: &Question,
    order: &[usize],
    words: &'a [Label; 2],
) -> QuestionPrompt<'a> {
    let mut lines = Vec::new();
    for &option in order {
        let description = normalize_text(&question.options[option].description);
        if !description.is_empty() {
            lines.push(format!("{}: {description}", words[option].text));
        }
    }

    let first = &words[order[0]].text;
    let second = &words[order[1]].text;
    QuestionPrompt {
        question: question_with_options(question, &lines),
        answer_format: format!("Answer {first} or {second}."),
        labels: words.iter().collect(),
    }
}

fn with_letters<'a>(
    question: &Question,
    order: &[usize],
    letters: &'a [Label],
) -> QuestionPrompt<'a> {
    let mut lines = Vec::new();
    let mut labelled_options = Vec::new();
    for (&option, label) in order.iter().zip(letters) {
        let letter = &label.text;
        let name = normalize_text(&question.options[option].name);
        let description = normalize_text(&question.options[option].description);
        let line = if description.is_empty() {
            format!("{letter}. {name}")
        } else if question.kind == QuestionKind::Score {
            format!("{letter}. {description}")
        } else {
            format!("{letter}. {name}: {description}")
        };
        lines.push(line);
        labelled_options.push((option, label));
    }

    labelled_options.sort_by_key(|&(option, _)| option);
    QuestionPrompt {
        question: question_with_options(question, &lines),
        answer_format: "Answer with the letter of the best option.".into(),
        labels: labelled_options.iter().map(|&(_, label)| label).collect(),
    }
}

fn question_with_options(question: &Question, options: &[String]) -> String {
    let mut instructions = normalize_text(&question.instructions);
    if instructions.is_empty() {
        instructions = "Which fits best?".into();
    }

    let mut text = format!("Question: {instructions}");
    for option in options {
        text.push('\n');
        // An option's further lines are indented, so that none can pass for another option.
        text.push_str(&option.replace('\n', "\n   "));
    }
    text
}

/// Puts the state between tags that it cannot close itself.
pub(super) fn enclose(state: &str) -> String {
    let escaped = state.replace("</state>", "<\\/state>");
    format!("<state>\n{escaped}\n</state>")
}

impl QuestionPrompt<'_> {
    /// The text depends on no other question, so a question gets the same answer alone and among
    /// others.
    pub(super) fn with_state(&self, enclosed_state: &str) -> String {
        let question = &self.question;
        let answer_format = &self.answer_format;
        if question.len() > LONG_QUESTION_RATIO * enclosed_state.len() {
            format!("{question}\n\n{enclosed_state}\n\n{answer_format}")
        } else {
            format!("{enclosed_state}\n\n{question}\n\n{answer_format}")
        }
    }

    /// The text for a question whose state is the conversation before it.
    pub(super) fn without_state(&self) -> String {
        format!("{}\n\n{}", self.question, self.answer_format)
    }
}
