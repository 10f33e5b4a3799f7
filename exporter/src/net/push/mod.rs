//! The sinks. Each is a task with a connection of its own, so none waits for another.

mod backend;
mod backoff;
mod causes;
mod grpc;
mod instruments;
mod metrics;
mod otlp_settings;
mod parcel;
mod profiles;
mod sink;
mod sinks;
#[cfg(test)]
mod tests;
mod transport;
mod wire;

use std::{
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result};
use tokio::{
    runtime::Handle,
    task::JoinHandle,
    time::{self, Instant},
};

pub use self::{metrics::Gather, sink::Sink, sinks::Inputs};
use self::{
    metrics::MetricPusher,
    profiles::ProfilePusher,
    sink::{Settings, Target},
    sinks::{Content, SinkKind},
    transport::Connect,
};
use crate::record::{Cursor, History};

/// The running sinks.
pub struct Sinks {
    runtime: Handle,
    history: Arc<History>,
    gather: Gather,
    connect: Connect,
    /// When the cumulative metrics began.
    started: SystemTime,
    running: Vec<Running>,
}

/// The sinks that a config asks for, with settings that have been checked.
#[derive(Default)]
pub struct Change(Vec<(&'static SinkKind, Settings)>);

/// Ends when it is dropped.
struct Running {
    sink: Arc<Sink>,
    task: JoinHandle<()>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
        if let Some(behind @ 1..) = self.sink.cursor.as_deref().map(Cursor::behind) {
            tracing::warn!("sink {}: stopping with {behind} windows undelivered", self.sink.name);
        }
    }
}

impl Sinks {
    /// None runs until the first commit.
    pub fn new(runtime: Handle, history: Arc<History>, gather: Gather) -> Self {
        let connect = Box::new(transport::over_network);
        Self { runtime, history, gather, connect, started: SystemTime::now(), running: Vec::new() }
    }

    /// Finds the sinks that the config and the environment ask for, and the mistakes in their settings.
    pub fn prepare(inputs: &Inputs) -> Result<Change> {
        let mut wanted = Vec::new();
        for kind in sinks::ALL {
            if let Some(settings) = (kind.settings)(inputs)? {
                settings.backend.check().with_context(|| format!("sink {}", kind.name))?;
                wanted.push((kind, settings));
            }
        }
        Ok(Change(wanted))
    }

    /// Starts and ends sinks. One that stays keeps its task, its counters and its cursor.
    pub fn commit(&mut self, change: Change) {
        let mut before = mem::take(&mut self.running);
        for (kind, settings) in change.0 {
            let target = Target { transport: (self.connect)(&settings.backend), settings };
            let running = match before.iter().position(|running| running.sink.name == kind.name) {
                Some(index) => {
                    before[index].sink.set_target(target);
                    before.swap_remove(index)
                }
                None => self.start(kind, target),
            };
            self.running.push(running);
        }
    }

    pub fn list(&self) -> Vec<Arc<Sink>> {
        self.running.iter().map(|running| running.sink.clone()).collect()
    }

    /// Delivers what is left, for no longer than `timeout`, and logs what could not be.
    pub async fn flush(&mut self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        self.running.iter().for_each(|running| running.sink.stop());
        for mut running in self.running.drain(..) {
            // Dropping it reports what was left.
            let _ = time::timeout_at(deadline, &mut running.task).await;
        }
    }

    fn start(&self, kind: &SinkKind, target: Target) -> Running {
        match kind.content {
            Content::Profiles(encode) => {
                let cursor = Arc::new(self.history.cursor_of(kind.name));
                let sink = Arc::new(Sink::new(kind.name, target, Some(cursor.clone())));
                let pusher = ProfilePusher::new(sink.clone(), cursor, encode);
                Running { sink, task: self.runtime.spawn(pusher.run()) }
            }
            Content::Metrics => {
                let sink = Arc::new(Sink::new(kind.name, target, None));
                let pusher =
                    MetricPusher { sink: sink.clone(), gather: self.gather.clone(), started: self.started };
                Running { sink, task: self.runtime.spawn(pusher.run()) }
            }
        }
    }
}
