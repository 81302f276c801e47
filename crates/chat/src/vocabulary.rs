//! Restates the vocabulary of a GGUF file as `tokenizer.json` and `tokenizer_config.json` would have it.

use serde_json::{Map, Value, json};

/// The kinds of token that matter here, as GGUF numbers them.
const NORMAL: u64 = 1;
const UNKNOWN: u64 = 2;
const CONTROL: u64 = 3;
const USER_DEFINED: u64 = 4;
const UNUSED: u64 = 5;

/// No merges are looked for in a longer entry, since that takes time in the square of its length.
const MAX_PIECE_BYTES: usize = 256;

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// How a byte-level tokenizer cuts a text into words. A file has only a name for that.
#[derive(Default)]
struct Words {
    pattern: Option<String>,
    /// Whether GPT-2's pattern cuts them further.
    like_gpt2: bool,
    /// Whether a word that is a token is taken as such, whatever the merges would make of it.
    taken_whole: bool,
}

impl Words {
    fn named(name: &str) -> Result<Self, String> {
        let usual = |letters: &str, digits: &str| {
            Some(format!(
                r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"
            ))
        };
        let (upper, lower, lead) = (
            r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
            r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
            r"[^\r\n\p{L}\p{N}]?",
        );
        let by_case = format!(
            r"{lead}{upper}*{lower}+|{lead}{upper}+{lower}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
        );
        Ok(match name {
            "gpt-2" => Self {
                like_gpt2: true,
                ..Self::default()
            },
            "smollm" => Self {
                pattern: Some(r"\p{N}".into()),
                like_gpt2: true,
                ..Self::default()
            },
            "llama-bpe" | "llama3" | "llama-v3" => Self {
                pattern: usual(r"\p{L}", r"\p{N}{1,3}"),
                taken_whole: true,
                like_gpt2: false,
            },
            "qwen2" | "deepseek-r1-qwen" => Self {
                pattern: usual(r"\p{L}", r"\p{N}"),
                ..Self::default()
            },
            "qwen35" => Self {
                pattern: usual(r"\p{L}\p{M}", r"\p{N}"),
                ..Self::default()
            },
            "tekken" => Self {
                pattern: Some(by_case),
                taken_whole: true,
                like_gpt2: false,
            },
            _ => {
                return Err(format!(
                    "the pre-tokenizer {name:?} is not supported; reflexd knows gpt-2, llama-bpe, qwen2, qwen35, smollm and tekken"
                ));
            }
        })
    }
}

pub(crate) struct Vocabulary<'a> {
    metadata: &'a Map<String, Value>,
    entries: Vec<&'a str>,
}

impl<'a> Vocabulary<'a> {
    pub(crate) fn new(metadata: &'a Map<String, Value>) -> Result<Self, String> {
        let entries = metadata
            .get("tokenizer.ggml.tokens")
            .and_then(Value::as_array);
        let entries = entries.and_then(|entries| entries.iter().map(Value::as_str).collect());
        Ok(Self {
            metadata,
            entries: entries.ok_or("it has no vocabulary")?,
        })
    }

