//! Prepares a request on the thread that submits it, so that hashing and indexing a long prompt do
//! not hold up the engine's steps.

use reflexd_kv_block::{Block, Store};
use reflexd_step::Request;

use crate::hashed_tokens::{HashedTokens, adapted_root_hash, root_hash};
use crate::listener::Listener;
use crate::speculation::Drafter;

/// A request whose prompt has been hashed and indexed.
pub(crate) struct Submission {
    pub(crate) prompt: HashedTokens,
    /// Its own `prompt` is empty, because the tokens have been moved to the field above.
    pub(crate) request: Request,
    pub(crate) drafter: Option<Drafter>,
    pub(crate) listener: Box<dyn Listener>,
}

impl Submission {
    pub(crate) fn new(
        mut request: Request,
        listener: Box<dyn Listener>,
        page_tokens: usize,
        store: Option<&dyn Store>,
        speculates: bool,
    ) -> Self {
        let model_hash = store.map(Store::model_hash).unwrap_or_default();
        let mut root = root_hash(model_hash, request.scope);
        if let Some(adapter) = &request.adapter {
            root = adapted_root_hash(root, adapter);
        }
        let tokens = std::mem::take(&mut request.prompt);
        let prompt = HashedTokens::new(root, tokens, page_tokens);

        if let Some(store) = store {
            let pages: Vec<Block> = prompt.blocks().collect();
            store.discover(&pages, prompt.prefix_hash(pages.len()));
        }

        // The first token is never drafted, and the last needs no draft.
        let can_draft = speculates && request.max_tokens > 2;
        let drafter = can_draft.then(|| Drafter::new(&prompt));

        Self {
            prompt,
            request,
            drafter,
            listener,
        }
    }
}
