//! Says which tokens may come next. Reasoning and prose are free, and cost no masks; a grammar takes over after them.

use std::collections::VecDeque;
use std::sync::Arc;

use llguidance::Matcher;
use reflexd_step::{Next, StepError, Token};

use super::Vocabulary;
use super::input::ToolInput;
use crate::parser::Phase;
use crate::{Conversation, Parser, ReplyText};

#[derive(Clone)]
pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    /// These two follow the reply until the grammar takes over.
    characters: ReplyText,
    parser: Parser,
    matcher: Matcher,
    inputs: Vec<ToolInput>,
    /// Whether the grammar starts with the answer, and not only once a call has opened.
    is_forced: bool,
    /// Present while the reply is empty, and may open its reasoning although it is forced.
    reasoning_token: Option<Token>,
    is_in_grammar: bool,
    has_answer_schema: bool,
    /// What `after` said last.
    next: Next,
    /// Drafted tokens and what may follow each, so that `after` need not compute it again.
    foreseen: VecDeque<(Token, Next)>,
    /// A twin that looks ahead. A lexer that meets a limit fails for good, which a wrong guess must not cause here.
    scout: Option<Box<Guide>>,
}

const FAILURE: &str = "its grammar could not be followed";

fn failure(error: impl ToString) -> StepError {
    StepError(format!(
        "{FAILURE}: {}",
        error.to_string().lines().next().unwrap_or_default()
    ))
}

impl Guide {
    /// Whether a request failed for its own grammar, which no retry can cure.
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
        let may_reason = is_forced && matches!(parser.phase, Phase::Start);
        let reasoning_token =
            reasoning_token.filter(|token| may_reason && token.0 < vocabulary.end());
        let is_in_grammar = is_forced && !parser.is_reasoning();
        Self {
            vocabulary,
            characters: ReplyText::default(),
            parser,
            matcher,
            inputs,
            is_forced,
            reasoning_token,
            is_in_grammar,
            has_answer_schema: conversation.answer_schema.is_some(),
            next: Next::Any,
            foreseen: VecDeque::new(),
            scout: None,
        }
    }

    /// A guide for one reply, made from one that has not been used.
    pub fn fork(&self) -> Self {
        // A shallow clone would share its lexer's states, which would then grow with every reply until their limit.
        let fresh = || Self {
            matcher: self.matcher.deep_clone(),
            ..self.clone()
        };
        Self {
            scout: Some(fresh().into()),
            ..fresh()
        }
    }

    pub fn has_called(&self) -> bool {
        self.is_in_grammar && !self.has_answer_schema
    }

    /// At most so many tokens that spell what the grammar leaves no choice about.
    pub fn forced(&self, most: usize) -> Vec<Token> {
        let (Some(scout), mut ahead) = (&self.scout, None) else {
            return Vec::new();
        };
        let following = |&token: &Token| {
            self.vocabulary.forced(
                &ahead
                    .get_or_insert_with(|| scout.clone())
                    .after(Some(token))
                    .ok()?,
            )
        };
        std::iter::successors(self.vocabulary.forced(&self.next), following)
            .take(most)
            .collect()
    }

    /// What `after` would say to each of these tokens in turn, up to the first that it would not allow.
    pub fn foresee(&mut self, draft: &[Token]) -> Vec<Next> {
        self.foreseen.clear();
        let Some(mut ahead) = self.scout.clone() else {
            return Vec::new();
        };
        let take = |&token: &Token| {
            Some((
                token,
                ahead
                    .next
                    .allows(token)
                    .then(|| ahead.after(Some(token)))?
                    .ok()?,
            ))
        };
        self.foreseen.extend(draft.iter().map_while(take));
        self.foreseen.iter().map(|(_, next)| next.clone()).collect()
    }

    /// Takes the token that was drawn last, if any, and says what may follow it.
    pub fn after(&mut self, last: Option<Token>) -> Result<Next, StepError> {
        if let Some(token) = last {
            self.accept(token)?;
        }
        self.next = match self.foreseen.pop_front() {
            Some((drafted, next)) if Some(drafted) == last => next,
            _ => {
                self.foreseen.clear();
                self.allowed()?
            }
        };
        self.scout.take_if(|scout| {
            scout.next.clone_from(&self.next);
            last.is_some_and(|token| scout.accept(token).is_err())
        });
        Ok(self.next.clone())
    }

    fn allowed(&mut self) -> Result<Next, StepError> {
        let vocabulary = &self.vocabulary;
        if self.is_in_grammar {
            let mut mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
            self.inputs
                .iter_mut()
                .try_for_each(|input| input.narrow(vocabulary, &mut mask))
                .map_err(failure)?;
            if mask.is_zero() {
                return Err(failure("no token fits"));
            }
            self.reasoning_token
                .inspect(|token| mask.allow_token(token.0));
            return Ok(vocabulary.next(mask));
        }
        let rest_of_tag = self.parser.rest_of_tag();
        if rest_of_tag.is_none() && !self.is_forced {
            return Ok(Next::Any);
        }
        let mut mask = vocabulary.all();
        rest_of_tag.inspect(|rest| vocabulary.ban_overshoot(rest.as_bytes(), &mut mask));
        // What is forced is still to come.
        mask.set(vocabulary.end() as usize, !self.is_forced);
        Ok(vocabulary.next(mask))
    }

    fn accept(&mut self, token: Token) -> Result<(), StepError> {
        let bytes = &self.vocabulary.bytes[token.index()];
        self.is_in_grammar &= self.reasoning_token.take() != Some(token);
        if self.is_in_grammar {
            self.inputs
                .iter_mut()
                .try_for_each(|input| input.accept(&self.vocabulary, bytes))
                .map_err(failure)?;
            return self.matcher.consume_token(token.0).map_err(failure);
        }
        self.parser.push(&self.characters.push(bytes));
        self.is_in_grammar = match self.parser.phase {
            Phase::Start | Phase::Reasoning => false,
            Phase::Answer => self.is_forced,
            Phase::CallHeader | Phase::Arguments(_) | Phase::BetweenCalls => true,
        };
        Ok(())
    }
}
