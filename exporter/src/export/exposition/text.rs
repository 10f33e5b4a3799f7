//! Prometheus's text format 0.0.4, written by its client library.

use prometheus::{
    TextEncoder,
    proto::{self, MetricType},
};

use crate::model::{Family, Histogram, Labels, MetricKind, Metrics, Value};

pub(super) fn encode(metrics: &Metrics) -> Vec<u8> {
    let mut text = String::new();
    for family in metrics.families() {
        TextEncoder::new()
            .encode_utf8(&[convert(family)], &mut text)
            .expect("every family has a name and a series");
    }
    text.into_bytes()
}

fn convert(family: &Family) -> proto::MetricFamily {
    let mut converted = proto::MetricFamily::default();
    converted.set_name(family.name.to_owned());
    converted.set_help(family.help.to_owned());
    converted.set_field_type(match family.kind {
        MetricKind::Counter => MetricType::COUNTER,
        MetricKind::Gauge => MetricType::GAUGE,
        MetricKind::Histogram => MetricType::HISTOGRAM,
    });
    converted
        .set_metric(family.series.iter().map(|(labels, value)| series(family.kind, labels, value)).collect());
    converted
}

fn series(kind: MetricKind, labels: &Labels, value: &Value) -> proto::Metric {
    let pairs = labels.iter().map(|(name, value)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_owned());
        pair
    });
    let mut metric = proto::Metric::from_label(pairs.collect());
    match value {
        Value::Histogram(values) => metric.set_histogram(histogram(values)),
        Value::Number(number) if kind == MetricKind::Counter => {
            let mut counter = proto::Counter::default();
            counter.set_value(*number);
            metric.set_counter(counter);
        }
        Value::Number(number) => {
            let mut gauge = proto::Gauge::default();
            gauge.set_value(*number);
            metric.set_gauge(gauge);
        }
    }
    metric
}

fn histogram(values: &Histogram) -> proto::Histogram {
    let buckets = values.classic().map(|(bound, count)| {
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(count);
        bucket
    });
    let mut histogram = proto::Histogram::default();
    histogram.set_sample_count(values.count());
    histogram.set_sample_sum(values.sum);
    histogram.set_bucket(buckets.collect());
    histogram
}
