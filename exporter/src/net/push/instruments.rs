//! The model's counters and gauges as instruments of the OpenTelemetry SDK.

use std::{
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
        Instrument, InstrumentKind, ManualReader, Pipeline, SdkMeterProvider, Stream, Temporality,
        data::ResourceMetrics, reader::MetricReader,
    },
};

use crate::{
    export::otlp,
    model::{Family, Labels, MetricKind, Metrics, Value},
};

/// The counters and gauges of `metrics`, as the SDK's exporters take them.
///
/// A provider's resource and its limits on series are fixed, and it sets aside a table as large as the
/// limit for each instrument. So each push has a provider of its own, with room for just its series.
pub fn collect(metrics: &Arc<Metrics>, resource: &Labels) -> Result<ResourceMetrics, OTelSdkError> {
    let (reader, sizes) = (SharedReader(Arc::default()), metrics.clone());
    let provider = SdkMeterProvider::builder()
        .with_resource(Resource::builder_empty().with_attributes(attributes(resource)).build())
        .with_reader(reader.clone())
        .with_view(move |instrument: &Instrument| {
            let series = sizes.family(instrument.name())?.series.len();
            Stream::builder().with_cardinality_limit(series + 1).build().ok()
        })
        .build();
    let meter = provider.meter_with_scope(otlp::scope());
    metrics.families().for_each(|family| register(&meter, family, metrics.clone()));
    let mut collected = ResourceMetrics::default();
    reader.collect(&mut collected).map(|()| collected)
}

fn attributes(labels: &Labels) -> Vec<KeyValue> {
    labels.iter().map(|(name, value)| KeyValue::new(name.to_owned(), value.to_owned())).collect()
}

fn register(meter: &Meter, &Family { name, help, kind, .. }: &Family, metrics: Arc<Metrics>) {
    let callback = move |instrument: &dyn AsyncInstrument<f64>| {
        for (labels, value) in metrics.family(name).iter().flat_map(|family| &family.series) {
            if let Value::Number(number) = value {
                instrument.observe(*number, &attributes(labels));
            }
        }
    };
    match kind {
        MetricKind::Counter => {
            meter.f64_observable_counter(name).with_description(help).with_callback(callback).build();
        }
        MetricKind::Gauge => {
            meter.f64_observable_gauge(name).with_description(help).with_callback(callback).build();
        }
        MetricKind::Histogram => {}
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
