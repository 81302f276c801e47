//! The limits of a request for decisions, which are the same in both protocols.

use reflexd_chat::ApiError;

use crate::field::Field;

pub(super) const MAX_QUESTIONS: usize = 400;
pub(super) const MAX_OPTIONS: usize = 255;
pub(super) const MAX_LEVELS: usize = 10;

/// The reason that is given when a request has an image.
pub(super) const NO_IMAGES: &str = "the judge reads text and JSON, and no images";

/// Collects the items or members of `field`, of which there must be 1 to `limit`. An error calls
/// them by the plural `noun`.
pub(super) fn collect_bounded<T>(
    field: &Field<'_>,
    items: impl Iterator<Item = T>,
    limit: usize,
    noun: &str,
) -> Result<Vec<T>, ApiError> {
    let items: Vec<T> = items.take(limit + 1).collect();
    if items.is_empty() || items.len() > limit {
        return Err(field.error(&format!("must hold 1 to {limit} {noun}")));
    }
    Ok(items)
}
