//! Starts a recorded turn with its run's playbook and briefing. A first turn may have to wait while
//! they are written.

use std::sync::Arc;

use futures_util::stream::{self, StreamExt, TryStreamExt};
use reflexd_cascade::run_blocking;
use reflexd_chat::{
    AUTO, ApiError, Conversation, Event, Events, Privacy, Prompt, RecallReport, RecallStatus,
    RunLabel, Skipped,
};
use reflexd_experience::{Briefing, Guide, Plan, Spot};
use reflexd_wire::decisions::Form;

use super::curator::ServerCurator;
use super::recording::{PromptRecord, Recording};
use super::work::{Started, Work};
use crate::experience::Experience;

struct Preparation {
    experience: Arc<Experience>,
    guide: Option<Guide>,
    recall: Plan,
    label: RunLabel,
    record: PromptRecord,
}

/// This belongs on a thread that may block.
pub(super) fn start(mut work: Work, recording: &mut Recording) -> Started {
    let Some(preparation) = Preparation::plan(&mut work, recording) else {
        return work.start();
    };
    if !preparation.must_wait() {
        recording.label = preparation.apply(&mut work);
        return work.start();
    }
    // The writing is a part of the stream, so the client gets keep-alives meanwhile, and the work
    // ends if it leaves.
    Started {
        may_refuse_late: work.is_streamed,
        events: Ok(stream::once(preparation.write_and_start(work))
            .try_flatten()
            .boxed()),
    }
}

impl Preparation {
    /// Returns `None` if the request goes on as its client wrote it.
    fn plan(work: &mut Work, recording: &Recording) -> Option<Self> {
        let experience = work.app.experience.clone()?;
        let step = recording.step.as_ref()?;
        let conversation = work.query.conversation()?;
        // What is learned and certified of a decision holds for its state as the app wrote it.
        let is_auto = work.routing.model.as_deref() == Some(AUTO);
        if is_auto && Form::of(conversation).is_some() {
            return None;
        }

        let guide = experience.playbooks.guide(step);
        let playbook = guide.as_ref().map(|guide| &guide.playbook);
        if let Some(policy) = playbook.and_then(|playbook| playbook.policy) {
            work.app.cascade.tighten(&mut work.routing, policy);
        }
        let wants_recall = work.routing.recall.or(playbook.and_then(|it| it.recall));
        let recall = experience.recall.plan(step, wants_recall);
        if guide.is_none() && matches!(recall, Plan::Off) {
            return None;
        }
        Some(Self {
            experience,
            guide,
            recall,
            label: recording.label.clone(),
            record: recording.prompt(),
        })
    }

    fn must_wait(&self) -> bool {
        matches!(self.recall, Plan::Needed(_))
            || self.guide.as_ref().is_some_and(Guide::awaits_writing)
    }

    async fn write_and_start(mut self, mut work: Work) -> Result<Events, ApiError> {
        let Experience {
            recall, playbooks, ..
        } = &*self.experience;
        if let Plan::Needed(need) = &self.recall {
            let curator = ServerCurator::for_turn(&work, need.may_go_upstream());
            self.recall = Plan::Known(recall.brief(need, &curator).await);
        }
        if let Some(guide) = &mut self.guide {
            let author = ServerCurator::for_turn(&work, playbooks.may_write_upstream(guide));
            playbooks.write_own(guide, &author).await;
        }

        let start = move || Ok((self.apply(&mut work), work.start()));
        let (label, started) = run_blocking(start).await?;
        let events = started.into_events().await?;
        let joined = stream::iter([Ok(Event::Joined(label))]);
        Ok(joined.chain(events).boxed())
    }

    /// Changes the prompt, and returns what the reply says of that.
    fn apply(mut self, work: &mut Work) -> RunLabel {
        let Some(mut conversation) = work.query.conversation().cloned() else {
            return self.label;
        };
        // The notes and the instructions both find the user's request by its text, so this comes
        // before either changes it.
        let spot = self
            .guide
            .as_ref()
            .and_then(|guide| guide.spot_in(&conversation));
        if let Plan::Known(briefing) = self.recall {
            let report = add_notes(briefing, &mut conversation, work);
            self.label.recall = Some(Box::new(report));
        }
        if let (Some(guide), Some(spot), Some(label)) =
            (&self.guide, spot, &mut self.label.playbook)
        {
            guide.restrict(&mut conversation);
            label.skipped = add_instructions(guide, spot, &mut conversation, work).err();
        }

        self.record
            .replace(&conversation, &work.routing.cache_scope());
        work.query.prompts = vec![Prompt::Chat(Box::new(conversation))];
        self.label
    }
}

fn add_notes(briefing: Briefing, conversation: &mut Conversation, work: &Work) -> RecallReport {
    if briefing.notes.is_none() {
        return briefing.report;
    }
    let mut briefed = conversation.clone();
    if !briefing.add_to(&mut briefed) {
        return RecallStatus::Withheld.into();
    }
    if !fits(&briefed, work) {
        return RecallReport {
            status: RecallStatus::NoRoom,
            ..briefing.report
        };
    }
    *conversation = briefed;
    briefing.report
}

fn add_instructions(
    guide: &Guide,
    spot: Spot,
    conversation: &mut Conversation,
    work: &Work,
) -> Result<(), Skipped> {
    let mut instructed = conversation.clone();
    guide.add_instructions(spot, &mut instructed)?;
    if !fits(&instructed, work) {
        return Err(Skipped::NoRoom);
    }
    *conversation = instructed;
    Ok(())
}

/// An upstream can take what is too long for the local model.
fn fits(conversation: &Conversation, work: &Work) -> bool {
    let may_escalate = work.app.cascade.privacy_of_turn(&work.routing) == Privacy::Open;
    may_escalate
        || work
            .model
            .has_room_for(conversation, &work.routing.cache_scope())
}
