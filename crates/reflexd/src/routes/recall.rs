//! Starts a recorded turn with its run's briefing, which a first turn has to wait for.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use reflexd_cascade::{CuratorModel, run_blocking};
use reflexd_chat::{
    AUTO, ApiError, Conversation, Event, Events, Privacy, Prompt, RecallReport, RecallStatus,
    RunLabel,
};
use reflexd_experience::{Briefing, Curation, Curator, Need, Plan};
use reflexd_wire::decisions::Form;

use super::recording::{PromptRecord, Recording};
use super::work::{Started, Work};
use crate::recall::RecallService;

/// This belongs on a thread that may block.
pub(super) fn start(mut work: Work, recording: &mut Recording) -> Started {
    let (Some(service), Some(step), Some(conversation)) = (
        work.app.recall.clone(),
        &recording.step,
        work.query.conversation(),
    ) else {
        return work.start();
    };
    // What is learned and certified of a decision holds for its state as the app wrote it.
    let is_auto = work.routing.model.as_deref() == Some(AUTO);
    if is_auto && Form::of(conversation).is_some() {
        return work.start();
    }
    match service.recall.plan(step, work.routing.recall) {
        Plan::Off => work.start(),
        Plan::Known(briefing) => {
            let report = add_notes(&mut work, briefing, &recording.prompt());
            recording.label.recall = Some(Box::new(report));
            work.start()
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
    mut work: Work,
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

    let start = move || Ok((add_notes(&mut work, briefing, &record), work.start()));
    let (report, started) = run_blocking(start).await?;
    label.recall = Some(Box::new(report));
    let events = started.into_events().await?;
    let joined = stream::iter([Ok(Event::Joined(label))]);
    Ok(joined.chain(events).boxed())
}

/// Puts the notes into the prompt if they belong and fit there, and returns what the reply says.
fn add_notes(work: &mut Work, briefing: Briefing, record: &PromptRecord) -> RecallReport {
    let (Some(_), [Prompt::Chat(conversation)]) = (&briefing.notes, &mut work.query.prompts[..])
    else {
        return briefing.report;
    };
    let mut briefed = conversation.clone();
    if !briefing.add_to(&mut briefed) {
        return RecallStatus::Withheld.into();
    }
    // An upstream can take what is too long for the local model.
    let stays_local = work.app.cascade.privacy_of_turn(&work.routing) != Privacy::Open;
    let scope = work.routing.cache_scope();
    if stays_local && !work.model.has_room_for(&briefed, &scope) {
        return RecallReport {
            status: RecallStatus::NoRoom,
            ..briefing.report
        };
    }
    record.replace(&briefed, &scope);
    *conversation = briefed;
    briefing.report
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
