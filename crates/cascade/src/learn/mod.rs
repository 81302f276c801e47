//! Learns each recurring question from its escalations, and certifies how much of it may stay local.

mod bound;
mod briefing;
mod calibrate;
mod clusters;
mod contest;
mod descent;
mod drift;
mod evidence;
mod familiarity;
mod head;
mod lesson;
mod manage;
mod models;
mod neighbours;
#[cfg(test)]
mod simulation;
mod standing;
mod store;
mod study;
mod subject;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};

use jiff::Timestamp;
use reflexd_wire::decisions::{Kind, Question};
use rusqlite::Connection;
use tokio::sync::{Semaphore, oneshot};

pub(crate) use self::briefing::{Briefing, Pupil};
pub use self::calibrate::{Calibration, LabelledRow, Shortfall, Terms};
pub use self::evidence::Trial;
pub(crate) use self::head::Features;
use self::lesson::{About, Lesson, State};
pub use self::manage::{Change, HeadReport};
pub use self::models::{Encoder, Models, Sentence};
use self::standing::SIGHTINGS_TO_RECUR;
use self::subject::{Subject, digest};
use crate::database::{self, Database, StoreError};

/// Of the questions that have recurred, and apart from them of those that have yet to. So these cannot push those out.
const MOST_LESSONS: usize = 256;
const MOST_NEWCOMERS: usize = 1024;

/// Until a choice has come with the same options so often, it is pooled with all that have its instructions.
const SIGHTINGS_TO_LEAVE_THE_POOL: u64 = 16;

/// While so many sampled decisions wait for their labels, no more are drawn.
const MOST_AUDITS_AT_ONCE: usize = 512;

/// The scope of what `reflexd calibrate` has learned. Each API key starts from a copy of it.
const CALIBRATED: &str = "calibrated";

pub struct Learner {
    models: Models,
    /// Theirs. What was learned with other models does not apply.
    fingerprint: String,
    lessons: Mutex<HashMap<String, Arc<Lesson>>>,
    pub(crate) database: Database,
    studies: mpsc::Sender<Arc<Lesson>>,
    audits: Arc<Semaphore>,
    _lock: File,
}

/// Whose lesson a decision belongs to.
#[derive(Clone, Copy)]
pub(crate) struct Class<'a> {
    /// Stands for the client's API key.
    pub(crate) scope: &'a str,
    /// Names the upstream whose answers count as right. Empty without one.
    pub(crate) teacher: &'a str,
    /// Given where a threshold is to be certified.
    pub(crate) max_loss: Option<f64>,
}

/// Queues a change together with the lesson as it will then be.
fn write(
    database: &Database,
    lesson: &Arc<Lesson>,
    change: impl FnOnce(&Connection) -> rusqlite::Result<()> + Send + 'static,
) -> oneshot::Receiver<Result<(), String>> {
    let lesson = Arc::clone(lesson);
    database.submit(move |writer| {
        let stored = lesson.state().clone();
        if !stored.is_forgotten {
            writer
                .commit(|open| change(open).and_then(|()| store::save(open, &lesson, &stored)))?;
        }
        let mut now = lesson.state();
        if now.revision == stored.revision {
            (now.has_new_evidence, now.new_head) = (false, None);
        }
        Ok(())
    })
}

/// The lessons that have learned something about instructions like these, which this scope may have meant.
fn lookalikes<'a>(
    lessons: &'a HashMap<String, Arc<Lesson>>,
    newcomer: &'a Lesson,
    subject: &'a Subject,
) -> impl Iterator<Item = &'a Arc<Lesson>> {
    lessons.values().filter(|other| {
        let About { scope, title, .. } = &other.about;
        let is_visible = *scope == newcomer.about.scope || scope == CALIBRATED;
        other.id != newcomer.id
            && is_visible
            && subject.resembles(title)
            && other.state().has_learned_anything()
    })
}

