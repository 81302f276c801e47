//! The fields of a `config.json`, with the defaults that its family gives to absent ones.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::files::from_json;

/// Far above any real model's widths, and low enough that products of dimensions cannot overflow.
pub const MAX_WIDTH: usize = 1 << 24;

/// The same for numbers of layers, heads and experts.
pub const MAX_COUNT: usize = 1 << 12;

/// Errors are sentences that name the field as the file spells it.
#[derive(Clone)]
pub struct Fields {
    pub given: Value,
    pub defaults: Value,
    /// Pairs of a field's usual name and the one that this file has for it.
    pub renamed: &'static [(&'static str, &'static str)],
}

impl Fields {
    /// A field that must have a value, or a default.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T, String> {
        self.optional(name)?
            .ok_or_else(|| format!("missing field `{}`", self.spelling(name)))
    }

    /// A field that has its default, if any, when it is absent or null.
    pub fn optional<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        match self.nullable(name)? {
            Some(value) => Ok(Some(value)),
            None => from_json(&self.defaults[self.spelling(name)]),
        }
    }

    /// A field that has its default when it is absent, and for which null means "none".
    pub fn nullable<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        let name = self.spelling(name);
        let value = self.given.get(name).unwrap_or(&self.defaults[name]);
        from_json(value).map_err(|problem| format!("{name}: {problem}"))
    }

    /// A field without its default, for a value that may also be given elsewhere.
    pub fn given_only<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, String> {
        match self.given.get(self.spelling(name)) {
            Some(_) => self.nullable(name),
            None => Ok(None),
        }
    }

    /// False unless the file or the defaults say otherwise.
    pub fn flag(&self, name: &str) -> Result<bool, String> {
        Ok(self.optional(name)? == Some(true))
    }

    /// A number from 1 to [`MAX_WIDTH`].
    pub fn width(&self, name: &str) -> Result<usize, String> {
        bounded(self.spelling(name), self.get(name)?, MAX_WIDTH)
    }

    /// A number from 1 to [`MAX_COUNT`].
    pub fn count(&self, name: &str) -> Result<usize, String> {
        bounded(self.spelling(name), self.get(name)?, MAX_COUNT)
    }

    /// A finite number above zero.
    pub fn factor(&self, name: &str) -> Result<f32, String> {
        let value: f32 = self.get(name)?;
        if !value.is_normal() || value < 0.0 {
            return Err(format!("`{}` cannot be {value}", self.spelling(name)));
        }
        Ok(value)
    }

    /// A list with an entry for each layer, if the file has one.
    pub fn per_layer<T: DeserializeOwned>(&self, name: &str) -> Result<Option<Vec<T>>, String> {
        let layers = self.count("num_hidden_layers")?;
        let Some(mut list) = self.optional::<Vec<T>>(name)? else {
            return Ok(None);
        };
        if list.len() < layers {
            return Err(format!("`{name}` is too short"));
        }
        list.truncate(layers);
        Ok(Some(list))
    }

    /// Refuses a file that gives this field any other value than these.
    pub fn require_one_of(&self, name: &str, supported: &[&str]) -> Result<(), String> {
        match self.optional::<String>(name)? {
            Some(value) if !supported.contains(&value.as_str()) => {
                Err(format!("the `{name}` {value:?} is not supported"))
            }
            _ => Ok(()),
        }
    }

    pub fn spelling<'a>(&self, name: &'a str) -> &'a str {
        let renamed = self.renamed.iter().find(|(usual, _)| *usual == name);
        renamed.map_or(name, |(_, own)| own)
    }
}

/// Checks that a size is from 1 to `max`.
pub fn bounded(name: &str, value: usize, max: usize) -> Result<usize, String> {
    if !(1..=max).contains(&value) {
        return Err(format!("`{name}` cannot be {value}"));
    }
    Ok(value)
}
