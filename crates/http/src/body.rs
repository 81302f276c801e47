//! A request's body, received and decompressed within one limit.

use std::convert::Infallible;
use std::io::Read;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRef, FromRequest, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName};
use flate2::read::MultiGzDecoder;
use futures_util::StreamExt;
use reflexd_chat::{ApiError, ErrorKind, UNSUPPORTED};
use reflexd_wire::parsed_size;
use tokio::time::timeout;

use crate::connections::CLIENT_TIMEOUT;
use crate::queue::{Permit, Queue};

const MAX_BODY_BYTES: usize = 32 << 20;

/// This extractor never rejects a request, since only the route knows the shape of its errors. It
/// keeps the error until the body is used.
pub struct RequestBody {
    bytes: Result<Vec<u8>, ApiError>,
    encoding: String,
    content_type: String,
    permit: Permit,
}

fn too_large() -> ApiError {
    ApiError::new(
        ErrorKind::TooLarge,
        format!("The request body is over {} MiB.", MAX_BODY_BYTES >> 20),
    )
}

/// Returns a header's value in lower case, or an empty string if it is absent.
pub(crate) fn header_text(headers: &HeaderMap, name: HeaderName) -> String {
    let Some(value) = headers.get(name) else {
        return String::new();
    };
    String::from_utf8_lossy(value.as_bytes())
        .trim()
        .to_ascii_lowercase()
}

fn too_slow() -> ApiError {
    let seconds = CLIENT_TIMEOUT.as_secs();
    let message = format!("The request body took over {seconds} s to arrive.");
    ApiError::new(ErrorKind::SlowClient, message)
}

async fn receive(body: Body, permit: &mut Permit) -> Result<Vec<u8>, ApiError> {
    if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }

    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| {
            let message = format!("The request body broke off: {error}.");
            ApiError::new(ErrorKind::Invalid, message)
        })?;
        if bytes.len() + chunk.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        bytes.extend_from_slice(&chunk);
        permit.hold_bytes(bytes.capacity())?;
    }
    Ok(bytes)
}

impl<S: Send + Sync> FromRequest<S> for RequestBody
where
    Arc<Queue>: FromRef<S>,
{
    type Rejection = Infallible;

    async fn from_request(request: Request, state: &S) -> Result<Self, Infallible> {
        let encoding = header_text(request.headers(), CONTENT_ENCODING);
        let content_type = header_text(request.headers(), CONTENT_TYPE);
        let mut permit = Arc::<Queue>::from_ref(state).permit();
        let received = timeout(CLIENT_TIMEOUT, receive(request.into_body(), &mut permit)).await;
        Ok(Self {
            bytes: received.unwrap_or_else(|_| Err(too_slow())),
            encoding,
            content_type,
            permit,
        })
    }
}

impl RequestBody {
    /// Takes the request's first place in the queue, so that a full queue costs no parsing.
    pub fn enqueue(&mut self) -> Result<(), ApiError> {
        if let Err(error) = &self.bytes {
            return Err(error.clone());
        }
        self.permit.hold_places(1)
    }

    /// Returns the decompressed bytes, and the permit that must be kept while they are in use. This
    /// belongs on a thread that may block.
    pub fn open(mut self) -> Result<(Vec<u8>, Permit), ApiError> {
        let bytes = self.bytes?;
        // TypeSafe's clients send images in a multipart body.
        if self.content_type.starts_with("multipart/") {
            let message = "A multipart body is not supported: this server reads JSON, \
                           and the judge reads no images.";
            return Err(ApiError {
                code: Some(UNSUPPORTED),
                ..ApiError::new(ErrorKind::Invalid, message)
            });
        }

        let plain = decompress(bytes, &self.encoding)?;
        if plain.len() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        self.permit.hold_bytes(parsed_size(&plain)?)?;
        Ok((plain, self.permit))
    }
}

fn decompress(bytes: Vec<u8>, encoding: &str) -> Result<Vec<u8>, ApiError> {
    let plain = match encoding {
        "" | "identity" => return Ok(bytes),
        "gzip" | "x-gzip" => read_bounded(MultiGzDecoder::new(&bytes[..])),
        "zstd" => zstd::Decoder::with_buffer(&bytes[..]).and_then(read_bounded),
        _ => {
            let message = "The request's Content-Encoding must be gzip or zstd, or absent.";
            return Err(ApiError::new(ErrorKind::UnsupportedMedia, message));
        }
    };
    plain.map_err(|error| {
        let message = format!("The request body is not valid {encoding}: {error}.");
        ApiError::new(ErrorKind::Invalid, message)
    })
}

/// Stops one byte past the limit, which is enough to tell that a body is too large.
fn read_bounded(decoder: impl Read) -> std::io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder
        .take(MAX_BODY_BYTES as u64 + 1)
        .read_to_end(&mut plain)?;
    Ok(plain)
}
