//! Turns any kind of prompt into a model's tokens.

use std::path::Path;

use reflexd_step::{Scope, Token};
use serde_json::{Map, Value};

use crate::dialect::Dialect;
use crate::files::{self, LoadError, TokenizerConfig};
use crate::render::{Renderer, Template};
use crate::vocabulary::Vocabulary;
use crate::{Conversation, Message, Parser, Prompt, Role, Tokenizer};

#[derive(Clone, Debug, thiserror::Error)]
pub enum PromptError {
    #[error(
        "This model has no chat template. Use /v1/completions, or start the server with --chat-template FILE."
    )]
    NoTemplate,
    #[error("The model's chat template failed on these messages: {0}")]
    Template(String),
    #[error("The text could not be tokenized: {0}")]
    Tokenizer(String),
    /// Holds the field of the first.
    #[error(
        "`{0}` is not supported: the local model reads no images. An upstream can, with the model `auto` and a policy other than `local`."
    )]
    Image(String),
    #[error("The prompt has at least {at_least} tokens.")]
    TooLong { at_least: usize },
}

pub struct Prompter {
    tokenizer: Tokenizer,
    renderer: Option<Renderer>,
    dialect: Dialect,
    /// The control tokens that are part of the dialect.
    markup: Vec<Token>,
    end_token: Option<Token>,
}

impl Prompter {
    /// `template_file` replaces the checkpoint's own template.
    pub fn load(folder: &Path, template_file: Option<&Path>) -> Result<Self, LoadError> {
        let (config, path) = (
            TokenizerConfig::read(folder)?,
            folder.join(files::TOKENIZER),
        );
        let tokenizer = Tokenizer::parse(&files::read_text(&path)?, &config)
            .map_err(|error| LoadError::new(&path, error))?;
        Self::new(tokenizer, &config, template_file)
    }

    /// Likewise, from the metadata of the GGUF file at `path`.
    pub fn from_gguf(
        path: &Path,
        metadata: &Map<String, Value>,
        template_file: Option<&Path>,
    ) -> Result<Self, LoadError> {
        let invalid = |problem: String| LoadError::new(path, problem);
        let vocabulary = Vocabulary::new(metadata).map_err(invalid)?;
        let (config, json) = (
            TokenizerConfig::new(path, vocabulary.config()),
            vocabulary.tokenizer().map_err(invalid)?.to_string(),
        );
        let tokenizer = Tokenizer::parse(&json, &config)
            .map_err(|error| invalid(format!("its vocabulary is damaged: {error}")))?;
        Self::new(tokenizer, &config, template_file)
    }

    fn new(
        tokenizer: Tokenizer,
        config: &TokenizerConfig,
        template_file: Option<&Path>,
    ) -> Result<Self, LoadError> {
        let source = match template_file {
            Some(path) => Some((files::read_text(path)?, path.to_owned())),
            None => config.template()?,
        };
        let renderer = source
            .map(|(source, path)| {
                if source.trim().is_empty() {
                    return Err(LoadError::new(&path, "the chat template is empty"));
                }
                let template = Template::new(&source, config.named_tokens())
                    .map_err(|error| LoadError::new(&path, error))?;
                Ok(Renderer::new(template, &source))
            })
            .transpose()?;
        let end_token = config
            .named_tokens()
            .find(|(name, _)| *name == "eos_token")
            .and_then(|(_, text)| tokenizer.find(text));
        let dialect = renderer.as_ref().map_or(Dialect::PLAIN, Renderer::dialect);
        Ok(Self {
            tokenizer,
            renderer,
            dialect,
            markup: Vec::new(),
            end_token,
        }
        .speaking(dialect))
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// How tools are called, for the log. `None` if there is no template.
    pub fn describe_calls(&self) -> Option<&'static str> {
        self.renderer.as_ref().map(Renderer::describe_calls)
    }

    /// The tokenizer's `eos_token`.
    pub fn end_token(&self) -> Option<Token> {
        self.end_token
    }

    /// Text that could not possibly fit in `context` tokens is refused before it costs time and memory.
    pub fn encode(&self, prompt: &Prompt, context: usize) -> Result<Vec<Token>, PromptError> {
        match prompt {
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
            Prompt::Text(text) => self.tokenizer.encode(self.within(text, context)?, true),
            Prompt::Chat(conversation) => self.encode_chat(conversation, context),
        }
    }

