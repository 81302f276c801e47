//! Keeps all that the fit needs to know of a text's keys and values: their sums for each token,
//! and the sum of their outer products.
//!
//! A head's key and its value are treated as one vector, with the key in its upper half.

use std::collections::HashMap;

use nalgebra::DMatrix;
use reflexd_compute::Heads;
use reflexd_step::Token;

/// The first position is an attention sink: most attention that has nowhere to go rests on it. So
/// an error there is felt everywhere, and it counts as much as this many other positions.
const FIRST_POSITION_WEIGHT: f32 = 100.0;

pub(crate) struct Observations {
    heads: Heads,
    /// The distinct tokens of the text. A token's "place" is its index here.
    pub(crate) seen: Vec<SeenToken>,
    places: HashMap<Token, usize>,
    /// These are indexed by layer, and then by KV head.
    sums: Vec<Vec<HeadSums>>,
}

pub(crate) struct SeenToken {
    pub(crate) token: Token,
    /// How often it came, with each position counted by its weight.
    pub(crate) count: f32,
}

/// Weighted sums over all positions of one head's vectors.
#[derive(Clone)]
struct HeadSums {
    /// One vector for each seen token, end to end.
    by_token: Vec<f32>,
    outer_products: DMatrix<f64>,
}

fn position_weight(position: usize) -> f32 {
    if position == 0 {
        FIRST_POSITION_WEIGHT
    } else {
        1.0
    }
}

/// Takes one head's key and then its value from a position's queries, keys and values.
fn key_and_value(qkv: &[f32], heads: Heads, head: usize) -> impl Iterator<Item = f32> {
    let (keys, values) = qkv[heads.query_width()..].split_at(heads.kv_width());
    let key = &keys[head * heads.size..][..heads.size];
    let value = &values[head * heads.size..][..heads.size];
    key.iter().chain(value).copied()
}

impl Observations {
    pub(crate) fn new(heads: Heads, layers: usize) -> Self {
        let empty = HeadSums {
            by_token: Vec::new(),
            outer_products: DMatrix::zeros(2 * heads.size, 2 * heads.size),
        };
        Self {
            heads,
            seen: Vec::new(),
            places: HashMap::new(),
            sums: vec![vec![empty; heads.kv]; layers],
        }
    }

    /// Counts the tokens of a passage, and returns the place of each.
    pub(crate) fn count(&mut self, passage: &[Token]) -> Vec<usize> {
        let mut places = Vec::with_capacity(passage.len());
        for (position, &token) in passage.iter().enumerate() {
            let place = *self.places.entry(token).or_insert(self.seen.len());
            if place == self.seen.len() {
                self.seen.push(SeenToken { token, count: 0.0 });
            }
            self.seen[place].count += position_weight(position);
            places.push(place);
        }
        places
    }

    /// Adds one layer's keys and values for a passage that has been counted. `qkv` gives a
    /// position's queries, keys and values.
    pub(crate) fn add<'a>(
        &mut self,
        layer: usize,
        places: &[usize],
        qkv: impl Fn(usize) -> &'a [f32],
    ) {
        let len = 2 * self.heads.size;
        for (head, sums) in self.sums[layer].iter_mut().enumerate() {
            sums.by_token.resize(self.seen.len() * len, 0.0);

            // A column is scaled by the root of its weight, so its outer product has the weight.
            let mut columns = DMatrix::zeros(len, places.len());
            for (position, &place) in places.iter().enumerate() {
                let weight = position_weight(position);
                for (row, x) in key_and_value(qkv(position), self.heads, head).enumerate() {
                    sums.by_token[place * len + row] += x * weight;
                    columns[(row, position)] = f64::from(x * weight.sqrt());
                }
            }
            sums.outer_products += &columns * columns.transpose();
        }
    }

    /// A column for each seen token, with its mean key and value.
    pub(crate) fn means(&self, layer: usize, head: usize) -> DMatrix<f64> {
        let sums = &self.sums[layer][head].by_token;
        let len = 2 * self.heads.size;
        DMatrix::from_fn(len, self.seen.len(), |row, place| {
            f64::from(sums[place * len + row] / self.seen[place].count)
        })
    }

    pub(crate) fn outer_products(&self, layer: usize, head: usize) -> &DMatrix<f64> {
        &self.sums[layer][head].outer_products
    }
}
