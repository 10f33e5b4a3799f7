//! A window's stacks, cut into requests that back ends take whole or not at all.
//!
//! Pyroscope judges each series of a request by itself, keeps those that pass, and fails the request for the
//! others. A request can therefore be repeated only if it holds one series: one kind of one service.

use std::time::{Duration, SystemTime};

use crate::model::{Labels, Profile, Sample, Window};

/// A quarter of Pyroscope's limit for one profile, which also keeps encoding's memory small.
const MAX_SAMPLES: usize = 4000;
/// Half of Pyroscope's ingestion burst, and a quarter of gRPC's default limit on a message.
pub const MAX_BYTES: usize = 1 << 20;
/// Pyroscope takes profiles with the same labels and millisecond for replicas, and keeps one of them.
const APART: Duration = Duration::from_millis(1);

/// Samples of one kind and one service.
pub struct Part<'a> {
    pub profile: &'a Profile,
    pub service: &'a str,
    pub samples: &'a [&'a Sample],
    /// Later than that of the service's part before. All parts end with the profile.
    pub start: SystemTime,
}

/// Encodes the window as requests within the limits, and hands each to `out`. A `service_name`
/// in `common` replaces the samples' own.
pub fn split<'a>(
    window: &'a Window,
    common: &'a Labels,
    encode: &dyn Fn(&Part) -> Vec<u8>,
    out: &mut dyn FnMut(Vec<u8>),
) {
    let service = |sample: &&'a Sample| {
        let names = [common.get("service_name"), sample.labels.get("service_name")];
        names.into_iter().find(|name| !name.is_empty()).unwrap_or("unknown_service")
    };
    for profile in &window.profiles {
        let mut samples: Vec<_> = profile.samples.iter().collect();
        samples.sort_by_cached_key(service);
        for same in samples.chunk_by(|left, right| service(left) == service(right)) {
            let mut start = profile.start;
            let mut pending: Vec<_> = same.chunks(MAX_SAMPLES).collect();
            while let Some(samples) = pending.pop() {
                let request = encode(&Part { profile, service: service(&same[0]), samples, start });
                if request.len() <= MAX_BYTES || samples.len() == 1 {
                    out(request);
                    start += APART;
                } else {
                    pending.extend(samples.chunks(samples.len().div_ceil(2)));
                }
            }
        }
    }
}
