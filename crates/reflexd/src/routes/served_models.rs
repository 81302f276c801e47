//! The local models that write text, and which of them a request means.

use std::sync::Arc;

use reflexd_generate::Generator;

pub(crate) struct ServedModels {
    /// The default comes first.
    models: Vec<Arc<Generator>>,
    choices: Vec<(String, usize)>,
}

impl ServedModels {
    /// `choices` has each name that picks a model, with its place in `models`, which is not empty.
    pub(crate) fn new(models: Vec<Arc<Generator>>, choices: Vec<(String, usize)>) -> Self {
        Self { models, choices }
    }

    pub(super) fn all(&self) -> &[Arc<Generator>] {
        &self.models
    }

    pub(super) fn first(&self) -> &Generator {
        &self.models[0]
    }

    /// A request's defaults depend on its model, so that is found before the rest is decoded.
    pub(super) fn for_request(&self, body: &[u8]) -> &Generator {
        if self.models.len() > 1
            && let Some(asked) = reflexd_wire::requested_model(body)
            && let Some((_, place)) = self.choices.iter().find(|(name, _)| *name == asked)
        {
            return &self.models[*place];
        }
        self.first()
    }
}
