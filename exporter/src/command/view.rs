//! `pilotlight view`.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use serde_json::json;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

use super::node::history_status;
use crate::{
    collect::{self, Status},
    config::{
        Config,
        value::{Listen, Size},
    },
    model::{Metrics, Profile, ProfileKind, time::between},
    net::{Net, Node},
    record::{History, store::Recording},
};

/// Somebody is waiting for the answers, and no node has to be spared.
const MEMORY: Size = Size(1 << 30);
/// An exporter may still be writing to a data folder.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// The page opens with this much of the end.
const SHOWN_FIRST: Duration = Duration::from_secs(3600);
const NOT_LIVE: &str = "this is a recording, which has only the past; ask with from= and until=";

#[derive(clap::Args)]
pub struct Args {
    /// An incident's bundle, or a data folder
    #[arg(value_name = "FILE|DIR")]
    path: PathBuf,
    /// The address and port to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9948")]
    listen: Listen,
}

struct Viewer {
    recording: Recording,
    name: String,
}

/// Opens a bundle or a data folder.
pub fn open(path: &Path) -> Result<Recording> {
    let history = History::new(Duration::ZERO);
    collect::ALL.iter().for_each(|collector| collector.declare_to(&history));
    Recording::open(path, history)
}

pub fn run(args: Args) -> Result<()> {
    let viewer = Arc::new(Viewer { recording: open(&args.path)?, name: args.path.display().to_string() });
    let mut config = Config { listen: args.listen.0, ..Config::default() };
    config.limits.memory = MEMORY;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let net = Net::new();
        net.commit(net.prepare_without_sinks(&config, &viewer.recording.node)?, viewer.clone());
        loop {
            tokio::select! {
                _ = interrupt.recv() => return Ok(()),
                _ = terminate.recv() => return Ok(()),
                () = tokio::time::sleep(REFRESH_INTERVAL), if args.path.is_dir() => {
                    let own = viewer.clone();
                    tokio::task::spawn_blocking(move || own.recording.refresh());
                }
            }
        }
    });
    runtime.shutdown_background();
    served
}

impl Node for Viewer {
    fn metrics(&self) -> Metrics {
        Metrics::default()
    }

    fn status(&self) -> Status {
        let (Recording { node, kernel, .. }, history) = (&self.recording, self.history());
        let newest = history.reach().and_then(|(from, until)| history.spans(from, until).pop());
        let window = newest.map_or(Duration::ZERO, |(start, end)| between(start, end));
        let own = json!({"version": env!("CARGO_PKG_VERSION"), "node": node, "kernel": kernel, "ready": true, "recording": self.name});
        let mut status = own.as_object().cloned().unwrap_or_default();
        status.extend(history_status(history, window, SHOWN_FIRST));
        status
    }

    fn history(&self) -> &Arc<History> {
        &self.recording.history
    }

    fn is_live_since(&self, _: SystemTime) -> bool {
        false
    }

    fn capture(&self, _: ProfileKind, _: Duration) -> oneshot::Receiver<Profile> {
        oneshot::channel().1
    }

    fn watch_process(&self, _: ProfileKind, _: u32) -> Result<Box<dyn Send>, String> {
        Err(NOT_LIVE.into())
    }

    fn why_no_stacks(&self, _: ProfileKind) -> Option<String> {
        Some(NOT_LIVE.into())
    }

    fn is_ready(&self) -> bool {
        true
    }

    fn failures(&self) -> Vec<String> {
        Vec::new()
    }

    fn spare_memory(&self) -> usize {
        MEMORY.0 as usize
    }

    fn reload(&self) -> Result<(), String> {
        self.recording.refresh().map_err(|error| format!("{error:#}"))
    }
}
