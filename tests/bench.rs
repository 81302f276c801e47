//! `reflexd bench`, against real servers and against mocks whose every count is known.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assertions::assert_contains;
use crate::support::{
    CALL_USD, MockResponse, Server, Setup, Upstream, binary, chunk, eventually, one_question,
    outcome, serve, tiny,
};

/// A working folder in which to run `reflexd bench`.
struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, name: &str, text: impl ToString) {
        fs::write(self.0.path().join(name), text.to_string()).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = binary();
        command.envs([
            ("HF_HUB_OFFLINE", "1"),
            ("REFLEXD_DEVICE", "cpu"),
            ("REFLEXD_LOG", "warn"),
        ]);
        command
            .current_dir(self.0.path())
            .arg("bench")
            .args(arguments.split_whitespace());
        command
    }

    fn run(&self, arguments: &str) -> Result<String, String> {
        outcome(&mut self.command(arguments))
    }

    /// Runs it, and returns the report that it saves.
    #[track_caller]
    fn report(&self, arguments: &str) -> Value {
        self.run(&format!("{arguments} --json run.json")).unwrap();
        serde_json::from_str(&self.read("run.json")).unwrap()
    }

    /// Runs it, and returns the figures of the report's first row.
    #[track_caller]
    fn figures(&self, arguments: &str) -> Value {
        self.report(arguments)["rows"][0]["figures"].take()
    }
}

fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is no number"))
}

/// A mock of another server, which has only the routes for completions. Also returns the flags that
/// point `reflexd bench` at it.
fn peer(script: impl Fn(&Value) -> MockResponse + Send + Sync + 'static) -> (Upstream, String) {
    let upstream = Upstream::start(move |request, _| {
        if request.head.contains("completions") {
            script(&request.body)
        } else {
            MockResponse::error(404, "no such route")
        }
    });
    let flags = format!("--url {} --model-name peer", upstream.url);
    (upstream, flags)
}

/// The body of the last completion that was asked of a peer.
fn last_body(upstream: &Upstream) -> Value {
    let last = upstream
        .requests()
        .into_iter()
        .rfind(|request| request.head.contains("completions"));
    last.unwrap().body
}

/// A peer that counts 1,000 tokens in each prompt, of which 400 are cached, and 10 in each reply.
fn steady_peer() -> (Upstream, String) {
    let usage = json!({
        "prompt_tokens": 1000,
        "completion_tokens": 10,
        "prompt_tokens_details": {"cached_tokens": 400},
    });
    peer(move |_| {
        let end = json!({"choices": [], "usage": usage});
        MockResponse::Events(vec![chunk("So"), chunk(" be it."), end])
    })
}

#[test]
fn random_weights_serve_every_mode_with_no_file_of_the_users() {
    let bench = Bench::new();
    bench.run("weights tiny model").unwrap();
    let error = bench.run("weights tiny model").unwrap_err();
    assert_contains(&error, "model: the folder is not empty");

    let raw = bench
        .report("raw model --depth 0,64 --batch 2 --prompt-tokens 40 --output-tokens 6 --runs 1");
    assert_eq!(raw["server"]["settings"]["speculate"], false);
    assert!(number(&raw["ceilings"]["bytes_per_s"]) > 0.0);
    assert!(number(&raw["machine"]["memory_bytes"]) > 0.0);

    let deep = &raw["rows"][1]["figures"];
    let ceilings = &raw["ceilings"];
    assert_eq!(raw["rows"][1]["name"], "depth 64, batch 2");
    assert!(number(&deep["cache_hit_rate"]) >= 64.0 / 65.0 - 1e-9);

    // The model has two layers of 147,456 weights and an output table of 65,536, all in bf16. A
    // position takes 512 bytes of cache, besides the keys' ranges.
    let bytes_a_step = 2.0 * (2.0 * 147_456.0 + 65_536.0) + 2.0 * 512.0 * 67.5;
    let bytes_per_s = number(&deep["decode_share_of_bandwidth"]) * number(&ceilings["bytes_per_s"]);
    let steps_per_s = number(&deep["decode_tokens_per_s"]) / 2.0;
    assert!((bytes_per_s / steps_per_s / bytes_a_step - 1.0).abs() < 1e-3);

    let products_a_token = 2.0 * 147_456.0 + 65_536.0 / 40.0 + 2.0 * 256.0 * 84.5;
    let products_per_s =
        number(&deep["prefill_share_of_arithmetic"]) * number(&ceilings["float_products_per_s"]);
    let tokens_per_s = number(&deep["prefill_tokens_per_s"]);
    assert!((products_per_s / tokens_per_s / products_a_token - 1.0).abs() < 1e-6);

    let replay =
        bench.figures("replay model --tasks 2 --turns 2 --output-tokens 3 --concurrency 1");
    assert_eq!(replay["tasks"], 2);
    assert_eq!(replay["requests"], 4);
    assert_eq!(replay["output_tokens"], 12);
    assert!(
        (0.7..0.76).contains(&number(&replay["cache_hit_rate"])),
        "{replay}"
    );

    let decisions = bench.figures("decisions model --tasks 3");
    assert_eq!(decisions["tasks"], 3);
    assert_eq!(decisions["kept_share"], json!(1.0));
}

