//! Answers a query with the served model: prompts go to the engine as tokens, and its updates come back as events.

mod choice;
mod echo;

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use reflexd_chat::{Event, Prompt, PromptError, Prompter, Query, Usage};
use reflexd_engine::Engine;
use reflexd_model::GenerationDefaults;
use reflexd_step::{Request, Sampling, Token};
use reflexd_wire::ApiError;

use self::choice::Choice;

/// Ends after the usage or an error. Dropping it cancels the work.
pub(crate) type Events = BoxStream<'static, Result<Event, ApiError>>;

/// Added to the seed for each further choice. It is large so that the choices of seeds 1 and 2 do not overlap.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

pub(crate) struct Limits {
    pub(crate) vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) max_output_tokens: usize,
}

pub(crate) struct LocalModel {
    pub(crate) name: String,
    pub(crate) limits: Limits,
    pub(crate) default_sampling: Sampling,
    end_tokens: Vec<Token>,
    prompter: Arc<Prompter>,
    engine: Engine,
}

impl LocalModel {
    pub(crate) fn new(
        name: &str,
        engine: Engine,
        prompter: Prompter,
        defaults: GenerationDefaults,
        limits: Limits,
    ) -> Self {
        let end_tokens = defaults.end_tokens.into_iter().chain(prompter.end_token());
        Self {
            name: name.to_owned(),
            end_tokens: end_tokens.filter(|token| token.index() < limits.vocabulary).collect(),
            limits,
            default_sampling: defaults.sampling,
            prompter: Arc::new(prompter),
            engine,
        }
    }

    /// Starts the work, unless anything is wrong with the query. Errors about prompts name `prompt_field`.
    ///
    /// This tokenizes, so it belongs on a thread that may block.
    pub(crate) fn respond(&self, query: &Query, prompt_field: &str) -> Result<Events, ApiError> {
        self.check_vocabulary(query.sampling.logit_bias.iter().map(|(token, _)| token), "logit_bias")?;
        let requests = query.prompts.iter().map(|prompt| self.request(query, prompt, prompt_field));
        let requests: Vec<Request> = requests.collect::<Result<_, _>>()?;

        // Each choice is a request of its own. The engine makes the later ones wait for the first, and share its pages.
        let mut choices = Vec::new();
        for (prompt, request) in query.prompts.iter().zip(requests) {
            for fork in 0..query.choices {
                let mut request = request.clone();
                request.sampling.seed = request.sampling.seed.wrapping_add(SEED_STRIDE.wrapping_mul(fork as u64));
                let choice = Choice::new(choices.len(), Arc::clone(&self.prompter), query, prompt, &request);
                choices.push(choice.run(&self.engine, request));
            }
        }
        Ok(merge(choices))
    }

    fn request(&self, query: &Query, prompt: &Prompt, field: &str) -> Result<Request, ApiError> {
        let context = self.limits.context;
        let tokens = self.prompter.encode(prompt, context).map_err(|error| match error {
            PromptError::TooLong { at_least } => {
                ApiError::context_overflow(field, context, &format!("at least {at_least}"))
            }
            other => ApiError::invalid(field, other.to_string()),
        })?;
        if tokens.is_empty() {
            return Err(ApiError::invalid(field, format!("`{field}` must come to at least one token.")));
        }
        let wanted = query.max_tokens.unwrap_or(usize::MAX).min(self.limits.max_output_tokens);
        if tokens.len() + wanted.min(1) > context {
            return Err(ApiError::context_overflow(field, context, &tokens.len().to_string()));
        }
        self.check_vocabulary(tokens.iter(), field)?;

        let mut sampling = Sampling { seed: query.seed.unwrap_or_else(|| fastrand::u64(..)), ..query.sampling.clone() };
        if query.ignore_end {
            sampling.logit_bias.extend(self.end_tokens.iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        // Control tokens never reach the reply's text, where stop strings are looked for.
        let stop_tokens = query.stop.iter().filter_map(|stop| self.prompter.tokenizer().control_token(stop));
        Ok(Request {
            max_tokens: wanted.min(context - tokens.len()),
            prompt: tokens,
            end_tokens: self.end_tokens.iter().copied().chain(stop_tokens).collect(),
            score_prompt: query.echo && sampling.logprobs.is_some(),
            sampling,
        })
    }

    fn check_vocabulary<'a>(&self, mut tokens: impl Iterator<Item = &'a Token>, field: &str) -> Result<(), ApiError> {
        let size = self.limits.vocabulary;
        tokens.find(|token| token.index() >= size).map_or(Ok(()), |Token(id)| {
            Err(ApiError::invalid(
                field,
                format!("`{field}` holds the token id {id}, but this model's ids end at {}.", size - 1),
            ))
        })
    }
}

/// Interleaves the events of several choices, and adds their usages up into one.
fn merge(choices: Vec<Events>) -> Events {
    let state = Some((stream::select_all(choices), Usage::default()));
    let events = stream::unfold(state, async |state| {
        let (mut choices, mut total) = state?;
        loop {
            match choices.next().await {
                Some(Ok(Event::Usage(usage))) => {
                    total.prompt_tokens += usage.prompt_tokens;
                    total.cached_tokens += usage.cached_tokens;
                    total.generated_tokens += usage.generated_tokens;
                }
                Some(Ok(event)) => return Some((Ok(event), Some((choices, total)))),
                Some(Err(error)) => return Some((Err(error), None)),
                None => return Some((Ok(Event::Usage(total)), None)),
            }
        }
    });
    events.boxed()
}
