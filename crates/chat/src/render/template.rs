//! Chat templates, in the Jinja dialect of `transformers`.

use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

const NAME: &str = "chat template";

/// Bounds one rendering. A unit is an instruction, or 64 bytes of text.
const FUEL: u64 = 50_000_000;

pub struct Template(Environment<'static>);

impl Template {
    /// `variables` are the likes of `bos_token`.
    pub fn new<'a>(
        source: &str,
        variables: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_syntax(
            SyntaxConfig::builder()
                .trim_blocks(true)
                .lstrip_blocks(true)
                .build()?,
        );
        environment.set_fuel(Some(FUEL));
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", super::to_json::to_json);
        environment.add_filter("string", python_string);
        environment.set_formatter(|out, _, value| Ok(out.write_str(&python_string(value))?));
        // minijinja's own test accepts `none`, which templates guard against with this one.
        environment.add_test("iterable", |value: &Value| {
            !value.is_none() && value.try_iter().is_ok()
        });
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(failure(message))
        });
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now())
                .map_err(|error| failure(error.to_string()))
        });
        for (name, value) in variables {
            environment.add_global(name.to_owned(), value);
        }
        // Jinja reads every kind of line break as `\n`.
        environment.add_template_owned(
            NAME,
            neutralize_generation_tags(&source.replace("\r\n", "\n")),
        )?;
        Ok(Self(environment))
    }

    /// `variables` is a JSON object, with `messages` among its members.
    pub fn render(&self, variables: &serde_json::Value) -> Result<String, Error> {
        self.0
            .get_template(NAME)?
            .render(minijinja::value::Serde(variables))
            .map_err(|error| match error.kind() {
                ErrorKind::OutOfFuel => failure(format!(
                    "it ran past its limit of {} million steps",
                    FUEL / 1_000_000
                )),
                _ => error,
            })
    }
}

fn python_string(value: &Value) -> String {
    let float = f64::try_from(value.clone())
        .ok()
        .filter(|_| value.is_number() && !value.is_integer());
    float.map_or_else(|| value.to_string(), super::to_json::python_float)
}

fn failure(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// `{% generation %}` only marks text for training. It becomes a block that does nothing, and trims whitespace alike.
fn neutralize_generation_tags(source: &str) -> String {
    let pieces = source.split_inclusive("{%").map(|piece| {
        let tag = piece
            .split_once("%}")
            .map(|(tag, _)| tag.trim_matches(|c: char| c.is_whitespace() || "+-".contains(c)));
        match tag {
            Some("generation") => piece.replacen("generation", "with", 1),
            Some("endgeneration") => piece.replacen("endgeneration", "endwith", 1),
            _ => piece.to_owned(),
        }
    });
    pieces.collect()
}

#[cfg(test)]
mod tests {
    use super::Template;

    fn render(source: &str) -> Result<String, minijinja::Error> {
        Template::new(source, [("eos_token", "</s>")].into_iter())?
            .render(&serde_json::json!({"messages": [{"role": "user", "content": " é<b> "}], "tools": null}))
    }

    /// Each expected text is what `transformers` renders.
    #[test]
    fn speaks_the_dialect_of_transformers() {
        for (source, expected) in [
            (
                "{% for m in messages %}\r\n  {% if true %}\r\n{{ m.content.strip() }}\r\n{% endif %}{% endfor %}",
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
                "{{ strftime_now('%Y') | length }} {{ 1 if tools is none and tools is not iterable }}",
                "4 1",
            ),
        ] {
            assert_eq!(render(source).unwrap(), expected, "{source}");
        }
    }

    #[test]
    fn a_raised_exception_keeps_its_message() {
        assert_eq!(
            render("{{ raise_exception('roles must alternate') }}")
                .unwrap_err()
                .detail(),
            Some("roles must alternate")
        );
    }
}
