//! Converts the learner's values to and from columns. A BLOB is an array of little-endian numbers.

use ndarray::Array2;
use rusqlite::types::{FromSqlError, Type};
use rusqlite::{Result, Row};
use serde::de::DeserializeOwned;

use crate::learn::example::Split;
use crate::learn::head::Inputs;
use crate::learn::kmeans::Centroids;

pub(super) fn to_blob<'a, T: Copy + 'a, const N: usize>(
    numbers: impl IntoIterator<Item = &'a T>,
    to_bytes: fn(T) -> [u8; N],
) -> Vec<u8> {
    numbers.into_iter().copied().flat_map(to_bytes).collect()
}

pub(super) fn read_blob<T, const N: usize>(
    row: &Row<'_>,
    column: &str,
    from_bytes: fn([u8; N]) -> T,
) -> Result<Vec<T>> {
    let blob = row.get_ref(column)?.as_blob()?;
    let (numbers, _remainder) = blob.as_chunks();
    Ok(numbers.iter().copied().map(from_bytes).collect())
}

pub(super) fn read_centroids(row: &Row<'_>, count: usize) -> Result<Centroids> {
    let values = read_blob(row, "centres", f32::from_le_bytes)?;
    let width = values.len() / count.max(1);
    let rows = Array2::from_shape_vec((count, width), values).map_err(FromSqlError::other)?;
    Ok(Centroids::new(rows))
}

pub(super) fn read_inputs(row: &Row<'_>) -> Result<Inputs> {
    let name = row.get_ref("inputs")?.as_str()?;
    let inputs = Inputs::ALL.into_iter().find(|each| each.name() == name);
    Ok(inputs.ok_or(FromSqlError::InvalidType)?)
}

pub(super) fn read_split(row: &Row<'_>) -> Result<Split> {
    let name = row.get_ref("role")?.as_str()?;
    let split = Split::ALL.into_iter().find(|each| each.name() == name);
    Ok(split.ok_or(FromSqlError::InvalidType)?)
}

pub(super) fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}
