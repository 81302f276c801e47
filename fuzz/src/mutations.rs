//! The seeded tests: each target's check, on its seeds and on damaged copies of them.

use std::panic::catch_unwind;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::TARGETS;

fn damage_bytes(input: &mut Vec<u8>, donor: &[u8], rng: &mut Rng) {
    let mut span = |bytes: &[u8]| {
        let start = rng.usize(..=bytes.len());
        start..bytes.len().min(start + rng.usize(1..24))
    };
    let (place, gift) = (span(input), &donor[span(donor)]);
    let number = rng
        .choice([
            0,
            1,
            0x7f,
            0xffff,
            1 << 31,
            u32::MAX.into(),
            1 << 62,
            u64::MAX,
        ])
        .unwrap()
        .to_le_bytes();
    match rng.u8(..5) {
        0 => drop(input.splice(place, gift.iter().copied())),
        1 => drop(input.drain(place)),
        2 => input[place]
            .iter_mut()
            .zip(&number[..4 << rng.u8(..2)])
            .for_each(|(byte, new)| *byte = *new),
        _ => input[place]
            .iter_mut()
            .take(1)
            .for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}

fn some_part<'a>(value: &'a mut Value, rng: &mut Rng) -> &'a mut Value {
    let children = value
        .as_array()
        .map(Vec::len)
        .or(value.as_object().map(|members| members.len()))
        .unwrap_or(0);
    if children == 0 || rng.u8(..8) == 0 {
        return value;
    }
    let index = rng.usize(..children);
    let child = match value {
        Value::Object(members) => members.values_mut().nth(index).unwrap(),
        items => &mut items[index],
    };
    some_part(child, rng)
}

/// Damaged bytes are seldom JSON, and so would not get far. `None` unless both are lines of JSON.
fn damage_json(input: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let parse = |text| {
        serde_json::Deserializer::from_slice(text)
            .into_iter()
            .collect::<Result<Vec<Value>, _>>()
            .ok()
    };
    let (mut values, mut gifts) = (parse(input)?, parse(donor)?);
    let odd = [
        json!(null),
        json!(""),
        json!("\u{0}\r\n\n<s>é"),
        json!(-1),
        json!(u64::MAX),
        json!(1e308),
        json!([]),
        json!({}),
    ];
    let gift = if rng.bool() {
        some_part(rng.choice(&mut gifts)?, rng).take()
    } else {
        rng.choice(odd)?
    };
    *some_part(rng.choice(&mut values)?, rng) = gift;
    Some(
        values
            .iter()
            .map(Value::to_string)
            .collect::<Vec<_>>()
            .join("\n")
            .into(),
    )
}

fn holds(name: &str, cases: u64) {
    let target = TARGETS.iter().find(|target| target.name == name).unwrap();
    let seeds = (target.seeds)();
    seeds.iter().for_each(|seed| {
        assert!(
            (target.check)(seed),
            "a seed is refused: {}",
            seed.escape_ascii()
        )
    });
    let is_taken = |case: &u64| {
        let rng = &mut Rng::with_seed(*case);
        let mut input = rng.choice(&seeds).unwrap().clone();
        for _ in 0..rng.u8(1..4) {
            let donor = rng.choice(&seeds).unwrap();
            match damage_json(&input, donor, rng).filter(|_| rng.u8(..8) > 0) {
                Some(damaged) => input = damaged,
                None => damage_bytes(&mut input, donor, rng),
            }
        }
        catch_unwind(|| (target.check)(&input))
            .unwrap_or_else(|_| panic!("case {case}: {}", input.escape_ascii()))
    };
    let taken = (0..cases).filter(is_taken).count() as u64;
    assert!(
        (cases / 20..cases - cases / 20).contains(&taken),
        "{taken} of {cases} were taken, which tests one side only"
    );
}

#[test]
fn requests() {
    holds("requests", 3000);
}

#[test]
fn replies() {
    holds("replies", 5000);
}

#[test]
fn output() {
    holds("output", 5000);
}

#[test]
fn gguf() {
    holds("gguf", 600);
}

#[test]
fn entries() {
    holds("entries", 3000);
}
