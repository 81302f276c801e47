//! How a family of models writes its calls and its reasoning.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallSyntax {
    /// Qwen2.5, Qwen3, and the built-in rendering.
    JsonInTags,
    /// Qwen3-Coder and Qwen3.5.
    Xml,
    Llama3,
    Gemma4,
}

/// A call is `open`, `before_name`, the name, `after_name`, the arguments and `close`.
pub(crate) struct CallMarkup {
    pub(crate) open: &'static str,
    pub(crate) before_name: &'static str,
    pub(crate) after_name: &'static str,
    pub(crate) close: &'static str,
    /// `None` if a turn holds only one call, and nothing else.
    pub(crate) between: Option<&'static str>,
}

/// What Gemma 4 puts on both sides of a string.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

pub(crate) const XML_PARAMETER: &str = "<parameter=";
pub(crate) const XML_AFTER_KEY: &str = ">\n";
pub(crate) const XML_AFTER_VALUE: &str = "\n</parameter>\n";

impl CallSyntax {
    pub(crate) const ALL: [Self; 4] = [Self::JsonInTags, Self::Xml, Self::Llama3, Self::Gemma4];

    pub(crate) fn markup(self) -> CallMarkup {
        let (open, before_name, after_name, close, between) = match self {
            Self::JsonInTags => (
                "<tool_call>",
                "\n{\"name\": \"",
                "\", \"arguments\": ",
                "}\n</tool_call>",
                Some("\n"),
            ),
            Self::Xml => (
                "<tool_call>",
                "\n<function=",
                ">\n",
                "</function>\n</tool_call>",
                Some("\n"),
            ),
            Self::Llama3 => ("{\"name\": \"", "", "\", \"parameters\": ", "}", None),
            Self::Gemma4 => ("<|tool_call>", "call:", "{", "<tool_call|>", Some("")),
        };
        CallMarkup {
            open,
            before_name,
            after_name,
            close,
            between,
        }
    }
}

impl CallMarkup {
    /// What follows `open`, up to the arguments.
    pub(crate) fn header(&self, name: &str) -> String {
        [self.before_name, name, self.after_name].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ReasoningMarkup {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// The start of `open`, which such a model has one token for.
    pub(crate) first_token: &'static str,
}

impl ReasoningMarkup {
    pub(crate) const ALL: [Self; 2] = [
        Self {
            open: "<think>",
            close: "</think>",
            first_token: "<think>",
        },
        Self {
            open: "<|channel>thought",
            close: "<channel|>",
            first_token: "<|channel>",
        },
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dialect {
    pub(crate) calls: CallSyntax,
    pub(crate) reasoning: Option<ReasoningMarkup>,
}

impl Dialect {
    pub(crate) const PLAIN: Self = Self {
        calls: CallSyntax::JsonInTags,
        reasoning: None,
    };

    /// Texts that the parser must see even where they are control tokens.
    pub(crate) fn markers(self) -> Vec<&'static str> {
        let reasoning = self
            .reasoning
            .into_iter()
            .flat_map(|markup| [markup.first_token, markup.close]);
        let calls = match self.calls {
            CallSyntax::JsonInTags | CallSyntax::Xml => &["<tool_call>", "</tool_call>"][..],
            CallSyntax::Llama3 => &[],
            CallSyntax::Gemma4 => &["<|tool_call>", "<tool_call|>", GEMMA_QUOTE],
        };
        reasoning.chain(calls.iter().copied()).collect()
    }
}
