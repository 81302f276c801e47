//! Accepts connections, drops those that have gone quiet, and closes the rest in good order.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::net::TcpListener;

/// How long a client may take to send a request's head, to send its body, or to read more of a
/// reply.
pub(crate) const CLIENT_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Connections {
    router: Router,
    open: GracefulShutdown,
}

impl Connections {
    pub fn new(router: Router) -> Self {
        // The usual limit of 1,024 files would be reached before the queue is full.
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).ok();

        Self {
            router,
            open: GracefulShutdown::new(),
        }
    }

    pub async fn accept(&self, mut listener: TcpListener) -> Infallible {
        let mut protocol = http1::Builder::new();
        protocol
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT);
        loop {
            let (socket, _) = Listener::accept(&mut listener).await;
            // Without this, small stream chunks would wait for acknowledgements.
            socket.set_nodelay(true).ok();
            #[cfg(target_os = "linux")]
            socket2::SockRef::from(&socket)
                .set_tcp_user_timeout(Some(CLIENT_TIMEOUT))
                .ok();

            let service = TowerToHyperService::new(self.router.clone());
            let connection = protocol.serve_connection(TokioIo::new(socket), service);
            tokio::spawn(self.open.watch(connection));
        }
    }
    /// Closes each connection once it has sent the reply that it owes.
    pub async fn close(self) {
        self.open.shutdown().await;
    }
}
