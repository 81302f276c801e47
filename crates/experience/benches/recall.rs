//! Times the search for similar runs in a store of one key and one task, which is the worst case.
//!
//!     cargo bench --workspace --bench recall [-- RUNS]
//!
//! Requests have 20 to 100 words, drawn by Zipf's law. The encoder is a stand-in that takes no time
//! and gives 384 dimensions, in which all requests are alike enough to be ranked. A search is timed
//! from the request until its curator has the prompt.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use reflexd_chat::{Choice, Conversation, Message, Privacy, RecallStatus, Role};
use reflexd_experience::{
    Answerer, Arrival, Curation, Curator, Exchange, OpenStep, Outcome, Plan, Recall, RecallOptions,
    Runs, TextEncoder,
};
use reflexd_wire::{RunNames, random_id};
use tokio::runtime::{Builder, Runtime};

const DEFAULT_RUNS: usize = 100_000;
const SEARCHES: usize = 200;
const VOCABULARY: f64 = 50_000.0;
const DIMENSIONS: usize = 384;
const TASK: &str = "bench";

/// Notes when it is asked.
#[derive(Default)]
struct Stopwatch(OnceLock<Instant>);

impl Curator for Stopwatch {
    fn is_upstream(&self) -> bool {
        false
    }

    fn context(&self) -> usize {
        usize::MAX
    }

    async fn write(&self, _: Conversation) -> Curation {
        self.0.get_or_init(Instant::now);
        Curation {
            curator: "local".to_owned(),
            cost_usd: Some(0.0),
            reply: Ok(saying("A lesson.")),
        }
    }
}

fn saying(text: &str) -> Choice {
    Choice {
        text: text.to_owned(),
        ..Choice::default()
    }
}

fn request(number: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(number as u64);
    let words = (0..rng.usize(20..=100)).map(|_| format!("w{:.0}", VOCABULARY.powf(rng.f64())));
    words.collect::<Vec<_>>().join(" ")
}

fn chat(request: String) -> Conversation {
    Conversation {
        messages: vec![Message::new(Role::User, request)],
        ..Conversation::default()
    }
}

fn begin(runs: &Runs, chat: &Conversation) -> OpenStep {
    let id = random_id("req_");
    let arrival = Arrival {
        request: &id,
        key: "",
        scope: "",
        salt: "",
        privacy: Privacy::Open,
        path: "/v1/chat/completions",
        names: RunNames {
            task: Some(TASK.to_owned()),
            ..RunNames::default()
        },
        conversation_id: &id,
        conversation: Some(chat),
    };
    runs.begin(arrival).unwrap().unwrap()
}

fn store(runs: &Runs, runtime: &Runtime, number: usize) {
    let chat = chat(request(number));
    let step = begin(runs, &chat);
    runtime.block_on(step.finish(Exchange {
        conversation: Some(chat),
        choices: vec![saying("Done.")],
        outcome: Outcome::Answered(Answerer::new(&[], |_| true)),
        ..Exchange::default()
    }));
}

fn counting_encoder(calls: Arc<AtomicUsize>) -> TextEncoder {
    let encode = move |text: &str| {
        calls.fetch_add(1, Ordering::Relaxed);
        let shared = f32::from(text.starts_with('w'));
        let values = (0..DIMENSIONS).map(|_| shared + fastrand::f32() - 0.5);
        Ok(values.collect())
    };
    TextEncoder {
        fingerprint: "stand-in".to_owned(),
        dimensions: DIMENSIONS,
        encode: Box::new(encode),
    }
}

/// The request is an earlier one with a few more words, so there is always something to find.
fn time_search(runs: &Runs, recall: &Recall, runtime: &Runtime, like: usize) -> Duration {
    let step = begin(runs, &chat(request(like) + " and a few more words"));
    let stopwatch = Stopwatch::default();
    let started = Instant::now();
    let Plan::Needed(need) = recall.plan(&step, None) else {
        panic!("a first turn needs a briefing");
    };
    let briefing = runtime.block_on(recall.brief(&need, &stopwatch));
    assert_eq!(briefing.report.status, RecallStatus::Briefed);
    *stopwatch.0.get().unwrap() - started
}

fn main() {
    let given = std::env::args().find_map(|argument| argument.parse().ok());
    let count = given.unwrap_or(DEFAULT_RUNS);
    let folder = tempfile::tempdir().unwrap();
    let runs = Runs::open(folder.path()).unwrap();
    let runtime = Builder::new_current_thread().build().unwrap();
    let started = Instant::now();
    for number in 0..count {
        store(&runs, &runtime, number);
    }
    println!("stored {count} runs in {:.0?}", started.elapsed());

    let calls = Arc::new(AtomicUsize::new(0));
    let options = RecallOptions {
        tasks: vec![TASK.to_owned()],
        encoder: Some(counting_encoder(Arc::clone(&calls))),
        ..RecallOptions::default()
    };
    let started = Instant::now();
    let recall = Recall::new(runs.clone(), options).unwrap();
    while calls.load(Ordering::Relaxed) < count {
        std::thread::sleep(Duration::from_millis(100));
    }
    println!("indexed them in {:.0?}", started.elapsed());

    let search = |_| time_search(&runs, &recall, &runtime, fastrand::usize(..count));
    let mut times: Vec<Duration> = (0..SEARCHES).map(search).collect();
    times.sort();
    println!(
        "{SEARCHES} searches: median {:.1?}, 99th percentile {:.1?}, slowest {:.1?}",
        times[SEARCHES / 2],
        times[SEARCHES * 99 / 100 - 1],
        times[SEARCHES - 1],
    );
}
