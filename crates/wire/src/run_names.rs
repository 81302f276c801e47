//! The names that a client gives its run, the kind of task that the run is of, and its playbook.

use reflexd_chat::ApiError;

use crate::field::Field;

const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunNames {
    pub run: Option<String>,
    pub task: Option<String>,
    /// The run is to follow this one, and stays out of the task's test.
    pub playbook: Option<String>,
}

impl RunNames {
    /// Takes from `fallback` each name that is not given here.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            run: self.run.or(fallback.run),
            task: self.task.or(fallback.task),
            playbook: self.playbook.or(fallback.playbook),
        }
    }

    /// The error is worded to follow the place where the name was given.
    pub fn check(name: &str) -> Result<(), String> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
            return Err(format!(
                "must have 1 to {MAX_NAME_BYTES} bytes, and no control characters"
            ));
        }
        if matches!(name, "." | "..") {
            return Err("cannot be . or .., which no URL can hold".to_owned());
        }
        Ok(())
    }
}

pub(crate) fn decode_name(field: &Field<'_>) -> Result<String, ApiError> {
    let name = field.string()?;
    RunNames::check(name).map_err(|problem| field.error(&problem))?;
    Ok(name.to_owned())
}
