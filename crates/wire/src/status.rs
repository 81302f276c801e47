//! The HTTP status of each kind of error.

use reflexd_chat::ErrorKind;

pub fn http_status(kind: ErrorKind) -> u16 {
    match kind {
        ErrorKind::Invalid => 400,
        ErrorKind::Unauthenticated => 401,
        ErrorKind::BudgetSpent => 402,
        ErrorKind::Forbidden => 403,
        ErrorKind::NotFound => 404,
        ErrorKind::WrongMethod => 405,
        ErrorKind::SlowClient => 408,
        ErrorKind::Conflict => 409,
        ErrorKind::TooLarge => 413,
        ErrorKind::UnsupportedMedia => 415,
        ErrorKind::BreaksSchema => 422,
        ErrorKind::RateLimited => 429,
        ErrorKind::Internal => 500,
        ErrorKind::UpstreamFailed => 502,
        ErrorKind::Unavailable => 503,
        ErrorKind::UpstreamTimeout => 504,
    }
}
