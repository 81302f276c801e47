//! Turns any kind of prompt into a model's tokens.

use std::path::Path;

use reflexd_step::{Scope, Token};
use serde_json::{Map, Value};

use crate::conversation::{Conversation, Message, Role};
use crate::files::{self, LoadError, TemplateSource, TokenizerConfig};
use crate::gguf::GgufVocabulary;
use crate::harmony;
use crate::judge::{JudgeFormat, TRANSCRIPT_TEMPLATE};
use crate::parser::Parser;
use crate::prompt_error::PromptError;
use crate::query::Prompt;
use crate::render::{Renderer, Template};
use crate::reply_format::{CallSyntax, ReplyFormat};
use crate::tokenizer::Tokenizer;

pub struct ChatProcessor {
    tokenizer: Tokenizer,
    /// It is `None` if the model has no chat template.
    renderer: Option<Renderer>,
    reply_format: ReplyFormat,
    /// The control tokens that are part of the reply's format, which the parser must see.
    markup_tokens: Vec<Token>,
    eos_token: Option<Token>,
    judge: Option<JudgeFormat>,
}

impl ChatProcessor {
    /// Loads a checkpoint's folder. `template_file` replaces the checkpoint's own template.
    pub fn load(folder: &Path, template_file: Option<&Path>) -> Result<Self, LoadError> {
        let config = TokenizerConfig::read(folder)?;
        let path = folder.join(files::TOKENIZER);
        let json = files::read_text(&path)?;
        let tokenizer =
            Tokenizer::parse(&json, &config).map_err(|error| LoadError::new(&path, error))?;
        Self::new(tokenizer, &config, template_file)
    }

    /// Loads the metadata of the GGUF file at `path`. `template_file` replaces its template.
    pub fn from_gguf(
        path: &Path,
        metadata: &Map<String, Value>,
        template_file: Option<&Path>,
    ) -> Result<Self, LoadError> {
        let invalid = |problem: String| LoadError::new(path, problem);
        let vocabulary = GgufVocabulary::new(metadata).map_err(invalid)?;
        let config = TokenizerConfig::new(path, vocabulary.tokenizer_config());
        let json = vocabulary.tokenizer_json().map_err(invalid)?.to_string();
        let tokenizer = Tokenizer::parse(&json, &config)
            .map_err(|error| invalid(format!("its vocabulary is damaged: {error}")))?;
        Self::new(tokenizer, &config, template_file)
    }

    fn new(
        tokenizer: Tokenizer,
        config: &TokenizerConfig,
        template_file: Option<&Path>,
    ) -> Result<Self, LoadError> {
        let renderer = load_renderer(config, template_file)?;
        let reply_format = match &renderer {
            Some(renderer) => renderer.reply_format(),
            None => ReplyFormat::PLAIN,
        };
        let eos_token = config
            .named_tokens()
            .find(|(name, _)| *name == "eos_token")
            .and_then(|(_, text)| tokenizer.find(text));
        Ok(Self {
            markup_tokens: find_markup_tokens(&tokenizer, reply_format),
            tokenizer,
            renderer,
            reply_format,
            eos_token,
            judge: None,
        })
    }

    /// Makes it the processor of a trained judge, which renders a conversation as plain text.
    pub fn for_judge(self, format: JudgeFormat) -> Self {
        let template = Template::new(TRANSCRIPT_TEMPLATE, std::iter::empty())
            .expect("a test renders this template");
        Self {
            renderer: Some(Renderer::new(template, TRANSCRIPT_TEMPLATE)),
            reply_format: ReplyFormat::PLAIN,
            markup_tokens: Vec::new(),
            judge: Some(format),
            ..self
        }
    }

    /// This is present if the model was trained to judge.
    pub fn judge(&self) -> Option<&JudgeFormat> {
        self.judge.as_ref()
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Says how tools are called, for the log. It is `None` if there is no template.
    pub fn describe_calls(&self) -> Option<&'static str> {
        self.renderer.as_ref().map(Renderer::describe_calls)
    }

    /// The tokenizer's `eos_token`.
    pub fn eos_token(&self) -> Option<Token> {
        self.eos_token
    }

