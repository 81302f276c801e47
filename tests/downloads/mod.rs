//! Looking before a download, and resuming one, on a stand-in hub.

mod commands;
mod large;
mod looking;
mod resuming;
pub(crate) mod stand_in;
mod xet;

use std::process::Command;

use serde_json::json;

use crate::support::Server;

#[track_caller]
pub(crate) fn assert_chats(command: &mut Command) -> Server {
    let server = Server::start(command);
    let reply =
        server.chat(json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}));
    assert!(reply["model"].as_str().unwrap().contains('/'));
    server
}

/// The one line with which a server gives up, without what it logged on the way there.
#[track_caller]
pub(crate) fn refusal(command: &mut Command) -> String {
    let error = crate::support::failure(command.env("REFLEXD_LOG", "error"));
    command.env_remove("REFLEXD_LOG");
    error
}
