//! Records how a local answer compares with the teacher's, and takes corrections.

use reflexd_chat::LOCAL;
use rusqlite::{Connection, Transaction, params};

use super::Ledger;
use super::entry::Entry;

/// Options are numbered in the order of their head, so that no name need be stored.
#[derive(Clone, Copy)]
pub(crate) struct Comparison {
    pub(crate) answer: usize,
    pub(crate) label: usize,
    pub(crate) probability: f64,
    pub(crate) is_sampled: bool,
    /// Whether the client got the local answer.
    pub(crate) was_given: bool,
    /// The options of a pooled choice vary, so their numbers mean nothing.
    pub(crate) is_pooled: bool,
}

impl Comparison {
    pub(super) fn is_wrong(self) -> bool {
        self.answer != self.label
    }
}

impl Entry {
    /// A share that counted an agreement outside the sample would be biased. So that is stored only
    /// if the client got the local answer, which feedback may yet prove wrong.
    pub(super) fn add_comparison(&self, connection: &Connection) -> rusqlite::Result<()> {
        let Some(comparison) = self.comparison else {
            return Ok(());
        };
        let was_given = comparison.was_given && self.is_answer() && self.route.answered_by == LOCAL;
        let is_shown = comparison.is_sampled || comparison.is_wrong() || was_given;
        if self.head.is_empty() || comparison.is_pooled || !is_shown {
            return Ok(());
        }

        // An audit may come before its decision's own row, or after feedback.
        let insert = "INSERT INTO comparisons VALUES (?, ?, ?, ?, ?, ?, ?, ?, 0)
            ON CONFLICT DO UPDATE SET sampled = 1, label = iif(corrected, label, excluded.label)
            WHERE excluded.sampled";
        connection.prepare_cached(insert)?.execute(params![
            self.route.id,
            self.time.as_millisecond(),
            self.head,
            comparison.is_sampled,
            comparison.was_given,
            comparison.probability,
            comparison.answer as i64,
            comparison.label as i64,
        ])?;
        Ok(())
    }
}

impl Ledger {
    /// Replaces the teacher's label, if the decision has a comparison.
    pub async fn correct(&self, decision: String, label: usize) {
        let update = move |transaction: &Transaction<'_>| {
            let update = "UPDATE comparisons SET label = ?, corrected = 1 WHERE id = ?";
            transaction.execute(update, params![label as i64, decision])
        };
        self.database
            .submit(|writer| writer.commit(update))
            .await
            .ok();
    }

    /// A question that is asked again gets the same head's id, and must not inherit these.
    pub async fn forget_comparisons(&self, head: String) {
        let delete = move |transaction: &Transaction<'_>| {
            transaction.execute("DELETE FROM comparisons WHERE head = ?", [head])
        };
        self.database
            .submit(|writer| writer.commit(delete))
            .await
            .ok();
    }
}
