//! TypeSafe's `POST /v1/systemone`, as a server and as a client. The protocol calls a yes-or-no
//! question a "noul".

mod client;
pub(super) mod errors;
pub(super) mod reply;
pub(super) mod request;

use serde_json::{Value, json};

pub use self::client::{read_answer, read_usage, request_body};

pub const REQUEST_ID_HEADER: &str = "x-typesafe-request-id";

/// The model that TypeSafe's clients ask for.
pub const DEFAULT_MODEL: &str = "jev-latest";

/// An entry of the model list. `date` is written like `2026-01-31`.
pub fn model_body(name: &str, description: &str, date: &str) -> Value {
    json!({"name": name, "description": description, "release_date": date})
}