    /// The tokens that end a reply, given those that the checkpoint lists.
    ///
    /// Not every file of gpt-oss lists both of the tokens that end its replies, and a GGUF file may
    /// list the one that ends only a message.
    pub fn end_tokens(&self, mut listed: Vec<Token>) -> Vec<Token> {
        listed.extend(self.eos_token);
        listed.extend(self.harmony_token(harmony::RETURN));
        listed.extend(self.harmony_token(harmony::CALL));
        listed.retain(|&token| Some(token) != self.message_end_token());
        listed
    }

    /// The token that ends a message without ending the reply, if the format has one.
    pub fn message_end_token(&self) -> Option<Token> {
        self.harmony_token(harmony::END)
    }

    /// How many messages of its own the template puts before a conversation's first.
    pub fn template_messages(&self) -> usize {
        usize::from(self.reply_format.calls == CallSyntax::Harmony)
    }

    fn harmony_token(&self, marker: &str) -> Option<Token> {
        let is_harmony = self.reply_format.calls == CallSyntax::Harmony;
        self.tokenizer.find(marker).filter(|_| is_harmony)
    }

    /// Text that cannot possibly fit in `context` tokens is refused before it costs time or memory.
    pub fn encode(&self, prompt: &Prompt, context: usize) -> Result<Vec<Token>, PromptError> {
        match prompt {
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
            Prompt::Text(text) => {
                self.tokenizer.check_length(text, context)?;
                self.tokenizer.encode(text, true)
            }
            Prompt::Chat(conversation) => self.encode_chat(conversation, context),
            Prompt::Infill(infill) => infill.encode(&self.tokenizer, context),
        }
    }

    pub fn encode_chat(
        &self,
        conversation: &Conversation,
        context: usize,
    ) -> Result<Vec<Token>, PromptError> {
        let text = self.render_within(conversation, context)?;
        self.tokenizer.encode_rendered(&text)
    }

    /// Gives the same tokens as `encode_chat`, and caches them for the conversation's next turn.
    pub fn encode_chat_cached(
        &self,
        scope: Scope,
        conversation: &Conversation,
        context: usize,
    ) -> Result<Vec<Token>, PromptError> {
        let text = self.render_within(conversation, context)?;
        self.tokenizer.encode_cached(scope, &text)
    }

    /// Encodes a reply's text as it would follow its prompt. Control tokens in it stay text.
    pub fn encode_reply(&self, text: &str) -> Result<Vec<Token>, PromptError> {
        let escaped = self.tokenizer.escape(text);
        self.tokenizer.encode_rendered(&escaped)
    }

    /// The tokens that end a reply, and ask `question` in a new turn without thinking.
    ///
    /// Appending these keeps all of a prompt and its reply cached. A template that rendered them
    /// again might drop their reasoning, or change its system text for a turn without thinking.
    pub fn encode_follow_up(&self, question: &str) -> Result<Vec<Token>, PromptError> {
        const REPLY: &str = "(the reply)";
        let conversation = Conversation {
            messages: vec![
                Message::new(Role::User, "Hello"),
                Message::new(Role::Assistant, REPLY),
                Message::new(Role::User, question),
            ],
            thinking: Some(false),
            ..Conversation::default()
        };
        let text = self.render(&conversation)?;
        let Some((_, after_reply)) = text.split_once(REPLY) else {
            return Err(PromptError::Template("it drops earlier replies".into()));
        };
        self.tokenizer.encode_rendered(after_reply)
    }

    /// Encodes a text without the tokens that the tokenizer would add, such as BOS.
    pub fn encode_without_special_tokens(
        &self,
        text: &str,
        context: usize,
    ) -> Result<Vec<Token>, PromptError> {
        self.tokenizer.check_length(text, context)?;
        self.tokenizer.encode(text, false)
    }

    /// Refuses a text that is far too long for `context`, before it is tokenized whole.
    pub fn check_length(&self, text: &str, context: usize) -> Result<(), PromptError> {
        self.tokenizer.check_length(text, context)
    }

