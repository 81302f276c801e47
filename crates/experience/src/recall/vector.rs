//! An encoder's vectors, at a byte for each dimension, and how alike two of them are.

/// Some encoders put any two texts at a cosine of 0.7, and others near zero. These texts have
/// nothing in common, so they show where an encoder's scale starts.
pub(super) const UNRELATED_TEXTS: [&str; 5] = [
    "The river froze early that winter.",
    "Rename this variable and run the tests.",
    "How much does a ticket to the opera cost?",
    "Whisk three eggs with sugar.",
    "Summarize the judge's ruling.",
];

pub(super) struct Vector {
    values: Box<[i8]>,
    norm: f32,
}

impl Vector {
    /// Only the direction is kept.
    pub(super) fn quantized(values: &[f32]) -> Self {
        let largest = values.iter().map(|value| value.abs()).fold(0.0, f32::max);
        let scale = f32::from(i8::MAX) / largest.max(f32::EPSILON);
        let rounded = values.iter().map(|value| (value * scale).round() as i8);
        Self::new(rounded.collect())
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        Self::new(bytes.iter().map(|byte| byte.cast_signed()).collect())
    }

    fn new(values: Box<[i8]>) -> Self {
        Self {
            norm: (dot(&values, &values).max(1) as f32).sqrt(),
            values,
        }
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let values = self.values.iter();
        values.map(|value| value.cast_unsigned()).collect()
    }

    fn cosine(&self, other: &Self) -> f32 {
        self.cosine_with(&other.values, other.norm)
    }

    fn cosine_with(&self, values: &[i8], norm: f32) -> f32 {
        dot(&self.values, values) as f32 / (self.norm * norm)
    }
}

/// Vectors of one length, by slot. They lie in one block, since a scan of scattered ones waits for
/// memory most of the time.
#[derive(Default)]
pub(super) struct VectorTable {
    dimensions: usize,
    values: Vec<i8>,
    /// A slot that has no vector has no norm.
    norms: Vec<Option<f32>>,
}

impl VectorTable {
    pub(super) fn set(&mut self, slot: usize, vector: &Vector) {
        self.dimensions = vector.values.len();
        if slot >= self.norms.len() {
            self.norms.resize(slot + 1, None);
            self.values.resize((slot + 1) * self.dimensions, 0);
        }
        self.norms[slot] = Some(vector.norm);
        self.values[slot * self.dimensions..][..self.dimensions].copy_from_slice(&vector.values);
    }

    pub(super) fn get(&self, slot: usize) -> Option<Vector> {
        let (values, _) = self.row(slot)?;
        Some(Vector::new(values.into()))
    }

    /// This is zero for an unrelated text, and one for the same.
    pub(super) fn similarity(&self, slot: usize, meaning: &Meaning) -> Option<f32> {
        let (values, norm) = self.row(slot)?;
        let cosine = meaning.vector.cosine_with(values, norm);
        let range = (1.0 - meaning.baseline).max(f32::EPSILON);
        Some(((cosine - meaning.baseline) / range).clamp(0.0, 1.0))
    }

    fn row(&self, slot: usize) -> Option<(&[i8], f32)> {
        let norm = (*self.norms.get(slot)?)?;
        Some((
            &self.values[slot * self.dimensions..][..self.dimensions],
            norm,
        ))
    }
}

/// No encoder's vectors are long enough to overflow, and a check would keep the loop from being
/// vectorized.
fn dot(left: &[i8], right: &[i8]) -> i32 {
    let pairs = left.iter().zip(right);
    let products = pairs.map(|(&a, &b)| i32::from(a).wrapping_mul(b.into()));
    products.fold(0, i32::wrapping_add)
}

/// The mean cosine between the vectors of [`UNRELATED_TEXTS`].
pub(super) fn baseline(unrelated: &[Vector]) -> f32 {
    let mut cosines = Vec::new();
    for (index, vector) in unrelated.iter().enumerate() {
        cosines.extend(unrelated[..index].iter().map(|other| vector.cosine(other)));
    }
    cosines.iter().sum::<f32>() / cosines.len() as f32
}

/// The vector of the text that is searched for.
pub(super) struct Meaning {
    pub(super) vector: Vector,
    pub(super) baseline: f32,
}
