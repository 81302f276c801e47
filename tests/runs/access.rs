//! Each key has its own runs.

use serde_json::json;

use super::{CHAT, FEEDBACK, column, command, listed, storing, user};
use crate::assertions::assert_contains;

pub(super) const KEYS: &str = "
[[keys]]
name = 'ana'
key = 'sk-ana'
[[keys]]
name = 'ben'
key = 'sk-ben'
[[keys]]
name = 'ops'
key = 'sk-ops'
operator = true
";

#[test]
fn no_key_reads_scores_or_deletes_another_s_run() {
    let setup = storing(KEYS);
    let server = setup.start(&[]);
    let speak = |key, text| {
        let body = json!({"messages": [user(text)], "max_tokens": 1, "reflexd": {"run": "r"}});
        server.post_ok_as(key, CHAT, body)
    };
    let delete = |key, path| {
        server
            .send("DELETE", path, &[("x-api-key", key)], "")
            .status()
    };
    speak("sk-ana", "private words");
    server.post_ok_as(
        "sk-ana",
        FEEDBACK,
        json!({"run": "r", "reward": 1, "note": "private note"}),
    );

    for key in ["sk-ben", "sk-ops"] {
        assert_eq!(server.get_as(key, "/v1/runs/r").0, 404);
        assert_eq!(
            server
                .post_as(key, FEEDBACK, json!({"run": "r", "reward": 0}))
                .0,
            404
        );
        assert_eq!(delete(key, "/v1/runs/r"), 404);
        assert_eq!(delete(key, "/v1/runs/r?key=ana"), 404);
    }
    assert_eq!(server.get_as("sk-ben", "/v1/runs/r?key=ana").0, 404);
    assert_eq!(server.get_ok_as("sk-ben", "/v1/runs")["data"], json!([]));

    // An operator gets the figures and no text.
    for path in ["/v1/runs", "/v1/runs/r?key=ana"] {
        let own = server.get_ok_as("sk-ana", path).to_string();
        assert_contains(&own, "private words");
        assert_contains(&own, "private note");
        let seen = server.get_ok_as("sk-ops", path).to_string();
        assert_contains(&seen, r#""reward":1.0"#);
        assert!(!seen.contains("private"), "{seen}");
    }

    // The same name is another run under another key.
    assert_eq!(speak("sk-ben", "other words")["reflexd"]["step"], 1);
    assert!(
        !server
            .get_ok_as("sk-ben", "/v1/runs/r")
            .to_string()
            .contains("private")
    );
    let page = server.get_ok_as("sk-ops", "/v1/runs?limit=1");
    assert_eq!(page["has_more"], true);
    let next = format!("/v1/runs?before={}", page["data"][0]["number"]);
    assert_eq!(server.get_ok_as("sk-ops", &next)["data"][0]["key"], "ana");

    assert_contains(
        &command(&setup, &["delete", "r"]).unwrap_err(),
        "choose one with --key",
    );
    assert_eq!(delete("sk-ben", "/v1/runs/r"), 200);
    assert_eq!(column(&listed(&setup), "key"), json!(["ana"]));
    command(&setup, &["delete", "r", "--key", "ana"]).unwrap();
    assert_eq!(server.get_as("sk-ana", "/v1/runs/r").0, 404);
}