    pub fn encode_chat(
        &self,
        conversation: &Conversation,
        context: usize,
    ) -> Result<Vec<Token>, PromptError> {
        self.tokenizer
            .encode_rendered(&self.render_within(conversation, context)?)
    }

    /// Likewise, for a conversation that will be sent again with more.
    pub fn encode_turn(
        &self,
        scope: Scope,
        conversation: &Conversation,
        context: usize,
    ) -> Result<Vec<Token>, PromptError> {
        self.tokenizer
            .encode_growing(scope, &self.render_within(conversation, context)?)
    }

    /// A reply's text as it would follow its prompt. Control tokens in it stay text.
    pub fn encode_reply(&self, text: &str) -> Result<Vec<Token>, PromptError> {
        self.tokenizer
            .encode_rendered(&self.tokenizer.protect(text))
    }

    /// What ends a reply, and asks `question` in a new turn without thinking.
    ///
    /// Appending this keeps all of a prompt and its reply cached. A template that rendered them again might drop their
    /// reasoning, or change its system text for a turn without thinking.
    pub fn encode_follow_up(&self, question: &str) -> Result<Vec<Token>, PromptError> {
        const REPLY: &str = "(the reply)";
        let messages = [
            (Role::User, "Hello"),
            (Role::Assistant, REPLY),
            (Role::User, question),
        ];
        let messages = messages.map(|(role, text)| Message::new(role, text)).into();
        let text = self.render(&Conversation {
            messages,
            thinking: Some(false),
            ..Conversation::default()
        })?;
        let (_, rest) = text
            .split_once(REPLY)
            .ok_or(PromptError::Template("it drops earlier replies".into()))?;
        self.tokenizer.encode_rendered(rest)
    }

    /// Without the tokenizer's opening tokens.
    pub fn encode_bare(&self, text: &str, context: usize) -> Result<Vec<Token>, PromptError> {
        self.tokenizer.encode(self.within(text, context)?, false)
    }

    /// Refuses a text that is far too long, before it is tokenized whole.
    pub fn within<'a>(&self, text: &'a str, context: usize) -> Result<&'a str, PromptError> {
        self.tokenizer.check_length(text, context).map(|()| text)
    }

    fn render_within(
        &self,
        conversation: &Conversation,
        context: usize,
    ) -> Result<String, PromptError> {
        // Rendering makes several copies of the text.
        self.tokenizer
            .check_size(conversation.text_bytes(), context)?;
        let text = self.render(conversation)?;
        self.within(&text, context)?;
        Ok(text)
    }

    pub(crate) fn render(&self, conversation: &Conversation) -> Result<String, PromptError> {
        if let Some(image) = conversation.images().next() {
            return Err(PromptError::Image(image.field.clone()));
        }
        let renderer = self.renderer.as_ref().ok_or(PromptError::NoTemplate)?;
        renderer
            .render(conversation, |text| self.tokenizer.protect(text))
            .map_err(|error| {
                PromptError::Template(error.detail().map_or(error.to_string(), str::to_owned))
            })
    }

    /// The parser for the reply to a conversation, whose prompt is `tokens`.
    pub fn parser(&self, conversation: &Conversation, tokens: &[Token]) -> Parser {
        const TAIL_TOKENS: usize = 32;
        let tail = self
            .tokenizer
            .decode(&tokens[tokens.len().saturating_sub(TAIL_TOKENS)..]);
        let opens = self
            .dialect
            .reasoning
            .is_some_and(|markup| tail.trim_end().ends_with(markup.open));
        Parser::new(self.dialect, conversation, opens)
    }

    /// What a token adds to a chat reply before it is parsed: nothing, if it is a control token and not markup.
    pub fn visible_bytes(&self, token: Token) -> &[u8] {
        if self.markup.contains(&token) {
            self.tokenizer.bytes(token)
        } else {
            self.tokenizer.visible_bytes(token)
        }
    }

    /// The token that opens a call, if the model has one.
    pub fn call_token(&self) -> Option<Token> {
        self.tokenizer.find(self.dialect.calls.markup().open)
    }

    pub(crate) fn dialect(&self) -> Dialect {
        self.dialect
    }

    pub(crate) fn speaking(self, dialect: Dialect) -> Self {
        let markup = dialect
            .markers()
            .into_iter()
            .filter_map(|text| self.tokenizer.control_token(text))
            .collect();
        Self {
            dialect,
            markup,
            ..self
        }
    }
}
