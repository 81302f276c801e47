//! A decoded request for text, which is handed to a served model or to the cascade.

use std::sync::Arc;

use reflexd_cascade::Meter;
use reflexd_chat::{ApiError, Events, LocalModel, Query};
use reflexd_generate::Generator;
use reflexd_wire::{Protocol, RoutingOptions};

use super::app::App;

pub(super) struct Work {
    pub(super) app: App,
    /// The request's id.
    pub(super) request: String,
    pub(super) protocol: Protocol,
    pub(super) model: Arc<Generator>,
    pub(super) query: Query,
    pub(super) routing: RoutingOptions,
    pub(super) is_streamed: bool,
    pub(super) meter: Meter,
}

pub(super) struct Started {
    /// A refusal is kept here, because the encoder must still hear of it.
    pub(super) events: Result<Events, ApiError>,
    /// Whether a stream's first event may be its refusal. A served model knows at once whether it
    /// takes a request, and the cascade does not.
    pub(super) may_refuse_late: bool,
}

impl Work {
    fn is_routed(&self) -> bool {
        let name = self.routing.model.as_ref();
        name.is_some_and(|name| self.app.routed_models.contains(name))
    }

    /// This renders and tokenizes, so it belongs on a thread that may block.
    pub(super) fn start(self) -> Started {
        let is_routed = self.is_routed();
        let Self {
            app,
            request,
            protocol,
            model,
            query,
            routing,
            is_streamed,
            meter,
        } = self;
        let events = if is_routed {
            app.cascade
                .respond(&request, query, &routing, protocol, is_streamed, meter)
        } else if let Err(refusal) = app.cascade.check_unrouted(&routing, model.name()) {
            Err(refusal)
        } else {
            model.respond(&query, &routing.cache_scope(), protocol.field_names())
        };
        Started {
            events,
            may_refuse_late: is_routed && is_streamed,
        }
    }
}

impl Started {
    /// Waits a little where that can still give a refusal its status.
    pub(super) async fn into_events(self) -> Result<Events, ApiError> {
        match self.events {
            Ok(events) if self.may_refuse_late => super::delivery::await_first(events).await,
            other => other,
        }
    }
}
