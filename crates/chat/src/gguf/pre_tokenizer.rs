//! How a byte-level tokenizer splits a text into words. A GGUF file gives only a name for that, in
//! `tokenizer.ggml.pre`, and llama.cpp's `llama-vocab.cpp` says what each name means.

const CONTRACTIONS: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// A word may start with one character that is no letter, digit or line break.
const WORD_LEAD: &str = r"[^\r\n\p{L}\p{N}]?";

#[derive(Default)]
pub(super) struct PreTokenizer {
    pub(super) pattern: Option<String>,
    /// Whether GPT-2's pattern splits the words further.
    pub(super) uses_gpt2_pattern: bool,
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub(super) ignore_merges: bool,
    /// Whether a text starts with BOS, if the file does not say.
    pub(super) adds_bos: bool,
}

impl PreTokenizer {
    pub(super) fn named(name: &str) -> Result<Self, String> {
        match name {
            "gpt-2" => Ok(Self {
                uses_gpt2_pattern: true,
                ..Self::default()
            }),
            "smollm" => Ok(Self {
                pattern: Some(r"\p{N}".into()),
                uses_gpt2_pattern: true,
                ..Self::default()
            }),
            "llama-bpe" | "llama3" | "llama-v3" => Ok(Self {
                pattern: Some(gpt4_pattern(r"\p{L}", r"\p{N}{1,3}")),
                ignore_merges: true,
                adds_bos: true,
                ..Self::default()
            }),
            "dbrx" => Ok(Self {
                pattern: Some(gpt4_pattern(r"\p{L}", r"\p{N}{1,3}")),
                ..Self::default()
            }),
            // llama.cpp's converter gives this name to Llama 3's tokenizer where that adds no BOS,
            // as in SmolLM3. llama.cpp then applies the merges to every word, but `transformers`
            // takes a word whole if it is a token, and that is what the model was trained on.
            "smaug-bpe" => Ok(Self {
                pattern: Some(gpt4_pattern(r"\p{L}", r"\p{N}{1,3}")),
                ignore_merges: true,
                ..Self::default()
            }),
            "qwen2" | "deepseek-r1-qwen" => Ok(Self {
                pattern: Some(gpt4_pattern(r"\p{L}", r"\p{N}")),
                ..Self::default()
            }),
            "qwen35" => Ok(Self {
                pattern: Some(gpt4_pattern(r"\p{L}\p{M}", r"\p{N}")),
                ..Self::default()
            }),
            "tekken" => Ok(Self {
                pattern: Some(tekken_pattern()),
                ignore_merges: true,
                adds_bos: true,
                ..Self::default()
            }),
            _ => Err(format!(
                "the pre-tokenizer {name:?} is not supported; reflexd knows dbrx, gpt-2, \
                 llama-bpe, qwen2, qwen35, smaug-bpe, smollm and tekken"
            )),
        }
    }
}

/// GPT-4's pattern. Models vary what counts as a letter, and how many digits stay together.
fn gpt4_pattern(letters: &str, number: &str) -> String {
    let word = format!("{WORD_LEAD}[{letters}]+");
    let punctuation = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*");
    [CONTRACTIONS, &word, number, &punctuation, SPACES].join("|")
}

/// This pattern also splits a word where a capital follows a small letter.
fn tekken_pattern() -> String {
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let lower_word = format!("{WORD_LEAD}{upper}*{lower}+");
    let upper_word = format!("{WORD_LEAD}{upper}+{lower}*");
    let punctuation = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
    [&lower_word, &upper_word, r"\p{N}", punctuation, SPACES].join("|")
}
