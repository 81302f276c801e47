//! The disk tier when all goes well.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use reflexd_compute::InstructionSet;
use serde_json::{Value, json};

use crate::support::{
    Server, StateDir, eventually, files_under, probe, random_prompt, repository, serve, tiny,
};

/// Each kind of model, with the last file that it writes for a prompt of 1,000 tokens and the
/// number of tokens that it then restores.
pub(crate) const KINDS: [(&str, &str, u64); 4] = [
    ("llama", "-960+32.page", 992),
    ("qwen3_5", "-992+7.state", 999),
    ("gemma4", "-960+32.window", 992),
    ("mistral", "-960+32.window", 992),
];

#[test]
fn after_a_kill_the_prompt_comes_from_the_disk_and_the_reply_has_the_same_bits() {
    for (model, last_file, restored) in KINDS {
        for bits in ["16", "8"] {
            let state = StateDir::new();
            let prompt = random_prompt(1, 1000);
            let flags = ["--kv-bits", bits];

            let first = state.serve(model, &flags);
            let (cold, _) = probe(&first, &prompt);
            state.wait_for(1, last_file);
            drop(first);

            let (warm, cache) = probe(&state.serve(model, &flags), &prompt);
            let expected = json!({
                "device": 0,
                "host": 0,
                "disk": restored,
                "computed": 1000 - restored,
                "miss": null,
            });
            assert_eq!(cache, expected, "{model} at {bits} bits");
            assert_eq!(warm, cold, "{model} at {bits} bits");
        }
    }
}

#[test]
fn what_memory_has_lost_comes_back_without_a_restart() {
    let memories = ["400KiB", "1MiB", "4MiB", "140KiB"];
    for ((model, last_file, restored), memory) in KINDS.into_iter().zip(memories) {
        let state = StateDir::new();
        let server = state.serve(model, &["--kv-memory", memory]);
        let (cold, _) = probe(&server, &random_prompt(1, 1000));
        for seed in 2..=4 {
            probe(&server, &random_prompt(seed, 1000));
        }
        state.wait_for(1, last_file);

        let (warm, cache) = probe(&server, &random_prompt(1, 1000));
        assert_eq!(warm, cold, "{model}");
        assert_eq!(cache["computed"], 1000 - restored, "{model}: {cache}");
        assert!(cache["disk"].as_u64().unwrap() > 0, "{model}: {cache}");
    }
}

#[test]
fn entries_and_their_folders_are_private() {
    let state = StateDir::new();
    let server = state.serve("qwen3_5", &[]);
    probe(&server, &random_prompt(1, 100));
    state.wait_for(1, ".state");
    drop(server);
    for file in files_under(&state.path().join("cache")) {
        let modes = file
            .ancestors()
            .take(3)
            .map(|path| format!("{:o}", fs::metadata(path).unwrap().permissions().mode()));
        assert_eq!(modes.collect::<Vec<_>>(), ["100600", "40700", "40700"]);
    }
}

#[test]
fn other_settings_and_other_keys_find_nothing() {
    let state = StateDir::new();
    let prompt = random_prompt(1, 100);
    let from_disk = |model: &str, flags: &[&str], key: &str| {
        let server = state.serve(model, flags);
        let stored = state.entries(".page").len();
        let body = json!({"prompt": prompt, "max_tokens": 1});
        let reply = server.post_ok_as(key, "/v1/completions", body);
        let tokens = reply["reflexd"]["cache"]["disk"].as_u64().unwrap();
        if tokens == 0 {
            // The next server must have the chance to find these pages.
            state.wait_for(stored + 3, ".page");
        }
        tokens
    };

    assert_eq!(from_disk("llama", &[], "a"), 0);
    assert_eq!(from_disk("llama", &[], "b"), 0);
    assert_eq!(from_disk("llama", &["--quant", "q8_0"], "a"), 0);
    assert_eq!(from_disk("llama", &["--kv-bits", "8"], "a"), 0);
    assert_eq!(from_disk("qwen2", &[], "a"), 0);
    assert_eq!(
        from_disk("llama", &["--threads", "1", "--context", "500"], "a"),
        96
    );
}

