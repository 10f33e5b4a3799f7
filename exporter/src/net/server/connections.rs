//! Accepting connections, and closing those that stall or that a reload has left behind.

use std::{convert::Infallible, future, pin::pin, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::{Notify, watch},
    task::{self, JoinHandle},
    time::{self, Instant},
};
use tokio_rustls::TlsAcceptor;

use super::{
    Server,
    heft::{Heft, Weighed},
    listener::Listener,
    scrapers::Client,
};
use crate::net::tls::Acceptor;

/// Connections beyond one for each request allowed, so that a full server can still refuse in
/// words, and answer its scrapes and health checks.
const SPARE_CONNECTIONS: usize = 64;
/// The most that a request's line and headers may take.
const MAX_HEAD_BYTES: usize = 32 << 10;

/// When a connection is closed unless its client acts; `None` while the client waits for us.
type Deadline = watch::Sender<Option<Instant>>;

/// Closed when dropped.
struct Connection {
    task: JoinHandle<()>,
    deadline: Deadline,
    heft: Arc<Heft>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// What one config makes of the server.
#[derive(Clone)]
pub struct Serving {
    pub(super) server: Arc<Server>,
    pub listener: Arc<Listener>,
    pub tls: Option<Acceptor>,
}

impl Serving {
    /// The scheme and the address.
    pub fn origin(&self) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, self.listener.address)
    }
}

/// What a connection knows of the server. It must not keep an old socket listening.
struct Link {
    /// What the client connected to.
    origin: String,
    changes: watch::Receiver<Serving>,
    deadline: Deadline,
    client: Arc<Client>,
}

/// Serves until the future is dropped.
pub async fn serve(mut serving: Serving, mut changes: watch::Receiver<Serving>) -> Infallible {
    let (mut open, grown) = (Vec::<Connection>::new(), Arc::new(Notify::new()));
    loop {
        let accepted = tokio::select! {
            biased;
            Ok(()) = changes.changed() => {
                let next = changes.borrow_and_update().clone();
                if !Arc::ptr_eq(&next.listener, &serving.listener) {
                    match serving.listener.waiting() {
                        Ok(streams) => open.extend(streams.into_iter().map(|stream| begin(stream, &mut serving, &changes, &grown))),
                        Err(error) => tracing::warn!("resetting the clients that wait at {}: {error}", serving.origin()),
                    }
                }
                serving = next;
                continue;
            }
            () = grown.notified() => {
                open.retain(|connection| !connection.task.is_finished());
                let heavy = open.iter().filter(|connection| connection.heft.is_heavy()).count();
                for _ in serving.server.plan.heavy_connections..heavy {
                    close_idlest(&mut open, |connection| connection.heft.is_heavy());
                }
                continue;
            }
            accepted = serving.listener.socket.accept() => accepted,
        };
        open.retain(|connection| !connection.task.is_finished());
        let most = serving.server.settings.max_requests.0 as usize + SPARE_CONNECTIONS;
        if accepted.is_err() || open.len() >= most.min(serving.server.plan.connections) {
            close_idlest(&mut open, |_| true);
        }
        let Ok((stream, _)) = accepted else {
            // Most likely no descriptor is left. Trying again at once would spin.
            time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        open.push(begin(stream, &mut serving, &changes, &grown));
        // A connection gets to read its request before a burst of others can make it the idlest.
        task::yield_now().await;
    }
}

fn begin(
    stream: TcpStream,
    serving: &mut Serving,
    changes: &watch::Receiver<Serving>,
    grown: &Arc<Notify>,
) -> Connection {
    let deadline = Deadline::new(Some(Instant::now() + serving.server.settings.timeout.0));
    let client = Arc::new(Client::at(stream.peer_addr().ok().map(|peer| peer.ip())));
    let link =
        Link { origin: serving.origin(), changes: changes.clone(), deadline: deadline.clone(), client };
    let tls = serving.tls.as_mut().map(Acceptor::current);
    let heft = Heft::new(grown.clone());
    Connection { task: tokio::spawn(attend(Weighed(stream, heft.clone()), tls, link)), deadline, heft }
}

fn close_idlest(open: &mut Vec<Connection>, is_among: impl Fn(&Connection) -> bool) {
    let among = open.iter().enumerate().filter(|(_, open)| is_among(open));
    let idle = among.filter_map(|(index, open)| Some(((*open.deadline.borrow())?, index)));
    if let Some((_, index)) = idle.min() {
        open.swap_remove(index);
    }
}

async fn attend(stream: Weighed, tls: Option<TlsAcceptor>, link: Link) {
    let _ = stream.0.set_nodelay(true);
    let conversation = async {
        match tls {
            None => converse(stream, &link).await,
            Some(tls) => {
                if let Ok(stream) = Box::pin(tls.accept(stream)).await {
                    Box::pin(converse(stream, &link)).await;
                }
            }
        }
    };
    tokio::select! {
        biased;
        () = conversation => {}
        () = passed(link.deadline.subscribe()) => {}
    }
}

/// Each request is answered under the newest config.
async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, link: &Link) {
    let has_asked = &Notify::new();
    let service = service_fn(|request| async move {
        has_asked.notify_one();
        link.deadline.send_replace(None);
        let server = link.changes.borrow().server.clone();
        let response = server.respond(request, &link.client).await;
        link.deadline.send_replace(Some(Instant::now() + server.settings.timeout.0));
        Ok::<_, Infallible>(response)
    });
    let mut builder = http1::Builder::new();
    builder.header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    let left_behind = async {
        // Hyper would close a new connection at once, though its request may be on its way.
        has_asked.notified().await;
        // The sender is dropped only when the server stops.
        let _ = link.changes.clone().wait_for(|serving| serving.origin() != link.origin).await;
    };
    // An error is the client's: it hung up, or does not speak HTTP.
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = left_behind => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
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