impl Learner {
    /// `None` if another process learns in this folder. Each holds in memory what the other would change.
    pub fn open(folder: &Path) -> Result<Option<Self>, StoreError> {
        let database = Database::open(folder, &store::FORMAT)?;
        let start = || {
            let lock = File::open(folder)?;
            if let Err(TryLockError::WouldBlock) = lock.try_lock() {
                return Ok(None);
            }
            let reader = database::open_to_read(folder, &store::FORMAT)?;
            let lessons = store::lessons(&reader)?
                .into_iter()
                .map(|lesson| (lesson.id.clone(), Arc::new(lesson)));
            let lessons = Mutex::new(lessons.collect());
            let (studies, audits) = (
                study::spawn(folder.to_owned(), database.clone())?,
                Semaphore::new(MOST_AUDITS_AT_ONCE).into(),
            );
            let (models, fingerprint) = Default::default();
            Ok(Some(Self {
                models,
                fingerprint,
                lessons,
                database,
                studies,
                audits,
                _lock: lock,
            }))
        };
        store::FORMAT.blame(folder, start())
    }

    /// The store is opened first, so that a fault in it shows before the models are downloaded.
    pub fn with_models(self, models: Models) -> Self {
        let learner = Self {
            fingerprint: models.fingerprint(),
            models,
            ..self
        };
        let is_lost = |lesson: &&Arc<Lesson>| {
            learner.is_stale(lesson) && lesson.state().has_learned_anything()
        };
        let stale = learner.lessons().values().filter(is_lost).count();
        if stale > 0 {
            tracing::warn!(
                "{stale} of the stored heads are not known to be for this judge and encoder, so their questions are \
                 learned anew; /v1/heads lists them as stale"
            );
        }
        learner
    }

    fn is_stale(&self, lesson: &Lesson) -> bool {
        lesson.about.models != self.fingerprint
    }

    /// Empty if there is no encoder, or if it fails. This belongs on a thread that may block.
    pub(crate) fn encode(&self, state: &str) -> Sentence {
        let encoded = self
            .models
            .encoder
            .as_ref()
            .map(|encoder| (encoder.encode)(state))
            .transpose();
        encoded
            .inspect_err(|cause| tracing::error!("the encoder failed: {cause}"))
            .ok()
            .flatten()
            .unwrap_or_default()
    }

    pub(crate) fn brief_on_draft(self: &Arc<Self>, class: Class<'_>, drafter: &str) -> Briefing {
        self.brief(class, Subject::of_drafts(drafter, &self.models.drafter))
    }

    pub(crate) fn brief_on_question(
        self: &Arc<Self>,
        class: Class<'_>,
        question: &Question,
    ) -> Briefing {
        let subject = Subject::of_question(question);
        let lesson = self.attend(class, &subject);
        if question.kind == Kind::Choice
            && lesson.state().standing.decisions < SIGHTINGS_TO_LEAVE_THE_POOL
        {
            return self.brief(class, subject.pooled(question));
        }
        Briefing::new(self, lesson, subject, class.max_loss)
    }

    fn brief(self: &Arc<Self>, class: Class<'_>, subject: Subject) -> Briefing {
        Briefing::new(self, self.attend(class, &subject), subject, class.max_loss)
    }

    /// Whether it may never come back, for all that is known. One that resembles a learned question will.
    fn is_one_off(&self, lesson: &Lesson, subject: &Subject) -> bool {
        let has_recurred = lesson.state().standing.has_recurred();
        !has_recurred
            && lookalikes(&self.lessons(), lesson, subject)
                .next()
                .is_none()
    }

    fn lessons(&self) -> MutexGuard<'_, HashMap<String, Arc<Lesson>>> {
        self.lessons.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn id(&self, scope: &str, teacher: &str, subject: &Subject) -> String {
        format!(
            "head_{}",
            digest([scope, teacher, &self.fingerprint, &subject.key])
        )
    }

