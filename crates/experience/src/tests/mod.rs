//! Tests of the store as a server drives it, with no model.

mod export;
mod placement;
mod recall;
mod storage;

use reflexd_chat::{Choice, Conversation, FinishReason, Message, Privacy, Role};
use reflexd_wire::RunNames;
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use crate::{Answerer, Arrival, Exchange, OpenStep, Outcome, RunFilter, RunSummary, Runs};

struct Store {
    folder: TempDir,
    runs: Runs,
    runtime: Runtime,
}

/// One client's view of its conversation.
#[derive(Clone, Default)]
struct Rollout {
    key: &'static str,
    names: RunNames,
    chat: Conversation,
}

impl Rollout {
    fn opening(text: &str) -> Self {
        Self::default().saying(text)
    }

    fn saying(mut self, text: &str) -> Self {
        self.chat.messages.push(Message::new(Role::User, text));
        self
    }
}

fn says(text: &str) -> Message {
    Message::new(Role::Assistant, text)
}

impl Store {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self {
            runs: Runs::open(folder.path()).unwrap(),
            folder,
            runtime: Builder::new_current_thread().build().unwrap(),
        }
    }

    fn begin(&self, rollout: &Rollout) -> OpenStep {
        let arrival = Arrival {
            request: &reflexd_wire::random_id("req_"),
            key: rollout.key,
            scope: rollout.key,
            salt: "",
            privacy: Privacy::Open,
            path: "/v1/chat/completions",
            names: rollout.names.clone(),
            conversation_id: "conv",
            conversation: Some(&rollout.chat),
        };
        self.runs.begin(arrival).unwrap().unwrap()
    }

    /// Adds the reply to the rollout's history, and returns the name of its run.
    fn finish(&self, step: OpenStep, rollout: &mut Rollout, reply: Message) -> String {
        let run = step.label().run.clone();
        let choice = Choice {
            text: reply.text.clone(),
            calls: reply.calls.clone(),
            finish: Some(FinishReason::Stop),
            ..Choice::default()
        };
        self.runtime.block_on(step.finish(Exchange {
            body: serde_json::to_string(&rollout.chat.messages).unwrap(),
            conversation: Some(rollout.chat.clone()),
            choices: vec![choice],
            outcome: Outcome::Answered(Answerer::new(&[], |_| true)),
            ..Exchange::default()
        }));
        rollout.chat.messages.push(reply);
        run
    }

    fn answer(&self, rollout: &mut Rollout, text: &str) -> String {
        self.finish(self.begin(rollout), rollout, says(text))
    }

    /// The user speaks, and is answered.
    fn turn(&self, rollout: &mut Rollout, input: &str, reply: &str) -> String {
        rollout.chat.messages.push(Message::new(Role::User, input));
        self.answer(rollout, reply)
    }

    fn cancel(&self, rollout: &Rollout) -> String {
        let step = self.begin(rollout);
        let run = step.label().run.clone();
        self.runtime.block_on(step.finish(Exchange {
            conversation: Some(rollout.chat.clone()),
            ..Exchange::default()
        }));
        run
    }

    fn score(&self, run: &str, note: &str) {
        let note = Some(note.to_owned());
        let scored = self.runs.score(String::new(), run.to_owned(), 1.0, note);
        assert_eq!(self.runtime.block_on(scored), Ok(true));
    }

    fn list(&self) -> Vec<RunSummary> {
        let reader = self.runs.reader().unwrap();
        reader.list(&RunFilter::default(), u32::MAX).unwrap()
    }

    fn transcript(&self, name: &str) -> Vec<String> {
        let run = self.list().into_iter().find(|run| run.run == name).unwrap();
        let reader = self.runs.reader().unwrap();
        let transcript = reader.transcript(&reader.steps(&run).unwrap()).unwrap();
        let messages = transcript.messages.into_iter();
        messages.map(|message| message.text).collect()
    }
}
