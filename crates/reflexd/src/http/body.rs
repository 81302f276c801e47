//! A request's body, received and decompressed within one limit.

use std::io::Read;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::header::{AUTHORIZATION, CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use flate2::read::MultiGzDecoder;
use reflexd_wire::{ApiError, UNSUPPORTED};

pub(super) const MAX_BODY_BYTES: usize = 32 << 20;

/// Never rejects a request, since only its route knows the shape of the error.
pub(super) struct Received {
    bytes: Result<Bytes, ApiError>,
    encoding: String,
    content_type: String,
    /// Stands for the API key that came with it. Empty without one.
    pub(super) scope: String,
}

fn too_large() -> ApiError {
    ApiError::new(413, format!("The request body is over {} MiB.", MAX_BODY_BYTES >> 20))
}

pub(crate) fn scope_of_key(key: &[u8]) -> String {
    blake3::hash(key).to_hex().to_string()
}

fn scope(headers: &HeaderMap) -> String {
    let bearer = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split(|&byte| byte == b' ').next_back());
    let key = bearer.or(headers.get("x-api-key").map(|value| value.as_bytes()));
    key.map(scope_of_key).unwrap_or_default()
}

impl<S: Send + Sync> FromRequest<S> for Received {
    type Rejection = std::convert::Infallible;

    async fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection> {
        let [encoding, content_type] = [CONTENT_ENCODING, CONTENT_TYPE].map(|name| {
            let value = request.headers().get(name).map_or(&[][..], |value| value.as_bytes());
            String::from_utf8_lossy(value).trim().to_ascii_lowercase()
        });
        let scope = scope(request.headers());
        let bytes = Bytes::from_request(request, state).await.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => too_large(),
            status => ApiError::new(status.as_u16(), rejection.body_text()),
        });
        Ok(Self { bytes, encoding, content_type, scope })
    }
}

impl Received {
    /// This belongs on a thread that may block.
    pub(super) fn open(self) -> Result<Bytes, ApiError> {
        let (bytes, encoding) = (self.bytes?, self.encoding.as_str());
        // TypeSafe's clients send images so.
        if self.content_type.starts_with("multipart/") {
            let message = "A multipart body is not supported: this server reads JSON, and the judge reads no images.";
            return Err(ApiError { code: Some(UNSUPPORTED), ..ApiError::new(400, message) });
        }
        let plain = match encoding {
            "" | "identity" => return Ok(bytes),
            "gzip" | "x-gzip" => read_past_the_limit(MultiGzDecoder::new(&bytes[..])),
            "zstd" => zstd::Decoder::with_buffer(&bytes[..]).and_then(read_past_the_limit),
            _ => return Err(ApiError::new(415, "The request's Content-Encoding must be gzip or zstd, or absent.")),
        };
        let plain =
            plain.map_err(|error| ApiError::new(400, format!("The request body is not valid {encoding}: {error}.")))?;
        if plain.len() > MAX_BODY_BYTES { Err(too_large()) } else { Ok(plain.into()) }
    }
}

/// By one byte at most.
fn read_past_the_limit(decoder: impl Read) -> std::io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    decoder.take(MAX_BODY_BYTES as u64 + 1).read_to_end(&mut plain).map(|_| plain)
}
