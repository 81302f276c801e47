//! Turns a query into requests for the engine: one for each choice, or one that scores labels.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use reflexd_chat::{
    AdapterVersion, ApiError, ChatProcessor, Conversation, ErrorKind, Events, FieldNames,
    GrammarCompiler, GrammarError, Guide, Infill, LocalModel, Parser, Prompt, PromptError, Query,
    Role, Scoring, ToolChoice, UNSUPPORTED, Weights, cache_scope,
};
use reflexd_checkpoint::{GenerationDefaults, PointerHead};
use reflexd_step::{Adapter, Priority, Request, SamplingParams, Scope, Scored, Token};

use crate::cache_observer::CacheObserver;
use crate::choice::{self, Choice};
use crate::counters::Counters;
use crate::divergence::TokenizedPrompt;
use crate::recent_prompts::RecentPrompts;
use crate::runner::Runner;
use crate::updates::Purpose;
use crate::warnings::Warnings;
use crate::{marks, scoring, updates};

/// This is added to the seed for each further choice. It is large so that the choices of seeds 1
/// and 2 do not overlap.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy)]
pub struct Limits {
    pub vocabulary: usize,
    pub context: usize,
    pub max_output_tokens: usize,
}

/// A model, as the routes and the cascade use it.
#[derive(Clone)]
pub struct Generator {
    name: String,
    /// This differs from `name` if it has an adapter.
    base_name: String,
    fingerprint: OnceLock<String>,
    adapter: Option<Adapter>,
    limits: Limits,
    pub default_sampling: SamplingParams,
    end_tokens: Vec<Token>,
    /// The tokens that end a message in a prompt, which include those that end a reply.
    message_ends: Vec<Token>,
    suppressed: Vec<Token>,
    processor: Arc<ChatProcessor>,
    pointer_head: Option<Arc<PointerHead>>,
    grammars: Arc<GrammarCompiler>,
    warnings: Arc<Warnings>,
    recent_prompts: Arc<RecentPrompts>,
    runner: Arc<dyn Runner>,
}

impl Generator {
    pub fn new(
        name: &str,
        runner: Box<dyn Runner>,
        processor: ChatProcessor,
        pointer_head: Option<Arc<PointerHead>>,
        mut defaults: GenerationDefaults,
        limits: Limits,
    ) -> Self {
        let mut end_tokens = processor.end_tokens(defaults.end_tokens);
        end_tokens.retain(|token| token.index() < limits.vocabulary);
        let mut message_ends = end_tokens.clone();
        message_ends.extend(processor.message_end_token());
        defaults
            .suppressed
            .retain(|token| token.index() < limits.vocabulary);

        let processor = Arc::new(processor);
        Self {
            name: name.to_owned(),
            base_name: name.to_owned(),
            fingerprint: OnceLock::new(),
            adapter: None,
            grammars: Arc::new(GrammarCompiler::new(
                Arc::clone(&processor),
                limits.vocabulary,
                end_tokens.clone(),
            )),
            warnings: Arc::default(),
            recent_prompts: Arc::default(),
            end_tokens,
            message_ends,
            suppressed: defaults.suppressed,
            limits,
            default_sampling: defaults.sampling,
            processor,
            pointer_head,
            runner: runner.into(),
        }
    }

    /// The model with an adapter, on the same engine. A trial token puts the adapter on the device,
    /// so one that does not fit there is refused now, and not in a client's request.
    pub async fn with_adapter(&self, name: &str, adapter: Adapter) -> Result<Self, ApiError> {
        self.check_writes_text()?;
        let adapted = Self {
            name: name.to_owned(),
            adapter: Some(adapter),
            // The base's prompts are no hits for it, so they cannot explain its misses.
            recent_prompts: Arc::default(),
            ..self.clone()
        };
        let any_token = vec![Token(0)];
        adapted
            .score(any_token.clone(), any_token, None, "", "model")?
            .await?;
        Ok(adapted)
    }

