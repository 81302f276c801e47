//! Compiles and caches the grammars that keep calls and JSON answers well formed.

mod guide;
mod input;
mod lark;
mod mask;
mod schema;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use reflexd_step::{Scope, Token};
use serde_json::json;

pub use self::guide::Guide;
use self::input::ToolInput;
use crate::dialect::{CallSyntax, Dialect};
use crate::{CallMode, Conversation, Parser, Prompter, Tool};

/// A harness has one set of tools, or a few.
const CACHED_GRAMMARS: usize = 128;

/// llguidance recurses along chains of rules and references. So a grammar's size is bounded, and it is compiled on a stack
/// that its longest possible chain cannot overflow. Only what is used of that stack takes memory.
const MAX_SOURCE_BYTES: usize = 1 << 20;
const STACK_PER_SOURCE_BYTE: usize = 2 << 10;

/// The alternatives that a grammar may offer at one place.
const MAX_ALTERNATIVES: usize = 20_000;

#[derive(Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("The schema of the answer cannot be used: {0}")]
    Answer(String),
    #[error("These tools cannot be used together: {0}")]
    Tools(String),
}

/// The Lark grammar of what a regular expression matches.
pub fn regex_grammar(regex: &str) -> String {
    GrammarWithLexer::from_regex(regex)
        .lark_grammar
        .unwrap_or_default()
}

/// The model's tokens, as llguidance and the guides need them.
struct Vocabulary {
    /// Empty for a control token. One more entry stands for the end of the reply.
    bytes: Vec<Vec<u8>>,
    /// Those with a quote, a backslash or a control character, which JSON strings treat specially.
    needing_escapes: Vec<u32>,
    end_tokens: Vec<Token>,
    factory: ParserFactory,
}

/// A grammar at its start, and the tools that it had to take as untyped.
#[derive(Clone)]
struct Compiled {
    matcher: Matcher,
    loosened: Vec<String>,
}

pub struct Grammars {
    prompter: Arc<Prompter>,
    size: usize,
    end_tokens: Vec<Token>,
    /// Made for the first request that needs it, since it takes time and memory.
    vocabulary: OnceLock<Result<Arc<Vocabulary>, String>>,
    /// Most recently used first. No scope can tell from its speed what another has compiled.
    cache: Mutex<Vec<(Scope, String, Compiled)>>,
}

impl Grammars {
    /// `size` is the model's number of logits.
    pub fn new(prompter: Arc<Prompter>, size: usize, end_tokens: Vec<Token>) -> Self {
        Self {
            prompter,
            size,
            end_tokens,
            vocabulary: OnceLock::new(),
            cache: Mutex::default(),
        }
    }

    /// The guide for a reply that `parser` will read, if it needs one, and the names of tools whose arguments it cannot
    /// hold to their schemas. This may compile, so it belongs on a thread that may block.
    pub fn guide(
        &self,
        scope: Scope,
        conversation: &Conversation,
        parser: &Parser,
    ) -> Result<Option<(Guide, Vec<String>)>, GrammarError> {
        let mut tools: Vec<Tool> = conversation.callable().cloned().collect();
        if tools.is_empty() && conversation.answer_schema.is_none() {
            return Ok(None);
        }
        let Dialect {
            calls: syntax,
            reasoning,
        } = self.prompter.dialect();
        if syntax == CallSyntax::Llama3
            && !tools.is_empty()
            && conversation.answer_schema.is_some()
            && conversation.calls.mode == CallMode::Auto
        {
            return Err(GrammarError::Answer(
                "this model's calls are bare JSON too, so require a call or allow none".into(),
            ));
        }
        if let Some(schema) = &conversation.answer_schema {
            schema::check_width(schema).map_err(GrammarError::Answer)?;
        }
        let too_wide = loosen_wide_tools(&mut tools, conversation.calls.mode)?;
        let vocabulary = self
            .vocabulary
            .get_or_init(|| self.read_vocabulary())
            .clone()
            .map_err(GrammarError::Tools)?;
        let source = lark::reply(syntax, conversation, &tools);
        let Compiled {
            matcher,
            mut loosened,
        } = self.cached(scope, &source, || match vocabulary.compile(&source) {
            Ok(matcher) => Ok(Compiled {
                matcher,
                loosened: Vec::new(),
            }),
            Err(_) => vocabulary.compile_loosened(syntax, conversation, tools.clone()),
        })?;

        loosened.extend(too_wide);

        let mut inputs = Vec::new();
        for tool in &tools {
            let Some(source) = &tool.input_grammar else {
                continue;
            };
            let compile = || {
                vocabulary.compile(source).map(|matcher| Compiled {
                    matcher,
                    loosened: Vec::new(),
                })
            };
            match self.cached(scope, source, compile) {
                Ok(compiled) => inputs.push(ToolInput::new(syntax, &tool.name, compiled.matcher)),
                Err(_) => loosened.push(tool.name.clone()),
            }
        }
        let reasoning_token =
            reasoning.and_then(|markup| self.prompter.tokenizer().find(markup.first_token));
        let guide = Guide::new(
            vocabulary,
            parser.clone(),
            matcher,
            inputs,
            conversation,
            reasoning_token,
        );
        Ok(Some((guide, loosened)))
    }

