//! `reflexd launch`, with shell scripts in place of the harnesses. `benches/launch.py` runs the
//! real ones.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::assertions::assert_contains;
use crate::downloads::stand_in::Hub;
use crate::support::{Server, binary, eventually, files_under, outcome, tiny};

const KEY: &str = "sk-secret-of-the-server";
const HARNESSES: [&str; 4] = ["claude", "codex", "opencode", "pi"];

/// It records how it was run, and then does what `THEN` says.
const FAKE: &str = r#"#!/bin/sh
printf '%s\n' "$@" > "$RECORD/arguments"
[ "$1" = --extension ] && cp "$2" "$RECORD/extension"
env > "$RECORD/variables"
eval "$THEN"
"#;

/// It notes each Ctrl-C, and ends once the test lets it.
const WAIT: &str = r#"trap ': > "$RECORD/interrupted"' INT
: > "$RECORD/ready"
while [ -d "$RECORD" ] && [ ! -e "$RECORD/go" ]; do sleep 0.05; done
exit 7"#;

/// A machine with fake harnesses and an empty home.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let machine = Self(TempDir::new().unwrap());
        for folder in ["bin", "home", "tmp"] {
            fs::create_dir(machine.path(folder)).unwrap();
        }
        for harness in HARNESSES {
            let path = machine.path("bin").join(harness);
            fs::write(&path, FAKE).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn inside(&self, mut command: Command) -> Command {
        command
            .env(
                "PATH",
                format!("{}:/usr/bin:/bin", self.path("bin").display()),
            )
            .env("HOME", self.path("home"))
            .env("TMPDIR", self.path("tmp"))
            .env("RECORD", self.0.path())
            .env("REFLEXD_STATE_DIR", self.path("state"))
            .envs([("HF_HUB_OFFLINE", "1"), ("REFLEXD_PORT", "0")])
            .envs([("REFLEXD_DEVICE", "cpu"), ("REFLEXD_THREADS", "1")])
            .stdin(Stdio::null());
        command
    }

    fn launch(&self, arguments: &[&str]) -> Command {
        let mut command = self.inside(binary());
        command.arg("launch").args(arguments);
        command
    }

    fn launch_at(&self, server: &Server, arguments: &[&str]) -> Command {
        let mut command = self.launch(arguments);
        command.env("REFLEXD_PORT", server.address.rsplit(':').next().unwrap());
        command
    }

    /// Starts a server and a harness that waits, as a terminal would in a group of their own.
    fn start_waiting(&self) -> Child {
        let mut command = self.launch(&["claude", &llama()]);
        command.env("THEN", WAIT).stderr(Stdio::piped());
        let child = command.process_group(0).spawn().unwrap();
        eventually("the harness ran", || self.path("ready").exists());
        child
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn arguments(&self) -> Vec<String> {
        self.read("arguments").lines().map(str::to_owned).collect()
    }

    fn variables(&self) -> HashMap<String, String> {
        let text = self.read("variables");
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        pairs
            .map(|(name, value)| (name.into(), value.into()))
            .collect()
    }

    fn has_run(&self) -> bool {
        self.path("arguments").exists()
    }

    /// Reads the URL, the key, the model and the context as the harness would.
    fn connection(&self, harness: &str) -> Value {
        let arguments = self.arguments();
        let variables = self.variables();
        let values_of = |flag: &'static str| {
            let pairs = arguments.windows(2).filter(move |pair| pair[0] == flag);
            pairs.map(|pair| pair[1].clone())
        };
        let value_of = |flag| values_of(flag).next().unwrap();
        let key_in = |reference: &Value, marks: [&str; 2]| {
            let name = reference.as_str().unwrap().strip_prefix(marks[0]).unwrap();
            variables[name.strip_suffix(marks[1]).unwrap()].clone()
        };
        match harness {
            "claude" => {
                let settings: Value = value_of("--settings").parse().unwrap();
                let context = settings["env"]["CLAUDE_CODE_MAX_CONTEXT_TOKENS"].as_str();
                let context: u64 = context.unwrap().parse().unwrap();
                let url = format!("{}/v1", variables["ANTHROPIC_BASE_URL"]);
                json!([
                    url,
                    variables["ANTHROPIC_AUTH_TOKEN"],
                    value_of("--model"),
                    context
                ])
            }
            "codex" => {
                let lines: Vec<String> = values_of("-c").collect();
                let config: Value = toml::from_str(&lines.join("\n")).unwrap();
                let name = config["model_provider"].as_str().unwrap();
                let provider = &config["model_providers"][name];
                let key = key_in(&provider["env_key"], ["", ""]);
                json!([
                    provider["base_url"],
                    key,
                    config["model"],
                    config["model_context_window"]
                ])
            }
            "opencode" => {
                let config: Value = variables["OPENCODE_CONFIG_CONTENT"].parse().unwrap();
                let (name, model) = config["model"].as_str().unwrap().split_once('/').unwrap();
                let provider = &config["provider"][name];
                let key = key_in(&provider["options"]["apiKey"], ["{env:", "}"]);
                let context = &provider["models"][model]["limit"]["context"];
                json!([provider["options"]["baseURL"], key, model, context])
            }
            _ => {
                let source = self.read("extension");
                let object = &source[source.find('{').unwrap()..=source.rfind('}').unwrap()];
                let provider: Value = object.parse().unwrap();
                let key = key_in(&provider["apiKey"], ["$", ""]);
                let context = &provider["models"][0]["contextWindow"];
                json!([provider["baseUrl"], key, value_of("--model"), context])
            }
        }
    }
}

