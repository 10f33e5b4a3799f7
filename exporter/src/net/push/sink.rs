//! What every sink has: a target that a reload may replace, a record of how it is doing, and a way to wait.

use std::{
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::anyhow;
use bytes::Bytes;
use hyper::{Request, Response};
use opentelemetry_http::HttpClient;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::watch, time};

use super::{
    backend::Backend,
    wire::{Failure, Retry},
};
use crate::{
    model::{Labels, Metrics, time::unix},
    record::Cursor,
};

const EVICTED: &str = "windows left the history before the back end had taken them";
/// A loss this long after the last one is news.
const QUIET: Duration = Duration::from_secs(900);

/// What the config says about a sink.
pub struct Settings {
    pub backend: Backend,
    /// The labels, or the resource's attributes, of all that is sent.
    pub labels: Labels,
    /// The time between two windows, or between two pushes of metrics.
    pub interval: Duration,
    /// Nobody asked for this sink by name, so it is no failure if the back end has no route for it.
    pub is_optional: bool,
}

/// A sink's settings, and the connection that goes with them.
pub struct Target {
    pub settings: Settings,
    pub transport: Arc<dyn HttpClient>,
}

pub struct Sink {
    pub name: &'static str,
    /// How far a profile sink has come in the history. Metrics are cumulative and need none.
    pub cursor: Option<Arc<Cursor>>,
    state: watch::Sender<State>,
    record: Mutex<Record>,
}

struct State {
    target: Arc<Target>,
    /// Whether pilotlight is stopping, when sinks hurry.
    is_stopping: bool,
}

/// What came of one request.
pub struct Attempt {
    /// `None` if the back end was not reached, or did not answer in time.
    pub answer: Option<Response<Bytes>>,
    pub outcome: Result<(), Failure>,
}

#[derive(Default)]
struct Record {
    last_success: Option<SystemTime>,
    /// Why the latest failed request did; `None` once a whole window or push has arrived.
    error: Option<String>,
    /// When something was last given up, and why.
    last_loss: Option<(SystemTime, String)>,
    /// Whether this server has the sink's route; `None` until it has shown that.
    is_served: Option<bool>,
    requests: u64,
    failures: u64,
    sent_bytes: u64,
    rejected: u64,
    evicted: u64,
}

impl Sink {
    pub fn new(name: &'static str, target: Target, cursor: Option<Arc<Cursor>>) -> Self {
        tracing::info!("sink {name}: pushing to {}", target.settings.backend.address());
        let state = watch::Sender::new(State { target: Arc::new(target), is_stopping: false });
        Self { name, cursor, state, record: Mutex::default() }
    }

    pub fn target(&self) -> Arc<Target> {
        self.state.borrow().target.clone()
    }

    /// Takes effect with the next request. One that is under way goes on, or it might arrive twice.
    pub fn set_target(&self, target: Target) {
        let backend = &target.settings.backend;
        if !backend.is_same_server(&self.target().settings.backend) {
            tracing::info!("sink {}: pushing to {}", self.name, backend.address());
            let mut record = self.record.lock();
            (record.error, record.is_served) = (None, None);
        }
        self.state.send_modify(|state| state.target = Arc::new(target));
    }

    pub fn stop(&self) {
        self.state.send_modify(|state| state.is_stopping = true);
    }

    pub fn is_stopping(&self) -> bool {
        self.state.borrow().is_stopping
    }

    /// Waits until pilotlight is stopping.
    pub async fn stopped(&self) {
        self.until(|state| state.is_stopping).await;
    }

    /// Sleeps, but not once stopping, nor once the settings are such as `ends_pause` looks for.
    pub async fn pause(&self, duration: Duration, ends_pause: impl Fn(&Settings) -> bool) {
        let woken = self.until(|state| state.is_stopping || ends_pause(&state.target.settings));
        let _ = time::timeout(duration, woken).await;
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        // The sender lives in `self`, so this cannot fail.
        let _ = self.state.subscribe().wait_for(condition).await;
    }

