//! The bare template engine, which `tests/python/test_real_templates.py` compares with that of
//! `transformers`.
//!
//! It takes a template's file, and reads a JSON array of sets of variables from standard input. It
//! prints an array of the rendered texts, with null for each that failed.

use std::error::Error;
use std::{env, fs, io};

use reflexd_chat::Template;
use serde_json::Value;

fn main() -> Result<(), Box<dyn Error>> {
    let path = env::args().nth(1).ok_or("name a template's file")?;
    let source = fs::read_to_string(path)?;
    let template = Template::new(&source, std::iter::empty())?;
    let cases: Vec<Value> = serde_json::from_reader(io::stdin())?;

    let mut texts = Vec::new();
    for variables in &cases {
        match template.render(variables) {
            Ok(text) => texts.push(Value::String(text)),
            Err(error) => {
                eprintln!("{error}");
                texts.push(Value::Null);
            }
        }
    }
    println!("{}", Value::Array(texts));
    Ok(())
}
