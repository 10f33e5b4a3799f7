//! The sink of OTLP metrics.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow};
use async_trait::async_trait;
use bytes::Bytes;
use hyper::{Request, header};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{MetricExporter, Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_sdk::metrics::{data::ResourceMetrics, exporter::PushMetricExporter};
use parking_lot::Mutex;
use prost::Message;
use tokio::task;

use super::{
    backoff::{Backoff, Tries, jittered},
    instruments,
    sink::{Settings, Sink, Target},
    wire::{Answer, Failure, Retry, Wire},
};
use crate::{export::otlp, model::Metrics};

/// A back end without a route for metrics is asked again after so many intervals, in case the refusal came
/// from a proxy that did not know it yet.
const PAUSED_INTERVALS: u32 = 10;

/// Reads all metrics. It may block.
pub type Gather = Arc<dyn Fn() -> Metrics + Send + Sync>;

type Retries = (Tries, Backoff);

pub struct MetricPusher {
    pub sink: Arc<Sink>,
    pub gather: Gather,
    /// When the counters and histograms began.
    pub started: SystemTime,
}

impl MetricPusher {
    /// Pushes at each interval and once more at the stop. A retry sends fresh values: they are
    /// cumulative, so they hold all that the failed push did.
    pub async fn run(self) {
        let (mut target, mut retries) = (self.sink.target(), Retries::default());
        let mut wait = jittered(target.settings.interval, 0.1, 1.0);
        loop {
            let before = target;
            let is_changed = |now: &Settings| {
                (now.interval, now.is_optional) != (before.settings.interval, before.settings.is_optional)
                    || !now.backend.is_same_server(&before.settings.backend)
            };
            self.sink.pause(wait, is_changed).await;
            target = self.sink.target();
            let (interval, is_last) = (target.settings.interval, self.sink.is_stopping());
            if is_changed(&target.settings) && !is_last {
                (wait, retries) = (jittered(interval, 0.1, 1.0), Retries::default());
                continue;
            }
            let failure = self.push(&target).await.unwrap_or_else(|error| {
                tracing::warn!("sink {}: {error:#}", self.sink.name);
                Some(Failure::new(Retry::Never, format!("{error:#}")))
            });
            if is_last {
                return;
            }
            wait = self.conclude(failure, interval, &mut retries);
        }
    }

    /// Records what came of a push, and says how long to wait for the next.
    fn conclude(&self, failure: Option<Failure>, interval: Duration, retries: &mut Retries) -> Duration {
        match failure {
            None => self.sink.note_delivered(),
            Some(failure) if failure.is_unserved && self.sink.is_paused() => {
                return interval * PAUSED_INTERVALS;
            }
            Some(failure) => match retries.0.after(failure.retry) {
                Some(asked) => return retries.1.wait(asked),
                None => self.sink.note_rejected(failure.message),
            },
        }
        *retries = Retries::default();
        interval
    }

    /// `None` if the back end took everything.
    async fn push(&self, target: &Arc<Target>) -> Result<Option<Failure>> {
        let (gather, sink, target, started) =
            (self.gather.clone(), self.sink.clone(), target.clone(), self.started);
        let collecting = task::spawn_blocking(move || {
            let (metrics, now) = (Arc::new(gather()), SystemTime::now());
            let numbers = instruments::collect(&metrics, &target.settings.labels)?;
            let histograms = Mutex::new(otlp::metrics::histograms(&metrics, started, now));
            anyhow::Ok((
                Arc::new(Push { sink, target, started, histograms, failure: Mutex::default() }),
                numbers,
            ))
        });
        let (push, numbers) = collecting.await??;
        match push.target.settings.backend.wire {
            Wire::Grpc => push.over_grpc(numbers).await,
            Wire::OtlpHttp | Wire::Connect => push.over_http(numbers).await,
        }
    }
}

/// One push, and the HTTP client of its exporter.
struct Push {
    sink: Arc<Sink>,
    target: Arc<Target>,
    started: SystemTime,
    histograms: Mutex<otlp::metrics::Histograms>,
    /// How the exporter's request failed. Its own errors do not say whether to try again, and it
    /// takes a partial success for a success.
    failure: Mutex<Option<Failure>>,
}

impl Push {
    async fn over_http(self: Arc<Self>, numbers: ResourceMetrics) -> Result<Option<Failure>> {
        let exporter = MetricExporter::builder()
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(self.target.settings.backend.url.to_string())
            .with_retry_policy(RetryPolicy::disabled())
            .with_shared_http_client(self.clone())
            .build()
            // The error may quote the URL's query.
            .map_err(|error| anyhow!(self.target.settings.backend.fit_to_show(&error.to_string())))?;
        let exported = exporter.export(&numbers).await;
        match self.failure.lock().take() {
            Some(failure) => Ok(Some(failure)),
            None => Ok(exported.map(|()| None)?),
        }
    }

    /// The library's exporter for gRPC takes no client of ours, and keeps partial successes, `RetryInfo`
    /// and the server's explanation to itself. This makes the request as that exporter does.
    async fn over_grpc(self: Arc<Self>, numbers: ResourceMetrics) -> Result<Option<Failure>> {
        let body = self.body(move || Ok(ExportMetricsServiceRequest::from(&numbers))).await?;
        Ok(self.sink.send(&self.target, self.target.settings.backend.request(body)).await.outcome.err())
    }

    /// Adds what the SDK cannot say to its request, and compresses that off the runtime's thread.
    async fn body(
        &self,
        request: impl FnOnce() -> Result<ExportMetricsServiceRequest> + Send + 'static,
    ) -> Result<Bytes> {
        let (target, started) = (self.target.clone(), self.started);
        let histograms = std::mem::take(&mut *self.histograms.lock());
        let work =
            move || target.settings.backend.body(otlp::metrics::complete(request()?, histograms, started));
        task::spawn_blocking(work).await?
    }
}

impl fmt::Debug for Push {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.sink.name)
    }
}

#[async_trait]
impl HttpClient for Push {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Answer, HttpError> {
        let (mut head, message) = request.into_parts();
        // Every request of pilotlight's has the same one.
        head.headers.remove(header::USER_AGENT);
        let body = self.body(move || Ok(ExportMetricsServiceRequest::decode(message)?)).await?;
        let attempt = self.sink.send(&self.target, Request::from_parts(head, body)).await;
        *self.failure.lock() = attempt.outcome.err();
        attempt.answer.ok_or_else(|| "the back end did not answer".into())
    }
}
