//! Reads what a model is told of one run.

use reflexd_chat::{Conversation, Message, Privacy, Role};
use rusqlite::{Connection, named_params};

use super::standing::{Owner, Standing};
use crate::cue::request_in;
use crate::excerpt::{quoted, shortened};
use crate::packing;
use crate::record::Record;

/// A run's subagents may have longer turns than its own, so this many are tried.
const TURNS_TRIED: u32 = 16;

const MAX_ACTION_BYTES: usize = 400;

pub(crate) struct PastRun {
    pub(super) run: i64,
    pub(crate) privacy: Privacy,
    pub(crate) request: String,
    /// The messages that followed the request, with long texts shortened.
    pub(crate) course: Vec<Message>,
    /// The names of those that it was offered.
    pub(crate) tools: Vec<String>,
    pub(crate) reward: Option<f64>,
    pub(crate) note: Option<String>,
    /// The instructions that were written for it just in time.
    pub(crate) own_playbook: Option<String>,
}

impl PastRun {
    /// Returns `None` if the run is gone, or is not admitted. An index can lag behind the file, so
    /// that is decided here, in the transaction that reads the text.
    pub(crate) fn load(
        connection: &Connection,
        run: i64,
        barred_tiers: &str,
        admits: impl Fn(&Owner, &Standing) -> bool,
    ) -> rusqlite::Result<Option<Self>> {
        let snapshot = connection.unchecked_transaction()?;
        let query = format!(
            "SELECT {}, key, runs.salt, text, note, notes, instructions
            FROM runs CROSS JOIN cues ON cues.run = id LEFT JOIN briefings ON briefings.run = id
                LEFT JOIN own_playbooks ON own_playbooks.run = id
            WHERE id = :run",
            Standing::COLUMNS
        );
        let mut select = snapshot.prepare_cached(&query)?;
        let mut rows = select.query(named_params! {":barred_tiers": barred_tiers, ":run": run})?;
        let Some(row) = rows.next()? else {
            return Ok(None);
        };
        let standing = Standing::read(row)?;
        let owner = Owner {
            key: row.get("key")?,
            salt: row.get("salt")?,
        };
        if !admits(&owner, &standing) {
            return Ok(None);
        }

        let request: String = row.get("text")?;
        let own_notes: Option<String> = row.get("notes")?;
        let course = course(&snapshot, run, &request, own_notes.as_deref())?;
        Ok(Some(Self {
            run,
            privacy: standing.privacy,
            course: course.messages.into_iter().map(abridged).collect(),
            tools: course.tools.into_iter().map(|tool| tool.name).collect(),
            request,
            reward: standing.reward,
            note: row.get("note")?,
            own_playbook: row.get("instructions")?,
        }))
    }

    pub(crate) fn describe(&self, heading: &str, max_bytes: usize) -> String {
        let task = format!("Task: {}", quoted(&self.request, max_bytes / 4));
        let mut outcome = match self.reward {
            Some(reward) => format!("Reward: {}", quoted(&reward.to_string(), 24)),
            None => "Reward: unknown".to_owned(),
        };
        if let Some(note) = &self.note {
            outcome += &format!("\nFeedback: {}", quoted(note, max_bytes / 3));
        }
        let room = max_bytes.saturating_sub(task.len() + outcome.len());
        let actions = shortened(&actions(&self.course).join("\n"), room);
        format!("{heading}\n{task}\n{actions}\n{outcome}")
    }
}

/// Hundreds of runs may be held at once, and only the ends of a long text are ever shown.
fn abridged(message: Message) -> Message {
    let mut calls = message.calls;
    for call in &mut calls {
        call.arguments = shortened(&call.arguments, MAX_ACTION_BYTES);
    }
    Message {
        calls,
        ..Message::new(message.role, shortened(&message.text, MAX_ACTION_BYTES))
    }
}

fn actions(course: &[Message]) -> Vec<String> {
    let mut lines = Vec::new();
    for message in course {
        let label = match message.role {
            Role::System => continue,
            Role::User => "User said",
            Role::Assistant => "Agent said",
            Role::Tool => "Result",
        };
        let text = quoted(&message.text, MAX_ACTION_BYTES);
        if !text.is_empty() {
            lines.push(format!("{label}: {text}"));
        }
        for call in &message.calls {
            let call = format!("{} {}", call.name, call.arguments);
            lines.push(format!("Agent called: {}", quoted(&call, MAX_ACTION_BYTES)));
        }
    }
    lines
}

/// A turn repeats those before it, so the longest that has the request tells the run, however many
/// steps that has. A reward says nothing of the steps after it.
fn course(
    connection: &Connection,
    run: i64,
    request: &str,
    own_notes: Option<&str>,
) -> rusqlite::Result<Conversation> {
    let mut select = connection.prepare_cached(
        "SELECT id FROM (SELECT * FROM steps WHERE run = ?1 ORDER BY id
            LIMIT (SELECT coalesce(scored_steps, -1) FROM runs WHERE id = ?1))
        WHERE outcome = 'answered' AND prompt NOTNULL
        ORDER BY input_tokens DESC, id DESC LIMIT ?2",
    )?;
    let is_request = |each: &Message| each.role == Role::User && request_in(&each.text) == request;
    let mut longest = None;
    for step in select.query_map((run, TURNS_TRIED), |row| row.get(0))? {
        let mut chat = turn(connection, step?, own_notes)?;
        if let Some(position) = chat.messages.iter().position(is_request) {
            chat.messages.drain(..=position);
            return Ok(chat);
        }
        longest.get_or_insert(chat);
    }
    Ok(longest.unwrap_or_default())
}

/// A step's messages with its reply. The run's own notes are taken out, or a run that they drew on
/// would be recalled through them after its deletion.
fn turn(
    connection: &Connection,
    step: i64,
    own_notes: Option<&str>,
) -> rusqlite::Result<Conversation> {
    let Some(unpacked) = packing::load(connection, step, None)? else {
        return Ok(Conversation::default());
    };
    let record = Record::from_bytes(&unpacked.bytes)?;
    let mut chat = record.conversation.unwrap_or_default();
    let reply = record.outputs.choices.into_iter().next();
    chat.messages.extend(reply.map(|output| output.message));
    if let Some(notes) = own_notes {
        for message in &mut chat.messages {
            message.text = message.text.replace(notes, "");
        }
    }
    Ok(chat)
}
