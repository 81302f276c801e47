//! Has a model read a task's failed and successful runs, and propose a small change to a playbook.
//!
//! `reading` gathers what the model may see, `reflection` asks it, and `edits` makes the new
//! playbook of its answers.

mod edits;
mod reading;
mod reflection;

use reflexd_chat::{ApiError, ErrorKind, Privacy};
use reflexd_wire::playbooks::{Playbook, ProposalRequest};
use rusqlite::Connection;
use serde::Serialize;
use tracing::error;

pub use self::edits::{Action, Change};
use self::reading::{Material, Request};
use self::reflection::Answer;
use super::Playbooks;
use super::author::{Author, Expense};
use super::manage::Addition;
use super::report::PlaybookReport;
use super::stored::Status;
use super::task::{Failure, Task, nested};
use crate::trial::Arm;

#[derive(Serialize)]
pub struct Proposal {
    playbook: Option<PlaybookReport>,
    /// Why there is none.
    cause: Option<&'static str>,
    failed_runs: usize,
    successful_runs: usize,
    cost_usd: Option<f64>,
    tokens: usize,
}

/// A changed playbook that has yet to be stored.
struct Revision {
    playbook: Playbook,
    changes: Vec<Change>,
    base: Arm,
    privacy: Privacy,
}

impl Playbooks {
    /// The proposal is stored, and gets no run until it is accepted.
    pub async fn propose(
        &self,
        key: String,
        task: String,
        request: ProposalRequest,
        author: &impl Author,
    ) -> Result<Proposal, ApiError> {
        let request = Request {
            key: key.clone(),
            task: task.clone(),
            base: request.base,
            runs: request.runs,
            barred_tiers: self.search.barred_tiers.clone(),
            max_privacy: self.sharing.max_privacy(author.is_upstream()),
        };
        let material = self.read(request).await?;

        let mut expense = Expense::NONE;
        let answers = reflection::ask(&material, author, &mut expense).await?;
        let (playbook, changes) = edits::revise(&material, &answers);
        let mut proposal = Proposal {
            playbook: None,
            cause: Some(why_nothing(&material, &answers)),
            failed_runs: material.failed.len(),
            successful_runs: material.successful.len(),
            cost_usd: expense.usd,
            tokens: expense.tokens,
        };
        if changes.is_empty() {
            return Ok(proposal);
        }

        let revision = Revision {
            playbook,
            changes,
            base: material.base_arm,
            privacy: material.privacy,
        };
        let keep = move |file: &Connection| nested(keep(file, &key, &task, &revision));
        proposal.playbook = self.runs.write(keep).await??;
        proposal.cause = proposal
            .playbook
            .is_none()
            .then_some("The task has had that playbook before.");
        Ok(proposal)
    }

    async fn read(&self, request: Request) -> Result<Material, ApiError> {
        let runs = self.runs.clone();
        let read = move || {
            let material = nested(Material::read(&runs.connect()?, &request));
            material.map_err(|error| runs.error(error))
        };
        let cause = match tokio::task::spawn_blocking(read).await {
            Ok(Ok(material)) => return material,
            Ok(Err(cause)) => cause.to_string(),
            Err(cause) => cause.to_string(),
        };
        error!("cannot read a task's runs: {cause}");
        let message = "The task's runs cannot be read. The server's log says why.";
        Err(ApiError::new(ErrorKind::Internal, message))
    }
}

fn why_nothing(material: &Material, answers: &[Answer]) -> &'static str {
    if material.failed.is_empty() {
        "All the runs have the same reward, of 1 or more, so no model was asked."
    } else if !answers.iter().any(Answer::is_usable) {
        "The model's reply was not the JSON that it was asked for, or its lines were too long."
    } else {
        "The model found nothing new to change."
    }
}

/// A playbook that the task has had before is not stored again.
fn keep(
    connection: &Connection,
    key: &str,
    task: &str,
    revision: &Revision,
) -> Result<Option<PlaybookReport>, Failure> {
    let task = Task::find_or_create(connection, key, task)?;
    let playbooks = task.playbooks()?;
    if let Some(twin) = playbooks
        .iter()
        .rfind(|each| each.playbook == revision.playbook)
    {
        let is_open = twin.status == Status::Proposed;
        return Ok(is_open.then(|| task.report_on(twin)).transpose()?);
    }

    let count = "UPDATE tasks SET proposals = proposals + 1 WHERE id = ? RETURNING proposals";
    let number: i64 = connection.query_row(count, [task.id], |row| row.get(0))?;
    let stored = task.store(&Addition {
        name: &format!("improve-{number}"),
        playbook: &revision.playbook,
        privacy: revision.privacy,
        base: Some(revision.base),
        changes: &revision.changes,
    })?;
    Ok(Some(task.report_on(&stored)?))
}
