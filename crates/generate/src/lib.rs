//! Answers a query with the served model: prompts go to the engine as tokens, and its updates come back as events.
//!
//! Internal to reflexd. Its interface may change in any release.

mod choice;
mod counters;
mod echo;
mod marks;
mod relatives;
mod updates;
mod warnings;
mod witness;

use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use reflexd_chat::{
    ApiError, CallMode, Event, Events, FieldNames, GrammarError, Grammars, Guide, LabelScores,
    LocalModel, Parser, Prompt, PromptError, Prompter, Query, Role, Scoring, Usage, cache_scope,
};
use reflexd_checkpoint::GenerationDefaults;
use reflexd_engine::{Engine, Update};
use reflexd_step::{Pick, Priority, Request, Sampling, Scope, Token};

use self::choice::Choice;
pub use self::counters::{Counters, Fill};
use self::relatives::Relatives;
use self::warnings::Warnings;
use self::witness::{Subject, Witness};

/// Added to the seed for each further choice. It is large so that the choices of seeds 1 and 2 do not overlap.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

pub struct Limits {
    pub vocabulary: usize,
    pub context: usize,
    pub max_output_tokens: usize,
}

pub struct Generator {
    name: String,
    limits: Limits,
    pub default_sampling: Sampling,
    pub counters: Counters,
    end_tokens: Vec<Token>,
    suppressed: Vec<Token>,
    prompter: Arc<Prompter>,
    grammars: Grammars,
    warnings: Warnings,
    relatives: Arc<Relatives>,
    engine: Engine,
}

impl Generator {
    pub fn new(
        name: &str,
        engine: Engine,
        prompter: Prompter,
        defaults: GenerationDefaults,
        limits: Limits,
        counters: Counters,
    ) -> Self {
        let end_tokens = defaults.end_tokens.into_iter().chain(prompter.end_token());
        let end_tokens: Vec<Token> = end_tokens
            .filter(|token| token.index() < limits.vocabulary)
            .collect();
        let prompter = Arc::new(prompter);
        Self {
            name: name.to_owned(),
            grammars: Grammars::new(Arc::clone(&prompter), limits.vocabulary, end_tokens.clone()),
            warnings: Warnings::default(),
            relatives: Arc::default(),
            end_tokens,
            suppressed: defaults
                .suppressed
                .into_iter()
                .filter(|token| token.index() < limits.vocabulary)
                .collect(),
            limits,
            default_sampling: defaults.sampling,
            counters,
            prompter,
            engine,
        }
    }

    /// Counting is how a client learns that a prompt is too long, so this takes more than the context.
    pub fn tokenize(&self, prompt: &Prompt, field: &str) -> Result<Vec<Token>, ApiError> {
        let limit = self.limits.context.saturating_mul(2);
        self.prompter
            .encode(prompt, limit)
            .map_err(|error| self.explain(error, field))
    }

    /// Like `tokenize`, without the tokens that the tokenizer adds around a text.
    pub fn tokenize_bare(&self, text: &str, field: &str) -> Result<Vec<Token>, ApiError> {
        let limit = self.limits.context.saturating_mul(2);
        self.prompter
            .encode_bare(text, limit)
            .map_err(|error| self.explain(error, field))
    }

    pub fn detokenize(&self, tokens: &[Token]) -> Result<String, ApiError> {
        self.check_vocabulary(tokens.iter(), "tokens")
            .map(|()| self.prompter.tokenizer().decode(tokens))
    }

    /// What parses the reply to a prompt, and what constrains it.
    fn readers(
        &self,
        prompt: &Prompt,
        request: &Request,
        fields: FieldNames,
    ) -> Result<(Parser, Option<Guide>), ApiError> {
        let Prompt::Chat(conversation) = prompt else {
            return Ok((Parser::plain(), None));
        };
        let parser = self.prompter.parser(conversation, &request.prompt);
        let guided = self
            .grammars
            .guide(request.scope, conversation, &parser)
            .map_err(|error| match error {
                GrammarError::Answer(_) => ApiError::invalid(fields.format, error.to_string()),
                GrammarError::Tools(_) => ApiError::invalid("tools", error.to_string()),
            })?;
        let (guide, loosened) = guided.unzip();
        for name in loosened.into_iter().flatten() {
            self.warnings.log_once(&format!(
                "the tool {name:?} has a schema or grammar that cannot be compiled, so it is held to less"
            ));
        }
        Ok((parser, guide))
    }

