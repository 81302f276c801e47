//! Says which tokens may come next. Reasoning and prose are free and cost no masks, and a grammar
//! takes over after them.

use std::collections::VecDeque;
use std::sync::Arc;

use llguidance::Matcher;
use reflexd_step::{AllowedTokens, StepError, Token};

use super::tool_input::ToolInput;
use super::vocabulary::Vocabulary;
use crate::conversation::Conversation;
use crate::detokenizer::IncrementalDetokenizer;
use crate::parser::{Parser, Phase};

const FAILURE: &str = "its grammar could not be followed";

#[derive(Clone)]
pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    /// The text and the parser follow the reply until the grammar takes over.
    text: IncrementalDetokenizer,
    parser: Parser,
    matcher: Matcher,
    inputs: Vec<ToolInput>,
    /// Whether the grammar starts with the answer, and not only once a call has opened.
    is_forced: bool,
    /// The token with which a forced reply may still open its reasoning. It is `None` once the
    /// reply has begun.
    reasoning_token: Option<Token>,
    is_in_grammar: bool,
    has_answer_schema: bool,
    /// What `allowed_after` returned last.
    next: AllowedTokens,
    /// Drafted tokens and what may follow each, so that `allowed_after` need not compute it again.
    drafted: VecDeque<(Token, AllowedTokens)>,
    /// A copy with a lexer of its own, on which drafts are tried. A lexer that meets a limit fails
    /// for good, and a wrong draft must not do that to the reply's.
    lookahead: Option<Box<Guide>>,
}

impl Guide {
    /// Whether a request failed because of its own grammar, which no retry can cure.
    pub fn has_caused(error: &StepError) -> bool {
        error.0.starts_with(FAILURE)
    }

    pub(super) fn new(
        vocabulary: Arc<Vocabulary>,
        parser: Parser,
        matcher: Matcher,
        inputs: Vec<ToolInput>,
        conversation: &Conversation,
        reasoning_token: Option<Token>,
    ) -> Self {
        let is_forced = conversation.is_forced();
        let may_open_reasoning = is_forced && matches!(parser.phase(), Phase::Start);
        let reasoning_token = match reasoning_token {
            Some(token) if may_open_reasoning && token.0 < vocabulary.end_id() => Some(token),
            _ => None,
        };
        let is_in_grammar = is_forced && !parser.is_reasoning();
        Self {
            vocabulary,
            text: IncrementalDetokenizer::default(),
            parser,
            matcher,
            inputs,
            is_forced,
            reasoning_token,
            is_in_grammar,
            has_answer_schema: conversation.answer_schema.is_some(),
            next: AllowedTokens::Any,
            drafted: VecDeque::new(),
            lookahead: None,
        }
    }

    /// Makes a guide for one reply from a guide that has not been used.
    pub fn fork(&self) -> Self {
        Self {
            lookahead: Some(Box::new(self.deep_clone())),
            ..self.deep_clone()
        }
    }

    /// A shallow clone would share its lexer's states, which would then grow with every reply until
    /// they met their limit.
    fn deep_clone(&self) -> Self {
        Self {
            matcher: self.matcher.deep_clone(),
            ..self.clone()
        }
    }

    pub fn has_called(&self) -> bool {
        self.is_in_grammar && !self.has_answer_schema
    }

    /// Up to `max_tokens` tokens that spell the text about which the grammar leaves no choice.
    pub fn forced_tokens(&self, max_tokens: usize) -> Vec<Token> {
        let mut tokens = Vec::new();
        let Some(lookahead) = &self.lookahead else {
            return tokens;
        };
        // Most steps force nothing, so the copy is made only when it is needed.
        let mut copy = None;
        let mut forced = self.vocabulary.forced_token(&self.next);
        while tokens.len() < max_tokens
            && let Some(token) = forced
        {
            tokens.push(token);
            let ahead = copy.get_or_insert_with(|| lookahead.clone());
            let Ok(next) = ahead.allowed_after(Some(token)) else {
                break;
            };
            forced = self.vocabulary.forced_token(&next);
        }
        tokens
    }