    fn render_within(
        &self,
        conversation: &Conversation,
        context: usize,
    ) -> Result<String, PromptError> {
        // Rendering makes several copies of the text, so the size is checked before it too.
        self.check_size(conversation, context)?;
        let text = self.render(conversation)?;
        self.tokenizer.check_length(&text, context)?;
        Ok(text)
    }

    fn check_size(&self, conversation: &Conversation, context: usize) -> Result<(), PromptError> {
        let check = |reasoning_bytes: usize| {
            let bytes = conversation.text_bytes() + reasoning_bytes;
            self.tokenizer.check_size(bytes, context)
        };
        check(0)?;
        // Templates drop some reasoning. Which they show is worth finding out only if it matters.
        let messages = conversation.messages.iter();
        if check(messages.map(|message| message.reasoning.len()).sum()).is_err()
            && let Some(renderer) = &self.renderer
        {
            check(renderer.shown_reasoning_bytes(conversation))?;
        }
        Ok(())
    }

    pub(crate) fn render(&self, conversation: &Conversation) -> Result<String, PromptError> {
        // A reply that passed over what the user has just attached would be wrong without a sign.
        if let Some(input) = conversation.newest_input()
            && let Some(attachment) = input.attachments.iter().find(|found| found.is_readable())
        {
            return Err(PromptError::Attachment {
                kind: attachment.kind,
                field: attachment.field.clone(),
            });
        }
        let renderer = self.renderer.as_ref().ok_or(PromptError::NoTemplate)?;
        renderer
            .render(conversation, |text| self.tokenizer.escape(text))
            .map_err(template_error)
    }

    /// The parser for the reply to a conversation, whose prompt is `tokens`.
    pub fn parser(&self, conversation: &Conversation, tokens: &[Token]) -> Parser {
        const TAIL_TOKENS: usize = 32;
        let tail_start = tokens.len().saturating_sub(TAIL_TOKENS);
        let tail = self.tokenizer.decode(&tokens[tail_start..]);
        let mut control_markers = self.reply_format.markers();
        control_markers.retain(|marker| self.tokenizer.control_token(marker).is_some());
        Parser::new(self.reply_format, conversation, &tail, &control_markers)
    }

    /// The bytes that a token adds to a chat reply before it is parsed. A control token adds none,
    /// unless it is markup.
    pub fn visible_bytes(&self, token: Token) -> &[u8] {
        if self.markup_tokens.contains(&token) {
            self.tokenizer.bytes(token)
        } else {
            self.tokenizer.visible_bytes(token)
        }
    }

    /// The token that opens a call, if the model has one.
    pub fn call_token(&self) -> Option<Token> {
        self.tokenizer.find(self.reply_format.calls.markup().open)
    }

    pub(crate) fn reply_format(&self) -> ReplyFormat {
        self.reply_format
    }

    /// Lets a test try every format on one tokenizer.
    #[cfg(test)]
    pub(crate) fn with_reply_format(self, reply_format: ReplyFormat) -> Self {
        Self {
            markup_tokens: find_markup_tokens(&self.tokenizer, reply_format),
            reply_format,
            ..self
        }
    }
}

fn load_renderer(
    config: &TokenizerConfig,
    template_file: Option<&Path>,
) -> Result<Option<Renderer>, LoadError> {
    let source = match template_file {
        Some(path) => Some(TemplateSource::read(path)?),
        None => config.template()?,
    };
    let Some(TemplateSource { text, path }) = source else {
        return Ok(None);
    };
    if text.trim().is_empty() {
        return Err(LoadError::new(&path, "the chat template is empty"));
    }
    let template = Template::new(&text, config.named_tokens())
        .map_err(|error| LoadError::new(&path, error))?;
    Ok(Some(Renderer::new(template, &text)))
}

fn find_markup_tokens(tokenizer: &Tokenizer, reply_format: ReplyFormat) -> Vec<Token> {
    reply_format
        .markers()
        .into_iter()
        .filter_map(|text| tokenizer.control_token(text))
        .collect()
}

fn template_error(error: minijinja::Error) -> PromptError {
    match error.detail() {
        Some(detail) => PromptError::Template(detail.to_owned()),
        None => PromptError::Template(error.to_string()),
    }
}
