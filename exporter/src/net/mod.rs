//! The HTTP server and the senders.

mod client;
mod download;
mod process;
mod push;
mod server;
mod tls;

use std::{future::Future, net::TcpListener, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::sync::oneshot;

pub use self::download::download;
use crate::{
    config::Config,
    model::{Metrics, Profile, ProfileKind},
    record::History,
};

/// The exporter, as the server and the senders see it.
pub trait Node: Send + Sync + 'static {
    /// The value of the `node` label, which every sample carries already.
    fn name(&self) -> &str;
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

/// Serves and pushes until `stop` completes, by when the last window is in the history; then
/// flushes the sinks within a deadline. Runs on a current-thread runtime.
pub async fn run(
    node: Arc<dyn Node>,
    listener: TcpListener,
    config: &Config,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let sinks = push::Sinks::start(&node, config)?;
    let serving = tokio::spawn(server::start(node, sinks.report.clone(), listener, config)?);
    stop.await;
    serving.abort();
    sinks.flush(config.export.flush_timeout.0).await;
    Ok(())
}
