//! `reflexd pull`, `list` and `rm`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::assert_chats;
use super::stand_in::{File, Hub, Mishap};
use crate::assertions::assert_contains;
use crate::support::{binary, files_under, outcome, tiny};

const ID: &str = "tiny/quants";

fn run(hub: &Hub, arguments: &[&str]) -> Result<String, String> {
    outcome(hub.point_here(binary()).args(arguments))
}

/// The rows of the list, with single spaces.
fn listed(hub: &Hub) -> Vec<String> {
    let text = run(hub, &["list"]).unwrap();
    let rows = text.lines().skip(1).take_while(|line| !line.is_empty());
    rows.map(|row| Vec::from_iter(row.split_whitespace()).join(" "))
        .collect()
}

/// Puts a file of `kb` kilobytes into the cache as `huggingface_hub` would, and returns its blob.
fn place(hub: &Hub, commit: &str, name: &str, etag: &str, kb: usize) -> PathBuf {
    let folder = hub.cached(ID);
    let blob = folder.join("blobs").join(etag);
    let link = folder.join("snapshots").join(commit).join(name);
    let branch = folder.join("refs/main");
    for path in [&blob, &link, &branch] {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
    }
    fs::write(&blob, vec![0; kb * 1000]).unwrap();
    let up = "../".repeat(2 + name.matches('/').count());
    symlink(format!("{up}blobs/{etag}"), link).unwrap();
    fs::write(branch, commit).unwrap();
    blob
}

#[test]
fn a_pulled_model_is_listed_and_served_offline_until_it_is_removed() {
    let hub = Hub::of(&["llama"]);
    assert_contains(&run(&hub, &["list"]).unwrap(), "There are no models");
    let pulled = run(&hub, &["pull", "tiny/llama", "tiny/llama:bf16"]).unwrap();
    // The GGUF file has 218,880 bytes, and the other five files 224,472.
    assert_contains(&pulled, "tiny/llama:bf16 (218.9 kB) is at ");
    assert_eq!(
        listed(&hub),
        ["tiny/llama 224.5 kB", "tiny/llama:BF16 218.9 kB"]
    );
    assert_chats(hub.serve("tiny/llama:BF16").env("HF_HUB_OFFLINE", "1"));

    run(&hub, &["rm", "tiny/llama:BF16", "--yes"]).unwrap();
    assert_eq!(listed(&hub), ["tiny/llama 224.5 kB"]);
    assert_chats(hub.serve("tiny/llama").env("HF_HUB_OFFLINE", "1"));
    run(&hub, &["rm", "tiny/llama", "--yes"]).unwrap();
    assert!(!hub.cached("tiny/llama").exists());
}

#[test]
fn pull_takes_presets_and_encoders_and_refuses_what_cannot_be_read() {
    let hub = Hub::of(&["bert"]);
    hub.push_folder("HuggingFaceTB/SmolLM3-3B", &tiny("llama"));
    run(&hub, &["pull", "smollm3-3b"]).unwrap();
    assert_eq!(
        listed(&hub),
        ["HuggingFaceTB/SmolLM3-3B smollm3-3b 224.5 kB"]
    );
    run(&hub, &["rm", "smollm3-3b", "-y"]).unwrap();
    run(&hub, &["pull", "--encoder", "tiny/bert"]).unwrap();
    assert_eq!(listed(&hub).len(), 1);

    hub.push_folder("tiny/wrong", &tiny("llama"));
    let weights = fs::read(tiny("qwen3/model.safetensors")).unwrap();
    hub.push("tiny/wrong", "model.safetensors", File::large(weights));
    hub.traffic();
    assert_contains(&run(&hub, &["pull", "tiny/wrong"]).unwrap_err(), "tensor");
    assert_eq!(hub.traffic().downloaded, 0);
    assert_contains(&run(&hub, &["pull", "."]).unwrap_err(), "is a path");
}

#[test]
fn an_unfinished_download_is_listed_and_can_be_removed() {
    let hub = Hub::of(&["llama"]);
    hub.suffer(&[Mishap::CutAfter(100_000), Mishap::Status(403)]);
    run(&hub, &["pull", "tiny/llama:BF16"]).unwrap_err();
    assert_eq!(listed(&hub), ["tiny/llama (partial) 100.0 kB"]);
    run(&hub, &["rm", "tiny/llama", "--yes"]).unwrap();
    assert!(!hub.cached("tiny/llama").exists());
}

