//! Who gave an answer, why, and at what cost.

/// The name of the served model, which `Route::answered_by` holds when that model answered.
pub const LOCAL: &str = "local";

/// The model name under which the cascade chooses who answers.
pub const AUTO: &str = "auto";

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// The id of its row in the ledger.
    pub id: String,
    /// `LOCAL`, or an upstream's name.
    pub answered_by: String,
    pub reason: Reason,
    /// How sure the judge was of the local answer, if there was one.
    pub probability: Option<f64>,
    /// What the probability had to reach, if anything could have kept the answer local.
    pub threshold: Option<f64>,
    /// Whether that threshold was certified.
    pub has_certificate: bool,
    /// The share of the judge's whole vocabulary that the labels held.
    pub label_mass: Option<f64>,
    /// It is `None` once an upstream without prices has worked on it.
    pub cost_usd: Option<f64>,
    /// Why this answer is not from the model that should have given it.
    pub degraded: Option<String>,
    /// For a turn that is a decision, the name and the route of each field of its answer.
    pub fields: Vec<(String, Route)>,
}

impl Route {
    pub fn new(id: String, answered_by: &str, reason: Reason) -> Self {
        Self {
            id,
            answered_by: answered_by.to_owned(),
            reason,
            probability: None,
            threshold: None,
            has_certificate: false,
            label_mass: None,
            cost_usd: Some(0.0),
            degraded: None,
            fields: Vec::new(),
        }
    }

    /// A certificate assumes that the upstream answers whatever is not kept local, so it does not
    /// cover a degraded answer.
    pub fn is_certified(&self) -> bool {
        self.has_certificate && self.degraded.is_none()
    }
}

/// How firmly a request's text is held on this machine. Stored runs depend on these numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Privacy {
    /// An upstream may answer it.
    #[default]
    Open = 0,
    /// It asks for a local model, or there is no upstream to take it.
    LocalModel = 1,
    /// Its policy, or the server's, is `local`.
    LocalPolicy = 2,
}

/// Why an answer stayed local, or was escalated to an upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Confident,
    /// The policy is `local`.
    Policy,
    NoUpstream,
    Doubtful,
    /// No threshold is certified for it.
    Unproven,
    /// Its state is unlike those that its question has had.
    Unfamiliar,
    /// It could have stayed local, but another field of its answer could not.
    OtherField,
    /// It could have stayed local, but the policy is `shadow`.
    Shadow,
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
    /// An earlier turn of the conversation was escalated.
    Sticky,
    /// The upstream was asked only to check the local answer.
    Audit,
    /// The model was asked to write a run's briefing.
    Recall,
    /// The model was asked to write a playbook, or to choose one.
    Playbook,
}

impl Reason {
    /// The reasons of work that the server does for itself, whose result no client gets.
    pub const WITHOUT_A_CLIENT: [Self; 3] = [Self::Audit, Self::Recall, Self::Playbook];

    /// Clients and the ledger depend on these names.
    pub fn name(self) -> &'static str {
        match self {
            Self::Confident => "confident",
            Self::Policy => "policy",
            Self::NoUpstream => "no_upstream",
            Self::Doubtful => "doubtful",
            Self::Unproven => "unproven",
            Self::Unfamiliar => "unfamiliar",
            Self::OtherField => "other_field",
            Self::Shadow => "shadow",
            Self::Pinned => "pinned",
            Self::TooLong => "too_long",
            Self::Images => "images",
            Self::Unsupported => "unsupported",
            Self::Truncated => "truncated",
            Self::Invalid => "invalid",
            Self::Looping => "looping",
            Self::Stuck => "stuck",
            Self::Sticky => "sticky",
            Self::Audit => "audit",
            Self::Recall => "recall",
            Self::Playbook => "playbook",
        }
    }
}
