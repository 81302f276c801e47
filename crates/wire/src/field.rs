//! Reads JSON values so that every error names its field.

use std::ops::RangeInclusive;
use std::rc::Rc;

use reflexd_chat::{ApiError, ErrorKind, PathSegment, UNSUPPORTED, format_path};
use reflexd_step::Token;
use serde_json::Value;

/// What an error says of a field that is absent.
pub(crate) const MISSING: &str = "is required";

/// A value of a request, and the path that leads to it.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub(crate) value: &'a Value,
    /// The root has no path.
    path: Option<Rc<PathNode>>,
}

/// A path is linked from its end backwards, so that a field shares it with its children.
struct PathNode {
    segment: PathSegment,
    parent: Option<Rc<PathNode>>,
}

impl<'a> Field<'a> {
    pub(crate) fn root(value: &'a Value) -> Self {
        Self { value, path: None }
    }

    pub(crate) fn path(&self) -> Vec<PathSegment> {
        let mut segments = Vec::new();
        let mut next = &self.path;
        while let Some(node) = next {
            segments.push(node.segment.clone());
            next = &node.parent;
        }
        segments.reverse();
        segments
    }

    /// Makes an error from the field's name and `problem`, which is a phrase such as "must be a
    /// string".
    pub(crate) fn error(&self, problem: &str) -> ApiError {
        let path = self.path();
        let message = format!("`{}` {problem}.", format_path(&path));
        ApiError {
            field: path,
            ..ApiError::new(ErrorKind::Invalid, message)
        }
    }

    /// Makes the error for a field that is valid in its protocol, but that this server lacks.
    pub(crate) fn unsupported(&self, why: &str) -> ApiError {
        ApiError {
            code: Some(UNSUPPORTED),
            ..self.error(&format!("is not supported: {why}"))
        }
    }

    fn child(&self, segment: PathSegment, value: &'a Value) -> Self {
        let node = PathNode {
            segment,
            parent: self.path.clone(),
        };
        Self {
            value,
            path: Some(Rc::new(node)),
        }
    }

    fn member(&self, name: &str, value: &'a Value) -> Self {
        self.child(PathSegment::Member(name.to_owned()), value)
    }

    /// Returns a member of this object. Null counts as absent, and a value that is not an object
    /// has no members.
    pub(crate) fn get(&self, name: &str) -> Option<Self> {
        match self.value.get(name)? {
            Value::Null => None,
            value => Some(self.member(name, value)),
        }
    }

    pub(crate) fn require(&self, name: &str) -> Result<Self, ApiError> {
        match self.object()?.get(name) {
            Some(member) => Ok(member),
            None => Err(self.member(name, &Value::Null).error(MISSING)),
        }
    }

    /// Reads a member with `read`, if it is there. Unlike `get`, this fails for a value that is
    /// not an object.
    pub(crate) fn optional<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Self) -> Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        match self.object()?.get(name) {
            Some(member) => Ok(Some(read(&member)?)),
            None => Ok(None),
        }
    }

    /// Reads a boolean member, which is false when absent.
    pub(crate) fn flag(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.optional(name, Self::boolean)?.unwrap_or(false))
    }

    /// Reads a string member, which is empty when absent.
    pub(crate) fn string_or_empty(&self, name: &str) -> Result<String, ApiError> {
        let text = self.optional(name, Self::string)?;
        Ok(text.unwrap_or_default().to_owned())
    }

    /// Reads an array member, which is empty when absent.
    pub(crate) fn list(&self, name: &str) -> Result<Vec<Self>, ApiError> {
        match self.object()?.get(name) {
            Some(list) => Ok(list.items()?.collect()),
            None => Ok(Vec::new()),
        }
    }

    pub(crate) fn object(&self) -> Result<&Self, ApiError> {
        if !self.value.is_object() {
            return Err(self.error("must be an object"));
        }
        Ok(self)
    }

    /// Refuses a body that has any other member than these.
    pub(crate) fn refuse_unknown(&self, known: &[&str]) -> Result<(), ApiError> {
        for (name, field) in self.members()? {
            if !known.contains(&name) {
                let known = known.join("`, `");
                return Err(field.error(&format!("is unknown; the body takes only `{known}`")));
            }
        }
        Ok(())
    }

    pub(crate) fn members(&self) -> Result<impl Iterator<Item = (&'a str, Self)>, ApiError> {
        let Value::Object(members) = self.value else {
            return Err(self.error("must be an object"));
        };
        Ok(members
            .iter()
            .map(|(name, value)| (name.as_str(), self.member(name, value))))
    }

    pub(crate) fn items(&self) -> Result<impl Iterator<Item = Self>, ApiError> {
        let Value::Array(items) = self.value else {
            return Err(self.error("must be an array"));
        };
        Ok(items
            .iter()
            .enumerate()
            .map(|(index, value)| self.child(PathSegment::Item(index), value)))
    }

    pub(crate) fn boolean(&self) -> Result<bool, ApiError> {
        self.value
            .as_bool()
            .ok_or_else(|| self.error("must be true or false"))
    }

    pub(crate) fn string(&self) -> Result<&'a str, ApiError> {
        self.value
            .as_str()
            .ok_or_else(|| self.error("must be a string"))
    }

    pub(crate) fn number(&self, range: RangeInclusive<f32>) -> Result<f32, ApiError> {
        if let Some(number) = self.value.as_f64()
            && range.contains(&(number as f32))
        {
            return Ok(number as f32);
        }
        let (min, max) = range.into_inner();
        Err(self.error(&format!("must be a number from {min} to {max}")))
    }

    pub(crate) fn integer(&self, range: RangeInclusive<i64>) -> Result<i64, ApiError> {
        if let Some(integer) = as_integer(self.value)
            && range.contains(&integer)
        {
            return Ok(integer);
        }
        let problem = match range.into_inner() {
            (i64::MIN, i64::MAX) => "must be an integer".to_owned(),
            (min, i64::MAX) => format!("must be an integer of at least {min}"),
            (min, max) => format!("must be an integer from {min} to {max}"),
        };
        Err(self.error(&problem))
    }

    /// Reads an integer in a range that starts at or above zero.
    pub(crate) fn count(&self, range: RangeInclusive<i64>) -> Result<usize, ApiError> {
        Ok(self.integer(range)?.try_into().unwrap_or(usize::MAX))
    }

    pub(crate) fn u32(&self) -> Result<u32, ApiError> {
        Ok(self.integer(0..=u32::MAX.into())? as u32)
    }

    /// Reads an array of token ids.
    pub(crate) fn tokens(&self) -> Result<Vec<Token>, ApiError> {
        self.items()?.map(|id| id.u32().map(Token)).collect()
    }
}

/// `3.0` counts as an integer, and one beyond the range of `i64` counts as its nearest end.
fn as_integer(value: &Value) -> Option<i64> {
    if let Some(integer) = value.as_i64() {
        return Some(integer);
    }
    let number = value.as_f64()?;
    (number.fract() == 0.0).then_some(number as i64)
}
