//! Chooses the one key that a harness gets, and names the secrets that it must not inherit.

use std::collections::BTreeSet;

use anyhow::Context;
use reflexd_cascade::UpstreamConfig;
use reflexd_http::KeyConfig;

use crate::log::note;
use crate::settings::Settings;

/// An upstream's URL may hold a secret too.
const SECRET_VARIABLES: [&str; 5] = [
    "REFLEXD_API_KEY",
    "REFLEXD_BENCH_API_KEY",
    "REFLEXD_OPERATOR_KEY",
    "REFLEXD_UPSTREAM",
    "REFLEXD_UPSTREAM_API_KEY",
];

/// An operator's key comes last, since a harness has no use for its rights.
pub(crate) fn harness_key(settings: &Settings) -> anyhow::Result<Option<String>> {
    let tables = &settings.keys;
    let ordinary = tables.iter().position(|table| !table.operator);
    let secret_at = |index: usize| {
        let secret = tables[index].secret();
        secret.with_context(|| format!("table {} of [[keys]]", index + 1))
    };
    let key = if let Some(key) = settings.api_key.first() {
        key.clone()
    } else if let Some(index) = ordinary {
        secret_at(index)?
    } else if let Some(key) = settings.operator_key.first() {
        key.clone()
    } else if tables.is_empty() {
        return Ok(None);
    } else {
        secret_at(0)?
    };

    let is_in_table = |table: &KeyConfig| table.operator && holds(table, &key);
    if settings.operator_key.contains(&key) || tables.iter().any(is_in_table) {
        note(
            "warning: the harness gets an operator's key, which can read every key's figures; \
             set REFLEXD_API_KEY to an ordinary one",
        );
    }
    Ok(Some(key))
}

/// An `--api-key` that the server has anyway selects that key, which keeps its name and limits.
pub(crate) fn drop_selecting_keys(settings: &mut Settings) {
    settings.api_key.retain(|key| {
        let is_named = settings.keys.iter().any(|table| holds(table, key));
        !is_named && !settings.operator_key.contains(key)
    });
}

/// A harness's shell tool can read whatever it inherits.
pub(crate) fn variables(settings: &Settings, upstreams: &[UpstreamConfig]) -> BTreeSet<String> {
    let of_keys = settings.keys.iter().filter_map(KeyConfig::key_variable);
    let of_upstreams = upstreams.iter().filter_map(UpstreamConfig::key_variable);
    let names = of_keys.chain(of_upstreams).chain(SECRET_VARIABLES);
    names.map(str::to_owned).collect()
}

fn holds(table: &KeyConfig, key: &str) -> bool {
    table.secret().is_ok_and(|secret| secret == key)
}