#[test]
fn a_limit_keeps_the_latest_prompts_whole() {
    let state = StateDir::new();
    let server = state.serve("llama", &["--disk-cache", "1MiB"]);
    for seed in 1..=5 {
        let before = state.entries("-960+32.page");
        probe(&server, &random_prompt(seed, 1000));
        eventually("the prompt is stored", || {
            let now = state.entries("-960+32.page");
            now.iter().any(|file| !before.contains(file))
        });
    }

    let size = || {
        state
            .entries(".page")
            .iter()
            .filter_map(|file| file.metadata().ok())
            .map(|file| file.len())
            .sum::<u64>()
    };

    eventually("the folder is within its limit", || {
        (1 << 19..=1 << 20).contains(&size())
    });
    drop(server);
    let server = state.serve("llama", &[]);
    for (seed, from_disk) in [(5, 992), (4, 992), (1, 0)] {
        let (_, cache) = probe(&server, &random_prompt(seed, 1000));
        assert_eq!(cache["disk"], from_disk, "prompt {seed}");
    }
}

#[test]
fn what_has_been_unused_for_seven_days_is_removed() {
    let state = StateDir::new();
    let store = |seed| {
        let mut server = state.serve("llama", &[]);
        probe(&server, &random_prompt(seed, 100));
        assert_eq!(server.terminate(), Some(0));
    };

    let let_days_pass = |days: u64| {
        let age = Duration::from_hours(24 * days);
        for path in state.entries(".page") {
            let file = fs::File::open(path).unwrap();
            let modified = file.metadata().unwrap().modified().unwrap();
            file.set_modified(modified - age).unwrap();
        }
    };

    let pages_after_a_start = |flags: &[&str]| {
        drop(state.serve("llama", flags));
        state.entries(".page").len()
    };

    store(1);
    store(2);
    let_days_pass(6);
    store(1);
    let_days_pass(2);
    assert_eq!(pages_after_a_start(&[]), 3);

    let_days_pass(100);
    assert_eq!(pages_after_a_start(&["--disk-cache-days", "0"]), 3);
    assert_eq!(pages_after_a_start(&["--disk-cache-days", "103"]), 3);
    assert_eq!(
        pages_after_a_start(&["--disk-cache-days", "101", "--disk-cache", "0"]),
        0
    );
}

#[test]
fn with_a_limit_of_zero_nothing_is_written() {
    let state = StateDir::new();
    let mut server = state.serve("llama", &["--disk-cache", "0"]);
    probe(&server, &random_prompt(1, 1000));
    // A clean stop waits for any writes that are under way.
    assert_eq!(server.terminate(), Some(0));
    assert!(!state.path().join("cache").exists());
}

#[test]
fn it_is_on_by_default_in_the_home_folder() {
    let home = StateDir::new();
    let server = Server::start(serve(tiny("llama"), &[]).env("HOME", home.path()));
    probe(&server, &random_prompt(1, 100));
    eventually("pages are stored", || {
        files_under(&home.path().join(".local/state/reflexd/cache")).len() >= 3
    });
}

/// If this finds other bits, a change has moved the kernels' rounding, and must raise their
/// `NUMERICS`.
#[test]
fn entries_of_format_1_are_read() {
    let state = StateDir::new();
    let stored = repository().join("tests/formats/cache-1");
    let files = files_under(&stored);
    assert_eq!(files.len(), 2);

    for file in files {
        let name = file.strip_prefix(&stored).unwrap();
        let copy = state.path().join("cache").join(name);
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(&file, copy).unwrap();
    }

    let prompt: Vec<u32> = (20..90).collect();
    let (reply, cache) = probe(&state.serve("llama", &[]), &prompt);
    let (uncached, _) = probe(&Server::tiny("llama", &[]), &prompt);
    assert_eq!(reply, uncached);

    // The portable kernels round differently, so they must not use these entries.
    let is_portable = InstructionSet::best().to_string() == InstructionSet::PORTABLE.to_string();
    let from_disk = if is_portable { 0 } else { 64 };
    assert_eq!(cache["disk"], from_disk);
    assert_eq!(cache["miss"], Value::Null);
}