    /// The lock is not held while compiling, so a large grammar delays only its own request.
    fn cached<E>(
        &self,
        scope: Scope,
        source: &str,
        compile: impl FnOnce() -> Result<Compiled, E>,
    ) -> Result<Compiled, E> {
        let lock = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let mut cache = lock();
        if let Some(index) = cache
            .iter()
            .position(|(owner, known, _)| *owner == scope && known == source)
        {
            cache[..=index].rotate_right(1);
            return Ok(cache[0].2.clone());
        }
        drop(cache);
        let compiled = compile()?;
        let mut cache = lock();
        cache.truncate(CACHED_GRAMMARS - 1);
        cache.insert(0, (scope, source.to_owned(), compiled.clone()));
        Ok(compiled)
    }

    fn read_vocabulary(&self) -> Result<Arc<Vocabulary>, String> {
        let visible = |token: Token| {
            if self.end_tokens.contains(&token) {
                &[]
            } else {
                self.prompter.visible_bytes(token)
            }
        };
        let mut bytes: Vec<Vec<u8>> = (0..self.size as u32)
            .map(|id| visible(Token(id)).to_vec())
            .collect();
        let is_special = |byte: &u8| matches!(byte, b'"' | b'\\' | ..b' ');
        let needing_escapes = (0..)
            .zip(&bytes)
            .filter(|(_, bytes)| bytes.iter().any(is_special))
            .map(|(id, _)| id)
            .collect();
        bytes.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
        let trie = TokTrie::from(
            &TokRxInfo::new(bytes.len() as u32, self.size as u32),
            &bytes,
        );
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.max_items_in_row) = (false, MAX_ALTERNATIVES);
        Ok(Arc::new(Vocabulary {
            bytes,
            needing_escapes,
            end_tokens: self.end_tokens.clone(),
            factory,
        }))
    }
}

/// One such tool among many must not fail a harness's every request, so it takes any object. Returns their names.
fn loosen_wide_tools(tools: &mut [Tool], mode: CallMode) -> Result<Vec<String>, GrammarError> {
    let mut loosened = Vec::new();
    for tool in tools {
        let Err(problem) = schema::check_width(&tool.parameters) else {
            continue;
        };
        if mode == CallMode::Required {
            return Err(GrammarError::Tools(format!("in {}, {problem}", tool.name)));
        }
        tool.parameters = json!({});
        loosened.push(tool.name.clone());
    }
    Ok(loosened)
}

/// llguidance's message without the place and the excerpt of a grammar, which the client did not write.
fn cause(message: &str) -> String {
    // It checks its own limits by assertions, whose panics it catches and reports with a backtrace.
    if message.starts_with("panic") {
        return "it is too large for the grammar compiler".into();
    }
    let message = message
        .strip_prefix("at ")
        .and_then(|rest| rest.split_once(": "))
        .map_or(message, |(_, rest)| rest);
    let is_excerpt = |line: &str| {
        line.split_once('|')
            .is_some_and(|(margin, _)| margin.trim().chars().all(|c| c.is_ascii_digit()))
    };
    let lines: Vec<&str> = message
        .lines()
        .take_while(|line| !is_excerpt(line))
        .map(str::trim)
        .collect();
    lines.join(" ").chars().take(400).collect()
}

impl Vocabulary {
    fn compile(&self, source: &str) -> Result<Matcher, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!(
                "the grammar has over {} KiB",
                MAX_SOURCE_BYTES >> 10
            ));
        }
        let compile = || {
            let mut matcher = Matcher::new(
                self.factory
                    .create_parser(TopLevelGrammar::from_lark(source.to_owned())),
            );
            // The first mask is the slowest, and shows a grammar that nothing can match.
            matcher
                .compute_mask_or_eos()
                .map(|_| matcher)
                .map_err(|error| cause(&error.to_string()))
        };
        let builder =
            thread::Builder::new().stack_size((2 << 20) + source.len() * STACK_PER_SOURCE_BYTE);
        thread::scope(|scope| {
            let compiler = builder
                .spawn_scoped(scope, compile)
                .map_err(|error| format!("no thread could compile it: {error}"))?;
            compiler
                .join()
                .unwrap_or_else(|_| Err("the compiler failed".into()))
        })
    }

    /// One tool's odd schema must not fail a harness's every request, so such a tool is held to less.
    fn compile_loosened(
        &self,
        syntax: CallSyntax,
        conversation: &Conversation,
        mut tools: Vec<Tool>,
    ) -> Result<Compiled, GrammarError> {
        if conversation.answer_schema.is_some() {
            let alone = Conversation {
                answer_schema: conversation.answer_schema.clone(),
                ..Conversation::default()
            };
            self.compile(&lark::reply(syntax, &alone, &[]))
                .map_err(GrammarError::Answer)?;
        }
        let mut loosened = Vec::new();
        let compiles = |tool: &Tool| {
            self.compile(&lark::reply(
                syntax,
                &Conversation::default(),
                std::slice::from_ref(tool),
            ))
            .is_ok()
        };
        for tool in tools.iter_mut().filter(|tool| !compiles(tool)) {
            schema::drop_patterns(&mut tool.parameters);
            if !compiles(tool) {
                tool.parameters = json!({});
            }
            loosened.push(tool.name.clone());
        }
        let matcher = self
            .compile(&lark::reply(syntax, conversation, &tools))
            .map_err(GrammarError::Tools)?;
        Ok(Compiled { matcher, loosened })
    }

    /// The id that stands for the end of the reply in masks from llguidance.
    fn end(&self) -> u32 {
        self.bytes.len() as u32 - 1
    }
}
