//! The real scheduler and a real model, stepped by the test.

use std::path::Path;
use std::sync::{Arc, mpsc};

use reflexd_compute::Backend;
use reflexd_engine::{DraftCounts, Listener, Scheduler, Update};
use reflexd_model::{CacheSize, Checkpoint, Model, ModelOptions, Placement, Quantization};
use reflexd_step::{
    Capacity, Executor, Pick, Request, Sampling, StepError, StepOutput, StepPlan, Token,
};

struct Forwarder {
    updates: mpsc::Sender<Update>,
    /// The client leaves after so many more updates.
    patience: usize,
}

impl Listener for Forwarder {
    fn send(&mut self, update: Update) {
        self.patience = self.patience.saturating_sub(1);
        self.updates.send(update).ok();
    }

    fn is_gone(&self) -> bool {
        self.patience == 0
    }
}

struct Counting<B: Backend> {
    model: Model<B>,
    computed: usize,
}

impl<B: Backend> Executor for Counting<B> {
    fn capacity(&self) -> Capacity {
        self.model.capacity()
    }

    fn run(&mut self, plan: &StepPlan<'_>) -> Result<StepOutput, StepError> {
        self.computed += plan
            .spans
            .iter()
            .map(|span| span.positions.len())
            .sum::<usize>();
        self.model.run(plan)
    }
}

pub(crate) struct InProcess<B: Backend> {
    scheduler: Scheduler,
    executor: Counting<B>,
}

impl<B: Backend> InProcess<B> {
    /// `model` is a tiny checkpoint's name, or an absolute path.
    pub(crate) fn new(backend: B, model: impl AsRef<Path>, options: ModelOptions) -> Self {
        let model = Model::load(
            backend,
            &Checkpoint::open(&super::tiny("").join(model)).unwrap(),
            options,
        )
        .unwrap();
        Self {
            scheduler: Scheduler::new(model.capacity(), None, Box::new(Default::default)),
            executor: Counting { model, computed: 0 },
        }
    }

    pub(crate) fn speculate(&mut self) -> Arc<DraftCounts> {
        let counts = Arc::default();
        self.scheduler.speculate(Arc::clone(&counts));
        counts
    }

    /// Its client leaves once it has had `patience` updates.
    pub(crate) fn submit(&mut self, request: &Request, patience: usize) -> mpsc::Receiver<Update> {
        let (updates, receiver) = mpsc::channel();
        self.scheduler
            .submit(request.clone(), Box::new(Forwarder { updates, patience }));
        receiver
    }

    pub(crate) fn step(&mut self) {
        self.scheduler.step(&mut self.executor).unwrap();
    }

    pub(crate) fn model(&self) -> &Model<B> {
        &self.executor.model
    }

    /// Runs requests that arrive together. Returns the updates of the last, and the number of tokens computed for all.
    pub(crate) fn run(&mut self, requests: &[Request]) -> (Vec<Update>, usize) {
        let mut receivers: Vec<_> = requests
            .iter()
            .map(|request| self.submit(request, usize::MAX))
            .collect();
        while !self.scheduler.is_idle() {
            self.step();
        }
        (
            receivers.pop().unwrap().try_iter().collect(),
            std::mem::take(&mut self.executor.computed),
        )
    }
}

/// A side pool gets as many pages or slots as the main one.
pub(crate) fn options(pages: usize, step_tokens: usize) -> ModelOptions {
    let cache = CacheSize { pages, side: pages };
    ModelOptions {
        quantization: Quantization::None,
        tables: Placement::Host.into(),
        cache,
        step_tokens,
    }
}

/// A request that reports the log-probability of every token in the vocabulary.
pub(crate) fn scoring(prompt: &[u32], max_tokens: usize) -> Request {
    let sampling = Sampling {
        logprobs: Some(usize::MAX),
        ..Sampling::default()
    };
    Request {
        prompt: prompt.iter().copied().map(Token).collect(),
        max_tokens,
        sampling,
        ..Request::default()
    }
}

pub(crate) fn picks(updates: Vec<Update>) -> Vec<Pick> {
    let pick = |update| {
        if let Update::Scored(pick) | Update::Generated(pick) = update {
            Some(pick)
        } else {
            None
        }
    };
    updates.into_iter().filter_map(pick).collect()
}

/// Each sampled token, with the bits of every log-probability at its position.
pub(crate) fn bits(updates: Vec<Update>) -> Vec<(u32, Vec<(u32, u32)>)> {
    let picks = picks(updates).into_iter().map(|pick| {
        let all = pick
            .logprobs
            .unwrap()
            .top
            .into_iter()
            .map(|(token, logprob)| (token.0, logprob.to_bits()));
        (pick.token.0, all.collect())
    });
    picks.collect()
}