#[test]
fn a_chat_keeps_the_servers_replies_and_is_priced_by_its_counts() {
    let bench = Bench::new();
    let (upstream, peer) = steady_peer();
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
        {"role": "assistant", "content": null, "tool_calls": []},
        {"role": "tool", "content": "42"},
    ]);
    let lines = messages
        .as_array()
        .unwrap()
        .iter()
        .map(|message| format!("{message}\r\n"))
        .collect::<String>();
    bench.write("tools.json", "\u{feff}[\"add\"]");
    let array = json!([{"traj": messages}]);
    let wrapped = json!({"messages": messages});
    let files = [
        lines,
        format!("{messages:#}"),
        array.to_string(),
        format!("\u{feff}{wrapped}\n\n"),
    ];
    for file in files {
        bench.write("chat", file);
        let prices = "--upstream-prices 10,1,50 --machine-usd-per-hour 3600";
        let figures = bench.figures(&format!(
            "replay {peer} --file chat --tools tools.json --warm {prices}"
        ));
        let sent = last_body(&upstream);
        let expected = [
            ("system", "Be brief.\n\n# Tools\n[\"add\"]"),
            ("user", "Hello"),
            ("assistant", "So be it."),
            ("user", "42"),
        ];
        assert_eq!(
            sent["messages"],
            json!(expected.map(|(role, content)| json!({"role": role, "content": content})))
        );
        assert_eq!(sent["model"], "peer");
        assert_eq!(sent["max_tokens"], 48);
        assert_eq!(sent["ignore_eos"], true);
        assert_eq!(figures["prompt_tokens"], 2000);
        assert_eq!(figures["cache_hit_rate"], json!(0.4));
        assert_eq!(figures["short_replies"], 2);
        assert!((number(&figures["upstream_usd_per_task"]) - 2.0 * CALL_USD).abs() < 1e-12);
        assert!((number(&figures["usd_per_task"]) - number(&figures["wall_s"])).abs() < 1e-9);
    }
}

#[test]
fn a_trace_shares_just_the_blocks_that_it_says_and_each_run_is_cold() {
    let bench = Bench::new();
    let server = Server::tiny("llama", &["--context", "4096"]);
    let request = |t: u32, ids: &[u32]| {
        json!({
            "t": t,
            "in": 128 * ids.len() + 64,
            "out": 4,
            "hash_ids": ids,
        })
    };

    let subagent = json!({"type": "subagent", "t": 1, "requests": [request(0, &[1, 7])]});
    let trace = json!({
        "block_size": 128,
        "requests": [request(0, &[1, 2]), subagent, request(2, &[1, 2, 3])],
    });
    bench.write("trace.json", &trace);
    bench.write(
        "mooncake",
        "{\"input_length\": 1024, \"output_length\": 8, \"hash_ids\": [0, 1]}\n\
         {\"input_length\": 1024, \"hash_ids\": [0, 2]}",
    );

    // A little more than the shared blocks may be reused, since the next tokens can match by
    // chance.
    let assert_reuse = |files: &str, tokens: u64, shared: f64| {
        let figures = bench.figures(&format!(
            "replay --url http://{} --concurrency 1 --file {files}",
            server.address
        ));
        let reused = number(&figures["cache_hit_rate"]) * tokens as f64;
        assert_eq!(figures["prompt_tokens"], tokens, "{figures}");
        assert!((-0.01..12.0).contains(&(reused - shared)), "{figures}");
    };

    assert_reuse("trace.json --shrink 2", 544, 192.0);
    assert_reuse("trace.json trace.json --shrink 2", 2 * 544, 2.0 * 192.0);
    assert_reuse("mooncake --shrink 4", 512, 128.0);
}

