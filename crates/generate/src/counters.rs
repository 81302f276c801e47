//! What a model's engine has done and holds, for the metrics and the dashboard.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use reflexd_engine::{DraftCounts, Engine, Gauge, Store, Tier, TierUse};
use reflexd_model::TableMetrics;
use serde::Serialize;

#[derive(Clone)]
pub struct Counters {
    pub tables: Arc<TableMetrics>,
    pub drafts: Arc<DraftCounts>,
    pub occupancy: Gauge,
    pub(super) generated: Arc<AtomicU64>,
    store: Option<Arc<dyn Store>>,
    page_bytes: u64,
}

/// How full a tier of the cache is.
#[derive(Serialize)]
pub struct Fill {
    pub tier: &'static str,
    pub bytes: u64,
    pub limit: u64,
}

impl Counters {
    pub fn new(
        engine: &Engine,
        store: Option<Arc<dyn Store>>,
        page_bytes: u64,
        tables: Arc<TableMetrics>,
    ) -> Self {
        Self {
            tables,
            drafts: engine.drafts(),
            occupancy: engine.gauge(),
            generated: Arc::default(),
            store,
            page_bytes,
        }
    }

    pub fn generated_tokens(&self) -> u64 {
        self.generated.load(Ordering::Relaxed)
    }

    /// Nearest first.
    pub fn fills(&self) -> Vec<Fill> {
        let occupancy = self.occupancy.read();
        let [bytes, limit] =
            [occupancy.filled_pages, occupancy.pages].map(|pages| pages as u64 * self.page_bytes);
        let below = self.store.iter().flat_map(|store| store.usage()).map(
            |TierUse { tier, bytes, limit }| Fill {
                tier: if tier == Tier::Host { "host" } else { "disk" },
                bytes,
                limit,
            },
        );
        std::iter::once(Fill {
            tier: "device",
            bytes,
            limit,
        })
        .chain(below)
        .collect()
    }
}