fn llama() -> String {
    tiny("llama").display().to_string()
}

/// Runs a command that must succeed, and returns its standard error.
#[track_caller]
fn notes(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{notes}");
    notes
}

#[test]
fn each_harness_gets_the_running_servers_url_key_model_and_context() {
    let server = Server::tiny("llama", &["--context", "900", "--api-key", KEY]);
    let url = format!("http://{}/v1", server.address);
    for harness in HARNESSES {
        let machine = Machine::new();
        let mut command = machine.launch_at(&server, &[harness, "--", "-p", "two words"]);
        let notes = notes(command.env("REFLEXD_API_KEY", KEY));
        assert_eq!(machine.connection(harness), json!([url, KEY, llama(), 900]));
        assert!(machine.read("arguments").ends_with("-p\ntwo words\n"));
        assert!(!machine.read("arguments").contains(KEY) && !notes.contains(KEY));
        assert_contains(&notes, "which does not fit");
        for folder in ["home", "tmp", "state"] {
            let files = files_under(&machine.path(folder));
            assert!(files.is_empty(), "{files:?}");
        }
    }
}

#[test]
fn the_key_and_the_address_may_come_from_the_config_file_or_the_url() {
    let server = Server::tiny("llama", &["--api-key", KEY]);
    let url = format!("http://{}/v1", server.address);
    let machine = Machine::new();
    let refusal = |command: &mut Command| outcome(command).unwrap_err();
    let mut command = machine.launch(&["pi", "--url", &url]);
    assert_contains(&refusal(&mut command), "needs a key");
    assert_contains(
        &refusal(command.env("REFLEXD_API_KEY", "wrong")),
        "not know",
    );
    assert!(!machine.has_run());
    notes(command.env("REFLEXD_API_KEY", KEY));

    let port = server.address.rsplit(':').next().unwrap();
    let config = format!("port = {port}\n[[keys]]\nname = 'me'\nkey_env = 'MINE'");
    fs::write(machine.path("config.toml"), config).unwrap();
    let mut command = machine.launch(&["codex", "--config"]);
    command.arg(machine.path("config.toml")).env("MINE", KEY);
    notes(command.env_remove("REFLEXD_PORT"));
    assert_eq!(
        machine.connection("codex"),
        json!([url, KEY, llama(), 1024])
    );
}