#[test]
fn the_journal_is_replayed_as_it_was_recorded_in_any_protocol() {
    let bench = Bench::new();
    let setup = Setup::new("store_trajectories = true");
    let (upstream, peer) = steady_peer();
    let server = setup.start(&[]);
    let body = json!({
        "model": "local",
        "system": "Be brief.",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 5,
    });
    let reply = server.post_ok("/v1/messages", body);
    server.decide(one_question("Done."));
    eventually("both are stored", || {
        setup.export("--trajectories").len() == 2
    });

    bench.write("journal", setup.journal(&["--trajectories"]).unwrap());
    let figures = bench.figures(&format!(
        "replay {peer} --file journal --warm --natural-ends"
    ));
    assert_eq!(figures["requests"], 1);

    let sent = last_body(&upstream);
    assert_eq!(
        sent["messages"],
        json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    );
    assert_eq!(sent["max_tokens"], reply["usage"]["output_tokens"]);
    assert_eq!(sent["ignore_eos"], Value::Null);

    bench.write("rows", setup.journal(&["--jsonl"]).unwrap());
    let error = bench
        .run(&format!("replay {peer} --file rows"))
        .unwrap_err();
    assert_contains(&error, "use `journal --trajectories`");
}

/// Writes a question and four labelled rows, and returns the arguments that use them.
fn write_decisions(bench: &Bench) -> &'static str {
    bench.write(
        "question",
        json!({
            "type": "choice",
            "instructions": "What now?",
            "criteria": {"retry": null, "stop": null},
        }),
    );
    bench.write("rows.csv", "text,label\na,stop\nb,stop\nc,stop\nd,retry\n");
    "decisions --file rows.csv --question question"
}

#[test]
fn a_cascade_is_held_against_its_upstream_alone() {
    let bench = Bench::new();
    let upstream = Upstream::healthy();
    let table = upstream.config("big", "");
    let setup = Setup::new(&format!("encoder_model = \"none\"\n{table}"));
    let rows = write_decisions(&bench);
    for (threshold, kept) in [("0", 1.0), ("1", 0.0)] {
        let server = setup.start(&["--threshold", threshold]);
        let flags = format!("{rows} --url http://{}/v1/", server.address);
        let report = bench.report(&format!("{flags} --against big --html page"));
        let fees = format!("paid {}% of that model's fees, not", 100.0 * (1.0 - kept));
        assert_contains(&bench.read("page"), &fees);
        let own = &report["rows"][0]["figures"];
        let alone = &report["rows"][1]["figures"];
        assert_eq!(own["kept_share"], kept);
        assert_eq!(own["fee_share"], 1.0 - kept);
        assert_eq!(alone["accuracy"], 0.75);
        assert!((number(&alone["usd_per_task"]) - CALL_USD).abs() < 1e-12);

        let error = bench.run(&format!("{flags} --against bog")).unwrap_err();
        assert_contains(&error, "no upstream named \"bog\"");
    }
}

#[test]
fn a_peer_without_decisions_is_asked_in_a_chat() {
    let bench = Bench::new();
    let (_, peer) = peer(|_| MockResponse::completion("{\"answer\": \"retry\"}"));
    let figures = bench.figures(&format!("{} {peer} --rate 1000", write_decisions(&bench)));
    assert_eq!(figures["accuracy"], json!(0.25));
    assert_eq!(figures["kept_share"], Value::Null);
}

