//! Sums up the forecasts that were recorded in shadow, for each question and loss budget.

use std::cmp::Reverse;
use std::collections::HashMap;

use reflexd_database::StoreError;
use reflexd_wire::Policy;
use rusqlite::Row;
use serde::Serialize;

use super::reader::LedgerReader;
use crate::threshold::max_loss_of;

/// The latest answers are one in this many, up to a limit.
const LATEST_PART: i64 = 4;
const MAX_LATEST: i64 = 1000;

/// What one loss budget would have done with one question.
#[derive(Serialize)]
pub struct Outlook {
    pub key: String,
    /// It is `chat` for the turns that are not decisions, and empty for the questions that had not
    /// recurred.
    pub head: String,
    /// The name that the question had in a recent request.
    pub question: Option<String>,
    pub max_loss: f64,
    /// The policy that has this budget, if one does.
    pub policy: Option<&'static str>,
    /// These include the time that the question took to learn.
    pub all: OutlookSums,
    /// These say what to expect of the real policy.
    pub latest: OutlookSums,
}

#[derive(Serialize)]
pub struct OutlookSums {
    pub answers: i64,
    pub kept: i64,
    /// It is `None` if answers would have been kept, and none was compared with the teacher's.
    pub loss: Option<f64>,
    /// Each amount is `None` if no answer had a price.
    pub spent_usd: Option<f64>,
    pub saved_usd: Option<f64>,
}

struct Block {
    /// The key, the head and the budget.
    group: (String, String, f64),
    question: Option<String>,
    answers: i64,
    kept: i64,
    compared: i64,
    lost: i64,
    priced: i64,
    spent_usd: f64,
    saved_usd: f64,
}

impl LedgerReader {
    /// The most asked question comes first, and within it the loosest budget.
    pub fn outlooks(&self) -> Result<Vec<Outlook>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT * FROM forecasts WHERE day >= ?1 AND {key_condition}
            ORDER BY key DESC, head DESC, max_loss DESC, block DESC"
        );
        let blocks = self.query_all(&query, self.filter_values(), read_block)?;
        let groups = blocks.chunk_by(|a, b| a.group == b.group);
        let mut outlooks: Vec<Outlook> = groups.filter_map(outlook).collect();

        let mut most_answers: HashMap<String, i64> = HashMap::new();
        for outlook in &outlooks {
            let most = most_answers.entry(outlook.head.clone()).or_default();
            *most = outlook.all.answers.max(*most);
        }
        outlooks.sort_by_key(|outlook| Reverse(most_answers[&outlook.head]));
        Ok(outlooks)
    }
}

fn read_block(row: &Row<'_>) -> rusqlite::Result<Block> {
    let count = |column: &str| row.get::<_, u32>(column).map(i64::from);
    Ok(Block {
        group: (row.get("key")?, row.get("head")?, row.get("max_loss")?),
        question: row.get("question")?,
        answers: count("answers")?,
        kept: count("kept")?,
        compared: count("compared")?,
        lost: count("lost")?,
        priced: count("priced")?,
        spent_usd: row.get("spent_usd")?,
        saved_usd: row.get("saved_usd")?,
    })
}

/// `blocks` are those of one group, newest first.
fn outlook(blocks: &[Block]) -> Option<Outlook> {
    let all = sum(blocks);
    let newest = blocks.first().filter(|_| all.answers > 0)?;

    let mut missing = (all.answers / LATEST_PART).clamp(1, MAX_LATEST);
    let mut latest_blocks = 0;
    for block in blocks {
        if missing <= 0 {
            break;
        }
        missing -= block.answers;
        latest_blocks += 1;
    }

    let (key, head, max_loss) = newest.group.clone();
    let mut policies = Policy::WITH_A_BUDGET.into_iter();
    Some(Outlook {
        key,
        question: newest.question.clone().filter(|_| !head.is_empty()),
        head,
        max_loss,
        policy: policies
            .find(|&policy| max_loss_of(policy) == max_loss)
            .map(Policy::name),
        all,
        latest: sum(&blocks[..latest_blocks]),
    })
}

fn sum(blocks: &[Block]) -> OutlookSums {
    let count = |read: fn(&Block) -> i64| blocks.iter().map(read).sum::<i64>();
    let answers = count(|block| block.answers);
    let kept = count(|block| block.kept);
    let compared = count(|block| block.compared);
    let lost = count(|block| block.lost);
    let is_priced = count(|block| block.priced) > 0;
    let usd = |read: fn(&Block) -> f64| is_priced.then(|| blocks.iter().map(read).sum());

    // Where an earlier upstream answers, only the audited share of what is kept is compared.
    let loss = match (kept, compared) {
        (0, _) => Some(0.0),
        (_, 0) => None,
        _ => Some(lost as f64 / compared as f64 * kept as f64 / answers.max(1) as f64),
    };
    OutlookSums {
        answers,
        kept,
        loss,
        spent_usd: usd(|block| block.spent_usd),
        saved_usd: usd(|block| block.saved_usd),
    }
}
