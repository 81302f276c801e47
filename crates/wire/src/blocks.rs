//! One reply as a list of blocks that open, grow and close, which is how Responses and Messages
//! both show it.

use reflexd_chat::passback::{Passback, PassbackItem};
use reflexd_chat::{CacheReport, Event, FinishReason, Prompt, Query, Route, RunLabel, Usage};
use serde_json::Value;

use crate::extension::extension_body;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum BlockKind {
    Reasoning,
    Text,
    Refusal,
    Call { id: String, name: String },
}

pub(crate) struct Block {
    pub(crate) kind: BlockKind,
    /// A call's text is its arguments.
    pub(crate) text: String,
    /// This is false while the block is open, and stays so if the reply is cut off inside it.
    pub(crate) is_complete: bool,
    /// What an upstream wants back with this reasoning. A text has at most its phase here.
    pub(crate) passback: Passback,
}

/// What an event did to the list. The number is the block's index.
pub(crate) enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
    Done,
}

/// Where a protocol puts the phase of a text.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum PhasePlace {
    OnTheText,
    #[default]
    WithTheReasoning,
}

#[derive(Default)]
pub(crate) struct Blocks {
    pub(crate) list: Vec<Block>,
    pub(crate) finish: Option<FinishReason>,
    pub(crate) usage: Usage,
    run: Option<RunLabel>,
    route: Option<Route>,
    cache: Option<CacheReport>,
    last_is_open: bool,
    phase_place: PhasePlace,
    /// Whether a passback may have a block to itself. A client that asks for neither tools nor
    /// reasoning may take the first block for the answer.
    adds_empty_reasoning: bool,
    /// Each of these gets a block of reasoning, once another block follows. Clients take reasoning
    /// at the end for the start of another turn.
    waiting: Vec<Passback>,
    next_phase: Option<PassbackItem>,
}

impl Blocks {
    pub(crate) fn new(query: &Query, phase_place: PhasePlace) -> Self {
        let adds_empty_reasoning = query.prompts.iter().any(|prompt| match prompt {
            Prompt::Chat(chat) => !chat.tools.is_empty() || chat.thinking == Some(true),
            Prompt::Text(_) | Prompt::Tokens(_) | Prompt::Infill(_) => false,
        });
        Self {
            phase_place,
            adds_empty_reasoning,
            ..Self::default()
        }
    }

    pub(crate) fn apply(&mut self, event: Event) -> Vec<Change> {
        let mut changes = Vec::new();
        match event {
            Event::Joined(label) => self.run = Some(label),
            Event::Prompted { .. } | Event::Sampled { .. } | Event::Drafted(_) => {}
            Event::Output { text, .. } if text.is_empty() => {}
            Event::Output { text, .. } => {
                self.ensure_open(BlockKind::Text, &mut changes);
                self.append(text, &mut changes);
            }
            Event::Reasoning { text, .. } => {
                self.ensure_open(BlockKind::Reasoning, &mut changes);
                self.append(text, &mut changes);
            }
            Event::Refusal { text, .. } => {
                self.ensure_open(BlockKind::Refusal, &mut changes);
                self.append(text, &mut changes);
            }
            Event::Passback { passback, .. } => self.add_passback(passback, &mut changes),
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

    /// Adds the member `reflexd` to a reply, if there is anything to say in it.
    pub(crate) fn with_extension(&self, mut reply: Value) -> Value {
        let extension = extension_body(self.route.as_ref(), self.cache.as_ref(), self.run.as_ref());
        if let Some(extension) = extension {
            reply["reflexd"] = extension;
        }
        reply
    }

    fn add_passback(&mut self, mut passback: Passback, changes: &mut Vec<Change>) {
        if self.phase_place == PhasePlace::OnTheText {
            let is_phase = |item: &mut PassbackItem| matches!(item, PassbackItem::Phase(_));
            let phase = passback.items.extract_if(.., is_phase).last();
            self.next_phase = phase.or(self.next_phase.take());
        }
        if passback.is_empty() {
            return;
        }

        match self.list.last_mut() {
            Some(block) if self.last_is_open && block.kind == BlockKind::Reasoning => {
                block.passback = passback;
                self.close(true, changes);
            }
            // Reasoning between two calls would split the turn, and part a call from its result.
            Some(block) if matches!(block.kind, BlockKind::Call { .. }) => {}
            _ if self.adds_empty_reasoning => self.waiting.push(passback),
            _ => {}
        }
    }

    /// Opens a block of this kind, unless the open block is one already.
    fn ensure_open(&mut self, kind: BlockKind, changes: &mut Vec<Change>) {
        let is_open = self.last_is_open && self.list.last().is_some_and(|block| block.kind == kind);
        let phase = self.next_phase.take_if(|_| kind == BlockKind::Text);
        if is_open && phase.is_none() {
            return;
        }
        for passback in std::mem::take(&mut self.waiting) {
            self.open(BlockKind::Reasoning, passback, changes);
        }
        let passback = Passback {
            origin: None,
            items: Vec::from_iter(phase),
        };
        self.open(kind, passback, changes);
    }

    fn open(&mut self, kind: BlockKind, passback: Passback, changes: &mut Vec<Change>) {
        self.close(true, changes);
        changes.push(Change::Opened(self.list.len()));
        self.list.push(Block {
            kind,
            text: String::new(),
            is_complete: false,
            passback,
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
