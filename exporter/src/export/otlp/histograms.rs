//! Histograms as OTLP's exponential ones.

use std::time::SystemTime;

use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    metrics::v1::{
        AggregationTemporality, Exemplar, ExponentialHistogram, ExponentialHistogramDataPoint, Metric,
        ResourceMetrics, ScopeMetrics, exponential_histogram_data_point::Buckets, metric::Data,
    },
};
use opentelemetry_sdk::Resource;
use prost::Message;

use super::{attribute, scope};
use crate::{
    export::time::unix_nanos,
    model::{Family, Histogram, Labels, MetricKind, Metrics, Value},
};

/// An `ExportMetricsServiceRequest` with the histograms, cumulative since `start`; empty if there is none.
pub fn encode(metrics: &Metrics, resource: &Resource, start: SystemTime, now: SystemTime) -> Vec<u8> {
    let families = metrics.families().filter(|family| family.kind == MetricKind::Histogram);
    let metrics: Vec<_> = families.map(|family| metric(family, start, now)).collect();
    if metrics.is_empty() {
        return Vec::new();
    }
    let scope_metrics =
        vec![ScopeMetrics { scope: Some((scope(), None).into()), metrics, ..Default::default() }];
    let own = ResourceMetrics { resource: Some(resource.into()), scope_metrics, ..Default::default() };
    ExportMetricsServiceRequest { resource_metrics: vec![own] }.encode_to_vec()
}

fn metric(family: &Family, start: SystemTime, now: SystemTime) -> Metric {
    let points = family.series.iter().filter_map(|(labels, value)| match value {
        Value::Histogram(histogram) => Some(ExponentialHistogramDataPoint {
            start_time_unix_nano: unix_nanos(start),
            time_unix_nano: unix_nanos(now),
            ..point(labels, histogram)
        }),
        Value::Number(_) => None,
    });
    Metric {
        name: family.name.to_owned(),
        description: family.help.to_owned(),
        unit: "s".to_owned(),
        data: Some(Data::ExponentialHistogram(ExponentialHistogram {
            data_points: points.collect(),
            aggregation_temporality: AggregationTemporality::Cumulative.into(),
        })),
        ..Default::default()
    }
}

fn point(labels: &Labels, histogram: &Histogram) -> ExponentialHistogramDataPoint {
    let count = |index: i32| histogram.buckets.get(&index).copied().unwrap_or(0);
    let used = || histogram.buckets.range(Histogram::ZERO_BUCKET + 1..).map(|(&index, _)| index);
    // OTLP numbers a bucket by its lower bound, and Prometheus by its upper.
    let positive = used().next().zip(used().next_back()).map(|(first, last)| Buckets {
        offset: first - 1,
        bucket_counts: (first..=last).map(count).collect(),
    });
    let exemplars = histogram.exemplars.iter().map(|call| Exemplar {
        filtered_attributes: call.labels.iter().map(attribute).collect(),
        time_unix_nano: unix_nanos(call.time),
        value: Some(call.seconds.into()),
        ..Default::default()
    });
    ExponentialHistogramDataPoint {
        attributes: labels.iter().map(attribute).collect(),
        count: histogram.count(),
        sum: Some(histogram.sum),
        scale: Histogram::SCHEMA,
        zero_count: count(Histogram::ZERO_BUCKET),
        zero_threshold: Histogram::upper_bound(Histogram::ZERO_BUCKET),
        positive,
        exemplars: exemplars.collect(),
        ..Default::default()
    }
}
