//! Writes a harness's setup as a script for a POSIX shell.

use anyhow::Context;
use shlex::{try_join, try_quote};

use super::NO_KEY;
use super::harness::{Harness, Setup};

pub(super) fn server_comment(serve_arguments: &[String]) -> anyhow::Result<String> {
    let arguments = try_join(serve_arguments.iter().map(String::as_str))?;
    // A line break would end the comment.
    let arguments = arguments.replace(char::is_control, " ");
    Ok(format!(
        "# No server was found. This is for: reflexd serve {arguments}\n"
    ))
}

/// A key is not shown: the script takes it from `REFLEXD_API_KEY`.
pub(super) fn render(harness: Harness, setup: &Setup, has_key: bool) -> anyhow::Result<String> {
    // The parentheses keep the changes from a shell that the script is pasted into.
    let mut lines = vec!["(".to_owned()];
    let mut key = NO_KEY;
    if has_key {
        lines.push(": \"${REFLEXD_API_KEY:?set it to the key of the server}\"".to_owned());
        key = "\"${REFLEXD_API_KEY%%,*}\"";
    }
    lines.push(format!("export {}={key}", setup.key_variable));
    let unset = setup.unset.iter().map(String::as_str);
    let unset: Vec<&str> = unset.filter(|name| is_shell_name(name)).collect();
    lines.push(format!("unset {}", unset.join(" ")));
    for (name, value) in &setup.variables {
        lines.push(format!("export {name}={}", try_quote(value)?));
    }

    let mut command = harness.program().to_owned();
    if let Some(source) = &setup.extension {
        lines.push("folder=$(mktemp -d)".to_owned());
        lines.push("trap 'rm -r \"$folder\"' EXIT".to_owned());
        let source = try_quote(source)?;
        lines.push(format!("printf '%s\\n' {source} > \"$folder/reflexd.js\""));
        command += " --extension \"$folder/reflexd.js\"";
    }
    for argument in &setup.arguments {
        let argument = argument.to_str().context("an argument is not UTF-8")?;
        let separator = if argument.starts_with('-') {
            " \\\n  "
        } else {
            " "
        };
        command += separator;
        command += &try_quote(argument)?;
    }
    lines.push(command);
    lines.push(")\n".to_owned());
    Ok(lines.join("\n"))
}

/// A config file may hold any text in place of a variable's name, even the key itself.
fn is_shell_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
