//! The bare template engine, for `tests/python/test_real_templates.py` to compare with `transformers`.
//!
//! Takes a template's file, and on standard input a JSON array of its variables. Prints the texts, with null for a failure.

use std::error::Error;
use std::{env, fs, io};

use reflexd_chat::Template;
use serde_json::Value;

fn main() -> Result<(), Box<dyn Error>> {
    let source = fs::read_to_string(env::args().nth(1).ok_or("name a template's file")?)?;
    let template = Template::new(&source, std::iter::empty())?;
    let cases: Vec<Value> = serde_json::from_reader(io::stdin())?;
    let texts = cases.iter().map(|variables| {
        template
            .render(variables)
            .inspect_err(|error| eprintln!("{error}"))
            .ok()
    });
    println!("{}", texts.collect::<Value>());
    Ok(())
}
