//! Says which routes need a key, count against its rate limit, and show in the log.

use reflexd_http::{Audience, RouteRules};

use super::adapters;
use super::dashboard_files::FILES;

pub(super) const STORED_RESPONSE: &str = "/v1/responses/{id}";

/// The log and the metrics use this name for any path that is not served.
pub(super) const NO_ROUTE: &str = "other";

pub(super) fn rules_of(route: &str) -> RouteRules {
    // A route that is not named here needs a key.
    let audience = match route {
        "/health" => Audience::Anyone,
        "/metrics" | adapters::LOAD | adapters::UNLOAD => Audience::Operators,
        _ if FILES.iter().any(|file| file.path == route) => Audience::Anyone,
        _ => Audience::KeyHolders,
    };
    // Before each request, vllm-router tries a route of vLLM's own. That must not use up a key's
    // rate.
    let is_metered = route != NO_ROUTE && route != STORED_RESPONSE;
    RouteRules {
        audience,
        is_metered,
    }
}

/// Routes that are polled would drown out the rest, in the log and in the figures.
pub(super) fn is_polled(route: &str) -> bool {
    matches!(route, "/health" | "/metrics" | "/v1/runs" | "/v1/advice")
        || route.starts_with("/dashboard/")
}
