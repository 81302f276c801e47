//! The grammar of Gemma 4's arguments, which are JSON with bare keys and quotes of its own.

use std::collections::HashMap;
use std::ptr;

use serde_json::Value;

use super::rules::{Rules, literal, one_of};
use crate::reply_format::GEMMA_QUOTE;
use crate::shape::{Shape, properties, shapes};

/// References can nest schemas without limit, but the stack has one. Deeper values may be anything.
const MAX_DEPTH: usize = 32;

/// `text` is any text up to and including the quote that ends it.
pub(super) fn common_rules() -> String {
    let quote = literal(GEMMA_QUOTE);
    format!(
        r#"text[lazy]: /(?s:.*)/ {quote}
string: {quote} text
integer: /-?(0|[1-9][0-9]*)/
number: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
boolean: "true" | "false"
null: "null"
member: /[\w$.-]+/ ":" value
members: (member ("," member)*)? "}}"
value: string | number | boolean | null | "{{" members | "[" (value ("," value)*)? "]"
"#
    )
}

#[derive(Default)]
pub(super) struct GemmaWriter {
    /// The name of each schema's rule, by the schema's address.
    rule_names: HashMap<*const Value, String>,
    depth: usize,
}

impl GemmaWriter {
    /// An expression for `object` from after its opening brace. Its references point into `root`.
    pub(super) fn members(&mut self, rules: &mut Rules, object: &Value, root: &Value) -> String {
        let Some(mut properties) = properties(object) else {
            return "members".into();
        };
        // A key is bare, so one with punctuation in it could not be read back.
        properties.retain(|property| !property.name.contains([':', ',', '{', '}', '[', ']']));
        // The model has learned to write keys in alphabetical order.
        properties.sort_by_key(|property| property.name.to_lowercase());

        // The rules are built from the last property backwards. Each place needs two: one for when
        // no member has been written yet, and one that starts with a comma.
        let mut rest_at_start = literal("}");
        let mut rest_after_member = literal("}");
        for property in properties.into_iter().rev() {
            let key = literal(&format!("{}:", property.name));
            let value = self.value(rules, property.schema, root);
            let mut at_start = format!("{key} {value} {rest_after_member}");
            let mut after_member = format!("\",\" {at_start}");
            if !property.is_required {
                at_start.push_str(&format!(" | {rest_at_start}"));
                after_member.push_str(&format!(" | {rest_after_member}"));
            }
            rest_at_start = rules.add(&at_start);
            rest_after_member = rules.add(&after_member);
        }
        rest_at_start
    }

    /// A schema gets one rule however often it is referred to, which also lets it refer to itself.
    fn value(&mut self, rules: &mut Rules, schema: &Value, root: &Value) -> String {
        let address = ptr::from_ref(schema);
        if let Some(name) = self.rule_names.get(&address) {
            return name.clone();
        }
        if self.depth == MAX_DEPTH {
            return "value".into();
        }
        let name = format!("shape{}", self.rule_names.len());
        self.rule_names.insert(address, name.clone());

        self.depth += 1;
        let mut options = Vec::new();
        for shape in shapes(schema, root) {
            options.push(self.value_of_shape(rules, shape, root));
        }
        self.depth -= 1;

        rules.define(&name, &one_of(options));
        name
    }

    fn value_of_shape(&mut self, rules: &mut Rules, shape: Shape, root: &Value) -> String {
        match shape {
            Shape::Exactly(Value::String(text)) => {
                literal(&[GEMMA_QUOTE, text, GEMMA_QUOTE].concat())
            }
            Shape::Exactly(value) if !value.is_array() && !value.is_object() => {
                literal(&value.to_string())
            }
            // Each of these types has a common rule of the same name.
            Shape::Typed(name @ ("string" | "integer" | "number" | "boolean" | "null"), _) => {
                name.to_owned()
            }
            Shape::Typed("object", object) => {
                let members = self.members(rules, object, root);
                format!(r#""{{" {members}"#)
            }
            Shape::Typed("array", array) => {
                let item = self.value(rules, &array["items"], root);
                format!(r#""[" ({item} ("," {item})*)? "]""#)
            }
            _ => "value".into(),
        }
    }
}
