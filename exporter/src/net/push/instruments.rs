//! The model's counters and gauges as instruments of the OpenTelemetry SDK.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    time::Duration,
};

use opentelemetry::{
    KeyValue,
    metrics::{AsyncInstrument, Meter, MeterProvider},
};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    metrics::{
        InstrumentKind, ManualReader, Pipeline, SdkMeterProvider, Stream, Temporality, data::ResourceMetrics,
        reader::MetricReader,
    },
};
use parking_lot::Mutex;

use crate::{
    export::otlp,
    model::{Family, MetricKind, Metrics, Value},
};

pub struct Instruments {
    /// Dropping it would shut the reader down.
    _provider: SdkMeterProvider,
    meter: Meter,
    reader: SharedReader,
    registered: HashSet<&'static str>,
    /// What the instruments' callbacks observe; empty between collections.
    observed: Arc<Mutex<Metrics>>,
}

impl Instruments {
    /// The SDK folds an instrument's series past `max_series`, and sets aside a table of that size for each.
    pub fn new(resource: Resource, max_series: usize) -> Self {
        let reader = SharedReader(Arc::default());
        let provider = SdkMeterProvider::builder()
            .with_resource(resource)
            .with_reader(reader.clone())
            .with_view(move |_: &_| Stream::builder().with_cardinality_limit(max_series).build().ok())
            .build();
        let meter = provider.meter_with_scope(otlp::scope());
        Self { _provider: provider, meter, reader, registered: HashSet::new(), observed: Arc::default() }
    }

    /// The counters and gauges of `metrics`, as the SDK's exporters take them.
    pub fn collect(&mut self, metrics: Metrics) -> Result<ResourceMetrics, OTelSdkError> {
        for family in metrics.families() {
            if self.registered.insert(family.name) {
                self.register(family);
            }
        }
        *self.observed.lock() = metrics;
        let mut collected = ResourceMetrics::default();
        let outcome = self.reader.collect(&mut collected);
        *self.observed.lock() = Metrics::default();
        outcome.map(|()| collected)
    }

    fn register(&self, &Family { name, help, kind, .. }: &Family) {
        let observed = self.observed.clone();
        let callback = move |instrument: &dyn AsyncInstrument<f64>| {
            for (labels, value) in observed.lock().family(name).iter().flat_map(|family| &family.series) {
                if let Value::Number(number) = value {
                    let pairs =
                        labels.iter().map(|(name, value)| KeyValue::new(name.to_owned(), value.to_owned()));
                    instrument.observe(*number, &pairs.collect::<Vec<_>>());
                }
            }
        };
        match kind {
            MetricKind::Counter => {
                self.meter
                    .f64_observable_counter(name)
                    .with_description(help)
                    .with_callback(callback)
                    .build();
            }
            MetricKind::Gauge => {
                self.meter.f64_observable_gauge(name).with_description(help).with_callback(callback).build();
            }
            MetricKind::Histogram => {}
        }
    }
}

/// The provider takes its reader for itself, and the SDK's periodic reader would need a thread.
#[derive(Clone, Debug)]
struct SharedReader(Arc<ManualReader>);

impl MetricReader for SharedReader {
    fn register_pipeline(&self, pipeline: Weak<Pipeline>) {
        self.0.register_pipeline(pipeline);
    }

    fn collect(&self, into: &mut ResourceMetrics) -> OTelSdkResult {
        self.0.collect(into)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self, kind: InstrumentKind) -> Temporality {
        self.0.temporality(kind)
    }
}
