//! Reads answers from the logits of their labels, with no generation.

mod labels;
mod prompt;

use std::sync::Arc;

use reflexd_chat::{
    ApiError, Conversation, LocalModel, Message, PromptBatch, PromptError, Role, Scoring,
    UNSUPPORTED, Usage,
};
use reflexd_step::Token;
use reflexd_wire::decisions::{Distribution, Inquiry, Question};

use self::labels::Labels;
use self::prompt::Wording;
use crate::learn::Features;

pub(crate) struct Judge {
    pub(crate) model: Arc<dyn LocalModel>,
    labels: Labels,
}

/// A question whose prompts the engine has been given.
pub(crate) struct Asked {
    options: usize,
    passes: Vec<Pass>,
}

/// One order of the options.
struct Pass {
    scoring: Scoring,
    /// For each option, how many of the scores are its label's.
    spellings: Vec<usize>,
    prompt_tokens: usize,
    /// The part of them that the request's pass before this one has too.
    shared_tokens: usize,
}

pub(crate) struct Reading {
    pub(crate) distribution: Distribution,
    /// `None` where there was nothing to choose from.
    pub(crate) label_mass: Option<f64>,
    hidden: Vec<f32>,
    /// What prompts share counts once.
    pub(crate) usage: Usage,
}

impl Judge {
    pub(crate) fn new(model: Arc<dyn LocalModel>) -> Self {
        Self {
            labels: Labels::of(model.prompter().tokenizer()),
            model,
        }
    }

    /// Submits every question at once, and the engine computes what they share once. Errors name the state's `field`.
    ///
    /// This tokenizes, so it belongs on a thread that may block.
    pub(crate) fn ask_all(&self, inquiry: &Inquiry, field: &str) -> Vec<Result<Asked, ApiError>> {
        let (prompter, context) = (self.model.prompter(), self.model.context());
        let state = prompter
            .within(&inquiry.state, context)
            .map(prompt::enclose);
        let mut batch = PromptBatch::new(prompter, context);
        let mut encode = |wording: &Wording<'_>| {
            let messages = vec![Message::new(
                Role::User,
                wording.about(state.as_ref().map_err(PromptError::clone)?),
            )];
            batch.encode(&Conversation {
                messages,
                thinking: Some(false),
                ..Conversation::default()
            })
        };
        let (mut last, scope) = (Vec::new(), inquiry.wishes.cache_scope());
        inquiry
            .questions
            .iter()
            .map(|question| self.ask(question, &scope, field, &mut last, &mut encode))
            .collect()
    }

    /// Asks about a conversation in a further turn of it. This too may block.
    pub(crate) fn ask_after(
        &self,
        history: &[Token],
        question: &Question,
        scope: &str,
        field: &str,
    ) -> Result<Asked, ApiError> {
        let encode = |wording: &Wording<'_>| {
            Ok([
                history,
                &self.model.prompter().encode_follow_up(&wording.alone())?,
            ]
            .concat())
        };
        self.ask(question, scope, field, &mut Vec::new(), encode)
    }

    /// Refuses a question that cannot fit beside any state, before a copy of it is made.
    fn check_size(&self, question: &Question) -> Result<(), PromptError> {
        self.model
            .prompter()
            .tokenizer()
            .check_size(question.text_bytes(), self.model.context())
    }

    /// `last` is the prompt that was submitted before.
    fn ask(
        &self,
        question: &Question,
        scope: &str,
        field: &str,
        last: &mut Vec<Token>,
        mut encode: impl FnMut(&Wording<'_>) -> Result<Vec<Token>, PromptError>,
    ) -> Result<Asked, ApiError> {
        let options = question.options.len();
        if options == 1 {
            return Ok(Asked {
                options,
                passes: Vec::new(),
            });
        }
        self.check_size(question)
            .map_err(|error| ApiError::from_prompt(error, field, self.model.context()))?;
        let wordings = prompt::wordings(question, &self.labels).ok_or_else(|| {
            let most = self.labels.codes.len();
            let message = format!(
                "A question has {options} options, and this judge's vocabulary can label {most}."
            );
            ApiError {
                code: Some(UNSUPPORTED),
                ..ApiError::invalid("questions", message)
            }
        })?;
        let pass = |wording: &Wording<'_>| {
            let prompt = encode(wording)
                .map_err(|error| ApiError::from_prompt(error, field, self.model.context()))?;
            let labels = wording
                .labels
                .iter()
                .flat_map(|label| &label.tokens)
                .copied()
                .collect();
            let pass = Pass {
                spellings: wording
                    .labels
                    .iter()
                    .map(|label| label.tokens.len())
                    .collect(),
                prompt_tokens: prompt.len(),
                shared_tokens: last.iter().zip(&prompt).take_while(|(a, b)| a == b).count(),
                scoring: self.model.score(prompt.clone(), labels, scope, field)?,
            };
            *last = prompt;
            Ok(pass)
        };
        Ok(Asked {
            options,
            passes: wordings.iter().map(pass).collect::<Result<_, ApiError>>()?,
        })
    }
}

impl Reading {
    pub(crate) fn features(&self) -> Features {
        Features {
            judged: self.distribution.probabilities().to_vec(),
            hidden: self.hidden.clone(),
            ..Features::default()
        }
    }
}

impl Asked {
    /// The mean over the orders.
    pub(crate) async fn read(self) -> Result<Reading, ApiError> {
        let (orders, mut sums, mut mass) = (self.passes.len(), vec![0.0; self.options], 0.0);
        let (mut prompt_tokens, mut computed) = (0, 0);
        let mut hidden = Vec::new();
        for pass in self.passes {
            let scores = pass.scoring.await?;
            let mut each = scores
                .logprobs
                .iter()
                .map(|&logprob| f64::from(logprob).exp().max(f64::MIN_POSITIVE));
            let weights: Vec<f64> = pass
                .spellings
                .iter()
                .map(|&count| each.by_ref().take(count).sum())
                .collect();
            let total: f64 = weights.iter().sum();
            sums.iter_mut()
                .zip(weights)
                .for_each(|(sum, weight)| *sum += weight / total);
            mass += total;
            hidden.resize(scores.hidden.len(), 0.0);
            hidden
                .iter_mut()
                .zip(scores.hidden)
                .for_each(|(mean, own)| *mean += own / orders as f32);
            prompt_tokens += pass.prompt_tokens - pass.shared_tokens;
            computed += pass.prompt_tokens - scores.cached_tokens;
        }
        Ok(Reading {
            distribution: Distribution::from_weights(sums)
                .unwrap_or_else(|| Distribution::certain(0, self.options)),
            label_mass: (orders > 0).then(|| (mass / orders as f64).min(1.0)),
            hidden,
            usage: Usage {
                prompt_tokens,
                cached_tokens: prompt_tokens.saturating_sub(computed),
                ..Usage::default()
            },
        })
    }
}
