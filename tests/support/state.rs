//! A state folder, and the disk cache in it as a user finds it there.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Server, serve, tiny};

pub(crate) struct StateDir(TempDir);

/// Tokens that every tiny model has, and at which none ends a message.
pub(crate) fn random_prompt(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(20..300)).collect()
}

/// Generates four greedy tokens, with the 20 likeliest at each. Returns the reply's choices, and
/// its report on where the prompt's tokens came from.
#[track_caller]
pub(crate) fn probe(server: &Server, prompt: &[u32]) -> (Value, Value) {
    let body = json!({
        "prompt": prompt,
        "max_tokens": 4,
        "ignore_eos": true,
        "temperature": 0,
        "logprobs": 20,
    });
    let mut reply = server.complete(body);
    let positions = &reply["choices"][0]["logprobs"]["top_logprobs"];
    assert_eq!(positions.as_array().unwrap().len(), 4, "{reply}");
    (reply["choices"].take(), reply["reflexd"]["cache"].take())
}

/// Waits for up to a minute until `holds` is true.
#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A folder that does not exist, perhaps because a server has just removed it, has no files.
pub(crate) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Vec::new(),
        entries => entries.unwrap(),
    };

    let mut files = Vec::new();
    for entry in entries {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(files_under(&path));
        } else {
            files.push(path);
        }
    }
    files
}

impl StateDir {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self) -> &Path {
        self.0.path()
    }

    /// Makes a command use this folder. A tiny model computes about as fast as a disk reads, so
    /// restoring is forced.
    pub(crate) fn use_in(&self, mut command: Command) -> Command {
        command
            .env("REFLEXD_STATE_DIR", self.path())
            .env("REFLEXD_RESTORE", "always");
        command
    }

    /// `model` is a tiny checkpoint's name, or an absolute path.
    pub(crate) fn serve(&self, model: impl AsRef<OsStr>, arguments: &[&str]) -> Server {
        let model = tiny("").join(model.as_ref());
        let mut command = self.use_in(serve(model, arguments));
        Server::start(&mut command)
    }

    /// The files of the disk cache whose names have this ending.
    pub(crate) fn entries(&self, ending: &str) -> Vec<PathBuf> {
        files_under(&self.path().join("cache"))
            .into_iter()
            .filter(|path| path.to_str().unwrap().ends_with(ending))
            .collect()
    }

    /// Waits until the disk cache has at least `count` files with this ending.
    #[track_caller]
    pub(crate) fn wait_for(&self, count: usize, ending: &str) {
        eventually(&format!("{count} files end with {ending}"), || {
            self.entries(ending).len() >= count
        });
    }
}
