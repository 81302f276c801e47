//! Starts a recorded turn with its run's briefing, which a first turn has to wait for.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use reflexd_cascade::{CuratorModel, run_blocking};
use reflexd_chat::{ApiError, Conversation, Event, Events, Prompt, RunLabel};
use reflexd_experience::{Briefing, Curation, Curator, Need, Plan};

use super::recording::{PromptRecord, Recording};
use super::work::{Started, Work};
use crate::recall::RecallService;

/// This belongs on a thread that may block.
pub(super) fn start(work: Work, recording: &mut Recording) -> Started {
    let (Some(service), Some(step), Some(_)) = (
        work.app.recall.clone(),
        &recording.step,
        work.query.conversation(),
    ) else {
        return work.start();
    };
    match service.recall.plan(step, work.routing.recall) {
        Plan::Off => work.start(),
        Plan::Known(briefing) => {
            recording.label.recall = Some(Box::new(briefing.report.clone()));
            start_briefed(work, &briefing, &recording.prompt())
        }
        // The curator works as a part of the stream, so the client gets keep-alives meanwhile, and
        // the work ends if it leaves.
        Plan::Needed(need) => {
            let may_refuse_late = work.is_streamed;
            let label = recording.label.clone();
            let events = brief_and_start(work, service, need, label, recording.prompt());
            Started {
                events: Ok(stream::once(events).try_flatten().boxed()),
                may_refuse_late,
            }
        }
    }
}

async fn brief_and_start(
    work: Work,
    service: Arc<RecallService>,
    need: Need,
    mut label: RunLabel,
    record: PromptRecord,
) -> Result<Events, ApiError> {
    let model = match service.curator.clone() {
        Some(upstream) if need.may_go_upstream() => CuratorModel::Upstream(upstream),
        // The request's own model is sure to be loaded, but an adapter was trained for other work.
        _ => CuratorModel::Local(work.app.models.base_of(&work.model)),
    };
    let curator = TurnCurator { work: &work, model };
    let briefing = service.recall.brief(&need, &curator).await;
    label.recall = Some(Box::new(briefing.report.clone()));

    let started = run_blocking(move || Ok(start_briefed(work, &briefing, &record))).await?;
    let events = started.into_events().await?;
    let joined = stream::iter([Ok(Event::Joined(label))]);
    Ok(joined.chain(events).boxed())
}

fn start_briefed(mut work: Work, briefing: &Briefing, record: &PromptRecord) -> Started {
    if briefing.notes.is_some()
        && let [Prompt::Chat(conversation)] = &mut work.query.prompts[..]
    {
        briefing.add_to(conversation);
        record.replace(conversation, &work.routing.cache_scope());
    }
    work.start()
}

struct TurnCurator<'a> {
    work: &'a Work,
    model: CuratorModel,
}

impl Curator for TurnCurator<'_> {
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
        let work = self.work;
        let cascade = &work.app.cascade;
        let call = cascade.curate(&work.request, &work.routing, &self.model, prompt);
        let (route, reply) = call.await;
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
