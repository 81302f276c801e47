//! Prepares a client's JSON schema for llguidance.

use serde_json::{Map, Value, json};

/// Counting further would make the grammar huge, for a limit that no reply comes near.
const MAX_COUNT: u64 = 4096;

/// Each optional property, and each member of `anyOf`, is a way to go on that the parser tracks at
/// every token.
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

/// Whether an object may have properties that its schema does not list, if the schema is silent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ExtraProperties {
    Allowed,
    Forbidden,
}

/// Refuses a schema that would compile, and then fail or crawl in the middle of a reply.
pub(super) fn check_width(schema: &Value) -> Result<(), String> {
    let count = count_properties(schema)?;
    if count > MAX_PROPERTIES {
        return Err(format!(
            "it has {count} properties in all, and the limit is {MAX_PROPERTIES}"
        ));
    }
    Ok(())
}

/// Counts the properties at all depths. It fails if one part is too wide by itself.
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

    let mut total = own;
    match schema {
        Value::Array(items) => {
            for item in items {
                total += count_properties(item)?;
            }
        }
        Value::Object(members) => {
            for member in members.values() {
                total += count_properties(member)?;
            }
        }
        _ => {}
    }
    Ok(total)
}

/// A Lark expression for a call's arguments. They are spaced as templates write them, so that the
/// next prompt finds the call in the cache.
pub(super) fn arguments(schema: &Value) -> String {
    let options = json!({
        "whitespace_flexible": false,
        "item_separator": ", ",
        "key_separator": ": ",
    });
    // A tool rarely says that it has no other parameters, but it never wants a made-up one.
    expression(schema, ExtraProperties::Forbidden, options)
}

/// A Lark expression for an answer. Its white space is bounded, because a small model can get lost
/// in white space.
pub(super) fn answer(schema: &Value) -> String {
    let options = json!({"whitespace_pattern": "[ \\n\\t]{1,32}"});
    expression(schema, ExtraProperties::Allowed, options)
}

/// A copy of the schema to which keywords can be added. One that is no object allows anything.
pub(super) fn to_object(schema: &Value) -> Value {
    if schema.is_object() {
        schema.clone()
    } else {
        json!({})
    }
}

fn expression(schema: &Value, extra: ExtraProperties, mut options: Value) -> String {
    let mut schema = to_object(schema);
    adapt(&mut schema, extra);
    // Keywords that cannot be enforced are passed over.
    options["lenient"] = true.into();
    options["coerce_one_of"] = true.into();
    schema["x-guidance"] = options;
    format!("%json {schema}")
}

/// Adapts a schema, or each in a list of them.
fn adapt(schema: &mut Value, extra: ExtraProperties) {
    match schema {
        Value::Object(keywords) => adapt_keywords(keywords, extra),
        Value::Array(schemas) => {
            for schema in schemas {
                adapt(schema, extra);
            }
        }
        _ => {}
    }
}

/// Drops annotations and huge limits at all depths, and closes objects if `extra` says so.
fn adapt_keywords(keywords: &mut Map<String, Value>, mut extra: ExtraProperties) {
    keywords.retain(|key, _| !ANNOTATIONS.contains(&key.as_str()));
    for limit in ["maxLength", "maxItems", "maxProperties"] {
        if let Some(count) = keywords.get(limit).and_then(Value::as_u64)
            && count > MAX_COUNT
        {
            keywords.shift_remove(limit);
        }
    }

    // Parts that add up to one object must stay open to each other's properties.
    if is_made_of_parts(keywords) {
        extra = ExtraProperties::Allowed;
    }
    if extra == ExtraProperties::Forbidden && lists_all_required_properties(keywords) {
        keywords
            .entry("additionalProperties")
            .or_insert(false.into());
    }

    for (key, value) in keywords {
        if SUBSCHEMAS.contains(&key.as_str()) {
            adapt(value, extra);
        } else if SCHEMA_MAPS.contains(&key.as_str())
            && let Some(schemas) = value.as_object_mut()
        {
            for schema in schemas.values_mut() {
                adapt(schema, extra);
            }
        }
    }
}

fn is_made_of_parts(keywords: &Map<String, Value>) -> bool {
    let has_properties = keywords.get("properties").is_some_and(Value::is_object);
    let has_other_schemas = ["anyOf", "oneOf", "$ref"]
        .into_iter()
        .any(|key| keywords.contains_key(key));
    keywords.contains_key("allOf") || (has_properties && has_other_schemas)
}

/// Whether the schema has `properties`, and every required property is among them.
fn lists_all_required_properties(keywords: &Map<String, Value>) -> bool {
    let Some(Value::Object(properties)) = keywords.get("properties") else {
        return false;
    };
    let Some(Value::Array(required)) = keywords.get("required") else {
        return true;
    };
    required.iter().all(|name| {
        name.as_str()
            .is_some_and(|name| properties.contains_key(name))
    })
}

/// One property's schema, with the definitions in `root` that it may refer to.
pub(super) fn standalone(property: &Value, root: &Value) -> Value {
    let mut schema = to_object(property);
    if !property.to_string().contains("$ref") {
        return schema;
    }
    for key in ["$defs", "definitions"] {
        if let Some(definitions) = root.get(key) {
            schema[key] = definitions.clone();
        }
    }
    schema
}

/// Regular expressions are the usual reason that a schema does not compile.
pub(super) fn drop_patterns(schema: &mut Value) {
    match schema {
        Value::Array(items) => {
            for item in items {
                drop_patterns(item);
            }
        }
        Value::Object(members) => {
            // A property may be named `pattern` too, but its schema is no string.
            members.retain(|key, member| key != "pattern" || !member.is_string());
            for member in members.values_mut() {
                drop_patterns(member);
            }
        }
        _ => {}
    }
}
