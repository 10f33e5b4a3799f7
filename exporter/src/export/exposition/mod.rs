//! The three formats of `/metrics`.

mod openmetrics;
mod protobuf;
mod text;

use crate::model::{Exemplar, Histogram, Metrics};

/// The most characters that an exemplar's label names and values may have together.
const MAX_EXEMPLAR_CHARACTERS: usize = 128;

/// A format that Prometheus scrapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Classic buckets only.
    Text,
    /// With exemplars.
    OpenMetrics,
    /// With exemplars and native histograms.
    Protobuf,
}

impl Format {
    /// The format with the highest weight in an `Accept` header; text if it names none.
    pub fn negotiate(accept: &str) -> Self {
        let offers = accept.split(',').filter_map(offer).filter(|(_, weight)| *weight > 0.0);
        let best = offers.reduce(|best, next| if next.1 > best.1 { next } else { best });
        best.map_or(Self::Text, |(format, _)| format)
    }

    /// The value of the `Content-Type` header.
    pub fn content_type(self) -> &'static str {
        match self {
            Self::Text => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Protobuf => {
                "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited"
            }
        }
    }

    /// The metrics in this format.
    pub fn encode(self, metrics: &Metrics) -> Vec<u8> {
        match self {
            Self::Text => text::encode(metrics),
            Self::OpenMetrics => openmetrics::encode(metrics),
            Self::Protobuf => protobuf::encode(metrics),
        }
    }
}

/// One media range of an `Accept` header, with its weight, if it is one of ours.
fn offer(range: &str) -> Option<(Format, f32)> {
    let parts = || range.split(';').map(str::trim);
    let parameter = |name: &str| parts().find_map(|part| part.strip_prefix(name)?.strip_prefix('='));
    let format = match parts().next()? {
        "application/vnd.google.protobuf"
            if parameter("proto") == Some("io.prometheus.client.MetricFamily")
                && parameter("encoding") == Some("delimited") =>
        {
            Format::Protobuf
        }
        "application/openmetrics-text" if matches!(parameter("version"), None | Some("1.0.0" | "0.0.1")) => {
            Format::OpenMetrics
        }
        "text/plain" | "text/*" | "*/*" => Format::Text,
        _ => return None,
    };
    Some((format, parameter("q").map_or(Some(1.0), |weight| weight.parse().ok())?))
}

/// A classic bucket.
struct Bucket<'a> {
    bound: f64,
    cumulative: u64,
    /// The newest exemplar between the bound before and this one.
    exemplar: Option<&'a Exemplar>,
}

/// The classic buckets, the infinite one included.
fn classic_buckets(histogram: &Histogram) -> impl Iterator<Item = Bucket<'_>> {
    let mut below = f64::NEG_INFINITY;
    histogram.classic().chain([(f64::INFINITY, histogram.count())]).map(move |(bound, cumulative)| {
        let exemplar = exemplars(histogram).rfind(|call| call.seconds > below && call.seconds <= bound);
        below = bound;
        Bucket { bound, cumulative, exemplar }
    })
}

/// The exemplars that Prometheus accepts, the newest last.
fn exemplars(histogram: &Histogram) -> impl DoubleEndedIterator<Item = &Exemplar> {
    histogram.exemplars.iter().filter(|exemplar| {
        let lengths = exemplar.labels.iter().map(|(name, value)| name.len() + value.chars().count());
        lengths.sum::<usize>() <= MAX_EXEMPLAR_CHARACTERS
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_heaviest_format_that_we_have_is_chosen() {
        let protobuf =
            "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited";
        let open = "application/openmetrics-text;version=1.0.0;escaping=allow-utf-8";
        for (accept, format) in [
            (format!("{protobuf};q=0.6,{open};q=0.5,*/*;q=0.1"), Format::Protobuf),
            (format!("{protobuf};q=0.4, {open};q=0.5"), Format::OpenMetrics),
            (format!("{open};q=0"), Format::Text),
            ("application/openmetrics-text;version=2.0.0,text/plain;q=0.1".into(), Format::Text),
            ("application/vnd.google.protobuf;encoding=text".into(), Format::Text),
            (String::new(), Format::Text),
        ] {
            assert_eq!(Format::negotiate(&accept), format, "{accept}");
        }
    }
}
