//! The local models that write text, and which of them a request means.

use std::sync::Arc;

use reflexd_chat::{Infill, LocalModel};
use reflexd_generate::Generator;
use reflexd_wire::Protocol;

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

    /// A request's defaults depend on its model, so that is found before the rest is decoded. With
    /// one model there is no need to look.
    pub(super) fn requested_name(&self, body: &[u8]) -> Option<String> {
        if self.models.len() == 1 {
            return None;
        }
        reflexd_wire::requested_model(body)
    }

    pub(super) fn choose(&self, name: Option<&str>, protocol: Protocol) -> &Generator {
        let mut choices = self.choices.iter();
        if let Some((_, place)) = choices.find(|(choice, _)| Some(choice.as_str()) == name) {
            return &self.models[*place];
        }

        // Editors' plugins for llama.cpp often name no model.
        let can_fill_in = |model: &&Arc<Generator>| Infill::suits(model.processor().tokenizer());
        if protocol == Protocol::Infill
            && let Some(model) = self.models.iter().find(can_fill_in)
        {
            return model;
        }
        self.first()
    }
}
