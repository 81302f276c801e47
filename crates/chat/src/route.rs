//! Who gave an answer, why, and at what cost.

/// The name of the served model, and of the tier that it is.
pub const LOCAL: &str = "local";

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// Names its row in the ledger.
    pub id: String,
    /// `LOCAL`, or an upstream's name.
    pub tier: String,
    pub reason: Reason,
    /// How sure the judge was of the local answer, if there was one.
    pub probability: Option<f64>,
    /// The share of the judge's whole vocabulary that the labels held.
    pub label_mass: Option<f64>,
    pub cost_usd: f64,
    /// Why this answer is not from the tier that should have given it.
    pub degraded: Option<String>,
}

/// Why an answer stayed local, or had to go up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Confident,
    /// The policy is `local`.
    Policy,
    NoUpstream,
    Doubtful,
    /// The request named an upstream.
    Pinned,
    TooLong,
    Images,
    /// The local model cannot take the request for another reason.
    Unsupported,
    Truncated,
    Invalid,
    Looping,
    Stuck,
    /// An earlier turn of the conversation went up.
    Sticky,
}

impl Reason {
    /// Clients and the ledger depend on these.
    pub fn name(self) -> &'static str {
        match self {
            Self::Confident => "confident",
            Self::Policy => "policy",
            Self::NoUpstream => "no_upstream",
            Self::Doubtful => "doubtful",
            Self::Pinned => "pinned",
            Self::TooLong => "too_long",
            Self::Images => "images",
            Self::Unsupported => "unsupported",
            Self::Truncated => "truncated",
            Self::Invalid => "invalid",
            Self::Looping => "looping",
            Self::Stuck => "stuck",
            Self::Sticky => "sticky",
        }
    }
}
