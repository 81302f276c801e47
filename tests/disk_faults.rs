//! Whatever happens to the disk tier, replies are those of a server without one, and no page is
//! lost.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use rustix::process::Resource;
use serde_json::{Value, json};

use crate::assertions::assert_contains;
use crate::disk_cache::KINDS;
use crate::support::{
    Server, StateDir, copy_of, edit_json, eventually, probe, random_prompt, serve, tiny,
};

/// This leaves room for one context of the Llama, and not a page more.
const CRAMPED: [&str; 2] = ["--kv-memory", "360KiB"];

/// The reply of a server that has no disk cache.
fn uncached_reply(model: &str, prompt: &[u32]) -> Value {
    let (reply, _) = probe(&Server::tiny(model, &[]), prompt);
    reply
}

/// A request that needs every page would wait for ever for one that had leaked.
#[track_caller]
fn assert_has_every_page(server: &Server) {
    assert_contains(&server.log, "(1024 tokens); context 1024");
    probe(server, &random_prompt(999, 1020));
}

/// A state folder whose disk cache has all of a prompt, and the reply to that prompt.
fn filled(model: &str, last_file: &str, prompt: &[u32]) -> (StateDir, Value) {
    let state = StateDir::new();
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
    let page = state.entries("-320+32.page").remove(0);
    let other = state.entries("-0+32.page").remove(0);
    let sound = fs::read(&page).unwrap();

    type Damage<'a> = &'a dyn Fn(&mut Vec<u8>);
    let damages: [(&str, Damage<'_>); 8] = [
        ("a flipped bit", &|bytes| bytes[5000] ^= 1),
        ("a flipped checksum", &|bytes| bytes[40] ^= 1),
        ("a later format", &|bytes| bytes[28] = b'2'),
        ("a cut", &|bytes| bytes.truncate(5000)),
        ("an empty file", &Vec::clear),
        ("a longer file", &|bytes| bytes.push(0)),
        ("zeros, as after a power cut", &|bytes| bytes.fill(0)),
        ("another page's file", &|bytes| {
            *bytes = fs::read(&other).unwrap()
        }),
    ];
    for (name, damage) in damages {
        edit(&page, damage);
        let server = state.serve("llama", &CRAMPED);
        let (reply, cache) = probe(&server, &prompt);
        assert_eq!(reply, expected, "{name}");
        assert_eq!(cache["disk"], 320);
        assert_eq!(cache["miss"], json!({"reason": "unreadable", "token": 320}));

        state.wait_for(1, "-960+32.page");
        assert!(fs::read(&page).unwrap() == sound, "{name}");
        assert_has_every_page(&server);
        assert_eq!(server.stop().matches("WARN").count(), 1, "{name}");

        // The next round must find only this prompt's files.
        for file in state.entries(".page") {
            fs::remove_file(file).unwrap();
        }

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
        assert_eq!(reply, expected, "{model}");
        assert_eq!(cache["miss"]["reason"], "unreadable", "{model}");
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
        let server = state.serve("llama", &CRAMPED);
        let page = state.entries("-320+32.page").remove(0);
        fs::remove_file(&page).unwrap();
        replace(&page);
        let (reply, cache) = probe(&server, &prompt);
        assert_eq!(reply, expected);
        assert_eq!(cache["disk"], 320);
        assert_has_every_page(&server);
    }
}

#[test]
fn kills_during_writes_leave_nothing_wrong() {
    let state = StateDir::new();
    let seeds = 1..=12;
    for seed in seeds.clone() {
        let server = state.serve("llama", &[]);
        let before = state.entries(".page").len();
        let body = json!({"prompt": random_prompt(seed, 1000)});
        let _request = server.begin_post("/v1/completions", &body);
        state.wait_for(before + 2 * seed as usize - 1, ".page");
        server.stop();
    }

    let server = state.serve("llama", &CRAMPED);
    let plain = Server::tiny("llama", &[]);
    for seed in seeds {
        let (reply, cache) = probe(&server, &random_prompt(seed, 1000));
        assert_eq!(reply, probe(&plain, &random_prompt(seed, 1000)).0);
        assert!(
            cache["disk"].as_u64().unwrap() >= 32 * (2 * seed - 1),
            "{cache}"
        );
        assert!(cache["miss"].is_null(), "{cache}");
    }
    assert_has_every_page(&server);
}

/// A limit on the size of files makes each write fail part of the way, as a full disk does.
#[test]
fn a_full_disk_costs_one_warning_and_leaves_no_part_of_a_file() {
    let state = StateDir::new();
    let prompt = random_prompt(1, 1000);
    let plain = state.use_in(serve(tiny("llama"), &CRAMPED));

    // The shell ignores the signal that would otherwise end the server at its first long write.
    let mut limited = Command::new("sh");
    limited
        .args(["-c", r#"trap "" XFSZ; exec "$@""#, "sh"])
        .arg(plain.get_program())
        .args(plain.get_args())
        .env_clear()
        .envs(plain.get_envs().map(|(name, value)| (name, value.unwrap())));
    let server = Server::start(limited.stderr(Stdio::piped()));
    server.set_limit(Resource::Fsize, 4096);

    assert_eq!(probe(&server, &prompt).0, uncached_reply("llama", &prompt));
    eventually("it warns", || {
        server.later_log().contains("the disk cache cannot write")
    });
    assert_has_every_page(&server);
    assert_eq!(probe(&server, &prompt).0, uncached_reply("llama", &prompt));
    assert_eq!(server.stop().matches("WARN").count(), 1);
    assert_eq!(state.entries(".page").len(), 0);
    assert_eq!(state.entries(".partial").len(), 0);
}

#[test]
fn a_folder_that_cannot_be_made_costs_one_warning() {
    let state = StateDir::new();
    let prompt = random_prompt(1, 1000);
    fs::write(state.path().join("cache"), "").unwrap();
    let server = state.serve("llama", &CRAMPED);
    assert_eq!(probe(&server, &prompt).0, uncached_reply("llama", &prompt));
    assert_has_every_page(&server);

    let log = server.log.clone() + &server.stop();
    assert_eq!(log.matches("WARN").count(), 1, "{log}");
    assert_contains(&log, "the disk cache cannot write to");
}

#[test]
fn changed_weights_or_configuration_under_the_same_name_find_nothing() {
    let folder = copy_of("llama");
    let prompt = random_prompt(1, 1000);
    let model = folder.path().to_str().unwrap();
    let weights = folder.path().join("model.safetensors");
    // A file's hash is remembered only once the file has been left unchanged for a few seconds.
    let settle = || thread::sleep(Duration::from_millis(4100));
    settle();
    let (state, mut before) = filled(model, "-960+32.page", &prompt);
    assert!(state.path().join("cache/digests").exists());

    let change_weights_but_not_their_time = || {
        let time = weights.metadata().unwrap().modified().unwrap();
        edit(&weights, |bytes| {
            *bytes.iter_mut().nth_back(1).unwrap() ^= 0x40
        });
        let file = fs::File::open(&weights).unwrap();
        file.set_modified(time).unwrap();
    };

    let change_configuration = || {
        let config = folder.path().join("config.json");
        edit_json(&config, json!({"rope_theta": 900.0}));
    };

    let changes: [&dyn Fn(); 2] = [&change_weights_but_not_their_time, &change_configuration];
    for change in changes {
        change();
        settle();
        let (reply, cache) = probe(&state.serve(model, &[]), &prompt);
        assert_eq!(cache["disk"], 0);
        assert_eq!(reply, uncached_reply(model, &prompt));
        assert_ne!(reply, before);
        before = reply;
    }
}

#[test]
fn two_servers_on_one_folder_use_each_other_s_work() {
    let state = StateDir::new();
    let first = state.serve("llama", &CRAMPED);
    let second = state.serve("llama", &CRAMPED);

    let (cold, _) = probe(&first, &random_prompt(1, 1000));
    state.wait_for(1, "-960+32.page");
    let (warm, cache) = probe(&second, &random_prompt(1, 1000));
    assert_eq!(warm, cold);
    assert_eq!(cache["disk"], 992);
}

#[test]
fn two_servers_that_evict_and_write_the_same_files_stay_right() {
    let state = StateDir::new();
    let plain = Server::tiny("llama", &[]);
    let prompts =
        [1, 2, 3, 4].map(|seed| [random_prompt(0, 200), random_prompt(seed, 500)].concat());
    let expected = prompts.each_ref().map(|prompt| probe(&plain, prompt).0);
    let flags = [CRAMPED, ["--disk-cache", "600KiB"]].concat();
    let servers = [state.serve("llama", &flags), state.serve("llama", &flags)];

    // Each client returns the number of its tokens that came from the disk.
    let client = |seed: u64| {
        let server = &servers[seed as usize % 2];
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut restored = 0;
        for _ in 0..15 {
            let index = rng.usize(..prompts.len());
            let (reply, cache) = probe(server, &prompts[index]);
            assert_eq!(reply, expected[index]);
            restored += cache["disk"].as_u64().unwrap();
        }
        restored
    };

    let restored = thread::scope(|scope| {
        let clients = [0, 1, 2, 3].map(|seed| scope.spawn(move || client(seed)));
        clients.map(|client| client.join().unwrap())
    });
    assert!(restored.iter().sum::<u64>() > 0);

    for server in &servers {
        assert_has_every_page(server);
    }
    for server in servers {
        let log = server.stop();
        assert_eq!(log.lines().find(|line| !line.contains(" INFO ")), None);
    }
}

/// The engine's and the tiers' own tests stop a restore at each block. Here the moment is left to
/// chance.
#[test]
fn clients_that_leave_during_restores_leak_no_page() {
    let state = StateDir::new();
    let server = state.serve("llama", &CRAMPED);
    let prompts = [1, 2].map(|seed| random_prompt(seed, 1000));
    let expected = prompts.each_ref().map(|prompt| probe(&server, prompt).0);
    state.wait_for(2, "-960+32.page");
    for round in 0..200 {
        let _leaves = server.begin_post("/v1/completions", &json!({"prompt": prompts[round % 2]}));
        thread::sleep(Duration::from_micros(50 * round as u64));
    }

    for (prompt, expected) in prompts.iter().zip(expected) {
        let (reply, _) = probe(&server, prompt);
        assert_eq!(reply, expected);
    }
    assert_has_every_page(&server);
}
