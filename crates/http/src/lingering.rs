//! Reads to its end a body that was refused or ignored.
//!
//! The connection would be closed otherwise. Most clients send their whole body before they read, and would see that in
//! place of the reply; one with a pool of connections would lose its next request.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use futures_util::TryStreamExt;
use hyper::body::{Frame, SizeHint};
use tokio::runtime::Handle;
use tokio::time::timeout;

const LINGER: Duration = Duration::from_secs(10);

struct Lingering(Body);

pub fn lingering(body: Body) -> Body {
    Body::new(Lingering(body))
}

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if !self.0.is_end_stream()
            && let Ok(runtime) = Handle::try_current()
        {
            let rest = std::mem::take(&mut self.0).into_data_stream();
            runtime.spawn(async { timeout(LINGER, rest.try_for_each(async |_| Ok(()))).await });
        }
    }
}
