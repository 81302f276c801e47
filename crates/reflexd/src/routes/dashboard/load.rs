//! What the engines are doing now, which includes the requests that are still under way.

use reflexd_chat::LocalModel;
use serde_json::{Value, json};

use crate::routes::app::App;

/// Each loaded model's counters are given apart, since they start anew with each load.
pub(super) fn load(app: &App) -> Value {
    let served = app.models.all().iter();
    let served = served.map(|model| (model.name().to_owned(), model));
    let judge = app.separate_judge.iter();
    let judge = judge.map(|model| (format!("{} (judge)", model.name()), model));

    let mut waiting = 0;
    let mut running = 0;
    let mut models = Vec::new();
    for (name, model) in served.chain(judge) {
        let Some(counters) = model.counters() else {
            continue;
        };
        let tiers = counters.tier_usage();
        let stats = counters.stats.read();
        waiting += stats.waiting;
        running += stats.running;
        models.push(json!({
            "name": name,
            "prefilled_tokens": stats.prefilled_tokens,
            "generated_tokens": counters.generated_tokens(),
            "tiers": tiers,
        }));
    }
    json!({"waiting": waiting, "running": running, "models": models})
}