#[test]
fn failures_are_counted_saved_and_end_in_an_error() {
    let bench = Bench::new();
    let cases = [
        (
            MockResponse::error(503, "busy\u{1b}[2J"),
            "status 503: busy [2J",
        ),
        (MockResponse::Cut(vec![chunk("So")]), "the stream broke"),
        (MockResponse::Stalls(vec![chunk("So")]), "timed out"),
        (
            MockResponse::Events(vec![
                chunk("So"),
                json!({"error": {"message": "out of memory"}}),
            ]),
            "out of memory",
        ),
        (
            MockResponse::Events(vec![chunk("So")]),
            "ends with its usage",
        ),
    ];
    for (response, cause) in cases {
        let (_upstream, peer) = peer(move |_| response.clone());
        let arguments = format!("replay {peer} --tasks 2 --timeout 3 --json run.json --html page");
        let error = bench.run(&arguments).unwrap_err();
        let report: Value = serde_json::from_str(&bench.read("run.json")).unwrap();
        assert_contains(&error, "some requests failed");
        assert_contains(&report["errors"].to_string(), cause);
        assert_eq!(report["rows"][0]["figures"]["failures"], 2);
        assert_eq!(report["rows"][0]["figures"]["tasks"], 0);

        let page = bench.read("page");
        assert_contains(&page, "failed 2 of its 2 conversations.</h1>");
        assert_contains(&page, cause);
    }
}

#[test]
fn saved_runs_are_compared_on_a_page_where_names_stay_text() {
    let bench = Bench::new();
    let (_upstream, peer) = steady_peer();
    let runs = [
        "--tasks 1 --name <script>one --json one.json",
        "--tasks 2 --name two --json two.json",
    ];
    for flags in runs {
        bench.run(&format!("replay {peer} {flags}")).unwrap();
    }

    let table = bench
        .run("compare one.json two.json --html page.html")
        .unwrap();
    let row = table
        .lines()
        .find_map(|line| line.strip_prefix("Prompt tokens "))
        .unwrap();
    assert_eq!(row.split_whitespace().collect::<Vec<_>>(), ["4000", "8000"]);

    let page = bench.read("page.html");
    assert_contains(&page, "&lt;script&gt;one");
    assert_contains(
        &page,
        "<h1>In a test of agent conversations, the runs cannot be ranked, because they were \
         given different work by --tasks (",
    );
    assert_contains(&page, "prompt tokens: 8,000");
    // The peer says that 400 of every 1,000 tokens were cached.
    assert_contains(
        &page,
        "<b>40%</b></p><div class=\"track\"><div style=\"width: 40.0%",
    );
    for chart in page.split("<figure").skip(1) {
        for part in [" is better", "class=\"ticks", "class=\"unit"] {
            assert_contains(chart, part);
        }
    }
    assert!(!page.contains("<script"));
    assert!(!page.contains("src="));
    assert!(!page.contains("href="));

    let output = bench.command("compare one.json two.json").output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    assert_contains(&log, "<script>one and two differ in tasks\n");

    let error = bench.run("compare --html one.json two.json").unwrap_err();
    assert_contains(&error, "overwrite the saved run one.json");
}

#[test]
fn bad_input_is_refused_with_its_cause_before_any_work() {
    let bench = Bench::new();
    let files = [
        ("empty", ""),
        ("cut", "{\"messages\": []}\n{"),
        ("odd", "{\"messages\": []}\n{\"a\": 1}"),
        ("new", "{\"format\": 2}"),
    ];
    for (name, text) in files {
        bench.write(name, text);
    }

    let cases = [
        ("replay --file empty", "empty: it holds no conversation"),
        (
            "replay --file cut",
            "cut: this is not JSON: EOF while parsing an object at line 2",
        ),
        ("replay --file odd", "odd: line 2: it has none of"),
        ("replay --file odd --json odd", "--json would overwrite odd"),
        (
            "replay --html nowhere/page.html",
            "--html must name a file in a folder that exists",
        ),
        ("replay --url 127.0.0.1:80", "must start with http://"),
        ("replay --rate 0", "from 0.0001"),
        ("replay --upstream-prices 3,15", "give three prices"),
        ("raw --batch 0", "not in 1..=1024"),
        (
            "compare new",
            "new: its format, 2, is that of a newer reflexd",
        ),
        ("compare empty", "empty: this is not JSON"),
    ];
    for (arguments, cause) in cases {
        let error = bench.run(arguments).unwrap_err();
        assert!(error.contains(cause), "{arguments}: {error}");
    }

    let server = Server::start(&mut serve(tiny("llama"), &["--context", "64"]));
    let arguments = format!("raw --url http://{} --depth 0 --batch 1", server.address);
    let output = bench.command(&arguments).output().unwrap();
    assert!(!output.status.success());

    let table = String::from_utf8_lossy(&output.stdout);
    assert_contains(&table, "depth 0, batch 1: status 400");
}