    fn explain(&self, error: PromptError, field: &str) -> ApiError {
        ApiError::from_prompt(error, field, self.limits.context)
    }

    fn request(
        &self,
        query: &Query,
        prompt: &Prompt,
        scope: Scope,
        field: &str,
    ) -> Result<Request, ApiError> {
        let context = self.limits.context;
        let tokens = match prompt {
            Prompt::Chat(conversation) => self.prompter.encode_turn(scope, conversation, context),
            _ => self.prompter.encode(prompt, context),
        };
        let tokens = tokens.map_err(|error| self.explain(error, field))?;
        let wanted = query
            .max_tokens
            .unwrap_or(usize::MAX)
            .min(self.limits.max_output_tokens);
        self.check_prompt(&tokens, wanted, field)?;

        let mut sampling = Sampling {
            seed: query.seed.unwrap_or_else(|| fastrand::u64(..)),
            ..query.sampling.clone()
        };
        sampling.logit_bias.extend(
            self.suppressed
                .iter()
                .map(|&token| (token, f32::NEG_INFINITY)),
        );
        if query.ignore_end {
            sampling.logit_bias.extend(
                self.end_tokens
                    .iter()
                    .map(|&token| (token, f32::NEG_INFINITY)),
            );
        }
        if matches!(prompt, Prompt::Chat(chat) if chat.calls.mode == CallMode::None && !chat.tools.is_empty())
        {
            let opening = self
                .prompter
                .call_token()
                .filter(|token| token.index() < self.limits.vocabulary);
            sampling
                .logit_bias
                .extend(opening.map(|token| (token, f32::NEG_INFINITY)));
        }
        // Control tokens never reach the reply's text, where stop strings are looked for.
        let stop_tokens = query
            .stop
            .iter()
            .filter_map(|stop| self.prompter.tokenizer().control_token(stop));
        let is_new_question = matches!(prompt, Prompt::Chat(chat) if chat.messages.last().is_some_and(|last| last.role == Role::User));
        let is_control = |token| self.prompter.tokenizer().is_control(token);
        Ok(Request {
            scope,
            marks: marks::between_messages(&tokens, &self.end_tokens, is_control, is_new_question),
            max_tokens: wanted.min(context - tokens.len()),
            prompt: tokens,
            end_tokens: self.end_tokens.iter().copied().chain(stop_tokens).collect(),
            score_prompt: query.echo && sampling.logprobs.is_some(),
            sampling,
            priority: Priority::Bulk,
        })
    }

    fn subject<'a>(&'a self, prompt: &'a Prompt, request: &Request) -> Subject<'a> {
        let (tokens, is_scored) = (request.prompt.clone(), request.score_prompt);
        Subject {
            prompt,
            tokens,
            is_scored,
            prompter: &self.prompter,
            end_tokens: &self.end_tokens,
        }
    }

    fn check_prompt(
        &self,
        tokens: &[Token],
        max_tokens: usize,
        field: &str,
    ) -> Result<(), ApiError> {
        if tokens.is_empty() {
            Err(ApiError::invalid(
                field,
                format!("`{field}` must come to at least one token."),
            ))
        } else if tokens.len() + max_tokens.min(1) > self.limits.context {
            Err(ApiError::context_overflow(
                field,
                self.limits.context,
                tokens.len(),
                true,
            ))
        } else {
            self.check_vocabulary(tokens.iter(), field)
        }
    }

