//! The HTTP server and the senders.

mod client;
mod download;
mod process;
mod push;
mod server;
mod tls;

use std::{
    convert::Infallible,
    io::ErrorKind,
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use tokio::{sync::oneshot, task::JoinHandle};

pub use self::download::download;
use crate::{
    config::Config,
    model::{Metrics, Profile, ProfileKind},
    record::History,
};

/// The exporter, as the server and the senders see it.
pub trait Node: Send + Sync + 'static {
    /// The current metrics of the collectors. It may block for some milliseconds.
    fn metrics(&self) -> Metrics;
    /// The keys of `/status`, but for the sinks.
    fn status(&self) -> serde_json::Map<String, serde_json::Value>;
    /// The recent windows.
    fn history(&self) -> &Arc<History>;
    /// The stacks of exactly the next `duration`. Dropping the receiver cancels it.
    fn capture(&self, kind: ProfileKind, duration: Duration) -> oneshot::Receiver<Profile>;
    /// Whether the collectors have started.
    fn is_ready(&self) -> bool;
    /// Rereads the config file and applies it. It blocks until that is done.
    fn reload(&self) -> Result<(), String>;
}

/// The server and the sinks.
pub struct Net {
    running: Mutex<Option<(JoinHandle<Infallible>, push::Sinks, Duration)>>,
}

/// Settings that are ready to be committed. Dropping it leaves everything as it was.
pub struct Change {
    config: Config,
    node: String,
    listener: Option<TcpListener>,
}

impl Net {
    /// Serves nothing yet. Call it on the current-thread runtime that is to do the work.
    pub fn new() -> Arc<Self> {
        Arc::new(Self { running: Mutex::default() })
    }

    /// Does what can fail of starting, or of a reload. `node` is the value of the `node` label. It may
    /// block, and may be called on any thread.
    pub fn prepare(&self, config: &Config, node: &str) -> Result<Change> {
        let listener = self.running.lock().is_none().then(|| bind(config.listen)).transpose()?;
        Ok(Change { config: config.clone(), node: node.to_owned(), listener })
    }

    /// Applies a change, on any thread.
    pub fn commit(&self, Change { config, node: name, listener }: Change, node: Arc<dyn Node>) {
        let Some(listener) = listener else { return };
        let start = || {
            let scheme = if config.server.tls.is_some() { "https" } else { "http" };
            eprintln!("pilotlight: listening on {scheme}://{}", listener.local_addr()?);
            let sinks = push::Sinks::start(&node, name, &config)?;
            let serving = tokio::spawn(server::start(node, sinks.report.clone(), listener, &config)?);
            anyhow::Ok((serving, sinks, config.export.flush_timeout.0))
        };
        *self.running.lock() = Some(start().unwrap_or_else(|error| {
            eprintln!("pilotlight: {error:#}");
            std::process::exit(1)
        }));
    }

    /// Stops serving, and flushes the sinks within a deadline. The last window is in the history by now.
    pub async fn stop(&self) {
        let Some((serving, sinks, deadline)) = self.running.lock().take() else { return };
        serving.abort();
        sinks.flush(deadline).await;
    }
}

fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        let port = address.port();
        let cause = match error.kind() {
            ErrorKind::AddrInUse => {
                format!("port {port} is in use; stop what holds it, or pick another with --listen")
            }
            ErrorKind::PermissionDenied => {
                format!("port {port} needs CAP_NET_BIND_SERVICE; pick one above 1023 with --listen")
            }
            ErrorKind::AddrNotAvailable => {
                "this machine has no such address; pick another with --listen".into()
            }
            _ => error.to_string(),
        };
        anyhow!("cannot listen on {address}: {cause}")
    })
}