    fn get(&self, key: &str) -> &'a Value {
        self.metadata
            .get(&format!("tokenizer.ggml.{key}"))
            .unwrap_or(&Value::Null)
    }

    fn special(&self, name: &str) -> Option<(usize, &'a str)> {
        let id = self.get(&format!("{name}_token_id")).as_u64()? as usize;
        Some((id, self.entries.get(id)?))
    }

    pub(crate) fn config(&self) -> Map<String, Value> {
        let names = [
            ("bos", "bos_token"),
            ("eos", "eos_token"),
            ("unknown", "unk_token"),
            ("padding", "pad_token"),
        ];
        let tokens = names
            .into_iter()
            .filter_map(|(name, field)| Some((field.into(), self.special(name)?.1.into())));
        tokens
            .chain(
                self.metadata
                    .get("tokenizer.chat_template")
                    .map(|source| ("chat_template".into(), source.clone())),
            )
            .collect()
    }

    pub(crate) fn tokenizer(&self) -> Result<Value, String> {
        let used = self.kinds().filter(|&(_, _, kind)| kind != UNUSED);
        let ids: Map<String, Value> = used
            .map(|(id, entry, _)| (entry.into(), id.into()))
            .collect();
        let mut json = json!({"version": "1.0", "added_tokens": self.added_tokens(), "model": {"type": "BPE"}});
        let (merges, usually_opens) = match self.get("model").as_str().unwrap_or_default() {
            "gpt2" => {
                let words = Words::named(
                    self.get("pre")
                        .as_str()
                        .ok_or("it names no pre-tokenizer; convert it with a newer llama.cpp")?,
                )?;
                self.spell_in_bytes(&mut json, &words);
                (self.listed_merges(), words.taken_whole)
            }
            "llama" => {
                spell_in_pieces(&mut json, *self.get("add_space_prefix") != false);
                (self.merges_by_score(), true)
            }
            "gemma4" => {
                spell_in_pieces(&mut json, false);
                (self.listed_merges(), true)
            }
            other => {
                return Err(format!(
                    "the tokenizer {other:?} is not supported; reflexd knows gpt2, llama and gemma4"
                ));
            }
        };
        let is_possible = |[left, right]: &[&str; 2]| {
            [left, right, &*format!("{left}{right}")]
                .iter()
                .all(|&part| ids.contains_key(part))
        };
        json["model"]["merges"] = merges.into_iter().filter(is_possible).collect();
        json["model"]["vocab"] = ids.into();
        // Early files of Gemma 4 say that it needs no opening token, which llama.cpp overrules too.
        let opens = self.get("add_bos_token").as_bool().unwrap_or(usually_opens)
            || self.get("model") == "gemma4";
        if let Some((id, text)) = self.special("bos").filter(|_| opens) {
            let single = json!([{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
            let tokens = json!({text: {"id": text, "ids": [id], "tokens": [text]}});
            json["post_processor"] = json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens});
        }
        Ok(json)
    }

    fn kinds(&self) -> impl Iterator<Item = (usize, &'a str, u64)> {
        let kinds = self.get("token_type");
        self.entries
            .iter()
            .enumerate()
            .map(move |(id, &entry)| (id, entry, kinds[id].as_u64().unwrap_or(NORMAL)))
    }

    fn added_tokens(&self) -> Vec<Value> {
        let added = self
            .kinds()
            .filter(|(_, _, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        let describe = |(id, entry, kind): (usize, &str, u64)| {
            // llama.cpp's converter files some of Gemma's control tokens as ordinary ones, and users' text must not become those.
            let special = kind != USER_DEFINED || entry.starts_with("<|") || entry.ends_with("|>");
            json!({"id": id, "content": entry, "special": special, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
        };
        added.map(describe).collect()
    }

    fn listed_merges(&self) -> Vec<[&'a str; 2]> {
        let merges = self
            .get("merges")
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        merges
            .filter_map(|merge| merge.split_once(' ').map(Into::into))
            .collect()
    }

    /// SentencePiece joins the two neighbours whose union has the best score.
    fn merges_by_score(&self) -> Vec<[&'a str; 2]> {
        let scores = self.get("scores");
        let score = |id: usize| scores[id].as_f64().unwrap_or(0.0);
        let mut pieces: Vec<_> = self
            .kinds()
            .filter(|&(_, entry, kind)| kind == NORMAL && entry.len() <= MAX_PIECE_BYTES)
            .collect();
        pieces.sort_by(|a, b| score(b.0).total_cmp(&score(a.0)));
        let cuts = |entry: &'a str| {
            entry
                .char_indices()
                .skip(1)
                .map(move |(cut, _)| entry.split_at(cut).into())
        };
        pieces
            .into_iter()
            .flat_map(|(_, entry, _)| cuts(entry))
            .collect()
    }

    fn spell_in_bytes(&self, json: &mut Value, words: &Words) {
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": words.like_gpt2});
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let steps: Vec<Value> = words
            .pattern
            .iter()
            .map(split)
            .chain([bytes.clone()])
            .collect();
        json["normalizer"] = (*self.get("normalizer.nfc") == true)
            .then(|| json!({"type": "NFC"}))
            .into();
        json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
        json["decoder"] = bytes;
        json["model"]["ignore_merges"] = words.taken_whole.into();
    }
}

fn spell_in_pieces(json: &mut Value, adds_space: bool) {
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let (mut normalizers, mut decoders) = (
        vec![replace(" ", "▁")],
        vec![replace("▁", " "), json!({"type": "ByteFallback"})],
    );
    if adds_space {
        normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
    json["decoder"] = json!({"type": "Sequence", "decoders": decoders});
    json["model"]["byte_fallback"] = true.into();
}
