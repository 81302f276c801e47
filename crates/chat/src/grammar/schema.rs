//! Prepares a client's JSON schema for llguidance.

use serde_json::{Value, json};

/// Counting further would make the grammar huge, for a limit that no reply comes near.
const MAX_COUNT: u64 = 4096;

/// Each optional property, and each member of `anyOf`, is a way to go on that the parser tracks at every token.
const MAX_ALTERNATIVES: usize = 2000;

/// llguidance numbers a grammar's symbols in 16 bits, and a property takes several.
const MAX_PROPERTIES: usize = 8000;

const ANNOTATIONS: [&str; 4] = ["description", "title", "default", "examples"];
const SCHEMA_MAPS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
const SUBSCHEMAS: [&str; 6] = [
    "items",
    "prefixItems",
    "additionalProperties",
    "anyOf",
    "oneOf",
    "allOf",
];

/// Refuses a schema that would compile, and then fail or crawl in the middle of a reply.
pub(super) fn check_width(schema: &Value) -> Result<(), String> {
    match count_properties(schema)? {
        ..=MAX_PROPERTIES => Ok(()),
        count => Err(format!(
            "it has {count} properties in all, and the limit is {MAX_PROPERTIES}"
        )),
    }
}

/// Fails at a part that is too wide by itself.
fn count_properties(schema: &Value) -> Result<usize, String> {
    let count = |key: &str| schema[key].as_array().map_or(0, Vec::len);
    let own = schema["properties"].as_object().map_or(0, |all| all.len());
    let optional = own.saturating_sub(count("required"));
    if optional > MAX_ALTERNATIVES {
        return Err(format!(
            "an object has {optional} optional properties, and the limit is {MAX_ALTERNATIVES}"
        ));
    }
    let alternatives = count("anyOf") + count("oneOf");
    if alternatives > MAX_ALTERNATIVES {
        return Err(format!(
            "a value has {alternatives} alternatives, and the limit is {MAX_ALTERNATIVES}"
        ));
    }
    let below: Result<usize, String> = match schema {
        Value::Array(items) => items.iter().map(count_properties).sum(),
        Value::Object(members) => members.values().map(count_properties).sum(),
        _ => Ok(0),
    };
    Ok(own + below?)
}

/// A Lark expression for arguments, spaced as templates write them so that the next prompt finds the call in the cache.
pub(super) fn arguments(schema: &Value) -> String {
    expression(
        schema,
        true,
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}),
    )
}

/// A Lark expression for an answer. Its white space is bounded, since a small model can get lost in it.
pub(super) fn answer(schema: &Value) -> String {
    expression(
        schema,
        false,
        json!({"whitespace_pattern": "[ \\n\\t]{1,32}"}),
    )
}

fn expression(schema: &Value, closes_objects: bool, mut options: Value) -> String {
    let mut schema = if schema.is_object() {
        schema.clone()
    } else {
        json!({})
    };
    adapt(&mut schema, closes_objects);
    // Keywords that cannot be enforced are passed over.
    (options["lenient"], options["coerce_one_of"]) = (true.into(), true.into());
    schema["x-guidance"] = options;
    format!("%json {schema}")
}

/// A tool rarely says that it has no other parameters, and never wants one that the model made up.
fn adapt(schema: &mut Value, closes_objects: bool) {
    let members = match schema {
        Value::Object(members) => members,
        Value::Array(options) => {
            return options
                .iter_mut()
                .for_each(|option| adapt(option, closes_objects));
        }
        _ => return,
    };
    members.retain(|key, _| !ANNOTATIONS.contains(&key.as_str()));
    for limit in ["maxLength", "maxItems", "maxProperties"] {
        if members
            .get(limit)
            .and_then(Value::as_u64)
            .is_some_and(|count| count > MAX_COUNT)
        {
            members.shift_remove(limit);
        }
    }
    // Parts that add up to one object must stay open to each other.
    let has_properties = members.get("properties").is_some_and(Value::is_object);
    let has_parts = members.contains_key("allOf")
        || (has_properties
            && ["anyOf", "oneOf", "$ref"]
                .iter()
                .any(|key| members.contains_key(*key)));
    let closes_objects = closes_objects && !has_parts;
    let is_listed = |name: &Value| {
        name.as_str()
            .is_some_and(|name| members["properties"].get(name).is_some())
    };
    if closes_objects
        && has_properties
        && members
            .get("required")
            .and_then(Value::as_array)
            .into_iter()
            .flatten()
            .all(is_listed)
    {
        members
            .entry("additionalProperties")
            .or_insert(false.into());
    }
    for (key, member) in members {
        if SCHEMA_MAPS.contains(&key.as_str()) {
            member
                .as_object_mut()
                .into_iter()
                .flatten()
                .for_each(|(_, schema)| adapt(schema, closes_objects));
        } else if SUBSCHEMAS.contains(&key.as_str()) {
            adapt(member, closes_objects);
        }
    }
}

/// One property's schema, with the definitions that it may refer to.
pub(super) fn standalone(property: &Value, root: &Value) -> Value {
    let mut schema = if property.is_object() {
        property.clone()
    } else {
        json!({})
    };
    let has_references = property.to_string().contains("$ref");
    for key in ["$defs", "definitions"]
        .into_iter()
        .filter(|key| has_references && root.get(key).is_some())
    {
        schema[key] = root[key].clone();
    }
    schema
}

/// Regular expressions are the usual reason that a schema does not compile.
pub(super) fn drop_patterns(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(drop_patterns),
        Value::Object(members) => {
            members.retain(|key, member| key != "pattern" || !member.is_string());
            members.values_mut().for_each(drop_patterns);
        }
        _ => {}
    }
}
