//! The dashboard's page, style and scripts, which are built into the binary.

use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::{MethodRouter, get};

/// Under this policy, text that slipped into the page as markup could neither run nor load
/// anything.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
                      connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'";

macro_rules! script {
    ($name:literal) => {
        StaticFile {
            path: concat!("/dashboard/", $name),
            content_type: "text/javascript; charset=utf-8",
            text: include_str!(concat!("dashboard/", $name)),
        }
    };
}

pub(super) const FILES: [StaticFile; 19] = [
    StaticFile {
        path: "/",
        content_type: "text/html; charset=utf-8",
        text: include_str!("dashboard/index.html"),
    },
    StaticFile {
        path: "/dashboard/style.css",
        content_type: "text/css; charset=utf-8",
        text: include_str!("dashboard/style.css"),
    },
    script!("advice.js"),
    script!("api.js"),
    script!("app.js"),
    script!("cache.js"),
    script!("connect.js"),
    script!("draw.js"),
    script!("format.js"),
    script!("health.js"),
    script!("money.js"),
    script!("quality.js"),
    script!("questions.js"),
    script!("requests.js"),
    script!("runs.js"),
    script!("savings.js"),
    script!("snippets.js"),
    script!("throughput.js"),
    script!("try.js"),
];

pub(super) struct StaticFile {
    pub(super) path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

impl StaticFile {
    pub(super) fn route<S: Clone + Send + Sync + 'static>(&self) -> MethodRouter<S> {
        let headers = [
            (CONTENT_TYPE, self.content_type),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        let text = self.text;
        get(async move || (headers, text))
    }
}
