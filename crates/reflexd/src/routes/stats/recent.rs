//! A finished request as the dashboard lists it, with none of its text.

use jiff::Timestamp;
use serde::Serialize;

use super::FinishedRequest;

/// This many requests are kept for each key.
pub(in crate::routes) const RECENT_REQUESTS: usize = 50;

#[derive(Serialize)]
pub(in crate::routes) struct RecentRequest {
    id: String,
    /// When it ended, in milliseconds since 1970.
    pub(in crate::routes) ended_ms: i64,
    key: String,
    route: String,
    status: u16,
    /// `local` or an upstream's name, if the request went to the cascade.
    tier: Option<String>,
    /// The local model that was to write its reply or its draft.
    model: Option<String>,
    degraded: bool,
    seconds: f64,
    first_token_seconds: Option<f64>,
    prompt_tokens: Option<usize>,
    cached_tokens: Option<usize>,
    output_tokens: Option<usize>,
}

impl RecentRequest {
    pub(super) fn new(request: &FinishedRequest<'_>) -> Self {
        let observed = &request.observed;
        Self {
            id: request.id.to_owned(),
            ended_ms: Timestamp::now().as_millisecond(),
            key: request.key.to_owned(),
            route: request.route.to_owned(),
            status: request.status,
            tier: observed.answered_by.clone(),
            model: observed.model.clone(),
            degraded: observed.is_degraded,
            seconds: request.elapsed.as_secs_f64(),
            first_token_seconds: observed.first_output.map(|time| time.as_secs_f64()),
            prompt_tokens: observed.usage.map(|usage| usage.prompt_tokens),
            cached_tokens: observed.usage.map(|usage| usage.cached_tokens),
            output_tokens: observed.usage.map(|usage| usage.generated_tokens),
        }
    }
}
