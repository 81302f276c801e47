//! A playbook as the server describes it, and its diff.

use reflexd_formatting::printable;
use serde::Deserialize;

#[derive(Clone, Deserialize)]
pub struct Playbook {
    pub name: String,
    version: u32,
    status: String,
    pub(crate) instructions: String,
    pub(crate) hide_tools: Vec<String>,
    stays_local: bool,
    base: Option<String>,
    pub(crate) changes: Vec<Change>,
}

#[derive(Clone, Deserialize)]
pub(crate) struct Change {
    action: Action,
    text: String,
    pub(crate) cause: String,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Add,
    Remove,
    HideTool,
}

impl Playbook {
    pub(crate) fn full_name(&self) -> String {
        format!("{}@{}", self.name, self.version)
    }

    pub(crate) fn answers_to(&self, name: &str) -> bool {
        self.name == name || self.full_name() == name
    }

    pub(crate) fn is_promoted(&self) -> bool {
        self.status == "promoted"
    }

    pub(crate) fn is_proposed(&self) -> bool {
        self.status == "proposed"
    }

    pub fn diff(&self) -> String {
        let base = self.base.as_deref().unwrap_or_default();
        let mut diff = format!("--- {base}\n+++ {}\n", self.name);
        for change in &self.changes {
            diff += &format!("{}\n    because: {}\n", change.line(), change.cause);
        }
        if self.stays_local {
            diff += "It draws on local runs, so no upstream will get its instructions.\n";
        }
        printable(&diff)
    }
}

impl Change {
    pub(crate) fn line(&self) -> String {
        match self.action {
            Action::Add => format!("+ {}", self.text),
            Action::Remove => format!("- {}", self.text),
            Action::HideTool => format!("+ hide the tool {}", self.text),
        }
    }
}
