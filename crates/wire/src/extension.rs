//! Encodes the member `reflexd` of a reply, which extends every protocol. It says who answered,
//! what the cache supplied and which run the request has joined.

use reflexd_chat::{CacheReport, ConversationPart, Miss, Route, RunLabel};
use serde_json::{Value, json};

/// Returns `None` if there is nothing to say, and the reply then has no such member.
pub(crate) fn extension_body(
    route: Option<&Route>,
    cache: Option<&CacheReport>,
    run: Option<&RunLabel>,
) -> Option<Value> {
    let mut body = route.map(route_body);
    if let Some(cache) = cache {
        body.get_or_insert_default()["cache"] = cache_body(cache);
    }
    if let Some(label) = run {
        let body = body.get_or_insert_default();
        body["run"] = json!(label.run);
        body["task"] = json!(label.task);
        body["step"] = json!(label.step);
        if let Some(recall) = &label.recall {
            body["recall"] = json!(recall);
        }
        body["playbook"] = Value::Null;
        if let Some(playbook) = &label.playbook {
            body["playbook"] = json!(playbook.name);
            body["playbook_version"] = json!(playbook.version);
            body["playbook_skipped"] = json!(playbook.skipped);
        }
    }
    body
}

pub(crate) fn route_body(route: &Route) -> Value {
    let mut body = json!({
        "id": route.id,
        "tier": route.answered_by,
        "reason": route.reason.name(),
        "probability": route.probability,
        "threshold": route.threshold,
        "certified": route.is_certified(),
        "label_mass": route.label_mass,
        "cost_usd": route.cost_usd,
        "degraded": route.degraded.is_some(),
    });
    if let Some(cause) = &route.degraded {
        body["cause"] = cause.as_str().into();
    }
    for (name, field) in &route.fields {
        body["fields"][name] = route_body(field);
    }
    body
}

/// The member `reflexd.cache`.
pub fn cache_body(report: &CacheReport) -> Value {
    json!({
        "device": report.device,
        "host": report.host,
        "disk": report.disk,
        "computed": report.computed,
        "miss": report.miss.as_ref().map(miss_body),
    })
}

fn miss_body(miss: &Miss) -> Value {
    let divergence = match miss {
        Miss::Diverged(divergence) => divergence,
        Miss::Lost { token, .. } => return json!({"reason": miss.reason(), "token": token}),
    };

    let mut body = json!({
        "reason": miss.reason(),
        "token": divergence.token,
        "message": null,
        "role": null,
        "tool": null,
        "before": divergence.before,
        "sent": divergence.sent,
    });
    match &divergence.place {
        Some(ConversationPart::Message { index, role }) => {
            body["message"] = json!(index);
            body["role"] = json!(role.name());
        }
        Some(ConversationPart::Tool { name }) => body["tool"] = json!(name),
        None => {}
    }
    body
}
