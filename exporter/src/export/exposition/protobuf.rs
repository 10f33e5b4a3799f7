//! Length-delimited `io.prometheus.client.MetricFamily` messages, the only format with native histograms.

use prost::Message;

use super::{classic_buckets, exemplars};
use crate::model::{self, Labels, MetricKind, Metrics, Value, time::unix};

pub(super) fn encode(metrics: &Metrics) -> Vec<u8> {
    let mut bytes = Vec::new();
    for family in metrics.families() {
        let message = MetricFamily {
            name: family.name.to_owned(),
            help: family.help.to_owned(),
            kind: match family.kind {
                MetricKind::Counter => COUNTER,
                MetricKind::Gauge => GAUGE,
                MetricKind::Histogram => HISTOGRAM,
            },
            metrics: family.series.iter().map(|(labels, value)| series(family.kind, labels, value)).collect(),
        };
        message.encode_length_delimited(&mut bytes).expect("a Vec takes any write");
    }
    bytes
}

fn series(kind: MetricKind, labels: &Labels, value: &Value) -> Metric {
    let mut metric = Metric { labels: pairs(labels), ..Default::default() };
    match *value {
        Value::Number(value) if kind == MetricKind::Counter => metric.counter = Some(Number { value }),
        Value::Number(value) => metric.gauge = Some(Number { value }),
        Value::Histogram(ref values) => metric.histogram = Some(histogram(values)),
    }
    metric
}

fn pairs(labels: &Labels) -> Vec<LabelPair> {
    labels.iter().map(|(name, value)| LabelPair { name: name.to_owned(), value: value.to_owned() }).collect()
}

fn histogram(values: &model::Histogram) -> Histogram {
    const ZERO: i32 = model::Histogram::ZERO_BUCKET;
    let classic = classic_buckets(values).map(|bucket| Bucket {
        cumulative_count: bucket.cumulative,
        upper_bound: bucket.bound,
        exemplar: bucket.exemplar.map(exemplar),
    });
    let mut histogram = Histogram {
        count: values.count(),
        sum: values.sum,
        buckets: classic.collect(),
        schema: model::Histogram::SCHEMA,
        // A positive threshold is also how Prometheus 2 recognises an empty histogram as native.
        zero_threshold: model::Histogram::upper_bound(ZERO),
        zero_count: values.buckets.get(&ZERO).copied().unwrap_or(0),
        exemplars: exemplars(values).map(exemplar).collect(),
        ..Default::default()
    };
    let (mut next_index, mut last_count) = (0, 0);
    for (&index, &count) in values.buckets.range(ZERO + 1..) {
        match histogram.positive_spans.last_mut() {
            Some(span) if index == next_index => span.length += 1,
            _ => histogram.positive_spans.push(BucketSpan { offset: index - next_index, length: 1 }),
        }
        histogram.positive_deltas.push(count.wrapping_sub(last_count) as i64);
        (next_index, last_count) = (index + 1, count);
    }
    histogram
}

fn exemplar(call: &model::Exemplar) -> Exemplar {
    let time = unix(call.time);
    Exemplar {
        labels: pairs(&call.labels),
        value: call.seconds,
        timestamp: Some(Timestamp { seconds: time.as_secs() as i64, nanos: time.subsec_nanos() as i32 }),
    }
}

// The schema is proto2, where readers can tell a zero from an absent field. `required` writes zeros.
const COUNTER: i32 = 0;
const GAUGE: i32 = 1;
const HISTOGRAM: i32 = 4;

#[derive(Message)]
struct MetricFamily {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    help: String,
    #[prost(int32, required, tag = 3)]
    kind: i32,
    #[prost(message, repeated, tag = 4)]
    metrics: Vec<Metric>,
}

#[derive(Message)]
struct Metric {
    #[prost(message, repeated, tag = 1)]
    labels: Vec<LabelPair>,
    #[prost(message, optional, tag = 2)]
    gauge: Option<Number>,
    #[prost(message, optional, tag = 3)]
    counter: Option<Number>,
    #[prost(message, optional, tag = 7)]
    histogram: Option<Histogram>,
}

#[derive(Message)]
struct LabelPair {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    value: String,
}

#[derive(Message)]
struct Number {
    #[prost(double, required, tag = 1)]
    value: f64,
}

#[derive(Message)]
struct Histogram {
    #[prost(uint64, required, tag = 1)]
    count: u64,
    #[prost(double, required, tag = 2)]
    sum: f64,
    #[prost(message, repeated, tag = 3)]
    buckets: Vec<Bucket>,
    #[prost(sint32, tag = 5)]
    schema: i32,
    #[prost(double, tag = 6)]
    zero_threshold: f64,
    #[prost(uint64, required, tag = 7)]
    zero_count: u64,
    #[prost(message, repeated, tag = 12)]
    positive_spans: Vec<BucketSpan>,
    #[prost(sint64, repeated, tag = 13)]
    positive_deltas: Vec<i64>,
    #[prost(message, repeated, tag = 16)]
    exemplars: Vec<Exemplar>,
}

#[derive(Message)]
struct Bucket {
    #[prost(uint64, required, tag = 1)]
    cumulative_count: u64,
    #[prost(double, required, tag = 2)]
    upper_bound: f64,
    #[prost(message, optional, tag = 3)]
    exemplar: Option<Exemplar>,
}

#[derive(Message)]
struct BucketSpan {
    /// The first span's index; for later ones, the gap since the span before.
    #[prost(sint32, required, tag = 1)]
    offset: i32,
    #[prost(uint32, tag = 2)]
    length: u32,
}

#[derive(Message)]
struct Exemplar {
    #[prost(message, repeated, tag = 1)]
    labels: Vec<LabelPair>,
    #[prost(double, tag = 2)]
    value: f64,
    #[prost(message, optional, tag = 3)]
    timestamp: Option<Timestamp>,
}

#[derive(Message)]
struct Timestamp {
    #[prost(int64, tag = 1)]
    seconds: i64,
    #[prost(int32, tag = 2)]
    nanos: i32,
}