#[test]
fn a_model_is_used_only_if_the_server_lists_it() {
    let server = Server::tiny("llama", &[]);
    let machine = Machine::new();
    let error = outcome(&mut machine.launch_at(&server, &["pi", "qwen3.5-4b"])).unwrap_err();
    assert_contains(&error, &format!("not serve qwen3.5-4b, but {}", llama()));
    let error = outcome(&mut machine.launch_at(&server, &["pi", "--", "--model", "x"]));
    assert_contains(&error.unwrap_err(), "name the model before `--`");
    assert!(!machine.has_run());

    let notes = notes(&mut machine.launch_at(&server, &["pi", "auto", "--context", "64"]));
    assert_contains(&notes, "keeps its own settings");
    assert_eq!(machine.connection("pi")[2], "auto");
    assert_eq!(machine.connection("pi")[3], 1024);
}

#[test]
fn the_users_providers_and_proxy_do_not_get_the_turn() {
    let server = Server::tiny("llama", &[]);
    let machine = Machine::new();
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = machine.launch_at(&server, &["claude"]);
    command.envs([
        ("ANTHROPIC_API_KEY", "real"),
        ("CLAUDE_CODE_USE_BEDROCK", "1"),
    ]);
    command.env(
        "HTTP_PROXY",
        format!("http://{}", proxy.local_addr().unwrap()),
    );
    notes(command.env("NO_PROXY", "intranet"));
    let variables = machine.variables();
    assert!(!variables.contains_key("ANTHROPIC_API_KEY"));
    assert!(!variables.contains_key("CLAUDE_CODE_USE_BEDROCK"));
    assert_eq!(variables["no_proxy"], "intranet,127.0.0.1");

    // Codex forgets the overrides before a subcommand if there is one after it.
    notes(&mut machine.launch_at(&server, &["codex", "--", "exec", "-c", "a=1", "Hi"]));
    assert_eq!(machine.arguments()[..3], ["--no-daemon", "exec", "-c"]);

    let own = json!({"model": "openai/gpt", "agent": {"build": {"steps": 3}}});
    let mut command = machine.launch_at(&server, &["opencode"]);
    notes(command.env("OPENCODE_CONFIG_CONTENT", own.to_string()));
    assert_eq!(machine.connection("opencode")[2], llama());
    assert_contains(
        &machine.variables()["OPENCODE_CONFIG_CONTENT"],
        "\"steps\":3",
    );
}

#[test]
fn a_started_server_outlives_ctrl_c_and_ends_with_the_harness() {
    let machine = Machine::new();
    let launch = machine.start_waiting();
    kill_process_group(Pid::from_child(&launch), Signal::INT).unwrap();
    eventually("the harness got it", || {
        machine.path("interrupted").exists()
    });

    let url = machine.variables()["ANTHROPIC_BASE_URL"].clone();
    let client = reqwest::blocking::Client::builder().no_proxy().build();
    let request = client.unwrap().post(format!("{url}/v1/completions"));
    let reply = request
        .json(&json!({"prompt": "Hi", "max_tokens": 1}))
        .send();
    assert_eq!(reply.unwrap().status(), 200);

    fs::write(machine.path("go"), "").unwrap();
    let output = launch.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(TcpStream::connect(url.strip_prefix("http://").unwrap()).is_err());

    let screen = String::from_utf8(output.stderr).unwrap();
    let log = machine.read("state/launch-0.log");
    assert_contains(
        &screen,
        &machine.path("state/launch-0.log").to_string_lossy(),
    );
    assert_contains(&screen, "loaded ");
    assert!(!screen.contains("/v1/completions"), "{screen}");
    assert_contains(&log, "/v1/completions");
    assert!(log.ends_with("stopped\n"), "{log}");
}

#[test]
fn sigterm_ends_the_harness_and_then_the_server() {
    let machine = Machine::new();
    let launch = machine.start_waiting();
    kill_process(Pid::from_child(&launch), Signal::TERM).unwrap();
    assert_eq!(launch.wait_with_output().unwrap().status.code(), Some(143));
    assert!(machine.read("state/launch-0.log").ends_with("stopped\n"));
}