#[test]
fn rm_deletes_one_quantization_and_keeps_what_others_use() {
    let hub = Hub::of(&[]);
    let shared = place(&hub, "old", "m-Q8_0.gguf", "a", 1);
    place(&hub, "old", "m-F16.gguf", "a", 1);
    let kept = place(&hub, "old", "m-UD-Q4_K_M.gguf", "b", 2);
    place(&hub, "new", "Q4/m-Q4_0-00001-of-00002.gguf", "c", 4);
    place(&hub, "new", "Q4/m-Q4_0-00002-of-00002.gguf", "d", 8);

    let report = run(&hub, &["rm", "tiny/quants:q4_0", "--yes"]).unwrap();
    assert_contains(&report, "m-Q4_0-00002-of-00002.gguf\nIt frees 12.0 kB.");
    assert!(!hub.cached(ID).join("snapshots/new").exists());
    assert!(!hub.cached(ID).join("refs/main").exists());

    let report = run(&hub, &["rm", "tiny/quants:Q8_0", "--yes"]).unwrap();
    assert_contains(&report, "It frees 0 B.");
    let mut blobs = files_under(&hub.cached(ID).join("blobs"));
    blobs.sort();
    assert_eq!(blobs, [shared, kept]);

    run(
        &hub,
        &["rm", "tiny/quants:F16", "tiny/quants:UD-Q4_K_M", "-y"],
    )
    .unwrap();
    assert!(!hub.cached(ID).exists());
}

#[test]
fn rm_deletes_nothing_that_was_not_named_and_agreed_to() {
    let hub = Hub::of(&[]);
    place(&hub, "one", "m-UD-Q4_K_M.gguf", "a", 2);
    let before = files_under(hub.home.path());
    for name in [
        "tiny/quants:Q4_K_M",
        "tiny/quants:",
        "tiny/quants:../../blobs/a",
        "tiny/quants/..",
        "tiny",
        "..",
        "",
    ] {
        let error = run(&hub, &["rm", ID, name, "--yes"]).unwrap_err();
        assert_contains(&error, "is not in ");
    }

    let output = hub.point_here(binary()).args(["rm", ID]).output().unwrap();
    assert_contains(
        &String::from_utf8_lossy(&output.stdout),
        "UD-Q4_K_M, 2.0 kB",
    );
    assert_contains(&String::from_utf8_lossy(&output.stderr), "give --yes");
    assert_eq!(files_under(hub.home.path()), before);

    let locks = hub.home.path().join("hub/.locks/models--tiny--quants");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join("b.lock")).unwrap();
    lock.lock().unwrap();
    assert_contains(&run(&hub, &["rm", ID, "-y"]).unwrap_err(), "is downloading");
}

#[test]
fn rm_follows_no_link_out_of_the_repository() {
    let hub = Hub::of(&[]);
    let outside = hub.home.path().join("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("m-Q5_0.gguf"), "mine").unwrap();

    let blob = place(&hub, "one", "m-Q4_0.gguf", "a", 1);
    fs::remove_file(&blob).unwrap();
    symlink(outside.join("m-Q5_0.gguf"), &blob).unwrap();
    let snapshot = hub.cached(ID).join("snapshots/one");
    symlink(outside.join("m-Q5_0.gguf"), snapshot.join("m-Q8_0.gguf")).unwrap();
    symlink(&outside, snapshot.join("folder")).unwrap();
    symlink("loop", snapshot.join("loop")).unwrap();

    run(&hub, &["rm", "tiny/quants:Q5_0", "-y"]).unwrap_err();
    run(&hub, &["rm", "tiny/quants:Q4_0", "tiny/quants:Q8_0", "-y"]).unwrap();
    assert!(!blob.is_symlink());
    run(&hub, &["rm", ID, "-y"]).unwrap();
    assert_eq!(fs::read(outside.join("m-Q5_0.gguf")).unwrap(), b"mine");
}

#[test]
fn rm_goes_on_after_a_model_that_is_named_twice() {
    let hub = Hub::of(&[]);
    place(&hub, "new", "m-Q8_0.gguf", "a", 1);
    place(&hub, "new", "m-F16.gguf", "b", 1);
    let names = [
        "tiny/quants:Q8_0",
        "tiny/quants:q8_0",
        "tiny/quants:F16",
        ID,
    ];
    let report = run(&hub, &[&["rm", "-y"], &names[..]].concat()).unwrap();
    assert_eq!(report.matches("is deleted already").count(), 2);
    assert!(!hub.cached(ID).exists());
}

#[test]
fn another_tools_files_are_not_called_partial() {
    for name in ["pytorch_model.bin", "mmproj-F16.gguf"] {
        let hub = Hub::of(&[]);
        place(&hub, "new", name, "a", 1);
        assert_eq!(listed(&hub), ["tiny/quants 1.0 kB"]);
        fs::write(hub.cached(ID).join("blobs/b.incomplete"), [0; 1000]).unwrap();
        assert_eq!(listed(&hub), ["tiny/quants 2.0 kB"]);
    }
}
