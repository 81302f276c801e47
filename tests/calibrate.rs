//! `reflexd calibrate`, and the file of learned heads.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Server, Setup, Upstream, easy_case, one_question, outcome, tiny};

const MODELS: [&str; 3] = ["llama", "--encoder-model", "bert"];

fn calibrate(
    setup: &Setup,
    rows: impl AsRef<[u8]>,
    question: Option<Value>,
) -> Result<String, String> {
    let [file, question_file] =
        ["rows.txt", "question.json"].map(|name| setup.state_dir().join(name));
    fs::write(&file, rows).unwrap();
    let mut command = setup.subcommand("calibrate");
    command
        .current_dir(tiny(""))
        .arg(file)
        .args(MODELS)
        .args(["--device", "cpu"])
        .env("REFLEXD_LOG", "off");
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
    (0..count)
        .map(easy_case)
        .map(|(state, label)| spell(&state, label))
        .collect()
}

fn assert_starts_warm(setup: &Setup) {
    let mut command = setup.subcommand("serve");
    command.current_dir(tiny("")).args([
        "./llama/", MODELS[1], MODELS[2], "--device", "cpu", "--port", "0",
    ]);
    let server = Server::start(&mut command);
    for (n, key) in ["one", "two"].into_iter().enumerate() {
        let (state, label) = easy_case(5000 + n);
        let reply = server
            .post_with(
                "/v1/systemone",
                &[("x-api-key", key)],
                one_question(&state).to_string().into(),
            )
            .1;
        let (answer, route) = (&reply["answers"]["q"], &reply["answers"]["q"]["reflexd"]);
        assert_eq!(
            json!([answer["choice"], route["tier"], route["certified"]]),
            json!([label, "local", true])
        );
    }
}

#[test]
fn a_calibrated_server_keeps_its_first_request_local_for_any_key() {
    let setup = Setup::new(&Upstream::proper().tier("frontier", ""));
    let mut before = setup.start(&["--encoder-model", tiny("bert").to_str().unwrap()]);
    (0..20).for_each(|_| {
        assert_eq!(
            before.post_as("one", "/v1/systemone", one_question("x")).0,
            200
        )
    });
    assert_eq!(before.terminate(), Some(0));
    let report = calibrate(
        &setup,
        format!("state,label\n{}", rows(600, |s, l| format!("{s},{l}\n"))),
        question(),
    )
    .unwrap();
    assert!(
        report.contains("Inputs: encoder\nRows: 600, of which 253 held out\nAccuracy: 100.0%"),
        "{report}"
    );
    assert!(
        report.contains("To certify quality takes 848 held-out rows."),
        "{report}"
    );
    assert!(
        calibrate(&setup, "state,label\na,stop", question())
            .unwrap_err()
            .contains("forget it first")
    );
    assert_starts_warm(&setup);
}

#[test]
fn a_label_that_is_too_rare_to_certify_is_named() {
    let row = |n: usize| {
        format!(
            "case {n},{}\n",
            if n.is_multiple_of(50) {
                "stop"
            } else {
                "retry"
            }
        )
    };
    let text = format!("state,label\n{}", (0..400).map(row).collect::<String>());
    let report = calibrate(&Setup::new(""), text, question()).unwrap();
    assert!(
        report.contains(
            "To certify balanced takes 49 held-out rows with the label \"stop\", and there"
        ),
        "{report}"
    );
}

#[test]
fn copies_of_a_few_rows_do_not_certify_their_label() {
    let common: String = (0..600).map(|n| format!("retry {n},retry\n")).collect();
    let rare: String = (0..600)
        .map(|n| format!("stop {},stop\n", n % 10))
        .collect();
    let report = calibrate(
        &Setup::new(""),
        format!("state,label\n{common}{rare}"),
        question(),
    )
    .unwrap();
    assert!(
        report.contains("To certify fast takes 18 held-out rows with the label \"stop\""),
        "{report}"
    );
}

#[test]
fn line_breaks_in_a_header_and_in_a_text_are_not_taken_for_stray_quotes() {
    let question = json!({"type": "noul", "instructions": "Is it bad?"});
    let text =
        "label,\"text\n\"\nyes,\"Done.\n1,200 rows were deleted\nno, all of them\"\nno,Fine.\n";
    assert!(
        calibrate(&Setup::new(""), text, Some(question))
            .unwrap()
            .contains("Rows: 2,")
    );
}

