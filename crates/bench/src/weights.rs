//! `reflexd bench weights`: a Llama checkpoint of a named shape, with random weights and a made-up vocabulary.

use std::borrow::Cow;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::{Args, ValueEnum};
use safetensors::{Dtype, View};
use serde_json::{Map, Value, json};

const BF16_ONE: [u8; 2] = [0x80, 0x3f];

/// The high byte of a bf16 from 1/128 to 1/32, less its sign.
const SMALL_EXPONENT: u8 = 0x3c;

const CONTROL_TOKENS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];
const CHAT_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Args)]
pub struct Options {
    shape: Shape,

    /// A new or empty folder
    folder: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shape {
    Tiny,
    #[value(name = "smollm2-135m")]
    Smol135M,
    #[value(name = "smollm2-360m")]
    Smol360M,
    #[value(name = "smollm2-1.7b")]
    Smol1B7,
    #[value(name = "llama3-8b")]
    Llama8B,
}

struct Sizes {
    layers: usize,
    hidden: usize,
    intermediate: usize,
    heads: usize,
    kv_heads: usize,
    vocabulary: usize,
    is_tied: bool,
}

impl Shape {
    fn sizes(self) -> Sizes {
        let ([layers, hidden, intermediate, heads, kv_heads, vocabulary], is_tied) = match self {
            Self::Tiny => ([2, 128, 256, 2, 1, 512], false),
            Self::Smol135M => ([30, 576, 1536, 9, 3, 49_152], true),
            Self::Smol360M => ([32, 960, 2560, 15, 5, 49_152], true),
            Self::Smol1B7 => ([24, 2048, 8192, 32, 32, 49_152], true),
            Self::Llama8B => ([32, 4096, 14_336, 32, 8, 128_256], false),
        };
        Sizes {
            layers,
            hidden,
            intermediate,
            heads,
            kv_heads,
            vocabulary,
            is_tied,
        }
    }
}

/// Made only as it is written. Matrices have random signs and mantissas, since a GPU multiplies zeros faster.
struct RandomTensor {
    shape: Vec<usize>,
    seed: u64,
}

impl View for RandomTensor {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        if let [length] = self.shape[..] {
            return BF16_ONE.repeat(length).into();
        }
        let mut bytes = vec![0; self.data_len()];
        fastrand::Rng::with_seed(self.seed).fill(&mut bytes);
        bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .for_each(|[_, high]: &mut [u8; 2]| *high = *high & 0x80 | SMALL_EXPONENT);
        bytes.into()
    }

    fn data_len(&self) -> usize {
        2 * self.shape.iter().product::<usize>()
    }
}

impl Sizes {
    fn tensors(&self) -> impl Iterator<Item = (String, RandomTensor)> {
        let Self {
            hidden,
            intermediate,
            vocabulary,
            ..
        } = *self;
        let kv_width = hidden / self.heads * self.kv_heads;
        let parts = [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![hidden, hidden]),
            ("self_attn.k_proj", vec![kv_width, hidden]),
            ("self_attn.v_proj", vec![kv_width, hidden]),
            ("self_attn.o_proj", vec![hidden, hidden]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![intermediate, hidden]),
            ("mlp.up_proj", vec![intermediate, hidden]),
            ("mlp.down_proj", vec![hidden, intermediate]),
        ];
        let mut shapes = vec![
            ("model.embed_tokens".to_owned(), vec![vocabulary, hidden]),
            ("model.norm".into(), vec![hidden]),
        ];
        shapes.extend((!self.is_tied).then(|| ("lm_head".into(), vec![vocabulary, hidden])));
        for layer in 0..self.layers {
            shapes.extend(
                parts
                    .iter()
                    .map(|(part, shape)| (format!("model.layers.{layer}.{part}"), shape.clone())),
            );
        }
        shapes
            .into_iter()
            .zip(0..)
            .map(|((name, shape), seed)| (name + ".weight", RandomTensor { shape, seed }))
    }

    fn config(&self) -> Value {
        json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "hidden_act": "silu",
            "num_hidden_layers": self.layers, "hidden_size": self.hidden, "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads, "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.is_tied, "max_position_embeddings": 131_072, "rope_theta": 500_000.0,
            "rms_norm_eps": 1e-6, "bos_token_id": 0, "eos_token_id": 1,
        })
    }
}

/// Byte-level BPE. After the bytes come runs of letters, shortest first, so that every token has a text.
fn tokenizer(size: usize) -> Value {
    // Bytes that cannot be printed are spelt with the characters from 256 up.
    let alphabet = ('!'..='~').chain('¡'..='¬').chain('®'..='\u{143}');
    let mut texts: Vec<String> = CONTROL_TOKENS
        .map(String::from)
        .into_iter()
        .chain(alphabet.map(String::from))
        .collect();
    let mut stems: Vec<String> = ['Ġ']
        .into_iter()
        .chain('a'..='z')
        .map(String::from)
        .collect();
    let mut merges = Vec::new();
    while texts.len() < size {
        let (stem, letter) = (
            stems[merges.len() / 26].clone(),
            char::from(b'a' + (merges.len() % 26) as u8),
        );
        merges.push(format!("{stem} {letter}"));
        stems.push(format!("{stem}{letter}"));
        texts.push(format!("{stem}{letter}"));
    }
    let vocabulary: Map<String, Value> = texts
        .into_iter()
        .zip((0..).map(|id: usize| json!(id)))
        .collect();
    let control = |(id, text): (usize, &&str)| json!({"id": id, "content": text, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0", "added_tokens": CONTROL_TOKENS.iter().enumerate().map(control).collect::<Value>(),
        "pre_tokenizer": bytes, "decoder": bytes, "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    })
}

fn write(sizes: &Sizes, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    ensure!(
        folder.read_dir()?.next().is_none(),
        "the folder is not empty"
    );
    let metadata = [("format".to_owned(), "pt".to_owned())].into();
    safetensors::serialize_to_file(
        sizes.tensors(),
        Some(metadata),
        &folder.join("model.safetensors"),
    )?;
    let tokenizer_config = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": CONTROL_TOKENS[1], "chat_template": CHAT_TEMPLATE});
    let files = [
        ("tokenizer.json", tokenizer(sizes.vocabulary)),
        ("tokenizer_config.json", tokenizer_config),
        ("config.json", sizes.config()),
    ];
    Ok(files
        .into_iter()
        .try_for_each(|(name, value)| fs::write(folder.join(name), value.to_string()))?)
}

impl Options {
    pub fn write(self) -> anyhow::Result<()> {
        write(&self.shape.sizes(), &self.folder)
            .with_context(|| self.folder.display().to_string())?;
        tracing::info!("wrote random weights to {}", self.folder.display());
        Ok(())
    }
}
