//! Sums the work in the ledger that no client got anything for.

use reflexd_database::StoreError;

use super::reader::{LedgerReader, TIME_CONDITION};

/// What one key has paid for requests that failed, or whose client left.
pub struct UnansweredCalls {
    pub key: String,
    pub unanswered: i64,
    pub tokens: i64,
    pub cost_usd: Option<f64>,
    /// The number of all its requests that an upstream has worked on.
    pub all: i64,
}

/// The chat turns of one key for which the local model has written a draft.
pub struct DraftTotals {
    pub key: String,
    pub drafts: i64,
    pub kept: i64,
    /// What the local model has computed for the others.
    pub wasted_tokens: i64,
}

impl LedgerReader {
    pub fn unanswered_calls(&self) -> Result<Vec<UnansweredCalls>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT key, sum(outcome != 'answered'),
                sum(iif(outcome = 'answered', 0, upstream_input_tokens + upstream_output_tokens)),
                sum(iif(outcome = 'answered', NULL, cost_usd)),
                count(*)
            FROM decisions WHERE {TIME_CONDITION} AND {key_condition} AND upstream_input_tokens > 0
            GROUP BY key"
        );
        self.query_all(&query, self.filter_values(), |row| {
            Ok(UnansweredCalls {
                key: row.get(0)?,
                unanswered: row.get(1)?,
                tokens: row.get(2)?,
                cost_usd: row.get(3)?,
                all: row.get(4)?,
            })
        })
    }

    /// Drafts that are replaced so that the judge can learn are left out.
    pub fn draft_totals(&self) -> Result<Vec<DraftTotals>, StoreError> {
        let key_condition = self.key_condition();
        let query = format!(
            "SELECT key, count(*), sum(tier = 'local'),
                sum(iif(tier = 'local', 0,
                    local_input_tokens - local_cached_tokens + local_output_tokens))
            FROM decisions WHERE {TIME_CONDITION} AND {key_condition}
                AND kind = 'chat' AND outcome = 'answered' AND local_output_tokens > 0
                AND reason IN
                    ('confident', 'doubtful', 'unfamiliar', 'truncated', 'invalid', 'looping')
            GROUP BY key"
        );
        self.query_all(&query, self.filter_values(), |row| {
            Ok(DraftTotals {
                key: row.get(0)?,
                drafts: row.get(1)?,
                kept: row.get(2)?,
                wasted_tokens: row.get(3)?,
            })
        })
    }
}
