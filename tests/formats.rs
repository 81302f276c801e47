//! A ledger and a store of heads of each released format open whole.

use std::fs;

use rusqlite::Connection;
use rusqlite::types::Value as Cell;
use serde_json::json;

use crate::support::learning::{ask, assert_kept, head, setup};
use crate::support::{Setup, Upstream, eventually, one_question, repository};

fn stored(name: &str) -> Vec<u8> {
    fs::read(repository().join("tests/formats").join(name)).unwrap()
}

#[test]
fn a_ledger_of_each_format_opens_whole() {
    for (format, summary) in [
        (2, "Kept local: 1 of 3 (33.3%)\nSpent: $0.0210\n"),
        (
            3,
            "Kept local: 1 of 3 (33.3%)\nSpent: $0.0105, leaving out 1 call without prices\n",
        ),
    ] {
        let (setup, file) = (Setup::new(""), stored(&format!("ledger-{format}.sqlite")));
        let path = setup.state_dir().join("ledger.sqlite");
        fs::write(&path, &file).unwrap();
        let export = || {
            ["--jsonl", "--trajectories"]
                .map(|flag| setup.journal(&[flag]).unwrap())
                .concat()
        };
        let as_stored = export();
        assert_eq!(
            as_stored.replace(",\"key\":\"\"", "").as_bytes(),
            stored(&format!("ledger-{format}.jsonl"))
        );
        assert!(setup.journal(&[]).unwrap().contains(summary));
        assert!(fs::read(&path).unwrap() == file, "reading changed it");

        let server = setup.start(&[]);
        assert_eq!(export(), as_stored);
        let before = setup.export("--jsonl");
        server.decide(one_question("x"));
        assert_eq!(setup.export("--jsonl").split_last().unwrap().1, before);
    }
}

#[test]
fn heads_of_format_1_stay_listed_with_their_examples_and_answer_nothing() {
    let setup = setup(&Upstream::proper(), "");
    let path = setup.state_dir().join("heads.sqlite");
    fs::write(&path, stored("heads-1.sqlite")).unwrap();
    let contents = || {
        let query = "SELECT number, lesson || role || label, judged, hidden, sentence FROM examples WHERE decision = ''
            UNION ALL SELECT version, lesson || inputs, time, examples, weights FROM heads";
        let row = |row: &rusqlite::Row<'_>| <(Cell, Cell, Cell, Cell, Cell)>::try_from(row);
        let open = Connection::open(&path).unwrap();
        open.prepare(query)
            .unwrap()
            .query_map([], row)
            .unwrap()
            .map(Result::unwrap)
            .collect::<Vec<_>>()
    };
    let before = contents();
    let server = setup.start(&[]);
    let old = head(&server);
    let facts = json!([
        old["decisions"],
        old["sample"],
        old["versions"][0]["inputs"],
        old["stale"]
    ]);
    assert_eq!(facts, json!([600, 200, "encoder", true]));
    assert_eq!(ask(&server, 0)["reflexd"]["certified"], false);

    // This has the head score its sample again. The file has only 20 rows of it, to be small.
    assert_eq!(
        server
            .post(
                &format!("/v1/heads/{}/pin", old["id"].as_str().unwrap()),
                json!({})
            )
            .0,
        200
    );
    eventually("its examples are read", || head(&server)["sample"] == 20);
    assert!(contents() == before && before.len() == 61);
}

/// If this fails, a change has moved the fingerprint of a model or of a question, and users would lose their heads.
#[test]
fn heads_of_format_2_answer() {
    let setup = setup(&Upstream::proper(), "");
    fs::write(
        setup.state_dir().join("heads.sqlite"),
        stored("heads-2.sqlite"),
    )
    .unwrap();
    let server = setup.start(&[]);
    (0..2).for_each(|n| assert_kept(&ask(&server, n), n));
}
