//! `POST /v1/feedback`, which labels a decision or scores a run.

use axum::Extension;
use axum::extract::State;
use reflexd_http::RequestBody;
use reflexd_wire::feedback::{self, Feedback};

use super::app::App;
use super::reply::{JsonReply, decode};
use super::request_context::Current;
use super::run_names::OuterNames;
use super::{heads, runs};

pub(super) async fn take(
    State(app): State<App>,
    Extension(context): Current,
    OuterNames(names): OuterNames,
    body: RequestBody,
) -> JsonReply {
    match decode(body, feedback::decode).await? {
        Feedback::Label(label) => heads::take_label(&app, &context.caller, label).await,
        Feedback::Reward(mut reward) => {
            reward.run = reward.run.or(names?.run);
            runs::take_reward(&app, &context.caller, reward).await
        }
    }
}
