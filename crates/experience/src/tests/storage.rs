//! What is shared in the file, and what a deletion leaves of it.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use rusqlite::Connection;

use super::{Rollout, Store, says};

/// Text that compresses little, and has nothing in common with another seed's.
fn noise(seed: u64, bytes: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..bytes).map(|_| rng.alphanumeric()).collect()
}

impl Store {
    pub(super) fn connection(&self) -> Connection {
        Connection::open(self.folder.path().join("runs.sqlite")).unwrap()
    }

    fn blobs(&self) -> HashSet<Vec<u8>> {
        let connection = self.connection();
        let query = "SELECT data FROM chunks UNION ALL SELECT data FROM records WHERE base NOTNULL";
        let mut statement = connection.prepare(query).unwrap();
        let blobs = statement.query_map([], |row| row.get(0)).unwrap();
        blobs.map(Result::unwrap).collect()
    }

    fn blob_bytes(&self) -> usize {
        self.blobs().iter().map(Vec::len).sum()
    }

    /// Every stretch of 24 bytes in the folder's files.
    fn stretches(&self) -> HashSet<[u8; 24]> {
        let mut stretches = HashSet::new();
        for entry in fs::read_dir(self.folder.path()).unwrap() {
            let bytes = fs::read(entry.unwrap().path()).unwrap();
            stretches.extend(bytes.array_windows().copied());
        }
        stretches
    }

    pub(super) fn delete(&self, run: &str) {
        let deleted = self.runs.delete(String::new(), run.to_owned());
        assert_eq!(self.runtime.block_on(deleted), Ok(true));
    }
}

#[test]
fn a_long_run_reads_back_whole_across_its_keyframes() {
    let store = Store::new();
    let mut rollout = Rollout::default();
    let mut run = String::new();
    for step in 0..70 {
        // One result is too large to be kept as a difference.
        let bytes = if step == 40 { 20_000 } else { 200 };
        run = store.turn(&mut rollout, &noise(step, bytes), &noise(100 + step, 50));
    }
    let sent: Vec<&str> = rollout
        .chat
        .messages
        .iter()
        .map(|each| &*each.text)
        .collect();
    assert_eq!(store.transcript(&run), sent);
    // Each step in full would take 80 times the text.
    assert!(store.blob_bytes() < 3 * rollout.chat.text_bytes());
}

#[test]
fn the_runs_of_a_key_share_their_opening_and_those_of_two_keys_do_not() {
    let store = Store::new();
    let growth = |key, header: &str| {
        let before = store.blob_bytes();
        let mut rollout = Rollout::opening(&(header.to_owned() + &noise(0, 100_000)));
        rollout.key = key;
        store.answer(&mut rollout, "Done.");
        let query = "SELECT sum(length(data)) FROM chunks";
        let total: i64 = store
            .connection()
            .query_row(query, [], |row| row.get(0))
            .unwrap();
        total as usize - before
    };
    assert!(growth("ana", "a") > 70_000);
    assert!(growth("ana", "a longer header") < 10_000);
    assert!(growth("ben", "a") > 70_000);
}

#[test]
fn a_deletion_erases_what_only_that_run_had_and_harms_no_other() {
    let store = Store::new();
    let shared = noise(0, 5000);
    let mut rollouts = vec![Rollout::default(); 24];
    let mut names = vec![String::new(); rollouts.len()];
    for step in 0..3 {
        for (seed, (rollout, name)) in (1..).zip(rollouts.iter_mut().zip(&mut names)) {
            let own = noise(10 * seed + step, 700);
            let input = if step == 0 { own + &shared } else { own };
            *name = store.turn(rollout, &input, &noise(1000 * seed + step, 100));
        }
    }

    let blobs_before = store.blobs();
    let stretches_before = store.stretches();
    for name in names.iter().step_by(2) {
        store.delete(name);
    }
    let stretches = store.stretches();
    let mut erased: Vec<Vec<u8>> = blobs_before.difference(&store.blobs()).cloned().collect();
    assert!(erased.len() >= 12 * 3);
    // The start of the opening is also stored as it is.
    let openings = rollouts
        .iter()
        .step_by(2)
        .map(|each| &each.chat.messages[0].text);
    erased.extend(openings.map(|text| text[..200].into()));
    for bytes in erased {
        // A frame ends with a checksum of its content, so no other has this end.
        let end = bytes.last_chunk().unwrap();
        assert!(stretches_before.contains(end) && !stretches.contains(end));
    }

    for (name, rollout) in names.iter().zip(&rollouts).skip(1).step_by(2) {
        let sent: Vec<&str> = rollout
            .chat
            .messages
            .iter()
            .map(|each| &*each.text)
            .collect();
        assert_eq!(store.transcript(name), sent);
        store.delete(name);
    }
    assert_eq!(store.blob_bytes(), 0);
}

#[test]
fn a_step_that_ends_after_its_run_is_deleted_leaves_nothing() {
    let store = Store::new();
    let mut rollout = Rollout::opening("Go.");
    let step = store.begin(&rollout);
    store.delete(&step.label().run);
    let other = store.begin(&Rollout::opening("Other."));

    store.finish(step, &mut rollout, says("Late."));
    assert_eq!(store.blob_bytes(), 0);
    assert_eq!(store.list()[0].run, other.label().run);
}

#[test]
fn pruning_goes_by_the_last_step_or_reward() {
    let store = Store::new();
    let mut rollouts = vec![Rollout::default(); 70];
    let mut names = Vec::new();
    for (number, rollout) in rollouts.iter_mut().enumerate() {
        names.push(store.turn(rollout, &number.to_string(), "Done."));
    }
    let two_days_back = "UPDATE runs SET updated = updated - 2 * 86400000";
    store.connection().execute(two_days_back, []).unwrap();
    store.turn(&mut rollouts[0], "On.", "Done.");
    let scored = store.runs.score(String::new(), names[1].clone(), 1.0, None);
    assert_eq!(store.runtime.block_on(scored), Ok(true));

    store
        .runtime
        .block_on(store.runs.prune(Duration::from_secs(86_400)));
    let left: Vec<String> = store.list().into_iter().map(|run| run.run).collect();
    assert_eq!(left, [&*names[1], &*names[0]]);
}

#[test]
fn a_damaged_record_is_an_error_and_later_steps_are_still_kept() {
    let store = Store::new();
    let mut rollout = Rollout::default();
    store.turn(&mut rollout, "Go.", "One.");
    let damage = "UPDATE records SET data = x'00'";
    store.connection().execute(damage, []).unwrap();
    store.turn(&mut rollout, "On.", "Two.");

    let reader = store.runs.reader().unwrap();
    let steps = reader.steps(&store.list()[0]).unwrap();
    let error = reader.step_in_full(&steps[0]).unwrap_err().to_string();
    assert!(error.contains("runs.sqlite") && error.contains("move it away"));
    let second = reader.step_in_full(&steps[1]).unwrap().unwrap();
    assert_eq!(second["choices"][0]["message"]["content"], "Two.");
}
