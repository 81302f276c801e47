//! One reply as a list of blocks that open, grow and close, which is how Responses and Messages
//! both show it.

use reflexd_chat::{CacheReport, Event, FinishReason, Route, Usage};
use serde_json::Value;

use crate::extension::extension_body;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum BlockKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(crate) struct Block {
    pub(crate) kind: BlockKind,
    /// A call's text is its arguments.
    pub(crate) text: String,
    /// This is false while the block is open, and stays so if the reply is cut off inside it.
    pub(crate) is_complete: bool,
}

/// What an event did to the list. The number is the block's index.
pub(crate) enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
    Done,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub(crate) list: Vec<Block>,
    pub(crate) finish: Option<FinishReason>,
    pub(crate) usage: Usage,
    route: Option<Route>,
    cache: Option<CacheReport>,
    last_is_open: bool,
}

impl Blocks {
    pub(crate) fn apply(&mut self, event: Event) -> Vec<Change> {
        let mut changes = Vec::new();
        match event {
            Event::Output { text, .. } if text.is_empty() => {}
            Event::Output { text, .. } => {
                self.ensure_open(BlockKind::Text, &mut changes);
                self.append(text, &mut changes);
            }
            Event::Reasoning { text, .. } => {
                self.ensure_open(BlockKind::Reasoning, &mut changes);
                self.append(text, &mut changes);
            }
            Event::CallStarted { id, name, .. } => {
                self.ensure_open(BlockKind::Call { id, name }, &mut changes);
            }
            Event::Arguments { text, .. } => self.append(text, &mut changes),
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

    /// Adds the member `reflexd` to a reply, if there is a route or a cache report to tell of.
    pub(crate) fn with_extension(&self, mut reply: Value) -> Value {
        if let Some(extension) = extension_body(self.route.as_ref(), self.cache.as_ref()) {
            reply["reflexd"] = extension;
        }
        reply
    }

    /// Opens a block of this kind, unless the open block is one already.
    fn ensure_open(&mut self, kind: BlockKind, changes: &mut Vec<Change>) {
        if self.last_is_open && self.list.last().is_some_and(|block| block.kind == kind) {
            return;
        }
        self.close(true, changes);

        changes.push(Change::Opened(self.list.len()));
        self.list.push(Block {
            kind,
            text: String::new(),
            is_complete: false,
        });
        self.last_is_open = true;
    }

    fn append(&mut self, text: String, changes: &mut Vec<Change>) {
        if !text.is_empty()
            && let Some(block) = self.list.last_mut()
        {
            block.text += &text;
            changes.push(Change::Grew(self.list.len() - 1, text));
        }
    }

    fn close(&mut self, is_complete: bool, changes: &mut Vec<Change>) {
        if self.last_is_open
            && let Some(block) = self.list.last_mut()
        {
            block.is_complete = is_complete;
            self.last_is_open = false;
            changes.push(Change::Closed(self.list.len() - 1));
        }
    }
}