    /// Finds or starts the lesson, and counts a decision for it.
    fn attend(&self, class: Class<'_>, subject: &Subject) -> Arc<Lesson> {
        let (id, mut lessons) = (self.id(class.scope, class.teacher, subject), self.lessons());
        let calibrated = lessons.get(&self.id(CALIBRATED, "", subject));
        let mut known = lessons.get(&id).cloned();
        // A key that asked a few times before the question was calibrated must not miss out. Its examples stay.
        if let Some(overtaken) =
            known.take_if(|own| calibrated.is_some_and(|original| own.is_behind(original)))
        {
            overtaken.state().is_forgotten = true;
        }
        let lesson = known
            .clone()
            .unwrap_or_else(|| self.start(id.clone(), class.scope, subject, calibrated));
        let mut state = lesson.state();
        state.standing.decisions += 1;
        state.last_used = Timestamp::now().as_second();
        let has_just_recurred = state.standing.decisions == SIGHTINGS_TO_RECUR;
        drop(state);
        if has_just_recurred
            && let Some(other) = lookalikes(&lessons, &lesson, subject)
                .find(|other| other.about.kind == subject.kind)
        {
            let (new, old) = (&lesson.id, &other.id);
            tracing::warn!(
                "{new} starts anew: it resembles {old}, but its wording, options, teacher or models differ"
            );
        }
        if known.is_none() || has_just_recurred {
            lessons.insert(id, Arc::clone(&lesson));
            self.make_room(&mut lessons, &lesson);
        }
        lesson
    }

    fn about(&self, scope: &str, subject: &Subject) -> About {
        About {
            scope: scope.to_owned(),
            models: self.fingerprint.clone(),
            kind: subject.kind.to_owned(),
            title: subject.title.clone(),
            options: subject.order.len(),
        }
    }

    fn start(
        &self,
        id: String,
        scope: &str,
        subject: &Subject,
        calibrated: Option<&Arc<Lesson>>,
    ) -> Arc<Lesson> {
        let state = calibrated.map(|model| State {
            has_new_evidence: true,
            ..model.state().clone()
        });
        let lesson = Arc::new(Lesson::new(
            id.clone(),
            self.about(scope, subject),
            state.unwrap_or_default(),
        ));
        if let Some(model) = calibrated.map(|model| model.id.clone()) {
            drop(self.write(&lesson, move |open| store::copy(open, &model, &id)));
        }
        lesson
    }

    /// Forgets the longest unused of the newcomer's like, if there are too many. It is from the scope that has the most.
    fn make_room(&self, lessons: &mut HashMap<String, Arc<Lesson>>, newcomer: &Arc<Lesson>) {
        let own = newcomer.state().standing.has_recurred();
        let others = lessons
            .values()
            .filter(|lesson| lesson.id != newcomer.id && lesson.about.scope != CALIBRATED);
        let rank = |lesson: &Arc<Lesson>| {
            let state = lesson.state();
            // One that has a sample or a head to lose goes last.
            let worth = (
                state.is_pinned,
                state.has_learned_anything(),
                state.last_used,
            );
            (state.standing.has_recurred() == own).then(|| (worth, Arc::clone(lesson)))
        };
        let like: Vec<_> = others.filter_map(rank).collect();
        if like.len() < if own { MOST_LESSONS } else { MOST_NEWCOMERS } {
            return;
        }
        let mut shares: HashMap<&str, usize> = HashMap::new();
        like.iter()
            .for_each(|(_, lesson)| *shares.entry(&lesson.about.scope).or_default() += 1);
        if let Some((_, least)) = like
            .iter()
            .min_by_key(|(worth, lesson)| (Reverse(shares[&*lesson.about.scope]), *worth))
        {
            lessons.remove(&least.id);
            drop(self.erase(least));
        }
    }

    fn erase(&self, lesson: &Lesson) -> oneshot::Receiver<Result<(), String>> {
        lesson.state().is_forgotten = true;
        let id = lesson.id.clone();
        self.database
            .submit(move |writer| writer.commit(|open| store::delete(open, &id)))
    }

    fn write(
        &self,
        lesson: &Arc<Lesson>,
        change: impl FnOnce(&Connection) -> rusqlite::Result<()> + Send + 'static,
    ) -> oneshot::Receiver<Result<(), String>> {
        write(&self.database, lesson, change)
    }

    /// It goes by way of the writer, so that the study finds all that has been queued to be written.
    fn queue_study(&self, lesson: &Arc<Lesson>) {
        if !std::mem::replace(&mut lesson.state().is_queued, true) {
            let (studies, lesson) = (self.studies.clone(), Arc::clone(lesson));
            drop(self.database.submit(move |_| studies.send(lesson).ok()));
        }
    }
}
