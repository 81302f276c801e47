//! Who sent a request, as far as its API key tells.

/// The default one has no key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Caller {
    /// Keeps its cache, its stored responses and its heads apart from others'.
    pub scope: String,
    /// What the ledger and the log call its key. Empty where keys are not checked.
    pub name: String,
    pub is_operator: bool,
    pub daily_budget_usd: Option<f64>,
}
