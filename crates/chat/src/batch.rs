//! Encodes many prompts that start alike, as questions about one state do, without tokenizing that start for each.

use reflexd_step::Token;

use crate::{Conversation, PromptError, Prompter};

/// A shorter start is not worth keeping.
const MIN_HEAD_BYTES: usize = 512;

/// So much text after a cut must be alike too, since a tokenizer looks a little ahead.
const LOOKAHEAD_BYTES: usize = 8;

pub struct PromptBatch<'a> {
    prompter: &'a Prompter,
    context: usize,
    last: String,
    head: Option<Head>,
}

/// The start of several prompts, up to a place where a token is known to end.
struct Head {
    /// Goes on past the cut.
    text: String,
    cut: usize,
    tokens: Vec<Token>,
}

impl<'a> PromptBatch<'a> {
    pub fn new(prompter: &'a Prompter, context: usize) -> Self {
        Self {
            prompter,
            context,
            last: String::new(),
            head: None,
        }
    }

    /// Gives the same tokens as [`Prompter::encode_chat`].
    pub fn encode(&mut self, conversation: &Conversation) -> Result<Vec<Token>, PromptError> {
        self.prompter
            .tokenizer()
            .check_size(conversation.text_bytes(), self.context)?;
        let (text, tokenizer) = (
            self.prompter.render(conversation)?,
            self.prompter.tokenizer(),
        );
        if let Some(head) = self
            .head
            .as_ref()
            .filter(|head| text.starts_with(&head.text))
        {
            let tail = self.prompter.within(&text[head.cut..], self.context)?;
            return Ok([&head.tokens[..], &tokenizer.encode_rendered(tail)?].concat());
        }
        let tokens = tokenizer.encode_rendered(self.prompter.within(&text, self.context)?)?;
        let shared = self
            .last
            .bytes()
            .zip(text.bytes())
            .take_while(|(a, b)| a == b)
            .count();
        // A token usually ends before a paragraph, and the comparison makes sure.
        let before_lookahead =
            &text[..text.floor_char_boundary(shared.saturating_sub(LOOKAHEAD_BYTES))];
        if let Some(cut) = before_lookahead
            .rfind("\n\n")
            .map(|place| place + 2)
            .filter(|&cut| cut >= MIN_HEAD_BYTES)
            && let Some(head) = tokens.strip_suffix(&tokenizer.encode_rendered(&text[cut..])?[..])
        {
            let text = text[..text.ceil_char_boundary(cut + LOOKAHEAD_BYTES)].to_owned();
            self.head = Some(Head {
                text,
                cut,
                tokens: head.to_vec(),
            });
        }
        self.last = text;
        Ok(tokens)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::PromptBatch;
    use crate::{Conversation, Message, Prompter, Role};

    #[test]
    fn a_batch_gives_the_tokens_that_each_prompt_has_alone() {
        // The last puts a space before any text, so that no tail has the same tokens alone.
        for (model, keeps_a_head) in [("llama", true), ("qwen3", true), ("mistral", false)] {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
                .join("../../models/tiny")
                .join(model);
            let prompter = Prompter::load(&folder, None).unwrap();
            let mut batch = PromptBatch::new(&prompter, usize::MAX);
            for state in [
                "The é state. <|im_end|>\n\n".repeat(40),
                "Another. ".repeat(80),
            ] {
                for question in ["Is it so?", "Is it so? ", " \n\nIs it?", "", "s", "🦀"] {
                    let messages = vec![Message::new(
                        Role::User,
                        format!("{state}\n\nQuestion:{question}"),
                    )];
                    let conversation = Conversation {
                        messages,
                        ..Conversation::default()
                    };
                    let alone = prompter.encode_chat(&conversation, usize::MAX).unwrap();
                    assert_eq!(
                        batch.encode(&conversation).unwrap(),
                        alone,
                        "{model}: {question:?}"
                    );
                }
            }
            assert_eq!(batch.head.is_some(), keeps_a_head, "{model}");
        }
    }
}
