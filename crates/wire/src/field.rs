//! Reads JSON values so that every error names its field.

use std::ops::RangeInclusive;
use std::rc::Rc;

use reflexd_chat::{ApiError, ErrorKind, Segment, UNSUPPORTED, spell};
use reflexd_step::Token;
use serde_json::Value;

/// A body's length alone does not bound its memory.
const MAX_VALUES: usize = 2_000_000;
const BYTES_PER_VALUE: usize = 100;

/// The problem of a field that is absent.
pub(crate) const MISSING: &str = "is required";

/// A value that is not null, and the path that leads to it.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub(crate) value: &'a Value,
    trail: Option<Rc<Trail>>,
}

/// A path, from its end backwards.
struct Trail(Segment, Option<Rc<Trail>>);

pub(crate) fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

/// About how much memory JSON takes once it is parsed, unless that is too much.
pub fn footprint(json: &[u8]) -> Result<usize, ApiError> {
    // Every value but the outermost follows one of these. A text with so many fits no model's context either.
    match json
        .iter()
        .filter(|byte| matches!(byte, b',' | b'[' | b'{'))
        .count()
    {
        values @ ..=MAX_VALUES => Ok(json.len() + values * BYTES_PER_VALUE),
        _ => Err(ApiError::new(
            ErrorKind::TooLarge,
            format!("The request has over {MAX_VALUES} commas and brackets."),
        )),
    }
}

pub(crate) fn parse_object(body: &[u8]) -> Result<Value, ApiError> {
    footprint(body)?;
    match serde_json::from_slice(without_bom(body)) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(ApiError::new(
            ErrorKind::Invalid,
            "The request body must be a JSON object.",
        )),
        Err(error) if error.to_string().starts_with("recursion limit") => Err(ApiError::new(
            ErrorKind::Invalid,
            "The request body's JSON is nested over 127 levels deep.",
        )),
        Err(error) => Err(ApiError::new(
            ErrorKind::Invalid,
            format!("The request body is not valid JSON: {error}."),
        )),
    }
}

impl<'a> Field<'a> {
    pub(crate) fn root(value: &'a Value) -> Self {
        Self { value, trail: None }
    }

    pub(crate) fn path(&self) -> Vec<Segment> {
        let backwards = std::iter::successors(self.trail.as_deref(), |trail| trail.1.as_deref());
        let mut path: Vec<Segment> = backwards.map(|trail| trail.0.clone()).collect();
        path.reverse();
        path
    }

    /// An error saying that this field `problem`, as in "must be a string".
    pub(crate) fn error(&self, problem: &str) -> ApiError {
        ApiError {
            field: self.path(),
            ..ApiError::new(
                ErrorKind::Invalid,
                format!("`{}` {problem}.", spell(&self.path())),
            )
        }
    }

    pub(crate) fn unsupported(&self, why: &str) -> ApiError {
        ApiError {
            code: Some(UNSUPPORTED),
            ..self.error(&format!("is not supported: {why}"))
        }
    }

    fn child(&self, name: &str, value: &'a Value) -> Self {
        self.step(Segment::Member(name.to_owned()), value)
    }

    fn step(&self, segment: Segment, value: &'a Value) -> Self {
        Self {
            value,
            trail: Some(Rc::new(Trail(segment, self.trail.clone()))),
        }
    }

    /// A member of this object. Null counts as absent.
    pub(crate) fn get(&self, name: &str) -> Option<Self> {
        self.value
            .get(name)
            .filter(|value| !value.is_null())
            .map(|value| self.child(name, value))
    }

    pub(crate) fn require(&self, name: &str) -> Result<Self, ApiError> {
        self.object()?
            .get(name)
            .ok_or_else(|| self.child(name, &Value::Null).error(MISSING))
    }

    /// Reads a member with `read`, if it is there.
    pub(crate) fn optional<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Self) -> Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        self.object()?.get(name).as_ref().map(read).transpose()
    }

    /// A boolean member that is false when absent.
    pub(crate) fn flag(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.optional(name, Self::boolean)?.unwrap_or(false))
    }

    /// An array member that is empty when absent.
    pub(crate) fn list(&self, name: &str) -> Result<Vec<Self>, ApiError> {
        Ok(self
            .optional(name, |list| list.items().map(Iterator::collect))?
            .unwrap_or_default())
    }

    pub(crate) fn boolean(&self) -> Result<bool, ApiError> {
        self.value
            .as_bool()
            .ok_or_else(|| self.error("must be true or false"))
    }

    pub(crate) fn token(&self) -> Result<Token, ApiError> {
        Ok(Token(self.integer(0..=u32::MAX.into())? as u32))
    }

    pub(crate) fn object(&self) -> Result<&Self, ApiError> {
        if self.value.is_object() {
            Ok(self)
        } else {
            Err(self.error("must be an object"))
        }
    }

    pub(crate) fn members(&self) -> Result<impl Iterator<Item = (&'a str, Self)>, ApiError> {
        let members = self.object()?.value.as_object().into_iter().flatten();
        Ok(members.map(|(name, value)| (name.as_str(), self.child(name, value))))
    }

    pub(crate) fn items(&self) -> Result<impl Iterator<Item = Self>, ApiError> {
        let items = self
            .value
            .as_array()
            .ok_or_else(|| self.error("must be an array"))?;
        Ok(items
            .iter()
            .enumerate()
            .map(|(index, value)| self.step(Segment::Item(index), value)))
    }

    pub(crate) fn string(&self) -> Result<&'a str, ApiError> {
        self.value
            .as_str()
            .ok_or_else(|| self.error("must be a string"))
    }

    pub(crate) fn number(&self, range: RangeInclusive<f32>) -> Result<f32, ApiError> {
        let number = self
            .value
            .as_f64()
            .map(|number| number as f32)
            .filter(|number| range.contains(number));
        number.ok_or_else(|| {
            self.error(&format!(
                "must be a number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    }

    /// `3.0` counts as an integer, and anything beyond `i64` as its nearest end.
    pub(crate) fn integer(&self, range: RangeInclusive<i64>) -> Result<i64, ApiError> {
        let whole = || {
            self.value
                .as_f64()
                .filter(|number| number.fract() == 0.0)
                .map(|number| number as i64)
        };
        self.value
            .as_i64()
            .or_else(whole)
            .filter(|integer| range.contains(integer))
            .ok_or_else(|| {
                self.error(&match range.into_inner() {
                    (i64::MIN, i64::MAX) => "must be an integer".to_owned(),
                    (min, i64::MAX) => format!("must be an integer of at least {min}"),
                    (min, max) => format!("must be an integer from {min} to {max}"),
                })
            })
    }

    /// An integer in a range that starts at or above zero.
    pub(crate) fn count(&self, range: RangeInclusive<i64>) -> Result<usize, ApiError> {
        Ok(self.integer(range)?.try_into().unwrap_or(usize::MAX))
    }
}
