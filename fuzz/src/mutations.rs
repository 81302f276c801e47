//! Damages valid inputs at random, for the seeded tests.

use std::ops::Range;

use fastrand::Rng;
use serde_json::{Value, json};

/// Counts and sizes with these values are the likeliest to overflow.
const EDGE_NUMBERS: [u64; 8] = [
    0,
    1,
    0x7f,
    0xffff,
    1 << 31,
    u32::MAX as u64,
    1 << 62,
    u64::MAX,
];

/// Picks a seed, and damages it one to three times.
pub(crate) fn mutated_seed(seeds: &[Vec<u8>], rng: &mut Rng) -> Vec<u8> {
    let mut input = rng.choice(seeds).unwrap().clone();
    for _ in 0..rng.u8(1..4) {
        let donor = rng.choice(seeds).unwrap();
        // Damaged bytes are seldom JSON, and so would not get far. JSON is mostly kept valid.
        if let Some(mutated) = mutate_json(&input, donor, rng)
            && rng.u8(..8) > 0
        {
            input = mutated;
        } else {
            mutate_bytes(&mut input, donor, rng);
        }
    }
    input
}

/// Replaces a short range with bytes of `donor`, deletes it, writes a number there or flips a bit.
fn mutate_bytes(input: &mut Vec<u8>, donor: &[u8], rng: &mut Rng) {
    let range = short_range(input.len(), rng);
    let donated = &donor[short_range(donor.len(), rng)];
    let number = rng.choice(EDGE_NUMBERS).unwrap().to_le_bytes();

    match rng.u8(..5) {
        0 => {
            input.splice(range, donated.iter().copied());
        }
        1 => {
            input.drain(range);
        }
        2 => {
            let width = if rng.u8(..2) == 0 { 4 } else { 8 };
            let len = range.len().min(width);
            input[range][..len].copy_from_slice(&number[..len]);
        }
        _ => {
            if let Some(byte) = input[range].first_mut() {
                *byte ^= 1 << rng.u8(..8);
            }
        }
    }
}

fn short_range(len: usize, rng: &mut Rng) -> Range<usize> {
    let start = rng.usize(..=len);
    let end = start + rng.usize(1..24);
    start..end.min(len)
}

/// Replaces one value with a value of `donor`, or with an awkward one. Returns `None` unless both
/// texts are sequences of JSON values.
fn mutate_json(input: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut values = parse_values(input)?;
    let mut donor_values = parse_values(donor)?;

    let replacement = if rng.bool() {
        random_descendant(rng.choice(&mut donor_values)?, rng).take()
    } else {
        rng.choice(awkward_values())?
    };
    let replaced = random_descendant(rng.choice(&mut values)?, rng);
    *replaced = replacement;

    let lines: Vec<String> = values.iter().map(Value::to_string).collect();
    Some(lines.join("\n").into_bytes())
}

fn parse_values(text: &[u8]) -> Option<Vec<Value>> {
    let values = serde_json::Deserializer::from_slice(text).into_iter();
    values.collect::<Result<_, _>>().ok()
}

fn awkward_values() -> [Value; 8] {
    [
        json!(null),
        json!(""),
        json!("\u{0}\r\n\n<s>é"),
        json!(-1),
        json!(u64::MAX),
        json!(1e308),
        json!([]),
        json!({}),
    ]
}

/// Walks down from `value` at random, and stops at each level with a chance of one in eight.
fn random_descendant<'a>(value: &'a mut Value, rng: &mut Rng) -> &'a mut Value {
    let children = match value {
        Value::Array(items) => items.len(),
        Value::Object(members) => members.len(),
        _ => 0,
    };
    if children == 0 || rng.u8(..8) == 0 {
        return value;
    }

    let index = rng.usize(..children);
    let child = match value {
        Value::Object(members) => members.values_mut().nth(index).unwrap(),
        items => &mut items[index],
    };
    random_descendant(child, rng)
}
