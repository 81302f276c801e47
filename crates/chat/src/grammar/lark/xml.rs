//! The grammar of arguments that are written as XML parameters.

use serde_json::Value;

use super::rules::{Rules, literal, one_of};
use crate::grammar::schema;
use crate::reply_format::{XML_AFTER_KEY, XML_AFTER_VALUE, XML_PARAMETER};
use crate::shape::{Shape, properties, shapes};

/// `text` is any text up to and including the tag that ends it, and `members` is any parameters.
pub(super) fn common_rules() -> String {
    let parameter = literal(XML_PARAMETER);
    let after_key = literal(XML_AFTER_KEY);
    let after_value = literal(XML_AFTER_VALUE);
    format!(
        "text[lazy]: /(?s:.*)/ {after_value}\n\
         members: ({parameter} /[^<>\\n]+/ {after_key} text)*\n"
    )
}

/// An expression for the parameters of `object`, whose references point into `root`.
pub(super) fn members(rules: &mut Rules, object: &Value, root: &Value) -> String {
    let Some(properties) = properties(object) else {
        return "members".into();
    };
    let mut members = Vec::new();
    for property in properties {
        let key = literal(&[XML_PARAMETER, property.name, XML_AFTER_KEY].concat());
        let value = value(rules, property.schema, root);
        let optional = if property.is_required { "" } else { "?" };
        members.push(format!("({key} {value}){optional}"));
    }
    members.join(" ")
}

/// An expression for a value and the tag that ends it.
fn value(rules: &mut Rules, schema: &Value, root: &Value) -> String {
    let shapes = shapes(schema, root);
    if shapes.iter().any(|shape| shape.takes_any_string()) {
        return "text".into();
    }
    let mut options = Vec::new();
    for shape in shapes {
        options.push(value_of_shape(rules, shape, root));
    }
    one_of(options)
}

fn value_of_shape(rules: &mut Rules, shape: Shape, root: &Value) -> String {
    let exactly = |text: &str| literal(&[text, XML_AFTER_VALUE].concat());
    match shape {
        Shape::Exactly(Value::String(text)) => exactly(text),
        Shape::Exactly(value) => exactly(&value.to_string()),
        // The templates write these as Python does, and so the models may.
        Shape::Typed("boolean", _) => {
            one_of(["true", "false", "True", "False"].map(exactly).into())
        }
        Shape::Typed("null", _) => one_of(["null", "None"].map(exactly).into()),
        Shape::Typed(type_name, schema) => {
            let mut schema = schema::standalone(schema, root);
            schema["type"] = type_name.into();
            let json = rules.add(&schema::arguments(&schema));
            format!("{json} {}", literal(XML_AFTER_VALUE))
        }
        Shape::Any => "text".into(),
    }
}