    pub fn has_adapter(&self) -> bool {
        self.adapter.is_some()
    }

    /// Hashing a model's files takes time, so only a server that stores runs calls this.
    pub fn set_fingerprint(&self, fingerprint: String) {
        self.fingerprint.get_or_init(|| fingerprint);
    }

    /// Names what writes a reply, for its record.
    fn weights(&self) -> Weights {
        Weights {
            model: self.base_name.clone(),
            fingerprint: self.fingerprint.get().cloned(),
            adapter: self.adapter.as_ref().map(|adapter| AdapterVersion {
                name: self.name.clone(),
                digest: blake3::Hash::from(adapter.digest).to_string(),
            }),
        }
    }

    /// There are none while the model is not loaded.
    pub fn counters(&self) -> Option<Counters> {
        self.runner.counters()
    }

    /// Accepts up to twice the context, because counting is how a client learns that a prompt is
    /// too long.
    pub fn tokenize(&self, prompt: &Prompt, field: &str) -> Result<Vec<Token>, ApiError> {
        let limit = self.limits.context.saturating_mul(2);
        self.processor
            .encode(prompt, limit)
            .map_err(|error| self.explain(error, field))
    }

    /// Whether a chat leaves room in the context for a reply.
    pub fn has_room_for(&self, conversation: &Conversation, scope: &str) -> bool {
        let context = self.limits.context;
        let encoded = self
            .processor
            .encode_chat_cached(cache_scope(scope), conversation, context);
        encoded.is_ok_and(|tokens| tokens.len() < context)
    }

    /// Tokenizes a text without the tokens that the tokenizer would add around it.
    pub fn tokenize_without_special_tokens(
        &self,
        text: &str,
        field: &str,
    ) -> Result<Vec<Token>, ApiError> {
        let limit = self.limits.context.saturating_mul(2);
        self.processor
            .encode_without_special_tokens(text, limit)
            .map_err(|error| self.explain(error, field))
    }

    pub fn detokenize(&self, tokens: &[Token]) -> Result<String, ApiError> {
        self.check_vocabulary(tokens.iter(), "tokens")?;
        Ok(self.processor.tokenizer().decode(tokens))
    }

    /// Returns what parses the reply to a prompt, and what constrains it to a grammar.
    fn parser_and_guide(
        &self,
        prompt: &Prompt,
        request: &Request,
        fields: FieldNames,
    ) -> Result<(Parser, Option<Guide>), ApiError> {
        let Prompt::Chat(conversation) = prompt else {
            return Ok((Parser::plain(), None));
        };
        let parser = self.processor.parser(conversation, &request.prompt);
        let guided = self
            .grammars
            .guide(request.scope, conversation, &parser)
            .map_err(|error| match error {
                GrammarError::Answer(_) => ApiError::invalid(fields.format, error.to_string()),
                GrammarError::Tools(_) => ApiError::invalid("tools", error.to_string()),
            })?;
        let Some((guide, loosened_tools)) = guided else {
            return Ok((parser, None));
        };

        for name in loosened_tools {
            self.warnings.log_once(&format!(
                "the tool {name:?} has a schema or grammar that cannot be compiled, \
                 so it is held to less"
            ));
        }
        Ok((parser, Some(guide)))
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
        let encoded = match prompt {
            Prompt::Chat(conversation) => {
                self.processor
                    .encode_chat_cached(scope, conversation, context)
            }
            _ => self.processor.encode(prompt, context),
        };
        let tokens = encoded.map_err(|error| self.explain(error, field))?;
        let max_tokens = query
            .max_tokens
            .unwrap_or(usize::MAX)
            .min(self.limits.max_output_tokens);
        self.check_prompt(&tokens, max_tokens, field)?;

        let mut sampling = query.sampling.clone();
        sampling.seed = query.seed.unwrap_or_else(|| fastrand::u64(..));
        if query.is_recorded {
            sampling.logprobs.get_or_insert(0);
        }
        for token in self.banned_tokens(query, prompt) {
            sampling.logit_bias.push((token, f32::NEG_INFINITY));
        }

        // Stop strings are looked for in the reply's text, which control tokens never reach.
        let tokenizer = self.processor.tokenizer();
        let stop_tokens = query
            .stop
            .iter()
            .filter_map(|stop| tokenizer.control_token(stop));
        let mut end_tokens = self.end_tokens.clone();
        end_tokens.extend(stop_tokens);
        if let Prompt::Infill(_) = prompt {
            end_tokens.extend(Infill::end_tokens(tokenizer));
        }
        let is_control = |token| tokenizer.is_control(token);
        let starts = marks::message_starts(&tokens, &self.message_ends, is_control);
        // The template's own messages are short, and the system text follows them.
        let starts = starts.get(self.processor.template_messages()..);
        Ok(Request {
            scope,
            adapter: self.adapter.clone(),
            marks: marks::at(starts.unwrap_or_default(), ends_with_user_message(prompt)),
            max_tokens: max_tokens.min(context - tokens.len()),
            prompt: tokens,
            end_tokens,
            scored: if query.echo && query.sampling.logprobs.is_some() {
                Scored::All
            } else {
                Scored::None
            },
            sampling,
            priority: Priority::Bulk,
        })
    }

