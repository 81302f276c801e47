//! The local models that write text, and which of them a request means.

use std::sync::Arc;

use reflexd_chat::{ApiError, Infill, LOCAL, LocalModel};
use reflexd_generate::Generator;
use reflexd_wire::Protocol;

use crate::adapters::Adapters;

pub(crate) struct ServedModels {
    /// The default comes first.
    models: Vec<Arc<Generator>>,
    choices: Vec<(String, usize)>,
    pub(super) adapters: Adapters,
}

impl ServedModels {
    /// `choices` has each name that picks a model, with its place in `models`, which is not empty.
    pub(crate) fn new(
        models: Vec<Arc<Generator>>,
        choices: Vec<(String, usize)>,
        adapters: Adapters,
    ) -> Self {
        Self {
            models,
            choices,
            adapters,
        }
    }

    pub(super) fn all(&self) -> &[Arc<Generator>] {
        &self.models
    }

    pub(super) fn first(&self) -> &Generator {
        &self.models[0]
    }

    /// The model itself, or the one that its adapter is for.
    pub(super) fn base_of(&self, model: &Arc<Generator>) -> Arc<Generator> {
        let base = if model.has_adapter() {
            &self.models[0]
        } else {
            model
        };
        Arc::clone(base)
    }

    /// Whether the name picks one of them, and does not merely get the default.
    pub(super) fn has_name(&self, name: &str) -> bool {
        name == LOCAL
            || self.models.iter().any(|model| model.name() == name)
            || self.choices.iter().any(|(choice, _)| choice == name)
    }

    /// A request's defaults depend on its model, so that is found before the rest is decoded. With
    /// one model there is no need to look.
    pub(super) fn requested_name(&self, body: &[u8]) -> Option<String> {
        if self.models.len() == 1 && self.adapters.is_unused() {
            return None;
        }
        reflexd_wire::requested_model(body)
    }

    pub(super) fn choose(
        &self,
        name: Option<&str>,
        protocol: Protocol,
    ) -> Result<Arc<Generator>, ApiError> {
        if let Some(name) = name
            && let Some(adapted) = self.adapters.find(name)?
        {
            return Ok(adapted);
        }
        Ok(Arc::clone(self.choose_base(name, protocol)))
    }

    fn choose_base(&self, name: Option<&str>, protocol: Protocol) -> &Arc<Generator> {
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
        &self.models[0]
    }
}
