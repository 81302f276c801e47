//! Whatever happens to the disk tier, replies are those of a server without one, and no page is lost.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::disk_cache::KINDS;
use crate::support::{
    Server, State, copy_of, edit_json, eventually, probe, random_prompt, serve, tiny,
};

/// Room for one context of the Llama, and not a page more.
const CRAMPED: [&str; 2] = ["--kv-memory", "360KiB"];

fn truth(model: &str, prompt: &[u32]) -> Value {
    probe(&Server::tiny(model, &[]), prompt).0
}

/// A request that needs every page would wait for ever for one that had leaked.
#[track_caller]
fn assert_has_every_page(server: &Server) {
    assert!(
        server.log.contains("(1024 tokens); context 1024"),
        "{}",
        server.log
    );
    probe(server, &random_prompt(999, 1020));
}

/// A folder that has all of a prompt.
fn filled(model: &str, last_file: &str, prompt: &[u32]) -> (State, Value) {
    let state = State::new();
    let server = state.serve(model, &[]);
    let (reply, _) = probe(&server, prompt);
    state.wait_for(1, last_file);
    (state, reply)
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_page_ends_the_restore_there_and_is_written_again() {
    let prompt = random_prompt(1, 1000);
    let (state, expected) = filled("llama", "-960+32.page", &prompt);
    let [page, other] =
        ["-320+32.page", "-0+32.page"].map(|ending| state.entries(ending).remove(0));
    let sound = fs::read(&page).unwrap();
    let damages: [(&str, &dyn Fn()); 8] = [
        ("a flipped bit", &|| edit(&page, |bytes| bytes[5000] ^= 1)),
        ("a flipped checksum", &|| {
            edit(&page, |bytes| bytes[40] ^= 1)
        }),
        ("a later format", &|| edit(&page, |bytes| bytes[28] = b'2')),
        ("a cut", &|| edit(&page, |bytes| bytes.truncate(5000))),
        ("an empty file", &|| edit(&page, Vec::clear)),
        ("a longer file", &|| edit(&page, |bytes| bytes.push(0))),
        ("zeros, as after a power cut", &|| {
            edit(&page, |bytes| bytes.fill(0))
        }),
        ("another page's file", &|| {
            _ = fs::copy(&other, &page).unwrap()
        }),
    ];
    for (name, damage) in damages {
        damage();
        let server = state.serve("llama", &CRAMPED);
        let (reply, cache) = probe(&server, &prompt);
        assert_eq!(reply, expected, "{name}");
        assert_eq!(
            (&cache["disk"], &cache["miss"]),
            (&json!(320), &json!({"reason": "unreadable", "token": 320}))
        );
        state.wait_for(1, "-960+32.page");
        assert!(fs::read(&page).unwrap() == sound, "{name}");
        assert_has_every_page(&server);
        assert_eq!(server.stop().matches("WARN").count(), 1, "{name}");
        // So that the next round has only this prompt's files.
        state
            .entries(".page")
            .iter()
            .for_each(|file| fs::remove_file(file).unwrap());
        let server = state.serve("llama", &[]);
        probe(&server, &prompt);
        state.wait_for(1, "-960+32.page");
    }
}

#[test]
fn damaged_snapshots_and_windows_are_misses() {
    for (model, last_file, restored) in &KINDS[1..3] {
        let prompt = random_prompt(1, 1000);
        let (state, expected) = filled(model, last_file, &prompt);
        edit(&state.entries(last_file)[0], |bytes| bytes[100] ^= 1);
        let (reply, cache) = probe(&state.serve(model, &[]), &prompt);
        assert_eq!(
            (reply, &cache["miss"]["reason"]),
            (expected, &json!("unreadable")),
            "{model}"
        );
        assert!(cache["disk"].as_u64().unwrap() < *restored);
    }
}

#[test]
fn files_that_vanish_or_turn_into_something_else_are_misses() {
    let prompt = random_prompt(1, 1000);
    let replacements: [&dyn Fn(&Path); 4] = [
        &|_| {},
        &|path| fs::create_dir(path).unwrap(),
        &|path| symlink("/dev/zero", path).unwrap(),
        &|path| assert!(Command::new("mkfifo").arg(path).status().unwrap().success()),
    ];
    for replace in replacements {
        let (state, expected) = filled("llama", "-960+32.page", &prompt);
        let (server, page) = (
            state.serve("llama", &CRAMPED),
            state.entries("-320+32.page").remove(0),
        );
        fs::remove_file(&page).unwrap();
        replace(&page);
        let (reply, cache) = probe(&server, &prompt);
        assert_eq!((reply, &cache["disk"]), (expected, &json!(320)));
        assert_has_every_page(&server);
    }
}

#[test]
fn kills_during_writes_leave_nothing_wrong() {
    let (state, seeds) = (State::new(), 1..=12);
    for seed in seeds.clone() {
        let (server, before) = (state.serve("llama", &[]), state.entries(".page").len());
        let _request = server.begin_post(
            "/v1/completions",
            &json!({"prompt": random_prompt(seed, 1000)}),
        );
        state.wait_for(before + 2 * seed as usize - 1, ".page");
        server.stop();
    }
    let (server, plain) = (state.serve("llama", &CRAMPED), Server::tiny("llama", &[]));
    for seed in seeds {
        let (reply, cache) = probe(&server, &random_prompt(seed, 1000));
        assert_eq!(reply, probe(&plain, &random_prompt(seed, 1000)).0);
        assert!(
            cache["disk"].as_u64() >= Some(32 * (2 * seed - 1)) && cache["miss"].is_null(),
            "{cache}"
        );
    }
    assert_has_every_page(&server);
}

/// A limit on the size of files makes each write fail part of the way, as a full disk does.
#[test]
fn a_full_disk_costs_one_warning_and_leaves_no_part_of_a_file() {
    let (state, prompt) = (State::new(), random_prompt(1, 1000));
    let (plain, mut limited) = (
        state.use_in(serve(tiny("llama"), &CRAMPED)),
        Command::new("sh"),
    );
    limited
        .args(["-c", r#"trap "" XFSZ; exec "$@""#, "sh"])
        .arg(plain.get_program());
    limited
        .args(plain.get_args())
        .env_clear()
        .envs(plain.get_envs().map(|(name, value)| (name, value.unwrap())));
    let server = Server::start(limited.stderr(Stdio::piped()));
    let limit = Rlimit {
        current: Some(4096),
        maximum: Some(4096),
    };
    prlimit(
        Pid::from_raw(server.process_id().cast_signed()),
        Resource::Fsize,
        limit,
    )
    .unwrap();
    assert_eq!(probe(&server, &prompt).0, truth("llama", &prompt));
    eventually("it warns", || {
        server.later_log().contains("the disk cache cannot write")
    });
    assert_has_every_page(&server);
    assert_eq!(probe(&server, &prompt).0, truth("llama", &prompt));
    assert_eq!(server.stop().matches("WARN").count(), 1);
    assert_eq!(
        [
            state.entries(".page").len(),
            state.entries(".partial").len()
        ],
        [0, 0]
    );
}

#[test]
fn a_folder_that_cannot_be_made_costs_one_warning() {
    let (state, prompt) = (State::new(), random_prompt(1, 1000));
    fs::write(state.path().join("cache"), "").unwrap();
    let server = state.serve("llama", &CRAMPED);
    assert_eq!(probe(&server, &prompt).0, truth("llama", &prompt));
    assert_has_every_page(&server);
    let log = server.log.clone() + &server.stop();
    assert!(
        log.matches("WARN").count() == 1 && log.contains("the disk cache cannot write to"),
        "{log}"
    );
}

#[test]
fn changed_weights_or_configuration_under_the_same_name_find_nothing() {
    let (folder, prompt) = (copy_of("llama"), random_prompt(1, 1000));
    let (model, weights) = (
        folder.path().to_str().unwrap(),
        folder.path().join("model.safetensors"),
    );
    // Only then are the files' hashes remembered.
    let settle = || thread::sleep(Duration::from_millis(4100));
    settle();
    let (state, mut before) = filled(model, "-960+32.page", &prompt);
    assert!(state.path().join("cache/digests").exists());
    let change_weights_but_not_their_time = || {
        let time = weights.metadata().unwrap().modified().unwrap();
        edit(&weights, |bytes| {
            *bytes.iter_mut().nth_back(1).unwrap() ^= 0x40
        });
        fs::File::open(&weights)
            .unwrap()
            .set_modified(time)
            .unwrap();
    };
    let change_configuration = || {
        edit_json(
            &folder.path().join("config.json"),
            json!({"rope_theta": 900.0}),
        )
    };
    for change in [
        &change_weights_but_not_their_time as &dyn Fn(),
        &change_configuration,
    ] {
        change();
        settle();
        let (reply, cache) = probe(&state.serve(model, &[]), &prompt);
        assert!(cache["disk"] == 0 && reply == truth(model, &prompt) && reply != before);
        before = reply;
    }
}

#[test]
fn two_servers_on_one_folder_use_each_other_s_work() {
    let state = State::new();
    let servers = [0, 1].map(|_| state.serve("llama", &CRAMPED));
    let (cold, _) = probe(&servers[0], &random_prompt(1, 1000));
    state.wait_for(1, "-960+32.page");
    let (warm, cache) = probe(&servers[1], &random_prompt(1, 1000));
    assert_eq!((warm, &cache["disk"]), (cold, &json!(992)));
}

#[test]
fn two_servers_that_evict_and_write_the_same_files_stay_right() {
    let (state, plain) = (State::new(), Server::tiny("llama", &[]));
    let prompts =
        [1, 2, 3, 4].map(|seed| [random_prompt(0, 200), random_prompt(seed, 500)].concat());
    let expected = prompts.each_ref().map(|prompt| probe(&plain, prompt).0);
    let servers =
        [0, 1].map(|_| state.serve("llama", &[CRAMPED, ["--disk-cache", "600KiB"]].concat()));
    let client = |seed: u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let restored = (0..15).map(|_| rng.usize(..prompts.len())).map(|index| {
            let (reply, cache) = probe(&servers[seed as usize % 2], &prompts[index]);
            assert_eq!(reply, expected[index]);
            cache["disk"].as_u64().unwrap()
        });
        restored.sum::<u64>()
    };
    let restored = thread::scope(|scope| {
        [0, 1, 2, 3]
            .map(|seed| scope.spawn(move || client(seed)))
            .map(|client| client.join().unwrap())
    });
    assert!(restored.iter().sum::<u64>() > 0);
    servers.iter().for_each(assert_has_every_page);
    assert_eq!(
        servers.map(|server| server
            .stop()
            .lines()
            .find(|line| !line.contains(" INFO "))
            .map(str::to_owned)),
        [None, None]
    );
}

/// The engine's and the tiers' own tests stop a restore at each block. Here the moment is left to chance.
#[test]
fn clients_that_leave_during_restores_leak_no_page() {
    let state = State::new();
    let (server, prompts) = (
        state.serve("llama", &CRAMPED),
        [1, 2].map(|seed| random_prompt(seed, 1000)),
    );
    let expected = prompts.each_ref().map(|prompt| probe(&server, prompt).0);
    state.wait_for(2, "-960+32.page");
    for round in 0..200 {
        let _leaves = server.begin_post("/v1/completions", &json!({"prompt": prompts[round % 2]}));
        thread::sleep(Duration::from_micros(50 * round as u64));
    }
    assert_eq!(
        prompts.each_ref().map(|prompt| probe(&server, prompt).0),
        expected
    );
    assert_has_every_page(&server);
}
