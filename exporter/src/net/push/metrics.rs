//! The sink of OTLP metrics.

use std::{
    fmt, mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use hyper::{Request, Response};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{MetricExporter, Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    metrics::{Temporality, exporter::PushMetricExporter},
};
use parking_lot::Mutex;
use tokio::task;

use super::{
    instruments::Instruments,
    sink::{Backoff, Sink, Stop, jittered},
    wire::Retry,
};
use crate::{export::otlp::histograms, model::Metrics};

/// Reads all metrics. It may block.
pub type Gather = Arc<dyn Fn() -> Metrics + Send + Sync>;

pub struct MetricPusher {
    gather: Gather,
    instruments: Arc<Mutex<Instruments>>,
    resource: Resource,
    exporter: MetricExporter,
    transport: Arc<Transport>,
    started: SystemTime,
}

impl MetricPusher {
    pub fn new(sink: Arc<Sink>, resource: Resource, max_series: usize, gather: Gather) -> Result<Self> {
        let endpoint = sink.backend.address();
        let transport = Arc::new(Transport { sink, histograms: Mutex::default(), retry: Mutex::default() });
        let exporter = MetricExporter::builder()
            .with_temporality(Temporality::Cumulative)
            .with_http()
            .with_protocol(Protocol::HttpBinary)
            .with_endpoint(endpoint)
            .with_retry_policy(RetryPolicy::disabled())
            .with_shared_http_client(transport.clone())
            .build()?;
        let instruments = Arc::new(Mutex::new(Instruments::new(resource.clone(), max_series)));
        Ok(Self { gather, instruments, resource, exporter, transport, started: SystemTime::now() })
    }

    /// Pushes at each interval and once more at the stop. A retry sends fresh values: they are
    /// cumulative, so they hold all that the failed push did.
    pub async fn run(self, interval: Duration, mut stop: Stop) {
        let mut backoff = Backoff::default();
        let mut wait = jittered(interval, 0.1, 1.0);
        loop {
            stop.pause(wait).await;
            let is_last = stop.is_set();
            let retry = self.push().await.unwrap_or_else(|error| {
                tracing::warn!("sink {}: {error:#}", self.transport.sink.name);
                Some(Retry::Never)
            });
            if is_last {
                return;
            }
            wait = match retry.map(|retry| backoff.after(retry)) {
                Some(Some(wait)) => wait,
                settled => {
                    if settled.is_some() {
                        self.transport.sink.note_rejected();
                    }
                    backoff = Backoff::default();
                    interval
                }
            };
        }
    }

    /// `None` if the back end took everything.
    async fn push(&self) -> Result<Option<Retry>> {
        let (gather, instruments) = (self.gather.clone(), self.instruments.clone());
        let (resource, started) = (self.resource.clone(), self.started);
        let (histograms, numbers) = task::spawn_blocking(move || {
            let metrics = gather();
            (
                histograms::encode(&metrics, &resource, started, SystemTime::now()),
                instruments.lock().collect(metrics),
            )
        })
        .await?;
        *self.transport.histograms.lock() = histograms;
        self.exporter.export(&numbers?).await?;
        Ok(self.transport.retry.lock().take())
    }
}

/// Carries the exporter's requests over the sink's own connection, be that HTTP or gRPC.
struct Transport {
    sink: Arc<Sink>,
    /// A request with the histograms, which the SDK cannot take. Appended to the exporter's, it merges with it.
    histograms: Mutex<Vec<u8>>,
    /// How the latest request failed. The exporter's errors do not say whether to try again.
    retry: Mutex<Option<Retry>>,
}

impl fmt::Debug for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.sink.name)
    }
}

#[async_trait]
impl HttpClient for Transport {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let mut message = mem::take(&mut *self.histograms.lock());
        message.extend_from_slice(request.body());
        let sink = self.sink.clone();
        let body = task::spawn_blocking(move || sink.backend.body(message)).await?;
        let outcome = self.sink.send(body).await;
        *self.retry.lock() = outcome.err().map(|failure| failure.retry);
        Ok(Response::default())
    }
}
