//! Where a request stands in its run.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunLabel {
    /// The name that the client gave the run, or one that the server made up.
    pub run: String,
    pub task: Option<String>,
    /// The request's number in the run, from one.
    pub step: u32,
}
