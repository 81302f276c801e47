//! Lends one of the server's models to `experience`, to write a briefing or a playbook.

use std::sync::Arc;

use reflexd_cascade::{Cascade, Commission, CuratorModel};
use reflexd_chat::{ApiError, Conversation, Reason, Reply, Route};
use reflexd_experience::{Author, Curation, Curator, Drafts, Expense};
use reflexd_wire::decisions::Question;
use reflexd_wire::{Policy, RoutingOptions};

use super::work::Work;

/// A turn waits for all of these.
const BRIEFING_TOKENS: usize = 256;

pub(super) struct ServerCurator<'a> {
    pub(super) cascade: &'a Arc<Cascade>,
    /// The id of the request that the work is for.
    pub(super) request: &'a str,
    pub(super) routing: &'a RoutingOptions,
    pub(super) model: CuratorModel,
}

impl<'a> ServerCurator<'a> {
    pub(super) fn for_turn(work: &'a Work, may_go_upstream: bool) -> Self {
        let upstream = work
            .app
            .experience
            .as_ref()
            .and_then(|it| it.curator.clone());
        // A playbook may have set this policy since the run's privacy was noted.
        let is_held = work.routing.policy == Some(Policy::Local);
        let model = match upstream {
            Some(name) if may_go_upstream && !is_held => CuratorModel::Upstream(name),
            // The request's own model is sure to be loaded, but an adapter is for other work.
            _ => CuratorModel::Local(work.app.models.base_of(&work.model)),
        };
        Self {
            cascade: &work.app.cascade,
            request: &work.request,
            routing: &work.routing,
            model,
        }
    }

    async fn commission(&self, commission: Commission) -> (Route, Result<Reply, ApiError>) {
        let call = self
            .cascade
            .curate(self.request, self.routing, &self.model, commission);
        call.await
    }
}

impl Curator for ServerCurator<'_> {
    fn is_upstream(&self) -> bool {
        matches!(self.model, CuratorModel::Upstream(_))
    }

    fn context(&self) -> usize {
        match &self.model {
            CuratorModel::Local(model) => model.context(),
            CuratorModel::Upstream(_) => usize::MAX,
        }
    }

    async fn write(&self, prompt: Conversation) -> Curation {
        let commission = Commission {
            reason: Reason::Recall,
            prompt,
            choices: 1,
            max_tokens: BRIEFING_TOKENS,
        };
        let (route, reply) = self.commission(commission).await;
        Curation {
            curator: route.answered_by,
            cost_usd: route.cost_usd,
            reply: match reply {
                Ok(mut reply) => Ok(reply.choices.pop().unwrap_or_default()),
                Err(error) => Err(error.message),
            },
        }
    }
}

impl Author for ServerCurator<'_> {
    async fn draft(&self, prompt: Conversation, choices: usize, max_tokens: usize) -> Drafts {
        let commission = Commission {
            reason: Reason::Playbook,
            prompt,
            choices,
            max_tokens,
        };
        let (route, reply) = self.commission(commission).await;
        let usage = reply.as_ref().map(|reply| reply.usage).unwrap_or_default();
        let texts = |reply: Reply| {
            reply
                .choices
                .into_iter()
                .map(|choice| choice.text)
                .collect()
        };
        Drafts {
            texts: reply.map(texts),
            expense: Expense {
                usd: route.cost_usd,
                tokens: usage.prompt_tokens + usage.generated_tokens,
            },
        }
    }

    async fn judge(&self, state: &str, question: Question) -> Result<(usize, usize), ApiError> {
        let choice = self
            .cascade
            .choose_playbook(self.request, self.routing, state, question);
        let (option, usage) = choice.await?;
        Ok((option, usage.prompt_tokens))
    }
}
