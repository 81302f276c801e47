//! Speculation changes no reply.

use reflexd_compute::InstructionSet;
use reflexd_step::{Request, Sampling};
use serde_json::{Value, json};

use crate::accuracy::cpu;
use crate::support::{ARCHITECTURES, Expected, InProcess, Server, bits, options, scoring, with};

/// Each reply is drafted from the one before, which it follows for a while.
#[test]
fn every_architecture_gives_the_same_bits_greedy_or_sampled() {
    for architecture in ARCHITECTURES {
        let [mut plain, mut drafting] = [(); 2]
            .map(|()| InProcess::new(cpu(InstructionSet::best()), architecture, options(100, 64)));
        let (counts, request) = (
            drafting.speculate(),
            scoring(&Expected::of(architecture).tokens[..290], 60),
        );
        for (temperature, penalty) in [
            (0.0, 0.0),
            (0.0, 0.0),
            (0.0, 0.02),
            (1.0, 0.3),
            (1.0, 0.3),
            (0.99, 0.3),
        ] {
            let (frequency_penalty, repetition_penalty) = (penalty, 1.0 + penalty);
            let sampling = Sampling {
                temperature,
                frequency_penalty,
                repetition_penalty,
                ..request.sampling.clone()
            };
            let request = [Request {
                sampling,
                ..request.clone()
            }];
            let drafted = bits(drafting.run(&request).0);
            let expected = bits(plain.run(&request).0);
            assert_eq!(expected.len(), 60);
            assert!(
                drafted == expected,
                "{architecture}: {temperature}, {penalty}"
            );
        }
        assert!(
            (80..counts.drafted()).contains(&counts.accepted()),
            "{architecture}: {counts:?}"
        );
    }
}

#[test]
fn a_grammar_s_forced_tokens_are_drafted_and_its_masks_still_hold() {
    let servers = ["on", "off"].map(|switch| Server::tiny("qwen3", &["--speculate", switch]));
    let properties = json!({"verdict": {"const": "QZXJ KVWY 0193 7465 #@!%"}, "why": {"type": "string", "maxLength": 20}});
    let schema = json!({"type": "object", "properties": properties, "required": ["verdict", "why"], "additionalProperties": false});
    let format =
        json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}});
    let body = json!({"messages": [{"role": "user", "content": "Well?"}], "response_format": format, "max_tokens": 200});
    for seed in [1, 1, 2, 3] {
        let [drafted, plain] = servers
            .each_ref()
            .map(|server| server.chat(with(body.clone(), json!({"seed": seed})))["choices"].take());
        assert_eq!(drafted, plain);
        assert!(
            serde_json::from_str::<Value>(plain[0]["message"]["content"].as_str().unwrap()).is_ok(),
            "{plain}"
        );
        // The first reply has nothing to repeat.
        assert!(servers[0].metric("accepted_tokens") > 0.0);
    }
    assert_eq!(servers[1].metric("drafted_tokens"), 0.0);
}
