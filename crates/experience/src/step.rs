//! Writes a step: its row when the request arrives, and the rest when it ends.

use reflexd_chat::{ApiError, Choice, Conversation, LOCAL, Route, RunLabel, Usage};
use rusqlite::{Connection, params};

use crate::arrival::Head;
use crate::briefing::Briefing;
use crate::history::History;
use crate::packing;
use crate::placement::{self, Place};
use crate::playbook::{self, Assignment};
use crate::record::{Outputs, Record};

/// A request that has ended.
#[derive(Default)]
pub struct Exchange {
    pub body: String,
    /// The reply or the error as JSON, in the client's protocol. There is none if the client left.
    pub reply: Option<String>,
    /// The chat as the model got it.
    pub conversation: Option<Conversation>,
    /// What the ledger calls that chat, if it is not the one that arrived.
    pub conversation_id: Option<String>,
    pub choices: Vec<Choice>,
    /// The local drafts that the client did not get.
    pub drafts: Vec<Choice>,
    pub usage: Usage,
    /// What its tier charges for a fresh and for a cached token of the prompt.
    pub token_prices: Option<(f64, f64)>,
    pub outcome: Outcome,
}

pub enum Outcome {
    Answered(Answerer),
    Failed {
        cost_usd: Option<f64>,
    },
    /// The client left.
    Cancelled {
        cost_usd: Option<f64>,
    },
}

impl Default for Outcome {
    fn default() -> Self {
        Self::Cancelled {
            cost_usd: Some(0.0),
        }
    }
}

pub struct Answerer {
    pub(crate) tier: String,
    pub(crate) reason: Option<String>,
    pub(crate) cost_usd: Option<f64>,
    /// An older ledger does not say this of an upstream.
    pub(crate) may_learn: Option<bool>,
}

impl Answerer {
    /// A decision has a route for each question, and a request that went past the cascade has none.
    /// The step counts as an upstream's if that has given any of the answers.
    pub fn new(routes: &[&Route], may_learn_from: impl Fn(&str) -> bool) -> Self {
        let escalated = routes.iter().find(|route| route.answered_by != LOCAL);
        let route = escalated.or(routes.first());
        let tier = route.map_or(LOCAL, |route| &route.answered_by);
        Self {
            tier: tier.to_owned(),
            reason: route.map(|route| route.reason.name().to_owned()),
            cost_usd: routes.iter().map(|route| route.cost_usd).sum(),
            may_learn: Some(may_learn_from(tier)),
        }
    }
}

/// A step whose row is written.
pub(crate) struct Begun {
    id: i64,
    pub(crate) run: i64,
    pub(crate) label: RunLabel,
    pub(crate) head: Head,
    /// No turn of its run has been answered yet.
    pub(crate) is_first_turn: bool,
    pub(crate) briefing: Option<Briefing>,
    pub(crate) assignment: Option<Assignment>,
}

