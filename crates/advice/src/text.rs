//! Sets advice out for the terminal.

use reflexd_formatting::{counted, dollars, indented, listed, printable};

use crate::Advice;
use crate::finding::Finding;

impl Advice {
    pub fn text(&self) -> String {
        let mut text = String::new();
        for (position, finding) in self.findings.iter().enumerate() {
            text += &format!("{}. {}\n", position + 1, printable(&finding.summary));
            text += &indented(&details(finding));
            text.push('\n');
        }

        let found = match self.findings.len() {
            0 => "no waste".to_owned(),
            count => counted(count, "thing") + " to change",
        };
        let runs = counted(self.runs, "run");
        text += &format!(
            "Found {found} in {runs} with {}.\n",
            counted(self.steps, "chat turn")
        );
        if !self.damaged_runs.is_empty() {
            text += &format!(
                "These runs could not be read in full: {:?}\n",
                self.damaged_runs
            );
        }
        text
    }
}

fn details(finding: &Finding) -> String {
    let tokens = counted(finding.tokens as usize, "token");
    let price = finding.usd.map_or("an unknown price".to_owned(), dollars);
    let mut lines = vec![
        format!("At stake: {tokens} and {price}"),
        format!("Evidence: {}", finding.evidence),
        format!("Cure:     {}", finding.cure),
    ];

    let mut places = Vec::new();
    if !finding.key.is_empty() {
        places.push(format!("the key {}", finding.key));
    }
    if let Some(task) = &finding.task {
        places.push(format!("the task {task}"));
    }
    if !finding.runs.is_empty() {
        places.push(format!(
            "runs such as {}",
            listed(finding.runs.iter().cloned())
        ));
    }
    if !places.is_empty() {
        lines.push(format!("Seen in:  {}", places.join(", ")));
    }
    lines.join("\n")
}