    fn banned_tokens(&self, query: &Query, prompt: &Prompt) -> Vec<Token> {
        let mut banned = self.suppressed.clone();
        if query.ignore_eos {
            banned.extend(&self.end_tokens);
        }
        if let Prompt::Chat(conversation) = prompt
            && conversation.calls.mode == ToolChoice::None
            && !conversation.tools.is_empty()
            && let Some(opening) = self.processor.call_token()
            && opening.index() < self.limits.vocabulary
        {
            banned.push(opening);
        }
        banned
    }

    /// Submits a request for each choice of one prompt, and adds their events to `choices`. The
    /// engine makes the later ones wait for the first, and share its pages.
    fn submit_choices(
        &self,
        query: &Query,
        prompt: &Prompt,
        request: &Request,
        fields: FieldNames,
        choices: &mut Vec<Events>,
    ) -> Result<(), ApiError> {
        let (parser, guide) = self.parser_and_guide(prompt, request, fields)?;
        let reports_tokens = query.returns_token_ids || query.is_recorded;
        let reported_prompt = reports_tokens.then(|| Arc::from(&request.prompt[..]));
        for fork in 0..query.choices {
            let mut forked = request.clone();
            let seed_offset = SEED_STRIDE.wrapping_mul(fork as u64);
            forked.sampling.seed = request.sampling.seed.wrapping_add(seed_offset);
            let processor = Arc::clone(&self.processor);
            let mut choice = Choice::new(
                choices.len(),
                processor,
                query,
                prompt,
                &forked,
                parser.clone(),
            );
            if let Some(prompt) = &reported_prompt {
                choice.report_tokens(Arc::clone(prompt), self.weights());
            }
            let guide = guide.as_ref().map(Guide::fork);
            let updates = updates::submit(&*self.runner, forked, Purpose::Reply, guide);

            // The observer is made after the request is submitted, so the engine need not wait.
            if fork == 0 {
                choice.observe_cache(self.cache_observer(prompt, request));
            }
            choices.push(choice.run(updates));
        }
        Ok(())
    }

    fn cache_observer(&self, prompt: &Prompt, request: &Request) -> CacheObserver {
        let prompt = TokenizedPrompt {
            prompt,
            tokens: &request.prompt,
            processor: &self.processor,
            end_tokens: &self.message_ends,
        };
        CacheObserver::new(&self.recent_prompts, request, &prompt)
    }

    fn check_writes_text(&self) -> Result<(), ApiError> {
        if self.processor.judge().is_none() {
            return Ok(());
        }
        let message = format!(
            "{} is a trained judge, and writes no text. Ask it at /v1/systemone or /v1/decisions, \
             or serve another model with this one as the --judge-model.",
            self.name
        );
        Err(ApiError {
            code: Some(UNSUPPORTED),
            ..ApiError::invalid("model", message)
        })
    }

