//! Finds the waste that only the ledger has: work that gave no client an answer.

use reflexd_cascade::{DraftTotals, LedgerReader, UnansweredCalls};
use reflexd_experience::StoreError;

use crate::finding::{Finding, Kind, Stake};

const MIN_UNANSWERED: i64 = 5;
const UNANSWERED_SHARE: f64 = 0.1;
const MIN_DRAFTS: i64 = 20;
const KEPT_SHARE: f64 = 0.05;

pub(crate) fn findings(reader: &LedgerReader) -> Result<Vec<Finding>, StoreError> {
    let unanswered = reader
        .unanswered_calls()?
        .into_iter()
        .filter_map(unanswered_calls);
    let drafts = reader
        .draft_totals()?
        .into_iter()
        .filter_map(rejected_drafts);
    Ok(unanswered.chain(drafts).collect())
}

fn unanswered_calls(calls: UnansweredCalls) -> Option<Finding> {
    let UnansweredCalls {
        unanswered, all, ..
    } = calls;
    if unanswered < MIN_UNANSWERED || (unanswered as f64) < UNANSWERED_SHARE * all as f64 {
        return None;
    }
    let summary = "Upstreams are paid for requests that get no answer.".to_owned();
    let evidence = format!("{unanswered} of {all} billed requests failed, or their client left.");
    let stake = Stake {
        tokens: calls.tokens as f64,
        usd: calls.cost_usd,
    };
    Some(Finding {
        key: calls.key,
        ..Finding::new(Kind::UnansweredCalls, summary, evidence, stake)
    })
}

fn rejected_drafts(totals: DraftTotals) -> Option<Finding> {
    let DraftTotals { drafts, kept, .. } = totals;
    if drafts < MIN_DRAFTS || kept as f64 > KEPT_SHARE * drafts as f64 {
        return None;
    }
    let summary = "Turns wait for local drafts that are hardly ever kept.".to_owned();
    let evidence = format!("The judge kept {kept} of {drafts}.");
    let stake = Stake {
        tokens: totals.wasted_tokens as f64,
        ..Stake::default()
    };
    Some(Finding {
        key: totals.key,
        ..Finding::new(Kind::RejectedDrafts, summary, evidence, stake)
    })
}
