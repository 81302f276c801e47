//! Briefs a run at its first turn on the past runs that are like it.
//!
//! `search` finds them in an `index` of their words and vectors. Each becomes a `past_run` in the
//! `prompt` of a curator, whose reply is stored as the run's briefing.

mod index;
mod past_run;
mod prompt;
mod search;
mod shelf;
mod standing;
mod vector;
mod words;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use reflexd_chat::{Choice, Conversation, Privacy, RecallReport, RecallStatus};
use reflexd_database::StoreError;
use rusqlite::Connection;
use tracing::error;

pub(crate) use self::past_run::PastRun;
pub(crate) use self::search::Search;
pub(crate) use self::standing::{Owner, Standing, Wanted};
pub(crate) use self::words::Word;
use crate::briefing::Briefing;
use crate::cue::Cue;
use crate::run_locks::RunLocks;
use crate::runs::{OpenStep, Runs};
use crate::sharing::Sharing;

#[derive(Default)]
pub struct RecallOptions {
    /// The tasks whose runs are briefed without asking.
    pub tasks: Vec<String>,
    /// Whether the text of requests for a local model may reach an upstream.
    pub shares_local: bool,
    /// The upstreams that have `learn = false` now. A step knows what held when it was answered.
    pub barred_tiers: Vec<String>,
    pub encoder: Option<TextEncoder>,
}

pub struct TextEncoder {
    pub fingerprint: String,
    pub dimensions: usize,
    pub encode: Box<Encode>,
}

type Encode = dyn Fn(&str) -> Result<Vec<f32>, String> + Send + Sync;

/// The model that writes a briefing.
pub trait Curator: Sync {
    /// Whether what it reads leaves this machine.
    fn is_upstream(&self) -> bool;

    /// The most tokens that it can read.
    fn context(&self) -> usize;

    fn write(&self, prompt: Conversation) -> impl Future<Output = Curation> + Send;
}

pub struct Curation {
    pub curator: String,
    pub cost_usd: Option<f64>,
    pub reply: Result<Choice, String>,
}

/// What recall has for one turn.
pub enum Plan {
    Off,
    Known(Briefing),
    /// The turn must wait for [`Recall::brief`].
    Needed(Need),
}

pub struct Need {
    run: i64,
    owner: Owner,
    task: Option<String>,
    cue: Cue,
    privacy: Privacy,
    may_go_upstream: bool,
}

impl Need {
    /// Whether an upstream may be its curator.
    pub fn may_go_upstream(&self) -> bool {
        self.may_go_upstream
    }
}

pub struct Recall {
    runs: Runs,
    tasks: Vec<String>,
    pub(crate) sharing: Sharing,
    pub(crate) search: Arc<Search>,
    under_way: RunLocks,
}

impl Recall {
    /// Unless a task has recall on, the runs are not indexed until a request asks for it.
    pub fn new(runs: Runs, options: RecallOptions) -> Result<Self, StoreError> {
        let search = Search::new(runs.clone(), options.encoder, &options.barred_tiers)?;
        if !options.tasks.is_empty() {
            search.keep_indexing();
        }
        Ok(Self {
            runs,
            tasks: options.tasks,
            sharing: Sharing::new(options.shares_local),
            search,
            under_way: RunLocks::default(),
        })
    }

    /// `step` is a chat turn, and `asked` is its `reflexd.recall`.
    pub fn plan(&self, step: &OpenStep, asked: Option<bool>) -> Plan {
        let begun = &step.begun;
        let head = &begun.head;
        if asked == Some(false) {
            return Plan::Off;
        }
        if let Some(briefing) = &begun.briefing {
            return Plan::Known(self.released(briefing.clone(), &head.salt, head.privacy));
        }

        let task = &begun.label.task;
        let is_on_for_task = task.as_ref().is_some_and(|task| self.tasks.contains(task));
        if asked.is_none() && !is_on_for_task {
            return Plan::Off;
        }
        if !begun.is_first_turn {
            return Plan::Known(Briefing::without_notes(RecallStatus::TooLate));
        }
        let Some(cue) = head.cue.clone() else {
            return Plan::Known(Briefing::without_notes(RecallStatus::NothingSimilar));
        };
        Plan::Needed(Need {
            run: begun.run,
            owner: Owner {
                key: head.key.clone(),
                salt: head.salt.clone(),
            },
            task: task.clone(),
            cue,
            privacy: head.privacy,
            may_go_upstream: self.sharing.may_go_upstream(head.privacy),
        })
    }