    /// What `allowed_after` would return for each token of a draft in turn, up to the first token
    /// that it would not allow.
    pub fn allowed_after_each(&mut self, draft: &[Token]) -> Vec<AllowedTokens> {
        self.drafted.clear();
        let Some(mut ahead) = self.lookahead.clone() else {
            return Vec::new();
        };
        for &token in draft {
            if !ahead.next.allows(token) {
                break;
            }
            let Ok(next) = ahead.allowed_after(Some(token)) else {
                break;
            };
            self.drafted.push_back((token, next));
        }
        self.drafted.iter().map(|(_, next)| next.clone()).collect()
    }

    /// Takes the token that was drawn last, if any, and says what may follow it.
    pub fn allowed_after(&mut self, last: Option<Token>) -> Result<AllowedTokens, StepError> {
        if let Some(token) = last {
            self.accept(token)?;
        }
        self.next = match self.drafted.pop_front() {
            Some((token, next)) if Some(token) == last => next,
            _ => {
                self.drafted.clear();
                self.allowed()?
            }
        };

        if let Some(lookahead) = &mut self.lookahead {
            lookahead.next.clone_from(&self.next);
            if let Some(token) = last
                && lookahead.accept(token).is_err()
            {
                self.lookahead = None;
            }
        }
        Ok(self.next.clone())
    }

    fn allowed(&mut self) -> Result<AllowedTokens, StepError> {
        if self.is_in_grammar {
            self.allowed_by_grammar()
        } else {
            Ok(self.allowed_before_grammar())
        }
    }

    fn allowed_by_grammar(&mut self) -> Result<AllowedTokens, StepError> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
        for input in &mut self.inputs {
            input.narrow(&self.vocabulary, &mut mask).map_err(failure)?;
        }
        if mask.is_zero() {
            return Err(failure("no token fits"));
        }
        if let Some(token) = self.reasoning_token {
            mask.allow_token(token.0);
        }
        Ok(self.vocabulary.mask_to_next(mask))
    }

    fn allowed_before_grammar(&self) -> AllowedTokens {
        let rest_of_tag = self.parser.rest_of_tag();
        if rest_of_tag.is_none() && !self.is_forced {
            return AllowedTokens::Any;
        }
        let mut mask = self.vocabulary.full_mask();
        if let Some(rest) = rest_of_tag {
            self.vocabulary.ban_overshoot(rest.as_bytes(), &mut mask);
        }
        if self.is_forced {
            // The reply must not end before the part that is forced has come.
            mask.disallow_token(self.vocabulary.end_id());
        }
        self.vocabulary.mask_to_next(mask)
    }

    fn accept(&mut self, token: Token) -> Result<(), StepError> {
        let bytes = &self.vocabulary.bytes[token.index()];
        // Only the first token of a reply can open its reasoning.
        let reasoning_token = self.reasoning_token.take();
        if reasoning_token == Some(token) {
            self.is_in_grammar = false;
        }

        if self.is_in_grammar {
            for input in &mut self.inputs {
                input.accept(&self.vocabulary, bytes).map_err(failure)?;
            }
            return self.matcher.consume_token(token.0).map_err(failure);
        }

        let text = self.text.push(bytes);
        self.parser.push(&text);
        self.is_in_grammar = match self.parser.phase() {
            Phase::Start | Phase::Reasoning => false,
            Phase::Answer => self.is_forced,
            Phase::CallHeader | Phase::Arguments(_) | Phase::BetweenCalls => true,
        };
        Ok(())
    }
}

fn failure(error: impl ToString) -> StepError {
    let message = error.to_string();
    let first_line = message.lines().next().unwrap_or_default();
    StepError(format!("{FAILURE}: {first_line}"))
}
