//! What a JSON schema allows, as a flat list. The syntaxes that are not JSON need that much to write and read values.

use std::collections::HashSet;

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape<'a> {
    Exactly(&'a Value),
    /// A type's name, and the schema that says more about it.
    Typed(&'a str, &'a Value),
    Any,
}

/// Follows references within `root`, and splits alternatives. The result is never empty.
pub(crate) fn shapes<'a>(schema: &'a Value, root: &'a Value) -> Vec<Shape<'a>> {
    let (mut found, mut pending, mut seen) = (Vec::new(), vec![schema], HashSet::new());
    while let Some(schema) = pending.pop() {
        let list = |key: &str| schema[key].as_array().map(Vec::as_slice);
        let target = schema["$ref"]
            .as_str()
            .and_then(|path| root.pointer(path.strip_prefix('#')?));
        if !seen.insert(std::ptr::from_ref(schema)) {
            continue;
        } else if let Some(values) = schema
            .get("const")
            .map(std::slice::from_ref)
            .or(list("enum"))
        {
            found.extend(values.iter().map(Shape::Exactly));
        } else if schema["properties"].is_object() && !schema["type"].is_array() {
            found.push(Shape::Typed("object", schema));
        } else if let Some(options) = target
            .map(std::slice::from_ref)
            .or(list("anyOf"))
            .or(list("oneOf"))
        {
            pending.extend(options.iter().rev());
        } else if let Some([only]) = list("allOf") {
            pending.push(only);
        } else {
            let kinds = list("type").unwrap_or(std::slice::from_ref(&schema["type"]));
            found.extend(kinds.iter().map(|kind| {
                kind.as_str()
                    .map_or(Shape::Any, |kind| Shape::Typed(kind, schema))
            }));
        }
    }
    if found.is_empty() {
        vec![Shape::Any]
    } else {
        found
    }
}

impl Shape<'_> {
    pub(crate) fn is_string(self) -> bool {
        matches!(
            self,
            Self::Exactly(Value::String(_)) | Self::Typed("string", _)
        )
    }

    pub(crate) fn takes_any_string(self) -> bool {
        matches!(self, Self::Any | Self::Typed("string", _))
    }

    /// Looks no deeper than the value's type.
    pub(crate) fn takes(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Exactly(only), _) => only == value,
            (Self::Typed("integer", _), Value::Number(number)) => !number.is_f64(),
            (Self::Any, _)
            | (Self::Typed("null", _), Value::Null)
            | (Self::Typed("boolean", _), Value::Bool(_))
            | (Self::Typed("number", _), Value::Number(_))
            | (Self::Typed("string", _), Value::String(_))
            | (Self::Typed("array", _), Value::Array(_))
            | (Self::Typed("object", _), Value::Object(_)) => true,
            _ => false,
        }
    }
}

/// An object's properties by name, each with whether it is required. `None` if it may have any.
pub(crate) fn properties(object: &Value) -> Option<Vec<(&str, &Value, bool)>> {
    let required = || {
        object["required"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str)
    };
    let (listed, is_required): (_, HashSet<&str>) =
        (object["properties"].as_object()?, required().collect());
    let unlisted = required()
        .filter(|name| !listed.contains_key(*name))
        .map(|name| (name, &Value::Null, true));
    let listed = listed
        .iter()
        .map(|(name, schema)| (name.as_str(), schema, is_required.contains(name.as_str())));
    Some(listed.chain(unlisted).collect())
}
