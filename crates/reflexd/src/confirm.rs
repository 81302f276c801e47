//! Asks the user before a download or a deletion.

use std::io::{self, IsTerminal, Write, stderr, stdin};

/// Returns `None` if there is no terminal to ask on. Piped input is not read, since it may be meant
/// for a harness. Anything but a plain yes, the end of input included, is a no.
pub(crate) fn ask(question: &str) -> io::Result<Option<bool>> {
    if !stdin().is_terminal() || !stderr().is_terminal() {
        return Ok(None);
    }
    write!(stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    Ok(Some(matches!(&*answer.trim().to_lowercase(), "y" | "yes")))
}
