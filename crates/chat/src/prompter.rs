//! Turns any kind of prompt into a model's tokens.

use std::path::Path;

use reflexd_step::Token;

use crate::files::{self, LoadError, TokenizerConfig};
use crate::template::Template;
use crate::{Conversation, Prompt, Tokenizer};

#[derive(Debug, thiserror::Error)]
pub enum PromptError {
    #[error("This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE.")]
    NoTemplate,
    #[error("The model's chat template failed on these messages: {0}")]
    Template(String),
    #[error("The text could not be tokenized: {0}")]
    Tokenizer(String),
    #[error("The prompt has at least {at_least} tokens.")]
    TooLong { at_least: usize },
}

pub struct Prompter {
    tokenizer: Tokenizer,
    template: Option<Template>,
    end_token: Option<Token>,
}

impl Prompter {
    /// `template_file` replaces the checkpoint's own template.
    pub fn load(folder: &Path, template_file: Option<&Path>) -> Result<Self, LoadError> {
        let config = TokenizerConfig::read(folder)?;
        let source = match template_file {
            Some(path) => Some((files::read_text(path)?, path.to_owned())),
            None => config.template()?,
        };
        let template = source
            .map(|(source, path)| {
                if source.trim().is_empty() {
                    return Err(LoadError::new(&path, "the chat template is empty"));
                }
                Template::new(&source, config.named_tokens()).map_err(|error| LoadError::new(&path, error))
            })
            .transpose()?;
        let tokenizer = Tokenizer::load(&folder.join(files::TOKENIZER), &config)?;
        let end_token =
            config.named_tokens().find(|(name, _)| *name == "eos_token").and_then(|(_, text)| tokenizer.find(text));
        Ok(Self { tokenizer, template, end_token })
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    pub fn has_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokenizer's `eos_token`.
    pub fn end_token(&self) -> Option<Token> {
        self.end_token
    }

    /// Text that could not possibly fit in `context` tokens is refused before it costs time and memory.
    pub fn encode(&self, prompt: &Prompt, context: usize) -> Result<Vec<Token>, PromptError> {
        let check = |text: &str| match self.tokenizer.fewest_tokens(text) {
            at_least if at_least > context => Err(PromptError::TooLong { at_least }),
            _ => Ok(()),
        };
        match prompt {
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
            Prompt::Text(text) => check(text).and_then(|()| self.tokenizer.encode(text)),
            Prompt::Chat(conversation) => {
                let rendered = self.render(conversation)?;
                check(&rendered).and_then(|()| self.tokenizer.encode_rendered(&rendered))
            }
        }
    }

    fn render(&self, conversation: &Conversation) -> Result<String, PromptError> {
        let template = self.template.as_ref().ok_or(PromptError::NoTemplate)?;
        let messages =
            conversation.messages.iter().map(|message| (message.role, self.tokenizer.protect(&message.text)));
        template
            .render(messages)
            .map_err(|error| PromptError::Template(error.detail().map_or(error.to_string(), str::to_owned)))
    }
}
