//! A message's content: a string, or parts that are text or images, in any protocol's spelling.

use reflexd_chat::{ApiError, Image, Message, Role, spell};

use crate::field::Field;

/// Text parts are joined by line breaks.
pub(crate) struct Parts {
    message: Message,
    has_text: bool,
}

pub(crate) fn message(role: Role, content: &Field<'_>) -> Result<Message, ApiError> {
    if let Ok(text) = content.string() {
        return Ok(Message::new(role, text));
    }
    let mut parts = Parts::new(role);
    let mut items = content
        .items()
        .map_err(|_| content.error("must be a string or an array of parts"))?;
    items.try_for_each(|part| parts.add(&part))?;
    Ok(parts.into_message())
}

/// Content that may hold no images.
pub(crate) fn text(content: &Field<'_>) -> Result<String, ApiError> {
    Ok(message(Role::System, content)?.text)
}

impl Parts {
    pub(crate) fn new(role: Role) -> Self {
        Self {
            message: Message::new(role, ""),
            has_text: false,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        !self.has_text && self.message.images.is_empty()
    }

    pub(crate) fn into_message(self) -> Message {
        self.message
    }

    pub(crate) fn add(&mut self, part: &Field<'_>) -> Result<(), ApiError> {
        let message = &mut self.message;
        let text = match part.require("type")?.string()? {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                part.require("text")?
            }
            "refusal" => part.require("refusal")?,
            "image" | "image_url" | "input_image"
                if matches!(message.role, Role::User | Role::Tool) =>
            {
                let url = image_url(part)
                    .ok_or_else(|| part.unsupported("an image must be a URL or base64 data"))?;
                message.images.push(Image {
                    url,
                    offset: message.text.len(),
                    field: spell(&part.path()),
                });
                return Ok(());
            }
            _ => {
                return Err(part.unsupported(
                    "this server reads only parts of type text, and images from users and tools; no audio or files",
                ));
            }
        };
        message.text.extend([
            if std::mem::replace(&mut self.has_text, true) {
                "\n"
            } else {
                ""
            },
            text.string()?,
        ]);
        Ok(())
    }
}

fn image_url(part: &Field<'_>) -> Option<String> {
    let (url, source) = (&part.value["image_url"], &part.value["source"]);
    match [url, &url["url"], &source["url"]]
        .into_iter()
        .find_map(|url| url.as_str())
    {
        Some(url) => Some(url.to_owned()),
        None => Some(format!(
            "data:{};base64,{}",
            source["media_type"].as_str()?,
            source["data"].as_str()?
        )),
    }
}