    /// Tries a request once, with the target's headers and credentials.
    pub async fn send(&self, target: &Target, mut request: Request<Bytes>) -> Attempt {
        let (backend, size) = (&target.settings.backend, request.body().len());
        let exchange = async {
            request.headers_mut().extend(backend.headers()?);
            target.transport.send_bytes(request).await.map_err(anyhow::Error::from_boxed)
        };
        let answer = tokio::select! {
            biased;
            answer = exchange => answer,
            timeout = self.timed_out(backend.timeout) => Err(anyhow!("no answer within {timeout:?}")),
        };
        let outcome = match &answer {
            Ok(answer) => backend.wire.judge(answer).await,
            Err(error) => Err(Failure::new(Retry::SOON, format!("{error:#}"))),
        };
        let outcome =
            outcome.map_err(|failure| Failure { message: backend.fit_to_show(&failure.message), ..failure });
        self.note_request(&target.settings, size, &outcome);
        Attempt { answer: answer.ok(), outcome }
    }

    /// Waits for `timeout`, or for a shorter one that a reload brings meanwhile, and says which passed.
    async fn timed_out(&self, timeout: Duration) -> Duration {
        let shortened = async {
            self.until(|state| state.target.settings.backend.timeout < timeout).await;
            let shorter = self.target().settings.backend.timeout;
            time::sleep(shorter).await;
            shorter
        };
        time::timeout(timeout, shortened).await.unwrap_or(timeout)
    }

    /// The log hears of the first failure.
    fn note_request(&self, settings: &Settings, size: usize, outcome: &Result<(), Failure>) {
        let (mut record, address) = (self.record.lock(), || settings.backend.address());
        record.requests += 1;
        match outcome {
            Ok(()) => {
                (record.last_success, record.is_served) = (Some(SystemTime::now()), Some(true));
                record.sent_bytes += size as u64;
            }
            Err(failure) if failure.is_unserved && settings.is_optional && record.is_served != Some(true) => {
                record.error = None;
                if record.is_served.replace(false).is_none() {
                    tracing::info!("sink {}: paused, since the back end has no {}", self.name, address());
                }
            }
            Err(failure) => {
                record.failures += 1;
                if record.error.replace(failure.message.clone()).is_none() {
                    tracing::warn!("sink {}: {}: {}", self.name, address(), failure.message);
                }
            }
        }
    }

    /// Whether it is optional, and the back end has no route for it.
    pub fn is_paused(&self) -> bool {
        self.target().settings.is_optional && self.record.lock().is_served == Some(false)
    }

    /// A window, or a push of metrics, has arrived whole.
    pub fn note_delivered(&self) {
        if self.record.lock().error.take().is_some() {
            tracing::info!("sink {}: delivering again", self.name);
        }
    }

    /// Counts a window, or a push of metrics, of which the back end refused a part for good.
    pub fn note_rejected(&self, cause: String) {
        let mut record = self.record.lock();
        record.rejected += 1;
        record.last_loss = Some((SystemTime::now(), cause));
    }

    /// Follows the cursor's count of evicted windows. The log hears of the first of a run.
    pub fn note_evicted(&self, total: u64) {
        let mut record = self.record.lock();
        if mem::replace(&mut record.evicted, total) == total {
            return;
        }
        let before = record.last_loss.replace((SystemTime::now(), EVICTED.into()));
        if before.is_none_or(|(time, _)| time.elapsed().unwrap_or_default() > QUIET) {
            tracing::warn!("sink {}: {EVICTED}", self.name);
        }
    }

    /// Having nothing to send is a success, or an idle node would look like a broken sink.
    pub fn note_idle(&self) {
        let mut record = self.record.lock();
        if record.error.is_none() {
            record.last_success = Some(SystemTime::now());
        }
    }

    pub fn metrics(&self, out: &mut Metrics) {
        let is_paused = self.is_paused();
        let (record, labels) = (self.record.lock(), || Labels::from([("sink", self.name)]));
        let last_success = record.last_success.map_or(0.0, |time| unix(time).as_secs_f64());
        let help = "When the sink last delivered, or was healthy with nothing to send; 0 if never.";
        if !is_paused {
            out.gauge("pilotlight_sink_last_success_timestamp_seconds", help, labels(), last_success);
        }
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
        let (endpoint, is_paused) = (self.target().settings.backend.address(), self.is_paused());
        let record = self.record.lock();
        let loss = |(time, error): &(_, _)| json!({"time": unix(*time).as_secs_f64(), "error": error});
        json!({
            "name": self.name,
            "endpoint": endpoint,
            "behind_windows": self.cursor.as_deref().map(Cursor::behind),
            "last_success": record.last_success.map(|time| unix(time).as_secs_f64()),
            "error": record.error,
            "last_loss": record.last_loss.as_ref().map(loss),
            "paused": is_paused,
        })
    }
}