    /// A turn is worth more than its briefing, so a failure gives one that has only its cause.
    pub async fn brief(&self, need: &Need, curator: &impl Curator) -> Briefing {
        let _turn = self.under_way.lock(need.run).await;
        match self.load_or_write(need, curator).await {
            Ok(briefing) => self.released(briefing, &need.owner.salt, need.privacy),
            Err(cause) => Briefing::without_notes(failure(cause)),
        }
    }

    /// A later request of a run may have another salt, or be one that an upstream can answer.
    fn released(&self, briefing: Briefing, salt: &str, privacy: Privacy) -> Briefing {
        let could_leak = self.sharing.could_leak(briefing.privacy, privacy);
        if briefing.notes.is_some() && (could_leak || briefing.salt != salt) {
            return Briefing::without_notes(RecallStatus::Withheld);
        }
        briefing
    }

    /// Only what the file has is used, since every later turn must get the same.
    async fn load_or_write(&self, need: &Need, curator: &impl Curator) -> Result<Briefing, String> {
        let run = need.run;
        let stored = self.runs.write(move |file| Briefing::load(file, run)).await;
        if let Some(briefing) = stored.map_err(|error| error.message)? {
            return Ok(briefing);
        }
        if curator.is_upstream() && !need.may_go_upstream {
            return Err("This request must not reach an upstream.".to_owned());
        }

        let past_runs = self.find(need, curator.is_upstream()).await?;
        let briefing = curate(need, &past_runs, curator).await;
        let sources = past_runs.iter().map(|past| past.run).collect();
        let keep = move |file: &Connection| keep(file, run, briefing, sources);
        let stored = self.runs.write(keep).await.map_err(|error| error.message)?;
        stored.ok_or_else(|| "The run has been deleted.".to_owned())
    }

    async fn find(&self, need: &Need, is_for_upstream: bool) -> Result<Vec<PastRun>, String> {
        // The notes go wherever the turn goes, so a local curator can leak too.
        let could_leave = is_for_upstream || need.privacy == Privacy::Open;
        let wanted = Wanted {
            owner: need.owner.clone(),
            text: need.cue.text.clone(),
            own_run: need.run,
            has_tools: need.cue.has_tools,
            must_have_won: false,
            task: need.task.as_deref().map(Word::new),
            max_privacy: self.sharing.max_privacy(could_leave),
        };
        let search = Arc::clone(&self.search);
        let cause = match tokio::task::spawn_blocking(move || search.find(&wanted)).await {
            Ok(Ok(past_runs)) => return Ok(past_runs),
            Ok(Err(cause)) => cause.to_string(),
            Err(cause) => cause.to_string(),
        };
        error!("cannot search the runs: {cause}");
        Err("The runs cannot be searched. The server's log says why.".to_owned())
    }
}

async fn curate(need: &Need, past_runs: &[PastRun], curator: &impl Curator) -> Briefing {
    if past_runs.is_empty() {
        return Briefing::without_notes(RecallStatus::NothingSimilar);
    }
    let prompt = prompt::for_curator(&need.cue.text, past_runs, curator.context());
    let curation = curator.write(prompt).await;
    let mut briefing = match curation.reply.and_then(|reply| prompt::notes(&reply)) {
        Ok(notes) => Briefing {
            report: RecallStatus::Briefed.into(),
            notes: Some(notes),
            anchor: need.cue.anchor,
            salt: need.owner.salt.clone(),
            privacy: past_runs
                .iter()
                .map(|past| past.privacy)
                .fold(need.privacy, Privacy::max),
        },
        Err(cause) => Briefing::without_notes(failure(cause)),
    };
    briefing.report.curator = Some(curation.curator);
    briefing.report.cost_usd = curation.cost_usd;
    briefing
}

/// Stores a briefing, and returns the one that the run now has.
fn keep(
    connection: &Connection,
    run: i64,
    mut briefing: Briefing,
    mut sources: Vec<i64>,
) -> rusqlite::Result<Option<Briefing>> {
    let mut by_id = connection.prepare_cached("SELECT 1 FROM runs WHERE id = ?")?;
    for source in &sources {
        if briefing.notes.is_some() && !by_id.exists([source])? {
            briefing = Briefing::without_notes(RecallReport {
                status: RecallStatus::Failed,
                cause: Some("A run that the curator read has been deleted.".to_owned()),
                ..briefing.report
            });
        }
    }
    if briefing.notes.is_none() {
        sources.clear();
    }
    briefing.store(connection, run, &sources)?;
    Briefing::load(connection, run)
}

fn failure(cause: String) -> RecallReport {
    RecallReport {
        cause: Some(cause),
        ..RecallStatus::Failed.into()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
