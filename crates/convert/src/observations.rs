//! All that the fit needs to know of the keys and values of a text: their sums by token, and their products.

use std::collections::HashMap;

use nalgebra::DMatrix;
use reflexd_compute::Heads;
use reflexd_step::Token;

/// Most attention that has nowhere to go rests on the first position, so an error there is felt everywhere.
const FIRST_POSITION_WEIGHT: f32 = 100.0;

pub(crate) struct Observations {
    heads: Heads,
    /// Each token that was seen, with the sum of its positions' weights.
    pub(crate) tokens: Vec<(Token, f32)>,
    places: HashMap<Token, usize>,
    /// For each layer and KV head.
    sums: Vec<Vec<Sums>>,
}

/// Of vectors that have a head's key and then its value.
#[derive(Clone)]
struct Sums {
    by_token: Vec<f32>,
    products: DMatrix<f64>,
}

fn weight(position: usize) -> f32 {
    if position == 0 {
        FIRST_POSITION_WEIGHT
    } else {
        1.0
    }
}

impl Observations {
    pub(crate) fn new(heads: Heads, layers: usize) -> Self {
        let empty = Sums {
            by_token: Vec::new(),
            products: DMatrix::zeros(2 * heads.size, 2 * heads.size),
        };
        Self {
            heads,
            tokens: Vec::new(),
            places: HashMap::new(),
            sums: vec![vec![empty; heads.kv]; layers],
        }
    }

    /// Returns each token's place in `tokens`.
    pub(crate) fn count(&mut self, passage: &[Token]) -> Vec<usize> {
        let count = |(position, &token): (usize, &Token)| {
            let place = *self.places.entry(token).or_insert_with(|| {
                self.tokens.push((token, 0.0));
                self.tokens.len() - 1
            });
            self.tokens[place].1 += weight(position);
            place
        };
        passage.iter().enumerate().map(count).collect()
    }

    /// `qkv` gives a position's queries, keys and values.
    pub(crate) fn add<'a>(
        &mut self,
        layer: usize,
        places: &[usize],
        qkv: impl Fn(usize) -> &'a [f32],
    ) {
        let (heads, size) = (self.heads, self.heads.size);
        for (head, sums) in self.sums[layer].iter_mut().enumerate() {
            let vector = |position| {
                let (keys, values) =
                    qkv(position)[heads.query_width()..].split_at(heads.kv_width());
                [keys, values]
                    .into_iter()
                    .flat_map(move |all| &all[head * size..][..size])
            };
            sums.by_token.resize(self.tokens.len() * 2 * size, 0.0);
            for (position, place) in places.iter().enumerate() {
                let own = sums.by_token[place * 2 * size..].iter_mut();
                own.zip(vector(position))
                    .for_each(|(sum, x)| *sum += x * weight(position));
            }
            let weighted = (0..places.len())
                .flat_map(|at| vector(at).map(move |x| f64::from(x * weight(at).sqrt())));
            let columns = DMatrix::from_iterator(2 * size, places.len(), weighted);
            sums.products += &columns * columns.transpose();
        }
    }

    /// The mean key and value of each token, as columns, and the weighted sum of all vectors' outer products.
    pub(crate) fn of(&self, layer: usize, head: usize) -> (DMatrix<f64>, &DMatrix<f64>) {
        let (Sums { by_token, products }, len) = (&self.sums[layer][head], 2 * self.heads.size);
        let mean =
            |row, place: usize| f64::from(by_token[place * len + row] / self.tokens[place].1);
        (DMatrix::from_fn(len, self.tokens.len(), mean), products)
    }
}
