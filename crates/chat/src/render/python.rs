//! Writes values as Python does, because that is how they appear under `transformers`.

use minijinja::Value;

/// Python's `str`.
pub(super) fn to_str(value: &Value) -> String {
    let is_float = value.is_number() && !value.is_integer();
    if is_float && let Ok(number) = f64::try_from(value.clone()) {
        return format_float(number);
    }
    value.to_string()
}

/// Python changes to an exponent at the same sizes as Rust's `Debug`, but gives it a sign and two
/// digits.
pub(super) fn format_float(number: f64) -> String {
    let text = format!("{number:?}");
    if let Some((digits, exponent)) = text.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    text
}
