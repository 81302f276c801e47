//! The member `reflexd.cache` of a reply.

use reflexd_chat::{CacheReport, Miss, Place};
use serde_json::{Value, json};

pub fn cache_body(
    CacheReport {
        device,
        host,
        disk,
        computed,
        miss,
    }: &CacheReport,
) -> Value {
    json!({"device": device, "host": host, "disk": disk, "computed": computed, "miss": miss.as_ref().map(miss_body)})
}

fn miss_body(miss: &Miss) -> Value {
    let divergence = match miss {
        Miss::Diverged(divergence) => divergence,
        Miss::Lost { token, .. } => return json!({"reason": miss.reason(), "token": token}),
    };
    let (message, role, tool) = match &divergence.place {
        Some(Place::Message { index, role }) => (Some(index), Some(role.name()), None),
        Some(Place::Tool { name }) => (None, None, Some(name)),
        None => (None, None, None),
    };
    json!({
        "reason": miss.reason(),
        "token": divergence.token, "message": message, "role": role, "tool": tool,
        "before": divergence.before, "sent": divergence.sent,
    })
}
