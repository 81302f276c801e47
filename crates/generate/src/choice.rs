//! Turns the engine's updates for one request into the events of one choice.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use reflexd_chat::{
    ApiError, CacheReport, Event, Events, Finish, Parser, Piece, Prompt, Prompter, Query,
    ReplyText, Score, ScoredToken, Usage,
};
use reflexd_engine::{Ending, Update};
use reflexd_step::{Pick, Request, Token};
use tokio::sync::mpsc::UnboundedReceiver;

use super::echo::Echo;
use super::updates::failure;
use super::witness::Witness;

pub(super) struct Choice {
    index: usize,
    prompter: Arc<Prompter>,
    is_chat: bool,
    /// Bytes pass through these three in turn. Only the answer is searched for stop strings.
    characters: ReplyText,
    parser: Parser,
    answer: ReplyText,
    has_called: bool,
    end_tokens: Vec<Token>,
    /// Whether a space at the start of the next text belongs to the tokenizer and not to the reply.
    drop_leading_space: bool,
    echo: Echo,
    /// A prompt counts once, so only its first choice has these.
    witness: Option<Witness>,
    cache: Option<CacheReport>,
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
        parser: Parser,
    ) -> Self {
        let (is_chat, counts_prompt) = (
            matches!(prompt, Prompt::Chat(_)),
            index.is_multiple_of(query.choices),
        );
        let is_continued =
            matches!(prompt, Prompt::Chat(conversation) if !conversation.prefill.is_empty());
        let mut choice = Self {
            index,
            is_chat,
            characters: ReplyText::default(),
            parser,
            answer: ReplyText::new(&query.stop),
            has_called: false,
            end_tokens: request.end_tokens.clone(),
            drop_leading_space: is_chat
                && !is_continued
                && prompter.tokenizer().adds_leading_space(),
            echo: if query.echo {
                Echo::new(prompt, prompter.tokenizer())
            } else {
                Echo::default()
            },
            prompter,
            witness: None,
            cache: None,
            usage: Usage {
                prompt_tokens: if counts_prompt {
                    request.prompt.len()
                } else {
                    0
                },
                ..Usage::default()
            },
            events: Vec::new(),
        };
        let first = request.score_prompt.then(|| {
            choice.echoed(Pick {
                token: request.prompt[0],
                logprobs: None,
            })
        });
        choice.output(choice.echo.text().to_owned(), first);
        choice
    }

    /// The request is cancelled at a stop string, or when the stream is dropped.
    pub(super) fn run(
        self,
        updates: UnboundedReceiver<Update>,
        witness: Option<Witness>,
    ) -> Events {
        let batches = stream::unfold(Some((Self { witness, ..self }, updates)), async |state| {
            let (mut choice, mut updates) = state?;
            let flow = choice.accept(updates.recv().await);
            let events = stream::iter(std::mem::take(&mut choice.events));
            Some((events, flow.is_continue().then_some((choice, updates))))
        });
        batches.flatten().boxed()
    }

    fn accept(&mut self, update: Option<Update>) -> ControlFlow<()> {
        match update {
            Some(Update::Started(reuse)) => {
                if let Some(witness) = &mut self.witness {
                    (self.usage.cached_tokens, self.cache) =
                        (reuse.tokens(), Some(witness.report(reuse)));
                }
            }
            Some(Update::Scored(pick)) => {
                let token = self.echoed(pick);
                self.output(String::new(), Some(token));
            }
            Some(Update::Generated(pick)) => return self.generated(pick),
            Some(Update::Ended(Ending::EndToken)) if self.has_called => {
                return self.finish(Finish::Calls);
            }
            Some(Update::Ended(Ending::EndToken)) => return self.finish(Finish::Stop),
            Some(Update::Ended(Ending::Length)) => return self.finish(Finish::Length),
            Some(Update::Ended(Ending::Failed(_) | Ending::Cancelled)) | None => {
                self.events.push(Err(failure(update)));
                return Break(());
            }
        }
        Continue(())
    }

    fn generated(&mut self, pick: Pick) -> ControlFlow<()> {
        self.usage.generated_tokens += 1;
        self.witness
            .iter_mut()
            .for_each(|witness| witness.generated(pick.token));
        let offset = self.echo.characters() + self.characters.characters();
        let mut bytes = match pick.token {
            token if self.end_tokens.contains(&token) => &[],
            token if self.is_chat => self.prompter.visible_bytes(token),
            token => self.prompter.tokenizer().visible_bytes(token),
        };
        if !bytes.is_empty() && std::mem::take(&mut self.drop_leading_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        let was_reasoning = self.parser.is_reasoning();
        let pieces = self.parser.push(&self.characters.push(bytes));
        self.usage.reasoning_tokens += usize::from(was_reasoning || self.parser.is_reasoning());
        let token = pick.logprobs.is_some().then(|| self.scored(pick, offset));
        self.emit(pieces, token);
        self.answer
            .stopped_at()
            .map(str::to_owned)
            .map_or(Continue(()), |stop| self.end(Finish::StopString(stop)))
    }

    /// `token` goes with the answer's text, or alone if there is none.
    fn emit(&mut self, pieces: Vec<Piece>, mut token: Option<ScoredToken>) {
        let choice = self.index;
        for piece in pieces {
            let event = match piece {
                _ if self.answer.stopped_at().is_some() => break,
                Piece::Text(text) => {
                    let text = self.answer.push(text.as_bytes());
                    self.output(text, token.take());
                    continue;
                }
                Piece::Reasoning(text) => Event::Reasoning { choice, text },
                Piece::Call(name) => {
                    self.flush_answer();
                    self.has_called = true;
                    Event::CallStarted {
                        choice,
                        id: format!("call_{:024x}", fastrand::u128(..1 << 96)),
                        name,
                    }
                }
                Piece::Arguments(text) => Event::Arguments { choice, text },
                Piece::CallEnd => Event::CallEnded { choice },
            };
            self.events.push(Ok(event));
        }
        self.output(String::new(), token);
    }

    fn flush_answer(&mut self) {
        let rest = self.answer.finish();
        self.output(rest, None);
    }

    fn echoed(&mut self, pick: Pick) -> ScoredToken {
        let offset = self
            .echo
            .advance(self.prompter.tokenizer().bytes(pick.token));
        self.scored(pick, offset)
    }

    fn scored(&self, pick: Pick, offset: usize) -> ScoredToken {
        let tokenizer = self.prompter.tokenizer();
        let score = pick.logprobs.map(|logprobs| Score {
            logprob: logprobs.picked,
            top: logprobs
                .top
                .into_iter()
                .map(|(token, logprob)| (tokenizer.text(token), logprob))
                .collect(),
        });
        ScoredToken {
            text: tokenizer.text(pick.token),
            offset,
            score,
        }
    }

    fn output(&mut self, text: String, token: Option<ScoredToken>) {
        if !text.is_empty() || token.is_some() {
            self.events.push(Ok(Event::Output {
                choice: self.index,
                text,
                tokens: token.into_iter().collect(),
            }));
        }
    }

    fn finish(&mut self, reason: Finish) -> ControlFlow<()> {
        let mut pieces = self.parser.push(&self.characters.finish());
        pieces.extend(self.parser.finish(reason == Finish::Length));
        self.emit(pieces, None);
        self.end(
            self.answer
                .stopped_at()
                .map_or(reason, |stop| Finish::StopString(stop.to_owned())),
        )
    }

    fn end(&mut self, reason: Finish) -> ControlFlow<()> {
        self.flush_answer();
        self.witness.iter_mut().for_each(Witness::finished);
        self.events
            .extend(self.cache.take().map(Event::Cached).map(Ok));
        self.events.extend(
            [
                Event::Finished {
                    choice: self.index,
                    reason,
                },
                Event::Usage(self.usage),
            ]
            .map(Ok),
        );
        Break(())
    }
}
