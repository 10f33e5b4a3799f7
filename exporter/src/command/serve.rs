//! `pilotlight serve`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::{engine, node::Exporter, targets::TargetArgs};
use crate::{
    config::{Config, value::Listen},
    host::{Host, privilege},
    net::Net,
};

/// With `export.flush_timeout` and the data folder's time, less than the 30 s that Kubernetes gives a pod to stop.
const LAST_WINDOW_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, clap::Args)]
pub struct Args {
    /// The config file [default: CPU stacks, a net_rx_action probe and packet drops]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The address and port to listen on [default: 127.0.0.1:9947]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// The data folder, in place of storage.dir [default: $STATE_DIRECTORY; without it, memory only]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Reload when the config file's content changes, as it does in a mounted ConfigMap
    #[arg(long, requires = "config")]
    pub watch_config: bool,
    #[command(flatten)]
    targets: TargetArgs,
}

impl Args {
    /// The config file, or the default, with the flags laid over it.
    pub fn load(&self) -> Result<Config> {
        let mut config = self.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
        config.listen = self.listen.map_or(config.listen, |listen| listen.0);
        config.storage.dir = self.data_dir.clone().or(config.storage.dir);
        self.targets.apply(&mut config.targets)?;
        Ok(config)
    }
}

pub fn run(args: Args) -> Result<()> {
    let config = args.load()?;
    privilege::require_tracing(&Host::own())?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        // Past the usual interval of scrapes, so that each does not start a thread.
        .thread_keep_alive(Duration::from_secs(90))
        .build()?;
    let served = runtime.block_on(serve(args, config));
    runtime.shutdown_background();
    served
}

async fn serve(args: Args, config: Config) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let net = Net::new();
    let exporter = Exporter::start(args, &engine::settings(config, false), Arc::clone(&net))?;
    loop {
        tokio::select! {
            _ = interrupt.recv() => break,
            _ = terminate.recv() => break,
            _ = hangup.recv() => exporter.reload_soon(),
        }
    }
    tracing::info!("stopping");
    let own = exporter.clone();
    let closing = tokio::task::spawn_blocking(move || own.close_last_window());
    if tokio::time::timeout(LAST_WINDOW_PATIENCE, closing).await.is_err() {
        tracing::warn!("the last window is lost, since it was not complete after {LAST_WINDOW_PATIENCE:?}");
    }
    net.stop(|| exporter.flush_store()).await;
    Ok(())
}
