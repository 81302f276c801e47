//! Keeps a task's entries and shares in the file, and carries out the trial's verdicts.
//!
//! A verdict is written in the transaction of the run or reward that led to it, so a crash can lose
//! both but never one.

use std::rc::Rc;

use rusqlite::{Row, params};
use tracing::info;

use super::stored::{Status, set_status};
use super::task::Task;
use crate::format::{damaged, from_json, to_json};
use crate::trial::{
    Arm, Entry, MAX_TRIAL_RUNS, Record, Score, Shares, Trial, Verdict, WATCHED_RUNS, review_period,
};

impl Task<'_> {
    /// Draws an arm for a new run, and returns it with the number of the run's entry.
    pub(super) fn draw(&mut self) -> rusqlite::Result<(Arm, i64)> {
        let arm = self.shares()?.choose(fastrand::f64());
        let number = self.entries;
        self.entries += 1;
        let insert = "INSERT INTO entries (task, number, playbook) VALUES (?, ?, ?)";
        self.connection
            .execute(insert, params![self.id, number, arm])?;
        let count = "UPDATE tasks SET entries = ? WHERE id = ?";
        self.connection.execute(count, [self.entries, self.id])?;
        self.review_if_due()?;
        Ok((arm, number))
    }

    /// A later reward replaces an entry's earlier one, and keeps its place.
    pub(super) fn score(&self, number: i64, run: i64) -> rusqlite::Result<()> {
        let count = "UPDATE tasks SET rewards = rewards + 1 WHERE id = ? RETURNING rewards";
        let order: i64 = self
            .connection
            .query_row(count, [self.id], |row| row.get(0))?;
        let mut update = self.connection.prepare_cached(
            "WITH costs (usd, tokens) AS (
                SELECT cost_usd, input_tokens + output_tokens FROM steps WHERE run = ?1
                UNION ALL SELECT cost_usd, 0 FROM briefings WHERE run = ?1
                UNION ALL SELECT cost_usd, tokens FROM own_playbooks WHERE run = ?1)
            UPDATE entries SET reward = (SELECT reward FROM runs WHERE id = ?1),
                reward_order = coalesce(reward_order, ?2), delay = coalesce(delay, ?3),
                cost_usd = (SELECT iif(count(usd) = count(*), sum(usd), NULL) FROM costs),
                tokens = (SELECT sum(costs.tokens) FROM costs)
            WHERE task = ?4 AND number = ?5",
        )?;
        update.execute([run, order, self.entries - 1 - number, self.id, number])?;
        self.review_if_due()
    }

    fn review_if_due(&self) -> rusqlite::Result<()> {
        let count =
            "UPDATE tasks SET unreviewed = unreviewed + 1 WHERE id = ? RETURNING unreviewed";
        let unreviewed: i64 = self
            .connection
            .query_row(count, [self.id], |row| row.get(0))?;
        if unreviewed >= review_period(self.entries) {
            self.review()?;
        }
        Ok(())
    }

    /// This also sets the shares, so it follows every change to the task.
    pub(super) fn review(&self) -> rusqlite::Result<()> {
        let reset = "UPDATE tasks SET unreviewed = 0 WHERE id = ?";
        self.connection.execute(reset, [self.id])?;
        self.forget_old_entries()?;

        let mut trial = self.trial()?;
        let has_rivals = trial.fallback.is_some() || !trial.candidates.is_empty();
        if self.is_pinned || !has_rivals {
            return self.set_shares(&Shares::only(trial.incumbent));
        }
        let starts = trial
            .candidates
            .iter()
            .map(|candidate| candidate.first_entry);
        let entries = self.entries_from(starts.fold(self.entries - WATCHED_RUNS, i64::min))?;
        let record = Record::new(&entries);
        while let Some(verdict) = trial.review(&record) {
            self.carry_out(verdict, &trial, &record)?;
            trial = self.trial()?;
        }
        self.set_shares(&trial.shares(&record))
    }

    fn carry_out(&self, verdict: Verdict, trial: &Trial, record: &Record) -> rusqlite::Result<()> {
        let after = |arm| format!("after {} scored runs", record.scores_of(arm).len());
        let gain = |arm| {
            let difference = record.gain(arm, trial.incumbent).difference();
            record.unscaled(difference.unwrap_or_default()).abs()
        };
        let (event, reason) = match verdict {
            Verdict::Better(arm) => {
                let reason = format!("Its reward was {:.3} higher, {}.", gain(arm), after(arm));
                self.promote(arm, false, &reason)?;
                ("promoted", reason)
            }
            Verdict::Cheaper(arm) => {
                let reason = format!("It had the same reward at a lower cost, {}.", after(arm));
                self.promote(arm, true, &reason)?;
                ("promoted", reason)
            }
            Verdict::Worse(arm) => {
                let reason = format!("Its reward was {:.3} lower, {}.", gain(arm), after(arm));
                set_status(self.connection, arm, Status::Lost, &reason)?;
                ("dropped", reason)
            }
            Verdict::Inconclusive(arm) => {
                let reason = format!("It had shown no gain {}.", after(arm));
                set_status(self.connection, arm, Status::Lost, &reason)?;
                ("dropped", reason)
            }
            Verdict::RewardRegressed => {
                let reason = "Its latest runs earned less than those of the one before it.";
                self.roll_back(reason)?;
                ("rolled back", reason.to_owned())
            }
            Verdict::CostRegressed => {
                let reason = "Its latest runs cost more than those of the one before it.";
                self.roll_back(reason)?;
                ("rolled back", reason.to_owned())
            }
        };
        info!(
            "a playbook of the task {:?} is {event}. {reason}",
            self.name
        );
        Ok(())
    }

    /// Those of the next run.
    pub(super) fn shares(&self) -> rusqlite::Result<Shares> {
        let query = "SELECT shares FROM shares WHERE task = ? ORDER BY first_entry DESC LIMIT 1";
        let mut select = self.connection.prepare_cached(query)?;
        select.query_row([self.id], read_shares)
    }

    pub(super) fn set_shares(&self, shares: &Shares) -> rusqlite::Result<()> {
        let pairs: Vec<(i64, f64)> = shares
            .0
            .iter()
            .map(|&(arm, share)| (arm.0, share))
            .collect();
        let mut replace = self
            .connection
            .prepare_cached("REPLACE INTO shares VALUES (?, ?, ?)")?;
        replace.execute(params![self.id, self.entries, to_json(&pairs)?])?;
        Ok(())
    }

    pub(super) fn entries_from(&self, first: i64) -> rusqlite::Result<Vec<Entry>> {
        let mut select = self.connection.prepare_cached(
            "SELECT first_entry, shares FROM shares WHERE task = ?1 AND first_entry >= coalesce(
                (SELECT max(first_entry) FROM shares WHERE task = ?1 AND first_entry <= ?2), 0)
            ORDER BY first_entry",
        )?;
        let read = |row: &Row<'_>| Ok((row.get(0)?, Rc::new(read_shares(row)?)));
        let periods = select.query_map([self.id, first], read)?;
        let periods: Vec<(i64, Rc<Shares>)> = periods.collect::<Result<_, _>>()?;

        let mut select = self.connection.prepare_cached(
            "SELECT number, playbook, reward, cost_usd, tokens, reward_order, delay
            FROM entries WHERE task = ? AND number >= ? ORDER BY number",
        )?;
        let entries = select.query_map([self.id, first], |row| {
            let number = row.get(0)?;
            let begun = periods.partition_point(|&(start, _)| start <= number);
            let period = periods[..begun].last();
            let (_, shares) = period.ok_or_else(|| damaged("an entry has no shares"))?;
            Ok(Entry {
                number,
                arm: row.get(1)?,
                shares: Rc::clone(shares),
                score: read_score(row)?,
            })
        })?;
        entries.collect()
    }

    fn forget_old_entries(&self) -> rusqlite::Result<()> {
        let first_kept = [self.id, self.entries - MAX_TRIAL_RUNS];
        let entries = "DELETE FROM entries WHERE task = ? AND number < ?";
        self.connection.execute(entries, first_kept)?;
        let shares = "DELETE FROM shares WHERE task = ?1 AND first_entry <
            (SELECT max(first_entry) FROM shares WHERE task = ?1 AND first_entry <= ?2)";
        self.connection.execute(shares, first_kept)?;
        Ok(())
    }
}

fn read_shares(row: &Row<'_>) -> rusqlite::Result<Shares> {
    let pairs: Vec<(i64, f64)> = from_json(row, "shares")?;
    let shares = pairs.into_iter().map(|(id, share)| (Arm(id), share));
    Ok(Shares(shares.collect()))
}

fn read_score(row: &Row<'_>) -> rusqlite::Result<Option<Score>> {
    let Some(reward) = row.get(2)? else {
        return Ok(None);
    };
    Ok(Some(Score {
        reward,
        cost_usd: row.get(3)?,
        tokens: row.get(4)?,
        order: row.get(5)?,
        delay: row.get(6)?,
    }))
}
