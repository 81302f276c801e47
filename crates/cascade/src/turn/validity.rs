//! Whether a draft is what its request allows. A grammar sees to most of that, but passes over what it cannot enforce.

use std::thread;

use jsonschema::PatternOptions;
use reflexd_chat::{Call, CallMode, Choice, Conversation};
use serde_json::Value;

/// Validation recurses along references, and can take time exponential in their number. A schema with more goes unchecked.
const MAX_REFERENCES: usize = 32;

/// Only what is used of it takes memory.
const STACK_BYTES: usize = 256 << 20;

/// This compiles schemas, so it belongs on a thread that may block.
pub(super) fn is_valid(conversation: &Conversation, draft: &Choice) -> bool {
    let is_valid_call = |call: &Call| {
        let tool = conversation.callable().find(|tool| tool.name == call.name);
        let arguments = serde_json::from_str(&call.arguments)
            .ok()
            .filter(Value::is_object);
        tool.zip(arguments)
            .is_some_and(|(tool, arguments)| fits(&arguments, &tool.parameters))
    };
    if !draft.calls.is_empty() {
        return draft.calls.iter().all(is_valid_call)
            && !(conversation.calls.at_most_one && draft.calls.len() > 1);
    }
    match &conversation.answer_schema {
        _ if conversation.calls.mode == CallMode::Required => false,
        Some(schema) => serde_json::from_str(&draft.text).is_ok_and(|answer| fits(&answer, schema)),
        None => !draft.text.trim().is_empty(),
    }
}

/// Whether a whole answer is JSON that breaks its schema. A client would parse that, and notice nothing.
pub(super) fn breaks_its_schema(answer: &str, schema: &Value) -> bool {
    serde_json::from_str(answer).is_ok_and(|answer| !fits(&answer, schema))
}

/// A schema that cannot be compiled is no fault of the draft's.
fn fits(value: &Value, schema: &Value) -> bool {
    let check = || {
        let validator = jsonschema::options()
            .offline()
            .with_pattern_options(PatternOptions::regex())
            .build(schema);
        validator.map_or(true, |validator| validator.is_valid(value))
    };
    let text = schema.to_string();
    let references = [r#""$ref""#, r#""$dynamicRef""#, r#""$recursiveRef""#]
        .map(|key| text.matches(key).count());
    references.iter().sum::<usize>() > MAX_REFERENCES
        || thread::scope(|scope| {
            let checking = thread::Builder::new()
                .stack_size(STACK_BYTES)
                .spawn_scoped(scope, check);
            checking
                .ok()
                .and_then(|checking| checking.join().ok())
                .unwrap_or(true)
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::fits;

    #[test]
    fn keywords_that_no_grammar_enforces_are_checked() {
        let schema = json!({"$ref": "#/$defs/set", "$defs": {"set": {"uniqueItems": true}}});
        assert_eq!(
            [json!([1, 2]), json!([1, 1])].map(|value| fits(&value, &schema)),
            [true, false]
        );
    }

    #[test]
    fn a_schema_that_is_broken_remote_or_circular_blames_no_draft() {
        let circle =
            json!({"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"allOf": [{"$ref": "#"}]}}});
        for schema in [
            json!({"type": "dict"}),
            json!({"$ref": "urn:elsewhere"}),
            json!({"$ref": "#"}),
            circle,
        ] {
            assert!(fits(&json!({}), &schema), "{schema}");
        }
    }
}