#[test]
fn a_stranger_on_the_port_is_sent_no_key() {
    let key_demand = json!({"error": {"code": "invalid_api_key", "message": "Give a key."}});
    let models = json!({"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 9}]});
    for answer in [
        format!("HTTP/1.0 401 Unauthorized\r\n\r\n{key_demand}"),
        format!("HTTP/1.0 200 OK\r\n\r\n{models}"),
        "SSH-2.0\r\n".to_owned(),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port().to_string();
        let machine = Machine::new();
        let mut command = machine.launch(&["pi", &llama(), "--port", &port, "--api-key", KEY]);
        let launch = thread::spawn(move || outcome(&mut command));

        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        stream.write_all(answer.as_bytes()).unwrap();
        drop(stream);

        assert_contains(
            &launch.join().unwrap().unwrap_err(),
            "not answer as reflexd",
        );
        assert!(!head.contains(KEY) && !machine.has_run());
        listener.set_nonblocking(true).unwrap();
        assert!(listener.accept().is_err());
    }
}

#[test]
fn what_cannot_start_is_refused_with_its_cure() {
    let machine = Machine::new();
    let refusal = |arguments| outcome(&mut machine.launch(arguments)).unwrap_err();
    let mut command = machine.launch(&["codex", "tiny/absent"]);
    let error = outcome(command.env("PATH", machine.path("home"))).unwrap_err();
    assert_contains(&error, "npm install -g @openai/codex");
    assert_contains(&refusal(&["pi", "tiny/absent"]), "not in the cache");
    assert_contains(&refusal(&["pi", "--url", "localhost:1"]), "--url must be");
    assert_contains(
        &refusal(&["pi", "--url", "http://127.0.0.1:0"]),
        "nothing listens",
    );
    assert!(!machine.has_run());
}

#[test]
fn without_a_terminal_a_proposal_is_downloaded_only_with_yes() {
    let hub = Hub::of(&[]);
    let gguf = "model-BF16.gguf";
    hub.push_folder("ibm-granite/granite-4.0-350m", &tiny("llama"));
    let file = hub.file("ibm-granite/granite-4.0-350m", gguf);
    hub.push("unsloth/Qwen3.5-4B-GGUF", "m-Q4_K_M.gguf", file.clone());
    hub.push("ggml-org/gpt-oss-20b-GGUF", "m-MXFP4.gguf", file);

    let machine = Machine::new();
    let launch = |arguments| hub.point_here(machine.launch(arguments));
    let error = outcome(&mut launch(&["pi"])).unwrap_err();
    assert_contains(&error, "its download is ");
    assert_eq!(hub.traffic().requests, [""; 0]);

    notes(&mut launch(&["pi", "--yes"]));
    let model = machine.connection("pi")[2].take();
    assert_contains(
        &error,
        &format!("--yes to take {}", model.as_str().unwrap()),
    );
    assert_contains(&notes(&mut launch(&["pi", "auto"])), "downloaded already");
}

#[test]
fn the_printed_script_needs_no_server_and_shows_no_key() {
    let model = "it's $a/`model`:Q4";
    for harness in HARNESSES {
        let machine = Machine::new();
        let mut command = machine.launch(&[harness, model, "--print", "--context", "50000"]);
        let script = outcome(command.env("REFLEXD_API_KEY", KEY)).unwrap();
        assert!(!script.contains(KEY) && !machine.has_run(), "{script}");

        let mut shell = machine.inside(Command::new("/bin/sh"));
        notes(shell.args(["-c", &script]).env("REFLEXD_API_KEY", KEY));
        let expected = json!(["http://127.0.0.1:0/v1", KEY, model, 50_000]);
        assert_eq!(machine.connection(harness), expected);
    }
}

/// Writes a config file with two models, an upstream and three keys, and returns its path.
fn full_config(machine: &Machine) -> String {
    let model = llama();
    let config = format!(
        "encoder_model = 'none'
        [[models]]\nname = 'coder'\nmodel = {model:?}\ncontext = 900
        [[models]]\nname = 'completer'\nmodel = {model:?}\ncontext = 800
        [[upstreams]]\nname = 'big'\nurl = 'http://127.0.0.1:0/v1'\nmodel = 'x'
        api_key_env = 'UP_KEY'
        [[keys]]\nname = 'admin'\nkey = 'hidden-admin'\noperator = true
        [[keys]]\nname = 'alice'\nkey = 'sk-alice'
        [[keys]]\nname = 'bob'\nkey_env = 'BOB_KEY'"
    );
    let path = machine.path("all.toml");
    fs::write(&path, config).unwrap();
    path.display().to_string()
}

const SECRETS: [(&str, &str); 4] = [
    ("UP_KEY", "hidden-up"),
    ("BOB_KEY", "hidden-bob"),
    ("REFLEXD_OPERATOR_KEY", "hidden-operator"),
    ("REFLEXD_UPSTREAM_API_KEY", "hidden-upstream"),
];

#[test]
fn a_harness_gets_the_first_ordinary_key_and_no_other_secret() {
    let machine = Machine::new();
    let config = full_config(&machine);
    let mut command = machine.launch(&["claude", "big", "--config", &config]);
    notes(command.envs(SECRETS));
    assert_eq!(machine.connection("claude")[1], "sk-alice");
    assert_eq!(machine.connection("claude")[2], "big");
    assert!(!machine.read("variables").contains("hidden-"));

    let script = outcome(command.arg("--print")).unwrap();
    let mut shell = machine.inside(Command::new("/bin/sh"));
    shell.args(["-c", &script]).envs(SECRETS);
    for command in [
        &mut shell,
        machine
            .launch(&["claude", &llama()])
            .envs(SECRETS[2..].to_vec()),
    ] {
        notes(command.env("REFLEXD_API_KEY", "sk-mine,hidden-other"));
        assert_eq!(machine.connection("claude")[1], "sk-mine");
        assert!(!machine.read("variables").contains("hidden-"));
    }
}

#[test]
fn the_variable_selects_a_named_key_and_serve_names_it_as_the_duplicate() {
    let machine = Machine::new();
    let config = full_config(&machine);
    let mut command = machine.launch(&["pi", "--config", &config]);
    notes(command.envs(SECRETS).env("REFLEXD_API_KEY", "hidden-bob"));
    assert_eq!(machine.connection("pi")[1], "hidden-bob");
    assert_contains(&machine.read("state/launch-0.log"), "key=\"bob\"");

    let mut command = machine.inside(binary());
    command.args(["serve", "--config", &config]).envs(SECRETS);
    let error = outcome(command.env("REFLEXD_API_KEY", "sk-alice")).unwrap_err();
    assert_contains(
        &error,
        "REFLEXD_API_KEY or api_key, and as alice in [[keys]]",
    );
}

#[test]
fn the_printed_server_has_the_name_the_flags_and_the_address() {
    let machine = Machine::new();
    let config = full_config(&machine);
    let script = |arguments: &[&str]| {
        let mut command = machine.launch(&["pi", "--print", "--config", &config]);
        outcome(command.args(arguments)).unwrap()
    };
    let named = script(&["completer", "--quant", "q8_0", "--api-key", KEY]);
    assert_contains(
        &named,
        &format!("serve completer --port 0 --config {config} "),
    );
    assert_contains(&named, " --quant q8_0 ");
    assert_contains(&named, " --api-key KEY");
    assert!(!named.contains(KEY));
    let elsewhere = script(&["big", "--port", "9", "--url", "http://localhost:0"]);
    assert_contains(&elsewhere, "serve --host localhost --port 0 --config ");
}

#[test]
fn a_mistyped_name_and_settings_of_the_users_own_are_pointed_out() {
    let machine = Machine::new();
    let config = full_config(&machine);
    let mut command = machine.launch(&["pi", "codr", "--config", &config]);
    let error = outcome(command.envs(SECRETS)).unwrap_err();
    assert_contains(&error, "lists coder, completer");

    let mut command = machine.launch(&["claude", &llama(), "--", "--settings", "mine.json"]);
    assert_contains(&notes(&mut command), "your --settings replaces");
    assert_eq!(
        machine.variables()["CLAUDE_CODE_MAX_CONTEXT_TOKENS"],
        "1024"
    );
}
