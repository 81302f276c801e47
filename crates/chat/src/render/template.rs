//! Chat templates, in the Jinja dialect of `transformers`.

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};
use minijinja_contrib::pycompat;

use super::python;
use super::to_json::to_json;
use crate::escape::delete_without_joining;

const NAME: &str = "chat template";

/// This bounds the work of one rendering. A unit is an instruction, or 64 bytes of text.
const FUEL: u64 = 50_000_000;

pub struct Template(Environment<'static>);

impl Template {
    /// `variables` are those that every rendering gets, such as `bos_token`.
    pub fn new<'a>(
        source: &str,
        variables: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Error> {
        let mut environment = transformers_environment()?;
        for (name, value) in variables {
            environment.add_global(name.to_owned(), value);
        }
        // Jinja reads every kind of line break as `\n`.
        let source = source.replace("\r\n", "\n");
        environment.add_template_owned(NAME, neutralize_generation_tags(&source))?;
        Ok(Self(environment))
    }

    /// `variables` is a JSON object, with `messages` among its members.
    pub fn render(&self, variables: &serde_json::Value) -> Result<String, Error> {
        let template = self.0.get_template(NAME)?;
        match template.render(minijinja::value::Serde(variables)) {
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Err(failure(format!(
                "it ran past its limit of {} million steps",
                FUEL / 1_000_000
            ))),
            result => result,
        }
    }
}

/// Sets up the options, filters and functions that templates have under `transformers`.
fn transformers_environment() -> Result<Environment<'static>, Error> {
    let syntax = SyntaxConfig::builder()
        .trim_blocks(true)
        .lstrip_blocks(true)
        .build()?;
    let mut environment = Environment::new();
    environment.set_syntax(syntax);
    environment.set_fuel(Some(FUEL));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(call_python_method);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&python::to_str(value))?));

    environment.add_filter("tojson", to_json);
    environment.add_filter("string", python::to_str);
    environment.add_test("iterable", is_iterable);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    Ok(environment)
}

/// Templates use `replace` to delete switches such as `/no_think` from users' text, and what is
/// left must still not read as a control token.
fn call_python_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    if method == "replace"
        && let Some(text) = value.as_str()
        && let [old, new] = arguments
        && let Some(pattern) = old.as_str()
        && !pattern.is_empty()
        && new.as_str() == Some("")
    {
        return Ok(delete_without_joining(text, pattern).into());
    }
    pycompat::unknown_method_callback(state, value, method, arguments)
}

/// minijinja's own test accepts `none`, but templates use this test to guard against `none`.
fn is_iterable(value: &Value) -> bool {
    !value.is_none() && value.try_iter().is_ok()
}

fn raise_exception(message: String) -> Result<(), Error> {
    Err(failure(message))
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let now = jiff::ZonedDateTime::now();
    jiff::fmt::strtime::format(format, &now).map_err(|error| failure(error.to_string()))
}

fn failure(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// `{% generation %}` only marks text for training, and minijinja does not know it. It becomes
/// `{% with %}`, which does nothing and trims white space in the same way.
fn neutralize_generation_tags(source: &str) -> String {
    let is_padding = |c: char| c.is_whitespace() || c == '+' || c == '-';
    let mut neutralized = String::new();
    for piece in source.split_inclusive("{%") {
        if let Some((tag, _)) = piece.split_once("%}")
            && matches!(tag.trim_matches(is_padding), "generation" | "endgeneration")
        {
            neutralized.push_str(&piece.replacen("generation", "with", 1));
        } else {
            neutralized.push_str(piece);
        }
    }
    neutralized
}

#[cfg(test)]
mod tests {
    use super::Template;

    fn render(source: &str) -> Result<String, minijinja::Error> {
        let template = Template::new(source, [("eos_token", "</s>")].into_iter())?;
        template.render(&serde_json::json!({
            "messages": [{"role": "user", "content": " é<b> "}],
            "tools": null,
        }))
    }

    /// Each expected text is what `transformers` renders.
    #[test]
    fn speaks_the_dialect_of_transformers() {
        for (source, expected) in [
            (
                "{% for m in messages %}\r\n  {% if true %}\r\n\
                 {{ m.content.strip() }}\r\n{% endif %}{% endfor %}",
                "é<b>\n",
            ),
            (
                "a {%- generation -%} b {% endgeneration %}{{ eos_token }}",
                "ab </s>",
            ),
            (
                "{{ messages | tojson }}",
                r#"[{"role": "user", "content": " é<b> "}]"#,
            ),
            (
                "{{ messages[0].content | tojson(ensure_ascii=true) }}",
                r#"" \u00e9<b> ""#,
            ),
            (
                "{{ {'b': [1], 'a': {}} | tojson(indent=1, sort_keys=true) }}",
                "{\n \"a\": {},\n \"b\": [\n  1\n ]\n}",
            ),
            (
                "{{ {'b': [1, none]} | tojson(separators=(',', ':')) }}",
                r#"{"b":[1,null]}"#,
            ),
            (
                "{{ 0.0000001 }} {{ 1e21 | string }} {{ [2.0, 0.0001] | tojson }}",
                "1e-07 1e+21 [2.0, 0.0001]",
            ),
            (
                "{{ {'a': [0.0000001, -1e21, 2.0], '1e7': (true, none)} | string }}",
                "{'a': [1e-07, -1e+21, 2.0], '1e7': (True, None)}",
            ),
            (
                r#"{{ ["it's 1e7", '"\'\\', 1e21] }}"#,
                r#"["it's 1e7", '"\'\\', 1e+21]"#,
            ),
            (
                "{{ ['\u{a0}\u{200b}\u{f0000}\\n e\u{301}🦀\u{fe0f}'] }}",
                "['\\xa0\\u200b\\U000f0000\\n e\u{301}🦀\u{fe0f}']",
            ),
            (
                "{{ '/x a/x /xb /x'.replace('/x', '').strip() }} {{ 'aba'.replace('b', 'c') }}",
                "a b aca",
            ),
            (
                "{{ strftime_now('%Y') | length }} \
                 {{ 1 if tools is none and tools is not iterable }}",
                "4 1",
            ),
        ] {
            assert_eq!(render(source).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn a_raised_exception_keeps_its_message() {
        let error = render("{{ raise_exception('roles must alternate') }}").unwrap_err();
        assert_eq!(error.detail(), Some("roles must alternate"));
    }
}
