//! Shows the text of users, tools and models on a terminal.

/// No such text may steer the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// No line of an indented text can pass for a heading.
pub fn indented(text: &str) -> String {
    let text = printable(text);
    text.lines().map(|line| format!("  {line}\n")).collect()
}
