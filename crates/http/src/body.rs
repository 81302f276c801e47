//! A request's body, received and decompressed within one limit.

use std::convert::Infallible;
use std::io::Read;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRef, FromRequest, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName};
use flate2::read::MultiGzDecoder;
use futures_util::TryStreamExt;
use reflexd_chat::{ApiError, ErrorKind, UNSUPPORTED};
use reflexd_wire::footprint;
use tokio::time::timeout;

use super::connections::PATIENCE;
use super::queue::{Queue, Ticket};

const MAX_BODY_BYTES: usize = 32 << 20;

/// Never rejects a request, since only its route knows the shape of the error.
pub struct Received {
    bytes: Result<Vec<u8>, ApiError>,
    encoding: String,
    content_type: String,
    ticket: Ticket,
}

fn too_large() -> ApiError {
    ApiError::new(
        ErrorKind::TooLarge,
        format!("The request body is over {} MiB.", MAX_BODY_BYTES >> 20),
    )
}

/// In lower case, and empty if it is absent.
pub(crate) fn header_text(headers: &HeaderMap, name: HeaderName) -> String {
    String::from_utf8_lossy(headers.get(name).map_or(&[][..], |value| value.as_bytes()))
        .trim()
        .to_ascii_lowercase()
}

async fn receive(body: Body, ticket: &mut Ticket) -> Result<Vec<u8>, ApiError> {
    let (declared, mut chunks, mut bytes) = (
        body.size_hint().lower(),
        body.into_data_stream(),
        Vec::new(),
    );
    let read = async {
        if declared > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let broken = |error| {
            ApiError::new(
                ErrorKind::Invalid,
                format!("The request body broke off: {error}."),
            )
        };
        while let Some(chunk) = chunks.try_next().await.map_err(broken)? {
            if bytes.len() + chunk.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            bytes.extend_from_slice(&chunk);
            ticket.hold_bytes(bytes.capacity())?;
        }
        Ok(())
    };
    let late = |_| {
        ApiError::new(
            ErrorKind::SlowClient,
            format!(
                "The request body took over {} s to arrive.",
                PATIENCE.as_secs()
            ),
        )
    };
    timeout(PATIENCE, read).await.map_err(late)??;
    Ok(bytes)
}

impl<S: Send + Sync> FromRequest<S> for Received
where
    Arc<Queue>: FromRef<S>,
{
    type Rejection = Infallible;

    async fn from_request(request: Request, state: &S) -> Result<Self, Infallible> {
        let [encoding, content_type] =
            [CONTENT_ENCODING, CONTENT_TYPE].map(|name| header_text(request.headers(), name));
        let mut ticket = Arc::<Queue>::from_ref(state).ticket();
        let bytes = receive(request.into_body(), &mut ticket).await;
        Ok(Self {
            bytes,
            encoding,
            content_type,
            ticket,
        })
    }
}

impl Received {
    /// Takes its first place in the queue, so that a full one costs no parsing.
    pub fn queued(mut self) -> Result<Self, ApiError> {
        self.bytes.as_ref().map_err(ApiError::clone)?;
        self.ticket.hold_places(1).map(|()| self)
    }

    /// This belongs on a thread that may block.
    pub fn open(mut self) -> Result<(Vec<u8>, Ticket), ApiError> {
        let (bytes, encoding) = (self.bytes?, self.encoding.as_str());
        // TypeSafe's clients send images so.
        if self.content_type.starts_with("multipart/") {
            let message = "A multipart body is not supported: this server reads JSON, and the judge reads no images.";
            return Err(ApiError {
                code: Some(UNSUPPORTED),
                ..ApiError::new(ErrorKind::Invalid, message)
            });
        }
        let plain = match encoding {
            "" | "identity" => Ok(bytes),
            "gzip" | "x-gzip" => read_past_the_limit(MultiGzDecoder::new(&bytes[..])),
            "zstd" => zstd::Decoder::with_buffer(&bytes[..]).and_then(read_past_the_limit),
            _ => {
                return Err(ApiError::new(
                    ErrorKind::UnsupportedMedia,
                    "The request's Content-Encoding must be gzip or zstd, or absent.",
                ));
            }
        };
        let plain = plain.map_err(|error| {
            ApiError::new(
                ErrorKind::Invalid,
                format!("The request body is not valid {encoding}: {error}."),
            )
        })?;
        if plain.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        self.ticket
            .hold_bytes(footprint(&plain)?)
            .map(|()| (plain, self.ticket))
    }
}

/// By one byte at most.
fn read_past_the_limit(decoder: impl Read) -> std::io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder
        .take(MAX_BODY_BYTES as u64 + 1)
        .read_to_end(&mut plain)
        .map(|_| plain)
}
