//! What makes two decisions the same question.

use reflexd_wire::decisions::{Kind, Question};

use crate::text::canonical;

const ID_DIGITS: usize = 24;
const TITLE_BYTES: usize = 200;

/// The kind of a lesson about chat drafts, and of one about a choice whose options vary.
pub(super) const DRAFTS: &str = "chat";
pub(super) const POOL: &str = "pooled_choice";

/// The options of a draft's lesson.
const VERDICTS: [&str; 2] = ["yes", "no"];

#[derive(Clone)]
pub(crate) struct Subject {
    /// A hash of all that matters in the question.
    pub(super) key: String,
    pub(super) kind: &'static str,
    pub(super) title: String,
    /// The client's index of each option, in an order that is the same for every client.
    pub(super) order: Vec<usize>,
    /// A hash of each option's name, in that order. By these feedback finds an option, with no name being stored.
    pub(super) marks: Vec<u32>,
}

pub(super) fn digest<'a>(parts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hasher = blake3::Hasher::new();
    parts.into_iter().for_each(|part| {
        _ = hasher
            .update(&(part.len() as u64).to_le_bytes())
            .update(part.as_bytes())
    });
    hasher.finalize().to_hex()[..ID_DIGITS].to_owned()
}

pub(super) fn mark(name: &str) -> u32 {
    let [a, b, c, d, ..] = *blake3::hash(name.as_bytes()).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}

impl Subject {
    pub(crate) fn of_question(question: &Question) -> Self {
        let options = &question.options;
        let texts: Vec<[String; 2]> = options
            .iter()
            .map(|option| [canonical(&option.name), canonical(&option.description)])
            .collect();
        let mut order: Vec<usize> = (0..options.len()).collect();
        if question.kind == Kind::Choice {
            order.sort_by_key(|&option| (&texts[option][0], &options[option].name));
        }
        let sorted_texts = order
            .iter()
            .flat_map(|&option| &texts[option])
            .map(String::as_str);
        let kind = question.kind.name();
        let instructions = canonical(&question.instructions);
        Self {
            key: digest([kind, &instructions].into_iter().chain(sorted_texts)),
            kind,
            title: instructions[..instructions.floor_char_boundary(TITLE_BYTES)].to_owned(),
            marks: order
                .iter()
                .map(|&option| mark(&options[option].name))
                .collect(),
            order,
        }
    }

    /// All choices with this one's instructions.
    pub(super) fn pooled(&self, question: &Question) -> Self {
        Self {
            key: digest([POOL, &canonical(&question.instructions)]),
            kind: POOL,
            ..self.clone()
        }
    }

    pub(super) fn of_drafts(name: &str, fingerprint: &str) -> Self {
        let key = digest([DRAFTS, fingerprint]);
        Self {
            key,
            kind: DRAFTS,
            title: format!("Drafts by {name}"),
            order: vec![0, 1],
            marks: VERDICTS.map(mark).into(),
        }
    }

    /// Whether a person would take the two instructions for the same.
    pub(super) fn resembles(&self, title: &str) -> bool {
        fn letters(text: &str) -> impl Iterator<Item = char> {
            text.chars()
                .filter(|c| c.is_alphanumeric())
                .flat_map(char::to_lowercase)
        }
        letters(&self.title).eq(letters(title))
    }
}