    fn check_vocabulary<'a>(
        &self,
        mut tokens: impl Iterator<Item = &'a Token>,
        field: &str,
    ) -> Result<(), ApiError> {
        let size = self.limits.vocabulary;
        tokens
            .find(|token| token.index() >= size)
            .map_or(Ok(()), |Token(id)| {
                Err(ApiError::invalid(
                    field,
                    format!(
                        "`{field}` holds the token id {id}, but this model's ids end at {}.",
                        size - 1
                    ),
                ))
            })
    }
}

impl LocalModel for Generator {
    fn name(&self) -> &str {
        &self.name
    }

    fn prompter(&self) -> &Prompter {
        &self.prompter
    }

    fn context(&self) -> usize {
        self.limits.context
    }

    fn respond(&self, query: &Query, scope: &str, fields: FieldNames) -> Result<Events, ApiError> {
        let scope = cache_scope(scope);
        self.check_vocabulary(
            query.sampling.logit_bias.iter().map(|(token, _)| token),
            "logit_bias",
        )?;
        let requests = query
            .prompts
            .iter()
            .map(|prompt| self.request(query, prompt, scope, fields.prompt));
        let requests: Vec<Request> = requests.collect::<Result<_, _>>()?;
        query
            .warnings
            .iter()
            .for_each(|warning| self.warnings.log_once(warning));

        // Each choice is a request of its own. The engine makes the later ones wait for the first, and share its pages.
        let mut choices = Vec::new();
        for (prompt, request) in query.prompts.iter().zip(requests) {
            let (parser, guide) = self.readers(prompt, &request, fields)?;
            for fork in 0..query.choices {
                let mut request = request.clone();
                request.sampling.seed = request
                    .sampling
                    .seed
                    .wrapping_add(SEED_STRIDE.wrapping_mul(fork as u64));
                let choice = Choice::new(
                    choices.len(),
                    Arc::clone(&self.prompter),
                    query,
                    prompt,
                    &request,
                    parser.clone(),
                );
                let subject = (fork == 0).then(|| self.subject(prompt, &request));
                let updates = updates::submit(
                    &self.engine,
                    request,
                    guide.as_ref().map(Guide::fork),
                    Some(&self.counters),
                );
                // Only now, so that the engine need not wait for it.
                let witness = subject.map(|subject| Witness::new(&self.relatives, scope, subject));
                choices.push(choice.run(updates, witness));
            }
        }
        Ok(merge(choices))
    }

    fn score(
        &self,
        prompt: Vec<Token>,
        labels: Vec<Token>,
        scope: &str,
        field: &str,
    ) -> Result<Scoring, ApiError> {
        self.check_prompt(&prompt, 1, field)?;
        self.check_vocabulary(labels.iter(), field)?;
        let sampling = Sampling {
            temperature: 0.0,
            logprobs: Some(0),
            labels,
            ..Sampling::default()
        };
        let (scope, priority) = (cache_scope(scope), Priority::Decision);
        let request = Request {
            scope,
            prompt,
            max_tokens: 1,
            sampling,
            priority,
            ..Request::default()
        };
        let mut updates = updates::submit(&self.engine, request, None, None);
        Ok(Box::pin(async move {
            match (updates.recv().await, updates.recv().await) {
                (
                    Some(Update::Started(reuse)),
                    Some(Update::Generated(Pick {
                        logprobs: Some(all),
                        ..
                    })),
                ) => Ok(LabelScores {
                    logprobs: all.labels,
                    hidden: all.hidden,
                    cached_tokens: reuse.tokens(),
                }),
                (first, second) => Err(updates::failure(second.or(first))),
            }
        }))
    }
}

/// Interleaves the events of several choices, and adds their usages up into one.
fn merge(choices: Vec<Events>) -> Events {
    let state = Some((stream::select_all(choices), Usage::default()));
    let events = stream::unfold(state, async |state| {
        let (mut choices, mut total) = state?;
        loop {
            match choices.next().await {
                Some(Ok(Event::Usage(usage))) => total += usage,
                Some(Ok(event)) => return Some((Ok(event), Some((choices, total)))),
                Some(Err(error)) => return Some((Err(error), None)),
                None => return Some((Ok(Event::Usage(total)), None)),
            }
        }
    });
    events.boxed()
}
