//! What every sink has: a back end, a record of how it is doing, and a way to wait.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::watch, time};

use super::{
    backend::Backend,
    wire::{Failure, Retry},
};
use crate::{
    export::time::unix,
    model::{Labels, Metrics},
    net::client::Connection,
    record::Cursor,
};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A server that asks for a longer wait is asked again after this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// The attempts that [`Retry::FewTimes`] allows.
const FEW_TIMES: u32 = 5;

pub struct Sink {
    /// The `sink` label, and the `source` of its losses.
    pub name: &'static str,
    pub backend: Backend,
    /// A profile sink's place in the history. Metrics are cumulative and need none.
    pub cursor: Option<Cursor>,
    connection: tokio::sync::Mutex<Option<Connection>>,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    last_success: Option<SystemTime>,
    /// Why the latest request failed; `None` after a success.
    error: Option<String>,
    requests: u64,
    failures: u64,
    sent_bytes: u64,
    rejected: u64,
}

impl Sink {
    pub fn new(name: &'static str, backend: Backend, cursor: Option<Cursor>) -> Self {
        Self { name, backend, cursor, connection: Default::default(), record: Default::default() }
    }

    /// Tries a request once. The log hears of the first failure and of the recovery.
    pub async fn send(&self, body: Bytes) -> Result<(), Failure> {
        let size = body.len() as u64;
        let outcome = self.backend.send(&mut *self.connection.lock().await, body).await;
        let mut record = self.record.lock();
        record.requests += 1;
        match (&outcome, record.error.take()) {
            (Ok(()), before) => {
                record.last_success = Some(SystemTime::now());
                record.sent_bytes += size;
                if before.is_some() {
                    tracing::info!("sink {}: delivering again", self.name);
                }
            }
            (Err(failure), before) => {
                record.failures += 1;
                record.error = Some(failure.message.clone());
                if before.is_none() {
                    tracing::warn!("sink {}: {}: {}", self.name, self.backend.address(), failure.message);
                }
            }
        }
        outcome
    }

    /// Counts a window, or a push of metrics, of which the back end refused a part for good.
    pub fn note_rejected(&self) {
        self.record.lock().rejected += 1;
    }

    /// Having nothing to send is a success, or an idle node would look like a broken sink.
    pub fn note_idle(&self) {
        let mut record = self.record.lock();
        if record.error.is_none() {
            record.last_success = Some(SystemTime::now());
        }
    }

    pub fn metrics(&self, out: &mut Metrics) {
        let (record, labels) = (self.record.lock(), || Labels::from([("sink", self.name)]));
        let last_success = record.last_success.map_or(0.0, |time| unix(time).as_secs_f64());
        let help = "When the sink last delivered, or was healthy with nothing to send; 0 if never.";
        out.gauge("pilotlight_sink_last_success_timestamp_seconds", help, labels(), last_success);
        for (name, help, value) in [
            ("pilotlight_sink_requests_total", "Requests tried.", record.requests),
            ("pilotlight_sink_failures_total", "Requests that failed, retried or not.", record.failures),
            ("pilotlight_sink_sent_bytes_total", "Bytes of the request bodies delivered.", record.sent_bytes),
        ] {
            out.counter(name, help, labels(), value as f64);
        }
        out.lost(self.name, "rejected", record.rejected);
        if let Some(cursor) = &self.cursor {
            let help = "Windows that the sink has yet to deliver.";
            out.gauge("pilotlight_sink_behind_windows", help, labels(), cursor.behind() as f64);
            out.lost(self.name, "evicted", cursor.missed());
        }
    }

    pub fn status(&self) -> serde_json::Value {
        let record = self.record.lock();
        json!({
            "name": self.name,
            "endpoint": self.backend.address(),
            "behind_windows": self.cursor.as_ref().map(Cursor::behind),
            "last_success": record.last_success.map(|time| unix(time).as_secs_f64()),
            "error": record.error,
        })
    }
}

/// Whether pilotlight is stopping, when sinks hurry.
#[derive(Clone)]
pub struct Stop(pub watch::Receiver<bool>);

impl Stop {
    pub fn is_set(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn wait(&mut self) {
        // The sender is dropped only when all is over.
        let _ = self.0.wait_for(|&stopping| stopping).await;
    }

    /// Sleeps, but not once stopping.
    pub async fn pause(&mut self, duration: Duration) {
        let _ = time::timeout(duration, self.wait()).await;
    }
}

/// A random duration between two multiples of `base`, so that a fleet's nodes do not move in step.
pub fn jittered(base: Duration, least: f64, most: f64) -> Duration {
    base.mul_f64(least + (most - least) * fastrand::f64())
}

/// Growing waits between the attempts at one request.
#[derive(Default)]
pub struct Backoff {
    attempts: u32,
    doubtful: u32,
}

impl Backoff {
    /// How long to wait after a failure; `None` to give up.
    pub fn after(&mut self, retry: Retry) -> Option<Duration> {
        self.doubtful += u32::from(retry == Retry::FewTimes);
        let asked = match retry {
            Retry::After(asked) => asked.min(MAX_RETRY_AFTER),
            Retry::FewTimes if self.doubtful < FEW_TIMES => Duration::ZERO,
            Retry::FewTimes | Retry::Never => return None,
        };
        let own = (FIRST_BACKOFF * (1 << self.attempts.min(8))).min(MAX_BACKOFF);
        self.attempts += 1;
        Some(jittered(asked, 1.0, 1.5).max(jittered(own, 0.5, 1.0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fleet_that_failed_together_does_not_return_together() {
        let wait_after_outage = |_| {
            let mut backoff = Backoff::default();
            (0..20).map(|_| backoff.after(Retry::SOON).unwrap()).last().unwrap().as_secs()
        };
        let waits: Vec<u64> = (0..200).map(wait_after_outage).collect();
        assert!(waits.iter().all(|wait| (15..=30).contains(wait)), "{waits:?}");
        let busiest_second =
            (15..=30).map(|second| waits.iter().filter(|&&wait| wait == second).count()).max();
        assert!(busiest_second < Some(60), "{waits:?}");
    }

    #[test]
    fn a_request_that_may_be_at_fault_is_given_up() {
        let mut backoff = Backoff::default();
        assert_eq!(std::iter::from_fn(|| backoff.after(Retry::FewTimes)).count(), 4);
    }
}
