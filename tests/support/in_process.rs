//! The real scheduler and a real model, stepped by the test.

use std::sync::mpsc;

use reflexd_compute::Backend;
use reflexd_engine::{Listener, Scheduler, Update};
use reflexd_model::{Checkpoint, Model, ModelOptions};
use reflexd_step::{Capacity, Executor, Pick, Request, Sampling, StepError, StepOutput, StepPlan, Token};

struct Forwarder(mpsc::Sender<Update>);

impl Listener for Forwarder {
    fn send(&mut self, update: Update) {
        self.0.send(update).ok();
    }

    fn is_gone(&self) -> bool {
        false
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
        self.computed += plan.spans.iter().map(|span| span.positions.len()).sum::<usize>();
        self.model.run(plan)
    }
}

pub(crate) struct InProcess<B: Backend> {
    scheduler: Scheduler,
    executor: Counting<B>,
}

impl<B: Backend> InProcess<B> {
    pub(crate) fn new(backend: B, architecture: &str, options: ModelOptions) -> Self {
        let model = Model::load(backend, &Checkpoint::open(&super::tiny(architecture)).unwrap(), options).unwrap();
        Self { scheduler: Scheduler::new(model.capacity()), executor: Counting { model, computed: 0 } }
    }

    /// Runs requests that arrive together. Returns the updates of the last, and the number of tokens computed for all.
    pub(crate) fn run(&mut self, requests: &[Request]) -> (Vec<Update>, usize) {
        let submit = |request: &Request| {
            let (sender, updates) = mpsc::channel();
            self.scheduler.submit(request.clone(), Box::new(Forwarder(sender)));
            updates
        };
        let mut receivers: Vec<_> = requests.iter().map(submit).collect();
        while !self.scheduler.is_idle() {
            self.scheduler.step(&mut self.executor).unwrap();
        }
        (receivers.pop().unwrap().try_iter().collect(), std::mem::take(&mut self.executor.computed))
    }
}

/// A request that reports the log-probability of every token in the vocabulary.
pub(crate) fn scoring(prompt: &[u32], max_tokens: usize) -> Request {
    let sampling = Sampling { logprobs: Some(usize::MAX), ..Sampling::default() };
    Request { prompt: prompt.iter().copied().map(Token).collect(), max_tokens, sampling, ..Request::default() }
}

pub(crate) fn picks(updates: Vec<Update>) -> Vec<Pick> {
    let pick = |update| if let Update::Scored(pick) | Update::Generated(pick) = update { Some(pick) } else { None };
    updates.into_iter().filter_map(pick).collect()
}
