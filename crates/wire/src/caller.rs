//! Who sent a request, as far as its API key tells.

/// The default caller is one that has no key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caller {
    /// Callers with different scopes share no cache, stored responses or learned heads.
    pub scope: String,
    /// The key's name in the ledger and the log. It is empty on a server that checks no keys.
    pub name: String,
    pub is_operator: bool,
    pub daily_budget_usd: Option<f64>,
}
