//! Flattens a JSON schema into a list of what it allows. The call syntaxes that are not JSON need
//! that much to write and read values.

use std::collections::HashSet;
use std::{ptr, slice};

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Shape<'a> {
    Exactly(&'a Value),
    /// A type's name, and the schema that says more about it.
    Typed(&'a str, &'a Value),
    Any,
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

    /// Whether the value has this shape. It looks no deeper than the value's type.
    pub(crate) fn takes(self, value: &Value) -> bool {
        match self {
            Self::Any => true,
            Self::Exactly(only) => only == value,
            Self::Typed("null", _) => value.is_null(),
            Self::Typed("boolean", _) => value.is_boolean(),
            Self::Typed("integer", _) => value.is_number() && !value.is_f64(),
            Self::Typed("number", _) => value.is_number(),
            Self::Typed("string", _) => value.is_string(),
            Self::Typed("array", _) => value.is_array(),
            Self::Typed("object", _) => value.is_object(),
            Self::Typed(..) => false,
        }
    }
}

/// Follows references within `root`, and splits alternatives. The result is never empty.
pub(crate) fn shapes<'a>(schema: &'a Value, root: &'a Value) -> Vec<Shape<'a>> {
    let mut found = Vec::new();
    let mut pending = vec![schema];
    let mut seen = HashSet::new();
    while let Some(schema) = pending.pop() {
        // References may form a cycle.
        if !seen.insert(ptr::from_ref(schema)) {
            continue;
        }
        let list = |key: &str| schema[key].as_array().map(Vec::as_slice);
        if let Some(value) = schema.get("const") {
            found.push(Shape::Exactly(value));
        } else if let Some(values) = list("enum") {
            found.extend(values.iter().map(Shape::Exactly));
        } else if schema["properties"].is_object() && !schema["type"].is_array() {
            found.push(Shape::Typed("object", schema));
        } else if let Some(target) = resolve_reference(schema, root) {
            pending.push(target);
        } else if let Some(options) = list("anyOf").or(list("oneOf")) {
            pending.extend(options.iter().rev());
        } else if let Some([only]) = list("allOf") {
            pending.push(only);
        } else {
            for type_name in list("type").unwrap_or(slice::from_ref(&schema["type"])) {
                match type_name.as_str() {
                    Some(type_name) => found.push(Shape::Typed(type_name, schema)),
                    None => found.push(Shape::Any),
                }
            }
        }
    }
    if found.is_empty() {
        found.push(Shape::Any);
    }
    found
}

fn resolve_reference<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    let pointer = schema["$ref"].as_str()?.strip_prefix('#')?;
    root.pointer(pointer)
}

pub(crate) struct Property<'a> {
    pub(crate) name: &'a str,
    pub(crate) schema: &'a Value,
    pub(crate) is_required: bool,
}

/// The properties that an object's schema names, or `None` if the object may have any.
pub(crate) fn properties(object: &Value) -> Option<Vec<Property<'_>>> {
    let listed = object["properties"].as_object()?;
    let required: Vec<&str> = match object["required"].as_array() {
        Some(names) => names.iter().filter_map(Value::as_str).collect(),
        None => Vec::new(),
    };
    let required_set: HashSet<&str> = required.iter().copied().collect();

    let mut properties = Vec::new();
    for (name, schema) in listed {
        properties.push(Property {
            name,
            schema,
            is_required: required_set.contains(name.as_str()),
        });
    }
    // A property that is required and not listed may have any value.
    for name in required {
        if !listed.contains_key(name) {
            properties.push(Property {
                name,
                schema: &Value::Null,
                is_required: true,
            });
        }
    }
    Some(properties)
}
