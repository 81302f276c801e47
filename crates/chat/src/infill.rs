//! The prompt that has a model fill in the middle of a file. Its layout is that of llama.cpp's
//! `/infill`, so that editors get the same suggestions from both servers.

use reflexd_step::Token;

use crate::escape::{hide_tags, reveal_tags};
use crate::prompt_error::PromptError;
use crate::tokenizer::Tokenizer;

/// Each family's tokens before the prefix, the suffix and the middle.
const MARKERS: [[&str; 3]; 6] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];

const REPOSITORY_MARKERS: [&str; 3] = ["<|repo_name|>", "<|fim_repo|>", "<reponame>"];
const FILE_MARKER: &str = "<|file_sep|>";

/// These end a middle, as the start of another file does. A chat model may list none of them.
const ENDINGS: [&str; 5] = [
    "<|endoftext|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "▁<EOT>",
];

/// A request names neither its repository nor the file that is being edited.
const REPOSITORY_NAME: &str = "myproject";
const EDITED_FILE_NAME: &str = "filename";

/// This parts the other files for a model that has no token to do so.
const SNIPPET_SEPARATOR: &str = "\n\n--- snippet ---\n\n";

/// The other files leave this many tokens for the reply, or a quarter of a small context.
const ROOM_FOR_REPLY: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Infill {
    pub prefix: String,
    /// More of the prefix. It is tokenized apart, so that typing leaves the rest cached.
    pub typed: String,
    pub suffix: String,
    /// The last of these matters most.
    pub other_files: Vec<OtherFile>,
    /// What the request calls the suffix.
    pub field: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OtherFile {
    pub name: String,
    pub text: String,
}

impl Infill {
    pub fn suits(tokenizer: &Tokenizer) -> bool {
        markers(tokenizer).is_some()
    }

    /// The tokens that end a middle, beside those that end any reply.
    pub fn end_tokens(tokenizer: &Tokenizer) -> impl Iterator<Item = Token> {
        let names = ENDINGS.into_iter().chain(REPOSITORY_MARKERS);
        names
            .chain([FILE_MARKER])
            .filter_map(|name| tokenizer.find(name))
    }

    /// The edited file is never cut. Of the others, the first are left out until the rest fit.
    pub(crate) fn encode(
        &self,
        tokenizer: &Tokenizer,
        context: usize,
    ) -> Result<Vec<Token>, PromptError> {
        let writer = Writer::new(tokenizer, context);
        let Some([prefix, suffix, middle]) = markers(tokenizer) else {
            return Err(PromptError::NoInfill { field: self.field });
        };

        let mut edited = writer.heading(writer.file_marker, EDITED_FILE_NAME)?;
        edited.push(prefix);
        edited.extend(writer.text(&self.prefix)?);
        edited.extend(writer.text(&self.typed)?);
        edited.push(suffix);
        edited.extend(writer.text(&self.suffix)?);
        edited.push(middle);

        let mut tokens = Vec::from_iter(tokenizer.opening_token()?);
        tokens.extend(writer.heading(writer.repository_marker, REPOSITORY_NAME)?);
        let taken = tokens.len() + edited.len() + ROOM_FOR_REPLY.min(context / 4);
        tokens.extend(writer.last_files(&self.other_files, context.saturating_sub(taken))?);
        tokens.extend(edited);
        Ok(tokens)
    }
}

fn markers(tokenizer: &Tokenizer) -> Option<[Token; 3]> {
    MARKERS.into_iter().find_map(|names| {
        let [prefix, suffix, middle] = names.map(|name| tokenizer.find(name));
        Some([prefix?, suffix?, middle?])
    })
}

struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    context: usize,
    repository_marker: Option<Token>,
    file_marker: Option<Token>,
    /// Some tokenizers do not count the markers as control tokens, so escaping would miss them.
    marker_names: Vec<String>,
}

impl<'a> Writer<'a> {
    fn new(tokenizer: &'a Tokenizer, context: usize) -> Self {
        let names = MARKERS.into_iter().flatten().chain(REPOSITORY_MARKERS);
        let names = names.chain(ENDINGS).chain([FILE_MARKER]);
        let known_names = names.filter(|name| tokenizer.find(name).is_some());
        Self {
            tokenizer,
            context,
            repository_marker: REPOSITORY_MARKERS
                .into_iter()
                .find_map(|name| tokenizer.find(name)),
            file_marker: tokenizer.find(FILE_MARKER),
            marker_names: known_names
                .map(|name| name.trim_start_matches('▁').to_owned())
                .collect(),
        }
    }

    /// A file that quotes a marker or a control token gets it as ordinary text.
    fn text(&self, text: &str) -> Result<Vec<Token>, PromptError> {
        self.tokenizer.check_length(text, self.context)?;
        let escaped = hide_tags(&self.tokenizer.escape(text), &self.marker_names);
        self.tokenizer.encode_rendered(&reveal_tags(&escaped))
    }

    /// This is empty for a model that has no such marker.
    fn heading(&self, marker: Option<Token>, name: &str) -> Result<Vec<Token>, PromptError> {
        let Some(marker) = marker else {
            return Ok(Vec::new());
        };
        let mut tokens = vec![marker];
        tokens.extend(self.text(&format!("{name}\n"))?);
        Ok(tokens)
    }

    fn file(&self, file: &OtherFile) -> Result<Vec<Token>, PromptError> {
        let mut tokens = match self.file_marker {
            Some(_) => self.heading(self.file_marker, &file.name)?,
            None => self.text(SNIPPET_SEPARATOR)?,
        };
        tokens.extend(self.text(&file.text)?);
        Ok(tokens)
    }

    fn last_files(&self, files: &[OtherFile], mut room: usize) -> Result<Vec<Token>, PromptError> {
        let mut kept = Vec::new();
        for file in files.iter().rev() {
            match self.file(file) {
                Ok(tokens) if tokens.len() <= room => {
                    room -= tokens.len();
                    kept.push(tokens);
                }
                Ok(_) | Err(PromptError::TooLong { .. }) => break,
                Err(error) => return Err(error),
            }
        }
        kept.reverse();
        Ok(kept.concat())
    }
}
