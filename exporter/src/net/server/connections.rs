//! Accepting connections, and closing those that stall.

use std::{convert::Infallible, future, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::watch,
    task::{self, JoinHandle},
    time::{self, Instant},
};
use tokio_rustls::TlsAcceptor;

use super::Server;
use crate::net::tls::Acceptor;

/// Connections beyond one for each request allowed, so that a full server can still refuse in
/// words and answer its health checks.
const SPARE_CONNECTIONS: usize = 64;
/// The most that a request's line and headers may take.
const MAX_HEAD_BYTES: usize = 32 << 10;

/// When a connection is closed unless its client acts; `None` while the client waits for us.
type Deadline = watch::Sender<Option<Instant>>;

/// Closed when dropped.
struct Connection {
    task: JoinHandle<()>,
    deadline: Deadline,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Serves until the future is dropped.
pub async fn serve(server: Arc<Server>, listener: TcpListener, mut tls: Option<Acceptor>) -> Infallible {
    let most = server.settings.max_requests.0 as usize + SPARE_CONNECTIONS;
    let mut open: Vec<Connection> = Vec::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|connection| !connection.task.is_finished());
        if accepted.is_err() || open.len() >= most {
            close_idlest(&mut open);
        }
        let Ok((stream, _)) = accepted else {
            // Most likely no descriptor is left. Trying again at once would spin.
            time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let deadline = Deadline::new(Some(Instant::now() + server.settings.timeout.0));
        let tls = tls.as_mut().map(Acceptor::current);
        open.push(Connection {
            task: tokio::spawn(attend(server.clone(), stream, tls, deadline.clone())),
            deadline,
        });
        // A connection gets to read its request before a burst of others can make it the idlest.
        task::yield_now().await;
    }
}

fn close_idlest(open: &mut Vec<Connection>) {
    let idle = open.iter().enumerate().filter_map(|(index, open)| Some(((*open.deadline.borrow())?, index)));
    if let Some((_, index)) = idle.min() {
        open.swap_remove(index);
    }
}

async fn attend(server: Arc<Server>, stream: TcpStream, tls: Option<TlsAcceptor>, deadline: Deadline) {
    let _ = stream.set_nodelay(true);
    let conversation = async {
        match tls {
            None => converse(&server, stream, &deadline).await,
            Some(tls) => {
                if let Ok(stream) = Box::pin(tls.accept(stream)).await {
                    Box::pin(converse(&server, stream, &deadline)).await;
                }
            }
        }
    };
    tokio::select! {
        biased;
        () = conversation => {}
        () = passed(deadline.subscribe()) => {}
    }
}

async fn converse(server: &Arc<Server>, stream: impl AsyncRead + AsyncWrite + Unpin, deadline: &Deadline) {
    let service = service_fn(|request| async move {
        deadline.send_replace(None);
        let response = server.respond(request).await;
        deadline.send_replace(Some(Instant::now() + server.settings.timeout.0));
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
    // An error is the client's: it hung up, or does not speak HTTP.
    let _ = builder.serve_connection(TokioIo::new(stream), service).await;
}

async fn passed(mut deadline: watch::Receiver<Option<Instant>>) {
    loop {
        let current = *deadline.borrow_and_update();
        let expiry = async {
            match current {
                Some(instant) => time::sleep_until(instant).await,
                None => future::pending().await,
            }
        };
        tokio::select! {
            biased;
            _ = deadline.changed() => {}
            () = expiry => return,
        }
    }
}
