//! One reply as a list of blocks that open, grow and close, which is how Responses and Messages both show it.

use reflexd_chat::{CacheReport, Event, Finish, Route, Usage};
use serde_json::Value;

use crate::routing::own_member;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(crate) struct Block {
    pub(crate) kind: Kind,
    /// For a call, its arguments.
    pub(crate) text: String,
    /// False if the length limit cut it off.
    pub(crate) is_complete: bool,
}

/// The number is the block's index.
pub(crate) enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
    Done,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub(crate) list: Vec<Block>,
    pub(crate) finish: Option<Finish>,
    pub(crate) route: Option<Route>,
    pub(crate) cache: Option<CacheReport>,
    pub(crate) usage: Usage,
    last_is_open: bool,
}

impl Blocks {
    pub(crate) fn absorb(&mut self, event: Event) -> Vec<Change> {
        let mut changes = Vec::new();
        match event {
            Event::Output { text, .. } if text.is_empty() => {}
            Event::Output { text, .. } => self.write(Some(Kind::Text), text, &mut changes),
            Event::Reasoning { text, .. } => self.write(Some(Kind::Reasoning), text, &mut changes),
            Event::CallStarted { id, name, .. } => {
                self.write(Some(Kind::Call { id, name }), String::new(), &mut changes)
            }
            Event::Arguments { text, .. } => self.write(None, text, &mut changes),
            Event::CallEnded { .. } => self.close(true, &mut changes),
            Event::Finished { reason, .. } => {
                self.close(!reason.is_cut(), &mut changes);
                self.finish = Some(reason);
            }
            Event::Cached(report) => self.cache = Some(report),
            Event::Routed(route) => self.route = Some(route),
            Event::Usage(usage) => {
                self.usage = usage;
                changes.push(Change::Done);
            }
        }
        changes
    }

    /// Adds the member `reflexd` to a reply.
    pub(crate) fn with_own_member(&self, mut object: Value) -> Value {
        if let Some(member) = own_member(self.route.as_ref(), self.cache.as_ref()) {
            object["reflexd"] = member;
        }
        object
    }

    /// Adds to the open block, after opening one of `kind` if it is of another.
    fn write(&mut self, kind: Option<Kind>, text: String, changes: &mut Vec<Change>) {
        let open = self
            .list
            .last()
            .filter(|_| self.last_is_open)
            .map(|block| &block.kind);
        if let Some(kind) = kind.filter(|kind| open != Some(kind)) {
            self.close(true, changes);
            changes.push(Change::Opened(self.list.len()));
            self.list.push(Block {
                kind,
                text: String::new(),
                is_complete: false,
            });
            self.last_is_open = true;
        }
        if let Some(block) = self.list.last_mut().filter(|_| !text.is_empty()) {
            block.text += &text;
            changes.push(Change::Grew(self.list.len() - 1, text));
        }
    }

    fn close(&mut self, is_complete: bool, changes: &mut Vec<Change>) {
        if let Some(block) = self
            .list
            .last_mut()
            .filter(|_| std::mem::take(&mut self.last_is_open))
        {
            block.is_complete = is_complete;
            changes.push(Change::Closed(self.list.len() - 1));
        }
    }
}
