//! `reflexd calibrate`, and the file of learned heads.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::support::{Server, Setup, Upstream, easy_case, one_question, outcome, tiny};

/// Runs `reflexd calibrate` with the tiny Llama and the tiny encoder on a file with these rows.
fn calibrate(
    setup: &Setup,
    rows: impl AsRef<[u8]>,
    question: Option<Value>,
) -> Result<String, String> {
    let file = setup.state_dir().join("rows.txt");
    fs::write(&file, rows).unwrap();
    let mut command = setup.subcommand("calibrate");
    command
        .current_dir(tiny(""))
        .arg(file)
        .args(["llama", "--encoder-model", "bert"])
        .args(["--device", "cpu"])
        .env("REFLEXD_LOG", "off");
    if let Some(question) = question {
        let question_file = setup.state_dir().join("question.json");
        fs::write(&question_file, question.to_string()).unwrap();
        command.arg("--question").arg(question_file);
    }
    outcome(&mut command)
}

fn page(setup: &Setup) -> String {
    fs::read_to_string(setup.state_dir().join("calibration.html")).unwrap()
}

fn question() -> Option<Value> {
    Some(one_question("")["questions"]["q"].take())
}

/// The first `count` easy cases, each spelled from its state and its label.
fn rows(count: usize, spell: impl Fn(&str, &str) -> String) -> String {
    (0..count)
        .map(easy_case)
        .map(|(state, label)| spell(&state, label))
        .collect()
}

/// A new server answers from the calibrated head at once, whatever the key.
fn assert_starts_warm(setup: &Setup) {
    let mut command = setup.subcommand("serve");
    command
        .current_dir(tiny(""))
        .args(["./llama/", "--encoder-model", "bert"])
        .args(["--device", "cpu", "--port", "0"]);
    let server = Server::start(&mut command);

    for (key, case) in [("one", 5000), ("two", 5001)] {
        let (state, label) = easy_case(case);
        let reply = server.post_ok_as(key, "/v1/systemone", one_question(&state));
        let answer = &reply["answers"]["q"];
        assert_eq!(answer["choice"], label);
        assert_eq!(answer["reflexd"]["tier"], "local");
        assert_eq!(answer["reflexd"]["certified"], true);
    }
}

#[test]
fn a_calibrated_server_keeps_its_first_request_local_for_any_key() {
    let setup = Setup::new(&Upstream::healthy().config("frontier", ""));
    let mut before = setup.start(&["--encoder-model", tiny("bert").to_str().unwrap()]);
    for _ in 0..20 {
        before.post_ok_as("one", "/v1/systemone", one_question("x"));
    }
    assert_eq!(before.terminate(), Some(0));

    let body = rows(600, |state, label| format!("{state},{label}\n"));
    let report = calibrate(&setup, format!("state,label\n{body}"), question()).unwrap();
    assert_contains(
        &report,
        "Inputs: encoder\nRows: 600, of which 253 held out\nAccuracy: 100.0%",
    );
    assert_contains(&report, "To certify quality takes 848 held-out rows.");
    assert_contains(
        &page(&setup),
        "<h1>In a test on 253 labelled rows, reflexd answered 253 (100%) by itself and got 0",
    );
    // The 848 test rows of `quality` are a third of 2,544.
    assert_contains(&page(&setup), "Add about 1,944 rows");

    let error = calibrate(&setup, "state,label\na,stop", question()).unwrap_err();
    assert_contains(&error, "forget it first");
    assert_starts_warm(&setup);
}

#[test]
fn a_label_that_is_too_rare_to_certify_is_named() {
    let mut text = String::from("state,label\n");
    for n in 0..400 {
        let label = if n % 50 == 0 { "stop" } else { "retry" };
        text += &format!("case {n},{label}\n");
    }

    let report = calibrate(&Setup::new(""), text, question()).unwrap();
    assert_contains(
        &report,
        "To certify balanced takes 49 held-out rows with the label \"stop\", and there",
    );
}

#[test]
fn copies_of_a_few_rows_do_not_certify_their_label() {
    let common: String = (0..600).map(|n| format!("retry {n},retry\n")).collect();
    let rare: String = (0..600)
        .map(|n| format!("stop {},stop\n", n % 10))
        .collect();
    let text = format!("state,label\n{common}{rare}");
    let report = calibrate(&Setup::new(""), text, question()).unwrap();
    assert_contains(
        &report,
        "To certify fast takes 18 held-out rows with the label \"stop\"",
    );
}

#[test]
fn line_breaks_in_a_header_and_in_a_text_are_not_taken_for_stray_quotes() {
    let question = json!({"type": "noul", "instructions": "Is it bad?"});
    let text =
        "label,\"text\n\"\nyes,\"Done.\n1,200 rows were deleted\nno, all of them\"\nno,Fine.\n";
    assert_contains(
        &calibrate(&Setup::new(""), text, Some(question)).unwrap(),
        "Rows: 2,",
    );
}

/// The labels are random, so only a head that has seen a row's twin could know it.
#[test]
fn rows_that_repeat_do_not_flatter_a_head() {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut text = String::from("state,label\n");
    for _ in 0..100 {
        let words: String = (0..12).flat_map(|_| [rng.lowercase(), ' ']).collect();
        let label = if rng.bool() { "stop" } else { "retry" };
        text += &format!("{words},{label}\n").repeat(10);
    }

    let report = calibrate(&Setup::new(""), text, question()).unwrap();
    let accuracy: f64 = report
        .split(['\n', '%'])
        .find_map(|line| line.strip_prefix("Accuracy: "))
        .unwrap()
        .parse()
        .unwrap();
    assert!(accuracy < 75.0, "{report}");
}

