//! What the SDK cannot put in a request of metrics: histograms that were counted elsewhere, and the
//! time at which counting began.

use std::time::SystemTime;

use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    metrics::v1::{
        AggregationTemporality, Exemplar, ExponentialHistogram, ExponentialHistogramDataPoint, Gauge, Metric,
        Sum, exponential_histogram_data_point::Buckets, metric::Data,
    },
};
use prost::Message;

use super::attribute;
use crate::model::{Family, Histogram, Labels, MetricKind, Metrics, Value, time::unix_nanos};

/// The histograms of one moment.
#[derive(Default)]
pub struct Histograms(Vec<Metric>);

/// The histograms of `metrics`, cumulative since `start`.
pub fn histograms(metrics: &Metrics, start: SystemTime, now: SystemTime) -> Histograms {
    let families = metrics.families().filter(|family| family.kind == MetricKind::Histogram);
    Histograms(families.map(|family| metric(family, start, now)).collect())
}

/// Encodes the SDK's request with the histograms in it, and with `start` as the time at which its
/// counters began. The SDK gives the time at which it first heard of them, and takes no other.
pub fn complete(
    mut request: ExportMetricsServiceRequest,
    histograms: Histograms,
    start: SystemTime,
) -> Vec<u8> {
    for own in &mut request.resource_metrics {
        for metric in own.scope_metrics.iter_mut().flat_map(|scope| &mut scope.metrics) {
            if let Some(Data::Sum(Sum { data_points, .. }) | Data::Gauge(Gauge { data_points })) =
                &mut metric.data
            {
                data_points.iter_mut().for_each(|point| point.start_time_unix_nano = unix_nanos(start));
            }
        }
    }
    // It always has pilotlight's one scope, if only for `pilotlight_build_info`.
    if let Some(scope) = request.resource_metrics.iter_mut().flat_map(|own| &mut own.scope_metrics).next() {
        scope.metrics.extend(histograms.0);
    }
    request.encode_to_vec()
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
