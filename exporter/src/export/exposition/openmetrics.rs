//! OpenMetrics 1.0.

use std::fmt::{self, Display, Formatter, Write};

use super::classic_buckets;
use crate::model::{Family, Histogram, Labels, MetricKind, Metrics, Value, time::unix};

pub(super) fn encode(metrics: &Metrics) -> Vec<u8> {
    let mut text = String::new();
    metrics
        .families()
        .try_for_each(|family| write_family(&mut text, family))
        .expect("a String takes any write");
    text.push_str("# EOF\n");
    text.into_bytes()
}

fn write_family(out: &mut String, family: &Family) -> fmt::Result {
    let (base, kind) = match family.kind {
        MetricKind::Counter => (family.name.strip_suffix("_total").unwrap_or(family.name), "counter"),
        MetricKind::Gauge => (family.name, "gauge"),
        MetricKind::Histogram => (family.name, "histogram"),
    };
    writeln!(out, "# HELP {base} {}\n# TYPE {base} {kind}", Escaped(family.help))?;
    family.series.iter().try_for_each(|(labels, value)| match value {
        Value::Number(number) => writeln!(out, "{}{} {}", family.name, Braced(labels, None), Number(*number)),
        Value::Histogram(histogram) => write_histogram(out, base, labels, histogram),
    })
}

fn write_histogram(out: &mut String, name: &str, labels: &Labels, histogram: &Histogram) -> fmt::Result {
    for bucket in classic_buckets(histogram) {
        write!(out, "{name}_bucket{} {}", Braced(labels, Some(bucket.bound)), bucket.cumulative)?;
        if let Some(call) = bucket.exemplar.filter(|call| !call.labels.is_empty()) {
            write!(
                out,
                " # {} {} {:.3}",
                Braced(&call.labels, None),
                call.seconds,
                unix(call.time).as_secs_f64()
            )?;
        }
        out.push('\n');
    }
    let labels = Braced(labels, None);
    writeln!(out, "{name}_sum{labels} {}\n{name}_count{labels} {}", Number(histogram.sum), histogram.count())
}

/// Labels and a bucket's bound in braces; nothing if there are none.
struct Braced<'a>(&'a Labels, Option<f64>);

impl Display for Braced<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let mut separator = '{';
        for (name, value) in self.0.iter() {
            write!(out, "{separator}{name}=\"{}\"", Escaped(value))?;
            separator = ',';
        }
        match self.1 {
            Some(bound) => write!(out, "{separator}le=\"{}\"}}", Number(bound)),
            None if self.0.is_empty() => Ok(()),
            None => out.write_char('}'),
        }
    }
}

/// Spelt as in the text format, so that `le` is the same label in both.
struct Number(f64);

impl Display for Number {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self.0 {
            f64::INFINITY => out.write_str("+Inf"),
            f64::NEG_INFINITY => out.write_str("-Inf"),
            number => number.fmt(out),
        }
    }
}

struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '\\' => out.write_str(r"\\"),
            '"' => out.write_str("\\\""),
            '\n' => out.write_str(r"\n"),
            _ => out.write_char(character),
        })
    }
}