/// The labels are random, so only a head that has seen a row's twin could know it.
#[test]
fn rows_that_repeat_do_not_flatter_a_head() {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut row = |_| {
        let words: String = (0..12).flat_map(|_| [rng.lowercase(), ' ']).collect();
        format!("{words},{}\n", if rng.bool() { "stop" } else { "retry" }).repeat(10)
    };
    let text = format!(
        "state,label\n{}",
        (0..100).map(&mut row).collect::<String>()
    );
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
    let (_first, second) = (setup.start(&[]), setup.start(&[]));
    assert!(second.log.contains("learning nothing") && second.get("/v1/heads").0 == 409);
    assert!(
        calibrate(&setup, "state,label\na,stop", question())
            .unwrap_err()
            .contains("stop it first")
    );
}

#[test]
fn a_bad_place_for_the_page_is_refused_before_any_work() {
    let (setup, row) = (
        Setup::new(""),
        json!({"state": "a", "label": "stop", "question": question()}).to_string(),
    );
    let file = setup.state_dir().join("rows.jsonl");
    fs::write(&file, &row).unwrap();
    let refusal = |page| {
        outcome(
            setup
                .subcommand("calibrate")
                .arg(&file)
                .arg("/no/model")
                .arg("--html")
                .arg(page),
        )
    };
    assert!(
        refusal(file.join("page.html"))
            .unwrap_err()
            .contains("a folder that exists")
    );
    assert!(
        refusal(file.clone())
            .unwrap_err()
            .contains("names one of the input files")
    );
    assert_eq!(fs::read_to_string(&file).unwrap(), row);
}

#[test]
fn files_as_people_save_them_give_the_same_result() {
    let setup = Setup::new("");
    let report = |text: String| calibrate(&setup, text, question()).unwrap();
    let plain = report(format!(
        "state,label\n{}",
        rows(60, |s, l| format!("{s},{l}\n"))
    ));
    for text in [
        format!(
            "\u{feff}\r\nID; Text ;CATEGORY;\r\n{}",
            rows(60, |s, l| format!(
                "1,5;\"{s}\"; {} ;\r\n;;;\r\n",
                l.to_uppercase()
            ))
        ),
        format!(
            "sep=;\nstate;label\n{}",
            rows(60, |s, l| format!("{s};{l}\n"))
        ),
        format!(
            "\"Tickets, 5 days\n[draft];\n\nstate,label\r{}",
            rows(60, |s, l| format!("\"{s}\" ,{l}\r"))
        ),
        format!("label\tstate\n{}", rows(60, |s, l| format!("{l}\t{s}\n\n"))),
        format!(
            "\u{feff}{}",
            rows(60, |s, l| format!(
                "{}\r\n\r\n",
                json!({"State": s, "label": l})
            ))
        ),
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
    ] {
        let line = calibrate(&setup, text, question()).unwrap_err();
        assert!(
            line.contains("rows.txt: ") && line.contains(cause),
            "{line}"
        );
    }
    assert!(
        calibrate(&setup, "state,label\na,b", None)
            .unwrap_err()
            .contains("give one with --question")
    );
    assert!(
        calibrate(&setup, "", Some(json!({"type": "noul"})))
            .unwrap_err()
            .contains("question.json: `question` needs")
    );
}

#[test]
fn rows_may_bring_their_own_options_and_the_page_shows_text_as_text() {
    let setup = Setup::new("");
    let row = |state: &str, _: &str| {
        let question = json!({"type": "choice", "instructions": "<script>", "criteria": {state: null, "none": null}});
        format!(
            "{}\n",
            json!({"state": "x", "question": question, "label": "none"})
        )
    };
    let report = calibrate(&setup, rows(100, row), None).unwrap();
    assert!(
        report.contains("the judge answers alone\nRows: 100, of which 100 held out"),
        "{report}"
    );
    let page = fs::read_to_string(setup.state_dir().join("calibration.html")).unwrap();
    assert!(
        page.contains("&lt;script&gt;")
            && !page.contains("<script")
            && page.contains(">fast</text>"),
        "{page}"
    );
}
