//! The requests of Pyroscope's push API.

use prost::Message;
use serde::Serialize;

use super::{batch::Part, pprof};
use crate::model::Labels;

/// A `push.v1.PushRequest`. The samples' own labels travel inside each pprof, from where Pyroscope
/// adds those that the series lacks. It never lacks `service_name`, hence a series for each service.
pub fn encode(part: &Part, common: &Labels) -> Vec<u8> {
    let labels = common
        .clone()
        .with("__name__", pprof::ProfileType::from(part.profile.kind).name)
        .with("__delta__", "false")
        .with("service_name", part.service);
    let samples = vec![RawSample { pprof: pprof::encode_values(part), id: random_uuid() }];
    let series = RawProfileSeries { labels: labels.iter().map(LabelPair::from).collect(), samples };
    PushRequest { series: vec![series] }.encode_to_vec()
}

fn random_uuid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = 1)]
    series: Vec<RawProfileSeries>,
}

#[derive(Message)]
struct RawProfileSeries {
    #[prost(message, repeated, tag = 1)]
    labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = 2)]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes, tag = 1)]
    pprof: Vec<u8>,
    #[prost(string, tag = 2)]
    id: String,
}

/// `types.v1.LabelPair`.
#[derive(Message, Serialize)]
pub struct LabelPair {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    value: String,
}

impl From<(&str, &str)> for LabelPair {
    fn from((name, value): (&str, &str)) -> Self {
        Self { name: name.to_owned(), value: value.to_owned() }
    }
}