/// The inner error refuses the request, and nothing is written then.
pub(crate) fn begin(
    connection: &Connection,
    head: Head,
) -> rusqlite::Result<Result<Begun, ApiError>> {
    let choice = match playbook::Choice::of(connection, &head)? {
        Ok(choice) => choice,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let place = match placement::find(connection, &head)? {
        Some(place) => place,
        None => start_run(connection, &head)?,
    };
    let mut describe = connection.prepare_cached(
        "SELECT name, task, (SELECT count(*) + 1 FROM steps WHERE run = runs.id),
            NOT EXISTS (SELECT 1 FROM steps
                WHERE run = runs.id AND outcome = 'answered' AND prompt NOTNULL)
        FROM runs WHERE id = ?",
    )?;
    let (run, known_task, step, is_first_turn): (_, Option<String>, _, _) =
        describe.query_row([place.run], |row| row.try_into())?;
    if let (Some(known), Some(named)) = (&known_task, &head.names.task)
        && known != named
    {
        let message =
            format!("The run {run:?} is of the task {known:?}. Give this one a new name.");
        return Ok(Err(ApiError::invalid("reflexd", message)));
    }

    if head.names.run.is_some()
        && choice.contradicts(connection, &head, place.run, is_first_turn)?
    {
        let message = format!("The run {run:?} has another playbook. Give this one a new name.");
        return Ok(Err(ApiError::invalid("reflexd", message)));
    }

    let task = known_task.or(head.names.task.clone());
    let mut update = connection.prepare_cached(
        "UPDATE runs SET task = ?, opening = iif(opening = '', ?, opening),
            updated = max(updated, ?), privacy = max(privacy, ?),
            has_other_salts = has_other_salts OR salt != ?
        WHERE id = ?",
    )?;
    update.execute(params![
        task,
        head.opening,
        head.time,
        head.privacy as i64,
        head.salt,
        place.run
    ])?;

    if let Some(task) = task.as_ref().filter(|_| is_first_turn) {
        choice.assign(connection, &head, place.run, task)?;
    }
    let mut assignment = Assignment::load(connection, place.run)?;
    if let Some(assignment) = &mut assignment {
        assignment.follow(connection, &head, place.run)?;
    }
    Ok(Ok(Begun {
        id: insert(connection, &head, &place)?,
        run: place.run,
        label: RunLabel {
            run,
            task,
            step,
            recall: None,
            playbook: assignment.as_ref().map(|it| Box::new(it.label())),
        },
        head,
        is_first_turn,
        briefing: Briefing::load(connection, place.run)?,
        assignment,
    }))
}

/// A run without a name takes the digits of its first request, so an older ledger's runs have the
/// same names before and after they are moved.
fn start_run(connection: &Connection, head: &Head) -> rusqlite::Result<Place> {
    let made_up = format!("run_{}", head.request.trim_start_matches("req_"));
    let name = head.names.run.as_ref().unwrap_or(&made_up);
    let mut insert = connection.prepare_cached(
        "INSERT INTO runs (key, name, is_named, salt, opening, started, updated)
        VALUES (?1, ?2, ?3, ?4, '', ?5, ?5)",
    )?;
    let is_named = head.names.run.is_some();
    Ok(Place {
        run: insert.insert(params![head.key, name, is_named, head.salt, head.time])?,
        parent: None,
        parent_choice: None,
        supersedes: None,
    })
}

fn insert(connection: &Connection, head: &Head, place: &Place) -> rusqlite::Result<i64> {
    if let Some(step) = place.supersedes {
        connection.execute("UPDATE steps SET is_superseded = true WHERE id = ?", [step])?;
    }
    let mut insert = connection.prepare_cached(
        "INSERT INTO steps (run, request, conversation, time, path, prompt, parent, parent_choice)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
    )?;
    insert.insert(params![
        place.run,
        head.request,
        head.conversation_id,
        head.time,
        head.path,
        head.history.as_ref().map(History::prompt),
        place.parent,
        place.parent_choice,
    ])
}

impl Begun {
    /// Does nothing if the run has been deleted in the meantime.
    pub(crate) fn finish(
        self,
        connection: &Connection,
        exchange: Exchange,
    ) -> rusqlite::Result<()> {
        if !self.complete_row(connection, &exchange)? {
            return Ok(());
        }
        let prefill = exchange.conversation.as_ref().map(|chat| &*chat.prefill);
        let outputs = Outputs::new(
            exchange.choices,
            exchange.drafts,
            prefill.unwrap_or_default(),
        );
        if let Outcome::Answered(_) = exchange.outcome {
            self.insert_replies(connection, &outputs)?;
            if let Some(cue) = &self.head.cue {
                cue.store(connection, self.run)?;
            }
        }

        let record = Record {
            body: exchange.body,
            reply: exchange.reply.unwrap_or_else(|| "null".to_owned()),
            conversation: exchange.conversation,
            outputs,
        };
        let base = self.base(connection)?;
        packing::store(
            connection,
            &self.head.key,
            self.id,
            base,
            &record.to_bytes()?,
        )
    }

    /// Returns whether the row is still there.
    fn complete_row(&self, connection: &Connection, exchange: &Exchange) -> rusqlite::Result<bool> {
        let (outcome, answerer, cost_usd) = match &exchange.outcome {
            Outcome::Answered(answerer) => ("answered", Some(answerer), answerer.cost_usd),
            Outcome::Failed { cost_usd } => ("failed", None, *cost_usd),
            Outcome::Cancelled { cost_usd } => ("cancelled", None, *cost_usd),
        };
        let calls: usize = exchange.choices.iter().map(|each| each.calls.len()).sum();
        let mut update = connection.prepare_cached(
            "UPDATE steps SET outcome = ?, tier = ?, reason = ?, may_learn = ?, cost_usd = ?,
                calls = ?, input_tokens = ?, cached_tokens = ?, output_tokens = ?,
                conversation = coalesce(?, conversation), fresh_token_usd = ?, cached_token_usd = ?
            WHERE id = ?",
        )?;
        let rows = update.execute(params![
            outcome,
            answerer.map(|answerer| &answerer.tier),
            answerer.map(|answerer| &answerer.reason),
            answerer.map(|answerer| answerer.may_learn),
            cost_usd,
            calls as i64,
            exchange.usage.prompt_tokens as i64,
            exchange.usage.cached_tokens as i64,
            exchange.usage.generated_tokens as i64,
            exchange.conversation_id,
            exchange.token_prices.map(|(fresh, _)| fresh),
            exchange.token_prices.map(|(_, cached)| cached),
            self.id,
        ])?;
        Ok(rows > 0)
    }

    fn insert_replies(&self, connection: &Connection, outputs: &Outputs) -> rusqlite::Result<()> {
        let Some(history) = &self.head.history else {
            return Ok(());
        };
        let mut insert =
            connection.prepare_cached("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)")?;
        for (choice, output) in (0..).zip(&outputs.choices) {
            for hash in history.with_reply(&output.message) {
                insert.execute([hash, self.id, choice])?;
            }
        }
        Ok(())
    }

    /// The step that this one carries on, or else the run's latest on the same route.
    fn base(&self, connection: &Connection) -> rusqlite::Result<Option<i64>> {
        let mut select = connection.prepare_cached(
            "SELECT coalesce(parent, (SELECT other.id FROM steps AS other
                WHERE other.run = steps.run AND other.path = steps.path AND other.id != steps.id
                    AND other.outcome != 'unfinished'
                ORDER BY other.id DESC LIMIT 1))
            FROM steps WHERE id = ?",
        )?;
        select.query_row([self.id], |row| row.get(0))
    }
}
