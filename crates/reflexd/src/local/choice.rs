//! Turns the engine's updates for one request into the events of one choice.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use reflexd_chat::{Event, Finish, Prompt, Prompter, Query, ReplyText, Score, ScoredToken, Usage};
use reflexd_engine::{Ending, Engine, Listener, Update};
use reflexd_step::{Pick, Request, Token};
use reflexd_wire::ApiError;
use tokio::sync::mpsc;

use super::Events;
use super::echo::Echo;

/// The channel is unbounded so that a slow client never stalls the engine. The context's length bounds it anyway.
struct Forwarder(mpsc::UnboundedSender<Update>);

impl Listener for Forwarder {
    fn send(&mut self, update: Update) {
        self.0.send(update).ok();
    }

    fn is_gone(&self) -> bool {
        self.0.is_closed()
    }
}

pub(super) struct Choice {
    index: usize,
    prompter: Arc<Prompter>,
    text: ReplyText,
    end_tokens: Vec<Token>,
    /// Whether a space at the start of the next text belongs to the tokenizer and not to the reply.
    drop_leading_space: bool,
    echo: Echo,
    /// A prompt counts once, in its first choice.
    counts_prompt: bool,
    usage: Usage,
    events: Vec<Result<Event, ApiError>>,
}

impl Choice {
    pub(super) fn new(
        index: usize,
        prompter: Arc<Prompter>,
        query: &Query,
        prompt: &Prompt,
        request: &Request,
    ) -> Self {
        let counts_prompt = index.is_multiple_of(query.choices);
        let mut choice = Self {
            index,
            text: ReplyText::new(&query.stop),
            end_tokens: request.end_tokens.clone(),
            drop_leading_space: matches!(prompt, Prompt::Chat(_)) && prompter.tokenizer().adds_leading_space(),
            echo: if query.echo { Echo::new(prompt, prompter.tokenizer()) } else { Echo::default() },
            prompter,
            counts_prompt,
            usage: Usage { prompt_tokens: if counts_prompt { request.prompt.len() } else { 0 }, ..Usage::default() },
            events: Vec::new(),
        };
        let first = request.score_prompt.then(|| choice.echoed(Pick { token: request.prompt[0], logprobs: None }));
        choice.output(choice.echo.text().to_owned(), first);
        choice
    }

    /// Submits the request. The engine cancels it once the receiver is dropped: at a stop string, or with the stream.
    pub(super) fn run(self, engine: &Engine, request: Request) -> Events {
        let (sender, updates) = mpsc::unbounded_channel();
        engine.submit(request, Box::new(Forwarder(sender)));
        let batches = stream::unfold(Some((self, updates)), async |state| {
            let (mut choice, mut updates) = state?;
            let flow = choice.accept(updates.recv().await);
            let events = stream::iter(std::mem::take(&mut choice.events));
            Some((events, flow.is_continue().then_some((choice, updates))))
        });
        batches.flatten().boxed()
    }

    fn accept(&mut self, update: Option<Update>) -> ControlFlow<()> {
        match update {
            Some(Update::Started { cached_tokens }) if self.counts_prompt => self.usage.cached_tokens = cached_tokens,
            Some(Update::Started { .. }) => {}
            Some(Update::Scored(pick)) => {
                let token = self.echoed(pick);
                self.output(String::new(), Some(token));
            }
            Some(Update::Generated(pick)) => return self.generated(pick),
            Some(Update::Ended(Ending::EndToken)) => return self.finish(Finish::Stop),
            Some(Update::Ended(Ending::Length)) => return self.finish(Finish::Length),
            Some(Update::Ended(Ending::Failed(error))) => return self.fail(&error.to_string()),
            Some(Update::Ended(Ending::Cancelled)) | None => return self.fail("the engine stopped"),
        }
        Continue(())
    }

    fn generated(&mut self, pick: Pick) -> ControlFlow<()> {
        self.usage.generated_tokens += 1;
        let offset = self.echo.characters() + self.text.characters();
        let is_end = self.end_tokens.contains(&pick.token);
        let mut bytes = if is_end { &[] } else { self.prompter.tokenizer().visible_bytes(pick.token) };
        if !bytes.is_empty() && std::mem::take(&mut self.drop_leading_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let text = self.text.push(bytes);
        let token = pick.logprobs.is_some().then(|| self.scored(pick, offset));
        self.output(text, token);
        if self.text.has_stopped() { self.finish(Finish::Stop) } else { Continue(()) }
    }

    fn echoed(&mut self, pick: Pick) -> ScoredToken {
        let offset = self.echo.advance(self.prompter.tokenizer().bytes(pick.token));
        self.scored(pick, offset)
    }

    fn scored(&self, pick: Pick, offset: usize) -> ScoredToken {
        let tokenizer = self.prompter.tokenizer();
        let score = pick.logprobs.map(|logprobs| Score {
            logprob: logprobs.picked,
            top: logprobs.top.into_iter().map(|(token, logprob)| (tokenizer.text(token), logprob)).collect(),
        });
        ScoredToken { text: tokenizer.text(pick.token), offset, score }
    }

    fn output(&mut self, text: String, token: Option<ScoredToken>) {
        if !text.is_empty() || token.is_some() {
            self.events.push(Ok(Event::Output { choice: self.index, text, tokens: token.into_iter().collect() }));
        }
    }

    fn finish(&mut self, reason: Finish) -> ControlFlow<()> {
        let rest = self.text.finish();
        self.output(rest, None);
        self.events.extend([Event::Finished { choice: self.index, reason }, Event::Usage(self.usage)].map(Ok));
        Break(())
    }

    fn fail(&mut self, cause: &str) -> ControlFlow<()> {
        tracing::error!("a request failed: {cause}");
        self.events.push(Err(ApiError::new(500, format!("The request failed: {cause}."))));
        Break(())
    }
}
