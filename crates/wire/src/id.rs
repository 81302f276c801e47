//! The ids of replies, calls and requests.

/// Whoever shares a key and knows a response's id can read that response. So ids come from the
/// system's secure generator, and one does not give away the next.
pub fn random_id(prefix: &str) -> String {
    let mut bytes = [0; size_of::<u128>()];
    getrandom::fill(&mut bytes).expect("Linux always has random numbers");
    format!("{prefix}{:032x}", u128::from_le_bytes(bytes))
}
