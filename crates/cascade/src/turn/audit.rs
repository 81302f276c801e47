//! Finds out, while the client has its reply, whether the teacher would have done what a draft did.

use std::sync::Arc;
use std::time::Instant;

use reflexd_chat::{Choice, Reply, Role};
use reflexd_wire::Wishes;
use reflexd_wire::decisions::{Inquiry, Question};
use serde_json::json;

use super::outlet::Outlet;
use super::{Turn, stuck};
use crate::learn::Pupil;
use crate::ledger::Entry;
use crate::upstream::{Bill, Occasion, Outline, Upstream};

const QUESTION: &str = "Does the draft give the same answer as the reference, or take the same step, whatever its wording?";

/// Of each text that the teacher compares.
const MAX_BYTES: usize = 8192;

/// A judged draft that has yet to be compared.
pub(super) struct Examinee {
    pub(super) pupil: Pupil,
    pub(super) draft: Choice,
}

impl Turn {
    /// `reference` is the teacher's reply, if the turn has got one. Otherwise only a sampled draft is worth the call.
    pub(super) fn audit(self: &Arc<Self>, reference: Option<Choice>, out: &mut Outlet) {
        let teacher = self
            .gate
            .teacher()
            .filter(|_| self.gate.max_loss().is_some());
        let Some((teacher, Examinee { pupil, draft })) = teacher.cloned().zip(out.examinee.take())
        else {
            return;
        };
        if reference.is_none() && !pupil.is_sampled() {
            return;
        }
        let (turn, mut entry) = (Arc::clone(self), out.entry.audit(teacher.name()));
        tokio::spawn(async move {
            let _turn = teacher.audit_slot().await;
            let (started, bill) = (Instant::now(), Bill::new(&turn.caller, &turn.cache_scope));
            let compare = async {
                let reference = if let Some(reference) = reference {
                    reference
                } else {
                    turn.ask(&teacher, &bill).await?
                };
                turn.is_same(&teacher, &draft, &reference, &mut entry).await
            };
            let is_same = compare.await;
            entry.was_lost = is_same.and_then(|is_same| pupil.teach(usize::from(!is_same)));
            entry.end_audit(bill.take(), started, is_same.is_some());
            turn.cascade.ledger.record(vec![entry]).await;
        });
    }

    async fn ask(&self, teacher: &Arc<Upstream>, bill: &Bill) -> Option<Choice> {
        let (mut whole, mut reply) = (
            teacher
                .chat(&self.query, &self.conversation, true, bill)
                .await
                .ok()?,
            Reply::default(),
        );
        whole
            .next()
            .await
            .ok()?
            .into_iter()
            .for_each(|event| reply.absorb(event));
        teacher.observe(
            Outline::of_turn(&self.conversation),
            Occasion::Audit,
            reply.usage,
        );
        reply.choices.pop()
    }

    /// Calls are compared here, and two texts by the teacher. If it works but cannot say, they count as different.
    async fn is_same(
        &self,
        teacher: &Arc<Upstream>,
        draft: &Choice,
        reference: &Choice,
        entry: &mut Entry,
    ) -> Option<bool> {
        if !draft.calls.is_empty() || !reference.calls.is_empty() {
            return Some(stuck::are_same(&draft.calls, &reference.calls));
        } else if draft.text.trim() == reference.text.trim() {
            return Some(true);
        }
        let request = self
            .conversation
            .messages
            .iter()
            .rfind(|message| message.role == Role::User);
        let [request, draft, reference] = [
            request.map_or("", |message| &message.text),
            &draft.text,
            &reference.text,
        ]
        .map(|text| &text[..text.floor_char_boundary(MAX_BYTES)]);
        let state: Arc<str> = json!({"request": request, "draft": draft, "reference": reference})
            .to_string()
            .into();
        let questions = vec![Arc::new(Question::yes_or_no(QUESTION))];
        let wishes = Wishes {
            caller: Arc::clone(&self.caller),
            cache_salt: self.cache_salt.clone(),
            ..Wishes::default()
        };
        let inquiry = Inquiry {
            state_json: Arc::clone(&state),
            state,
            questions,
            wishes,
        };
        let (answers, cost) = teacher.decide(inquiry, Occasion::Audit).await;
        entry.charge(cost);
        match answers.first()? {
            Ok(answer) => Some(answer.mode() == 0),
            Err(failure) => failure.is_about_the_request().then_some(false),
        }
    }
}
