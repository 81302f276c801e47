//! `reflexd calibrate`, and the file of learned heads.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Server, Setup, Upstream, easy_case, one_question, outcome, repository, tiny};

/// Paths are relative, since a model's name is part of a head's id.
const MODELS: [&str; 3] = ["llama", "--encoder-model", "bert"];

fn calibrate(setup: &Setup, rows: impl AsRef<[u8]>, question: Option<Value>) -> Result<String, String> {
    let [file, question_file] = ["rows.txt", "question.json"].map(|name| setup.state_dir().join(name));
    fs::write(&file, rows).unwrap();
    let mut command = setup.subcommand("calibrate");
    command.current_dir(tiny("")).arg(file).args(MODELS).args(["--device", "cpu"]).env("REFLEXD_LOG", "off");
    if let Some(question) = question {
        fs::write(&question_file, question.to_string()).unwrap();
        command.arg("--question").arg(question_file);
    }
    outcome(&mut command)
}

fn question() -> Option<Value> {
    Some(one_question("")["questions"]["q"].take())
}

fn rows(count: usize, spell: impl Fn(&str, &str) -> String) -> String {
    (0..count).map(easy_case).map(|(state, label)| spell(&state, label)).collect()
}

fn assert_starts_warm(setup: &Setup) {
    let mut command = setup.subcommand("serve");
    command.current_dir(tiny("")).args(["./llama/", MODELS[1], MODELS[2], "--device", "cpu", "--port", "0"]);
    let server = Server::start(&mut command);
    for (n, key) in ["one", "two"].into_iter().enumerate() {
        let (state, label) = easy_case(5000 + n);
        let reply = server.post_with("/v1/systemone", &[("x-api-key", key)], one_question(&state).to_string().into()).1;
        let (answer, route) = (&reply["answers"]["q"], &reply["answers"]["q"]["reflexd"]);
        assert_eq!(json!([answer["choice"], route["tier"], route["certified"]]), json!([label, "local", true]));
    }
}

#[test]
fn a_calibrated_server_keeps_its_first_request_local_for_any_key() {
    let setup = Setup::new(&Upstream::proper().tier("frontier", ""));
    let report =
        calibrate(&setup, format!("state,label\n{}", rows(600, |s, l| format!("{s},{l}\n"))), question()).unwrap();
    assert!(report.contains("Inputs: encoder\nRows: 600, of which 200 held out\nAccuracy: 100.0%"), "{report}");
    assert!(report.contains("To certify quality takes 651 held-out rows."), "{report}");
    assert!(calibrate(&setup, "state,label\na,stop", question()).unwrap_err().contains("forget it first"));
    assert_starts_warm(&setup);
}

#[test]
fn only_one_process_learns_in_a_folder() {
    let setup = Setup::new("");
    let (_first, second) = (setup.start(&[]), setup.start(&[]));
    assert!(second.log.contains("learning nothing") && second.get("/v1/heads").0 == 409);
    assert!(calibrate(&setup, "state,label\na,stop", question()).unwrap_err().contains("stop it first"));
}

#[test]
fn a_bad_place_for_the_page_is_refused_before_any_work() {
    let (setup, row) = (Setup::new(""), json!({"state": "a", "label": "stop", "question": question()}).to_string());
    let file = setup.state_dir().join("rows.jsonl");
    fs::write(&file, &row).unwrap();
    let refusal = |page| outcome(setup.subcommand("calibrate").arg(&file).arg("/no/model").arg("--html").arg(page));
    assert!(refusal(file.join("page.html")).unwrap_err().contains("a folder that exists"));
    assert!(refusal(file.clone()).unwrap_err().contains("names one of the input files"));
    assert_eq!(fs::read_to_string(&file).unwrap(), row);
}

#[test]
fn a_store_of_each_format_opens_whole() {
    let setup = Setup::new(&Upstream::proper().tier("frontier", ""));
    fs::copy(repository().join("tests/formats/heads-1.sqlite"), setup.state_dir().join("heads.sqlite")).unwrap();
    assert_starts_warm(&setup);
}

#[test]
fn files_as_people_save_them_give_the_same_result() {
    let setup = Setup::new("");
    let report = |text: String| calibrate(&setup, text, question()).unwrap();
    let plain = report(format!("state,label\n{}", rows(60, |s, l| format!("{s},{l}\n"))));
    for text in [
        format!(
            "\u{feff}\r\nID; Text ;CATEGORY;\r\n{}",
            rows(60, |s, l| format!("1,5;\"{s}\"; {} ;\r\n;;;\r\n", l.to_uppercase()))
        ),
        format!("label\tstate\n{}", rows(60, |s, l| format!("{l}\t{s}\n\n"))),
        format!("\u{feff}{}", rows(60, |s, l| format!("{}\r\n\r\n", json!({"State": s, "label": l})))),
    ] {
        assert_eq!(report(text), plain);
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let setup = Setup::new("");
    for (text, cause) in [
        (
            &b"state,label\r\n\"a\r\nb\",stop\r\n\r\nc,panic\r\n"[..],
            r#"line 5: the label "panic" is none of the question's options: ["retry", "stop"]"#,
        ),
        (b"state,label\na,stop\nb, c,stop\n", "line 3: it has 3 cells, and the header 2"),
        (b"state,label\n\"a,stop\nb,stop\n", "line 2: it has 1 cells"),
        (b"state,label\n,stop\n", "line 2: its state is empty"),
        (b"message,label\na,stop\n", "name it with --state-column"),
        (b"state,label\n\ncaf\xe9,stop\n", "line 3: this is not UTF-8"),
        (b"{\"state\": \"a\", \"label\": \"stop\"}\n\n{\"state\": \n", "line 3: this is not one JSON object"),
        (b"[\n{}]", "this is a JSON array"),
        (b"state,label\n", "there are no rows"),
    ] {
        let line = calibrate(&setup, text, question()).unwrap_err();
        assert!(line.contains("rows.txt: ") && line.contains(cause), "{line}");
    }
    assert!(calibrate(&setup, "state,label\na,b", None).unwrap_err().contains("give one with --question"));
    assert!(
        calibrate(&setup, "", Some(json!({"type": "noul"}))).unwrap_err().contains("question.json: `question` needs")
    );
}

#[test]
fn rows_may_bring_their_own_options_and_the_page_shows_text_as_text() {
    let setup = Setup::new("");
    let row = |state: &str, _: &str| {
        let question = json!({"type": "choice", "instructions": "<script>", "criteria": {state: null, "none": null}});
        format!("{}\n", json!({"state": "x", "question": question, "label": "none"}))
    };
    let report = calibrate(&setup, rows(100, row), None).unwrap();
    assert!(report.contains("the judge answers alone\nRows: 100, of which 100 held out"), "{report}");
    let page = fs::read_to_string(setup.state_dir().join("calibration.html")).unwrap();
    assert!(page.contains("&lt;script&gt;") && !page.contains("<script") && page.contains(">fast</text>"), "{page}");
}
