//! The `tojson` filter as `transformers` defines it: Python's `json.dumps`, with no HTML escaping.

use std::fmt::Write;

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
}

pub(crate) fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |problem: String| Error::new(ErrorKind::InvalidOperation, problem);
    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let indent = options
        .get::<Option<usize>>("indent")?
        .map(|indent| indent.min(MAX_INDENT));
    let [item_separator, key_separator] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(separators) => separators
            .try_into()
            .map_err(|_| invalid("`separators` must be a pair".into()))?,
        None => [
            if indent.is_some() { "," } else { ", " }.into(),
            ": ".into(),
        ],
    };
    let mut json = String::new();
    Style {
        indent,
        item_separator,
        key_separator,
    }
    .write(&value, 0, &mut json);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        json = escape_non_ascii(&json);
    }
    options.assert_all_used()?;
    Ok(json)
}

/// As the filter writes it by default.
pub(super) fn on_one_line(value: &Value) -> String {
    let mut json = String::new();
    Style {
        indent: None,
        item_separator: ", ".into(),
        key_separator: ": ".into(),
    }
    .write(value, 0, &mut json);
    json
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let (open, close, entries): (_, _, Vec<_>) = match value {
            Value::Array(items) if !items.is_empty() => {
                ('[', ']', items.iter().map(|item| (None, item)).collect())
            }
            Value::Object(map) if !map.is_empty() => (
                '{',
                '}',
                map.iter().map(|(key, item)| (Some(key), item)).collect(),
            ),
            Value::Number(number) if number.is_f64() => {
                return out.extend(number.as_f64().map(python_float));
            }
            _ => return out.push_str(&value.to_string()),
        };
        out.push(open);
        for (index, (key, item)) in entries.into_iter().enumerate() {
            if index > 0 {
                out.push_str(&self.item_separator);
            }
            self.break_line(depth + 1, out);
            if let Some(key) = key {
                out.extend([
                    &Value::from(key.as_str()).to_string(),
                    self.key_separator.as_str(),
                ]);
            }
            self.write(item, depth + 1, out);
        }
        self.break_line(depth, out);
        out.push(close);
    }

    fn break_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = self.indent {
            out.push('\n');
            out.extend(std::iter::repeat_n(' ', indent * depth));
        }
    }
}

/// Python changes to an exponent at the same sizes as Rust's `Debug`, but gives it a sign and two digits.
pub(super) fn python_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn escape_non_ascii(json: &str) -> String {
    json.encode_utf16()
        .fold(String::new(), |mut escaped, unit| {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => escaped.push(byte.into()),
                _ => write!(escaped, "\\u{unit:04x}").unwrap_or_default(),
            }
            escaped
        })
}