#[test]
fn only_one_process_learns_in_a_folder() {
    let setup = Setup::new("");
    let _first = setup.start(&[]);
    let second = setup.start(&[]);
    assert_contains(&second.log, "learning nothing");
    assert_eq!(second.get("/v1/heads").0, 409);
    let error = calibrate(&setup, "state,label\na,stop", question()).unwrap_err();
    assert_contains(&error, "stop it first");
}

#[test]
fn a_bad_place_for_the_page_is_refused_before_any_work() {
    let setup = Setup::new("");
    let row = json!({"state": "a", "label": "stop", "question": question()}).to_string();
    let file = setup.state_dir().join("rows.jsonl");
    fs::write(&file, &row).unwrap();
    let refusal = |page: &Path| {
        let mut command = setup.subcommand("calibrate");
        command.arg(&file).arg("/no/model").arg("--html").arg(page);
        outcome(&mut command).unwrap_err()
    };

    assert_contains(&refusal(&file.join("page.html")), "a folder that exists");
    assert_contains(&refusal(&file), "names one of the input files");
    assert_eq!(fs::read_to_string(&file).unwrap(), row);
}

#[test]
fn files_as_people_save_them_give_the_same_result() {
    let setup = Setup::new("");
    let report_on = |header: &str, spell: fn(&str, &str) -> String| {
        let text = format!("{header}{}", rows(60, spell));
        calibrate(&setup, text, question()).unwrap()
    };

    let plain = report_on("state,label\n", |state, label| format!("{state},{label}\n"));

    let others = [
        report_on("\u{feff}\r\nID; Text ;CATEGORY;\r\n", |state, label| {
            format!("1,5;\"{state}\"; {} ;\r\n;;;\r\n", label.to_uppercase())
        }),
        report_on("sep=;\nstate;label\n", |state, label| {
            format!("{state};{label}\n")
        }),
        report_on(
            "\"Tickets, 5 days\n[draft];\n\nstate,label\r",
            |state, label| format!("\"{state}\" ,{label}\r"),
        ),
        report_on("label\tstate\n", |state, label| {
            format!("{label}\t{state}\n\n")
        }),
        report_on("\u{feff}", |state, label| {
            format!("{}\r\n\r\n", json!({"State": state, "label": label}))
        }),
    ];
    for report in others {
        assert_eq!(report, plain);
    }
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let setup = Setup::new("");
    let cases = [
        (
            &b"state,label\r\n\"a\r\nb\",stop\r\n\r\nc,panic\r\n"[..],
            r#"line 5: the label "panic" is none of the question's options: ["retry", "stop"]"#,
        ),
        (
            b"state,label\na,stop\nb, c,stop\n",
            "line 3: it has 3 cells, and the header 2",
        ),
        (
            b"state,label\n\"a,stop\nb,stop\n",
            "line 2: a cell opens with a quote",
        ),
        (
            b"label,text\nstop,a\nstop,\"b\nretry,c\n",
            "line 3: a cell opens with a quote",
        ),
        (
            b"label,text\nstop,\"a\nretry,\"b, c\"\n",
            "line 2: a cell opens with a quote",
        ),
        (
            b"label,text\nstop,\"a\nretry,b 5\"\n",
            "line 2: a quoted cell runs on into what look like further rows",
        ),
        (b"Title\n\ntext,label\na,panic\n", "line 4: the label"),
        (
            b"state,text,label\nTX,a,stop\n",
            "both state and text could hold the state; name one with --state-column",
        ),
        (
            b"state,body,label\nTX,It did not work,stop\n",
            "state holds only a few words, and body sentences",
        ),
        (b"text,Text,label\na,b,stop\n", "2 columns are named text"),
        (b"state,label\n,stop\n", "line 2: its state is empty"),
        (b"message,label\na,stop\n", "name it with --state-column"),
        (
            b"state,label\n\ncaf\xe9,stop\n",
            "line 3: this is not UTF-8",
        ),
        (
            b"{\"state\": \"a\", \"label\": \"stop\"}\n\n{\"state\": \n",
            "line 3: this is not one JSON object",
        ),
        (
            b"// Tickets\n{\"state\": \"a\", \"label\": \"stop\"}\n",
            "line 1: this is not one JSON object",
        ),
        (b"[\n{}]", "this is a JSON array"),
        (b"state,label\n", "there are no rows"),
    ];
    for (text, cause) in cases {
        let line = calibrate(&setup, text, question()).unwrap_err();
        assert_contains(&line, "rows.txt: ");
        assert_contains(&line, cause);
    }

    let error = calibrate(&setup, "state,label\na,b", None).unwrap_err();
    assert_contains(&error, "give one with --question");
    let error = calibrate(&setup, "", Some(json!({"type": "noul"}))).unwrap_err();
    assert_contains(&error, "question.json: `question` needs");
}

#[test]
fn rows_may_bring_their_own_options_and_the_page_shows_text_as_text() {
    let setup = Setup::new("");
    let row = |state: &str, _: &str| {
        let question = json!({
            "type": "choice",
            "instructions": "<script>",
            "criteria": {state: null, "none": null},
        });
        let row = json!({"state": "x", "question": question, "label": "none"});
        format!("{row}\n")
    };

    let report = calibrate(&setup, rows(100, row), None).unwrap();
    assert_contains(
        &report,
        "the judge answers alone\nRows: 100, of which 100 held out",
    );

    let page = page(&setup);
    assert_contains(&page, "&lt;script&gt;");
    assert!(!page.contains("<script"), "{page}");
    assert_contains(
        &page,
        "needs 253 test rows, and has 100. Add at least 153 rows.",
    );
    assert_contains(&page, "(from rows.txt, calibrated at 2");
}
