//! The HTTP server and the senders.

mod ask;
mod client;
mod download;
mod process;
mod push;
mod report;
mod server;
#[cfg(test)]
mod tests;
mod tls;

use std::{
    env,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::oneshot};

pub use self::{ask::ask, download::download};
use self::{
    push::{Inputs, Sinks},
    report::Report,
    server::Frontend,
};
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
    /// Takes one process's stacks of this kind, with the label `pid`, while the result lives. Both this and
    /// dropping the result block.
    fn watch_process(&self, kind: ProfileKind, pid: u32) -> Result<Box<dyn Send>, String>;
    /// Why a capture of this kind would be empty whatever happens. It may block.
    fn why_no_stacks(&self, _: ProfileKind) -> Option<String> {
        None
    }
    /// Why no stacks of this kind are recorded, if the config is the cause.
    fn why_off(&self, _: ProfileKind) -> Option<String> {
        None
    }
    /// Whether it is measuring, and has been since before this time. A recording never is.
    fn is_live_since(&self, _: SystemTime) -> bool {
        true
    }
    /// Whether the collectors have started.
    fn is_ready(&self) -> bool;
    /// What is wrong with each thread that has died or stopped making progress.
    fn failures(&self) -> Vec<String>;
    /// The bytes that are left under `limits.memory` now.
    fn spare_memory(&self) -> usize;
    /// Rereads the config file and applies it. It blocks until that is done.
    fn reload(&self) -> Result<(), String>;
}

/// The server and the sinks.
pub struct Net {
    runtime: Handle,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: Option<Running>,
    is_stopped: bool,
}

struct Running {
    report: Arc<Report>,
    frontend: Frontend,
    sinks: Sinks,
    flush_timeout: Duration,
}

/// Settings that are ready to be committed. Dropping it leaves everything as it was.
pub struct Change {
    config: Config,
    node_name: String,
    server: server::Change,
    sinks: push::Change,
}

impl Net {
    /// Serves nothing yet. Call it on the current-thread runtime that is to do the work.
    pub fn new() -> Arc<Self> {
        Arc::new(Self { runtime: Handle::current(), state: Mutex::default() })
    }

    /// Does what can fail of starting, or of a reload. `node` is the value of the `node` label. It may
    /// block, and may be called on any thread. Clients of a new address wait from now until the commit.
    pub fn prepare(&self, config: &Config, node: &str) -> Result<Change> {
        let sinks = Sinks::prepare(&Inputs { config, node, environment: &|name| env::var(name).ok() })?;
        self.prepare_with(config, node, sinks)
    }

    /// The same for a server alone, whatever sinks the environment asks for.
    pub fn prepare_without_sinks(&self, config: &Config, node: &str) -> Result<Change> {
        self.prepare_with(config, node, push::Change::default())
    }

    fn prepare_with(&self, config: &Config, node: &str, sinks: push::Change) -> Result<Change> {
        let state = self.state.lock();
        let current = state.running.as_ref().map(|running| &running.frontend);
        let server = Frontend::prepare(current, config, &self.runtime)?;
        Ok(Change { config: config.clone(), node_name: node.to_owned(), server, sinks })
    }

    /// Applies a change, on any thread. The first one starts the server, for `node`.
    pub fn commit(&self, change: Change, node: Arc<dyn Node>) {
        let Change { config, node_name, server, sinks: wanted } = change;
        let mut state = self.state.lock();
        if state.is_stopped {
            return;
        }
        let (report, mut sinks, frontend) = match state.running.take() {
            Some(Running { report, sinks, frontend, .. }) => (report, sinks, Some(frontend)),
            None => {
                let report = Arc::new(Report::new(node.clone()));
                let read = report.clone();
                let gather = Arc::new(move || read.metrics());
                (report, Sinks::new(self.runtime.clone(), node.history().clone(), gather), None)
            }
        };
        sinks.commit(wanted);
        report.update(node_name, sinks.list());
        let frontend = match frontend {
            Some(frontend) => {
                frontend.commit(server, &config);
                frontend
            }
            None => Frontend::start(server, &config, node, report.clone(), &self.runtime),
        };
        state.running =
            Some(Running { report, frontend, sinks, flush_timeout: config.export.flush_timeout.0 });
    }

    /// Stops serving, and flushes the sinks within a deadline. The last window is in the history by now.
    /// `at_the_end` is called while the sinks still have their places in it.
    pub async fn stop(&self, at_the_end: impl FnOnce()) {
        let before = std::mem::replace(&mut *self.state.lock(), State { running: None, is_stopped: true });
        if let Some(Running { frontend, mut sinks, flush_timeout, .. }) = before.running {
            drop(frontend);
            let _kept = sinks.list();
            sinks.flush(flush_timeout).await;
            at_the_end();
        }
    }
}
