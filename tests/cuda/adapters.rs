//! Adapters on the GPU, against the CPU.

use std::thread;

use serde_json::{Value, json};

use super::accuracy::differences;
use super::on_gpu;
use crate::adapters::flag;
use crate::support::{Expected, Server};

/// The bias makes both back ends generate the same tokens.
fn completion(model: &str, architecture: &str) -> Value {
    json!({
        "model": model,
        "prompt": Expected::of(architecture).tokens[..45],
        "echo": true,
        "max_tokens": 12,
        "logit_bias": {"70": 100},
        "logprobs": 20,
    })
}

#[test]
fn adapters_and_their_base_at_once_match_the_cpu() {
    for (architecture, quant, device) in [
        ("llama", "none", "cuda:0"),
        ("llama", "q8_0", "cuda:1"),
        ("qwen3_5", "none", "cuda:1"),
    ] {
        let flags = ["--lora", &flag("tuned", architecture), "--quant", quant];
        let cpu = Server::tiny(architecture, &flags);
        let gpu = Server::start(&mut on_gpu(architecture, device, &flags));
        let tolerance = f64::max(0.1, 2.0 * Expected::of(architecture).bf16_error);
        let check = |model| {
            let body = completion(model, architecture);
            let differences = differences(&gpu.complete(body.clone()), &cpu.complete(body));
            let worst = differences[differences.len() - 1];
            println!("{architecture} in {quant}, {model}: {worst:.3}");
            assert!(worst <= tolerance);
        };
        thread::scope(|scope| {
            for model in ["tuned", "local", "tuned"] {
                scope.spawn(move || check(model));
            }
        });
    }
}