    fn check_prompt(
        &self,
        tokens: &[Token],
        max_tokens: usize,
        field: &str,
    ) -> Result<(), ApiError> {
        if tokens.is_empty() {
            let message = format!("`{field}` must come to at least one token.");
            return Err(ApiError::invalid(field, message));
        }
        let context = self.limits.context;
        if tokens.len() + max_tokens.min(1) > context {
            return Err(ApiError::context_overflow(
                field,
                context,
                tokens.len(),
                true,
            ));
        }
        self.check_vocabulary(tokens.iter(), field)
    }

    fn check_vocabulary<'a>(
        &self,
        mut tokens: impl Iterator<Item = &'a Token>,
        field: &str,
    ) -> Result<(), ApiError> {
        let size = self.limits.vocabulary;
        if let Some(Token(id)) = tokens.find(|token| token.index() >= size) {
            let last = size - 1;
            let message =
                format!("`{field}` holds the token id {id}, but this model's ids end at {last}.");
            return Err(ApiError::invalid(field, message));
        }
        Ok(())
    }
}

impl LocalModel for Generator {
    fn name(&self) -> &str {
        &self.name
    }

    fn processor(&self) -> &ChatProcessor {
        &self.processor
    }

    fn context(&self) -> usize {
        self.limits.context
    }

    fn respond(&self, query: &Query, scope: &str, fields: FieldNames) -> Result<Events, ApiError> {
        self.check_writes_text()?;
        let scope = cache_scope(scope);
        let biased_tokens = query.sampling.logit_bias.iter().map(|(token, _)| token);
        self.check_vocabulary(biased_tokens, "logit_bias")?;
        let mut requests = Vec::new();
        for prompt in &query.prompts {
            requests.push(self.request(query, prompt, scope, fields.prompt)?);
        }
        for warning in &query.warnings {
            self.warnings.log_once(warning);
        }

        let mut choices = Vec::new();
        for (prompt, request) in query.prompts.iter().zip(requests) {
            self.submit_choices(query, prompt, &request, fields, &mut choices)?;
        }
        Ok(choice::merge(choices))
    }

    fn score(
        &self,
        prompt: Vec<Token>,
        labels: Vec<Token>,
        fork: Option<usize>,
        scope: &str,
        field: &str,
    ) -> Result<Scoring, ApiError> {
        self.check_prompt(&prompt, 1, field)?;
        self.check_vocabulary(labels.iter(), field)?;
        let request = Request {
            adapter: self.adapter.clone(),
            ..scoring::request(cache_scope(scope), prompt, labels, fork)
        };
        let updates = updates::submit(&*self.runner, request, Purpose::Scoring, None);
        Ok(Box::pin(scoring::label_scores(updates)))
    }

    fn point(
        &self,
        prompt: Vec<Token>,
        option_ends: BTreeSet<usize>,
        fork: Option<usize>,
        scope: &str,
        field: &str,
    ) -> Result<Scoring, ApiError> {
        let Some(head) = self.pointer_head.clone() else {
            let message = "This model has no pointer head.";
            return Err(ApiError::new(ErrorKind::Internal, message));
        };
        self.check_prompt(&prompt, 1, field)?;
        // Hidden states are reported along with labels, so any one label is asked for.
        let labels = vec![Token(0)];
        let request = Request {
            scored: Scored::At(option_ends),
            ..scoring::request(cache_scope(scope), prompt, labels, fork)
        };
        let updates = updates::submit(&*self.runner, request, Purpose::Scoring, None);
        Ok(Box::pin(scoring::pointer_scores(updates, head)))
    }
}

fn ends_with_user_message(prompt: &Prompt) -> bool {
    let Prompt::Chat(conversation) = prompt else {
        return false;
    };
    conversation
        .messages
        .last()
        .is_some_and(|last| last.role == Role::User)
}
