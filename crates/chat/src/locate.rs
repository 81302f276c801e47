//! Finds the message or the tool that a token of a prompt comes from, under any template.
//!
//! The conversation is rendered again with a tag at the start of each part. Positions are compared by the letters and
//! digits before them, which trimming, escaping and tokenizing leave alone.

use reflexd_step::Token;

use crate::{Conversation, Place, Prompter};

const TAG: &str = "Qz7part";
const TAG_DIGITS: usize = 8;

fn letters(text: &[u8]) -> usize {
    text.iter()
        .filter(|byte| byte.is_ascii_alphanumeric())
        .count()
}

fn tagged(conversation: &Conversation) -> Conversation {
    let mut tagged = conversation.clone();
    let tag =
        |text: &mut String, part: usize| text.insert_str(0, &format!("{TAG}{part:0TAG_DIGITS$}"));
    for (part, message) in tagged.messages.iter_mut().enumerate() {
        // Filling an empty field would change what the template writes around it.
        let needs_text = !message.text.is_empty() || message.calls.is_empty();
        let reasoning = Some(&mut message.reasoning).filter(|reasoning| !reasoning.is_empty());
        let names = message.calls.iter_mut().map(|call| &mut call.name);
        needs_text
            .then_some(&mut message.text)
            .into_iter()
            .chain(reasoning)
            .chain(names)
            .for_each(|text| tag(text, part));
    }
    (conversation.messages.len()..)
        .zip(&mut tagged.tools)
        .for_each(|(part, tool)| tag(&mut tool.name, part));
    tagged
}

impl Prompter {
    /// The part that the token after `before` is in, or is the header of. `None` in the template's own opening and ending.
    pub fn locate(
        &self,
        conversation: &Conversation,
        before: &[Token],
        end_tokens: &[Token],
    ) -> Option<Place> {
        let count = |tokens: &[Token]| {
            tokens
                .iter()
                .map(|&token| letters(self.tokenizer().bytes(token)))
                .sum::<usize>()
        };
        let text = self.render(&tagged(conversation)).ok()?;
        let mut pieces = text.split(TAG);
        let mut offset = letters(pieces.next()?.as_bytes());
        let mut starts: Vec<(usize, usize)> = Vec::new();
        for piece in pieces {
            let (digits, rest) = piece.split_at_checked(TAG_DIGITS)?;
            starts.push((offset, digits.parse().ok()?));
            offset += letters(rest.as_bytes());
        }
        let target = count(before);
        let last = starts
            .partition_point(|&(start, _)| start <= target)
            .checked_sub(1)?;
        let last_end = before
            .iter()
            .rposition(|token| end_tokens.contains(token))
            .map(|at| count(&before[..=at]));
        let (_, part) =
            *starts.get(last + usize::from(last_end.is_some_and(|end| end > starts[last].0)))?;
        Some(match conversation.messages.get(part) {
            Some(message) => Place::Message {
                index: part,
                role: message.role,
            },
            None => Place::Tool {
                name: conversation
                    .tools
                    .get(part - conversation.messages.len())?
                    .name
                    .clone(),
            },
        })
    }
}
