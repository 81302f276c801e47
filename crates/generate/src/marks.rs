//! Where later requests are likely to part from a prompt: between its messages.

use reflexd_step::{Mark, Token, Worth};

/// So many tokens, such as a line break, may stand between the end of a message and the next one's header.
const SEPARATOR_TOKENS: usize = 2;

/// `is_new_question` says that the last message is a user's, and no tool's. Templates drop the reasoning after such a
/// message once the next one comes, however many calls later that is.
pub(super) fn between_messages(
    prompt: &[Token],
    end_tokens: &[Token],
    is_control: impl Fn(Token) -> bool,
    is_new_question: bool,
) -> Vec<Mark> {
    let ends = (1..prompt.len()).filter(|&position| end_tokens.contains(&prompt[position - 1]));
    let header = |end: usize| {
        prompt[end..]
            .iter()
            .take(SEPARATOR_TOKENS + 1)
            .position(|&token| is_control(token))
    };
    let starts: Vec<usize> = ends.map(|end| end + header(end).unwrap_or(0)).collect();
    let worth = |index: usize| match starts.len() - index {
        // After the system prompt.
        _ if index == 0 => Worth::Lasting,
        // Before the assistant's header, and before the last message.
        1 if is_new_question => Worth::Lasting,
        1 | 2 => Worth::Turn,
        _ => Worth::Chance,
    };
    starts
        .iter()
        .enumerate()
        .map(|(index, &position)| Mark {
            position,
            worth: worth(index),
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use reflexd_step::Token;
    use reflexd_step::Worth::{Chance, Lasting, Turn};

    #[test]
    fn the_first_and_the_last_two_boundaries_count_most() {
        let prompt: Vec<Token> = "<s> <u> <a> <t> <a"
            .bytes()
            .map(|byte| Token(byte.into()))
            .collect();
        let marks = |is_new_question| {
            let marks = super::between_messages(
                &prompt,
                &[Token(b'>'.into())],
                |token| token == Token(b'<'.into()),
                is_new_question,
            );
            marks
                .into_iter()
                .map(|mark| (mark.position, mark.worth))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            marks(false),
            [(4, Lasting), (8, Chance), (12, Turn), (16, Turn)]
        );
        assert_eq!(marks(true)[3], (16, Lasting));
    }
}
