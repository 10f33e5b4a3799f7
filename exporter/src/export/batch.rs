//! A window's stacks, cut into requests that back ends accept.

use crate::model::{Labels, Profile, Sample, Window};

/// A quarter of Pyroscope's limit for one profile, which also keeps encoding's memory small.
const MAX_SAMPLES: usize = 4000;
/// Half of Pyroscope's ingestion burst, and a quarter of gRPC's default limit on a message.
const MAX_BYTES: usize = 1 << 20;

/// Samples of one kind and one service.
pub struct Series<'a> {
    pub profile: &'a Profile,
    pub service: &'a str,
    pub samples: Vec<&'a Sample>,
}

type Entry<'a> = (&'a Profile, &'a str, &'a Sample);

/// Encodes the window as requests within the limits, and hands each to `out`. A `service_name`
/// in `common` replaces the samples' own.
pub fn split<'a>(
    window: &'a Window,
    common: &'a Labels,
    encode: &dyn Fn(&[Series<'a>]) -> Vec<u8>,
    out: &mut dyn FnMut(Vec<u8>),
) {
    let service = |sample: &'a Sample| {
        let names = [common.get("service_name"), sample.labels.get("service_name")];
        names.into_iter().find(|name| !name.is_empty()).unwrap_or("unknown_service")
    };
    let samples = window
        .profiles
        .iter()
        .flat_map(|profile| profile.samples.iter().map(move |sample| (profile, sample)));
    let mut entries: Vec<Entry> =
        samples.map(|(profile, sample)| (profile, service(sample), sample)).collect();
    entries.sort_unstable_by_key(key);
    entries.chunks(MAX_SAMPLES).for_each(|chunk| fit(chunk, encode, out));
}

fn key<'a>(&(profile, service, _): &Entry<'a>) -> impl Ord + use<'a> {
    (service, profile.kind)
}

fn fit<'a>(entries: &[Entry<'a>], encode: &dyn Fn(&[Series<'a>]) -> Vec<u8>, out: &mut dyn FnMut(Vec<u8>)) {
    let series = entries.chunk_by(|left, right| key(left) == key(right)).map(|same| Series {
        profile: same[0].0,
        service: same[0].1,
        samples: same.iter().map(|entry| entry.2).collect(),
    });
    let request = encode(&series.collect::<Vec<_>>());
    if request.len() <= MAX_BYTES || entries.len() == 1 {
        return out(request);
    }
    drop(request);
    entries.chunks(entries.len().div_ceil(2)).for_each(|half| fit(half, encode, out));
}
