//! The Prometheus text format, parsed independently of the exporter's encoder.

use std::collections::BTreeMap;

/// One line of a scrape, or one series of a query's answer.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// The name, with any `_bucket`, `_sum` or `_count`.
    pub name: String,
    /// The labels, unescaped.
    pub labels: BTreeMap<String, String>,
    /// The value.
    pub value: f64,
}

impl Sample {
    /// A label's value; empty if absent, as in Prometheus.
    pub fn label(&self, name: &str) -> &str {
        self.labels.get(name).map_or("", String::as_str)
    }

    fn parse(line: &str) -> Option<Self> {
        let (name, mut rest) = line.split_at(line.find(['{', ' '])?);
        let mut labels = BTreeMap::new();
        if let Some(inside) = rest.strip_prefix('{') {
            rest = inside;
            while !rest.starts_with('}') {
                let (key, quoted) = rest.split_once("=\"")?;
                let (value, after) = unquote(quoted)?;
                labels.insert(key.to_owned(), value);
                rest = after.trim_start_matches(',');
            }
            rest = &rest[1..];
        }
        Some(Self { name: name.to_owned(), labels, value: rest.split_whitespace().next()?.parse().ok()? })
    }
}

/// Splits text that follows an opening quote at the closing one.
fn unquote(text: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut characters = text.chars();
    loop {
        value.push(match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => match characters.next()? {
                'n' => '\n',
                escaped => escaped,
            },
            plain => plain,
        });
    }
}

/// One scrape. Methods that take `labels` match the series that have at least those.
#[derive(Clone, Debug)]
pub struct Metrics {
    /// The scrape as it came.
    pub text: String,
    /// Its samples, in order.
    pub samples: Vec<Sample>,
}

impl Metrics {
    /// Parses the text format; panics on a line that is not in it.
    #[track_caller]
    pub fn parse(text: &str) -> Self {
        let samples = text
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(|line| Sample::parse(line).unwrap_or_else(|| panic!("not a sample: {line}")))
            .collect();
        Self { text: text.to_owned(), samples }
    }

    /// The matching series.
    pub fn matching(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Sample> {
        let named = self.samples.iter().filter(|sample| sample.name == name);
        named.filter(|sample| labels.iter().all(|&(key, value)| sample.label(key) == value)).collect()
    }

    /// The sum of the matching series; 0 if there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let matching = self.matching(name, labels);
        matching.iter().fold(0.0, |sum, sample| sum + sample.value)
    }

    /// The value of the one matching series; panics if there are none or several.
    #[track_caller]
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        match self.matching(name, labels)[..] {
            [only] => only.value,
            _ => panic!("expected one {name}{labels:?} among {:#?}", self.matching(name, &[])),
        }
    }

    /// The matching classic histograms, added up. `name` has no `_bucket`.
    #[track_caller]
    pub fn histogram(&self, name: &str, labels: &[(&str, &str)]) -> Histogram {
        let mut buckets: Vec<(f64, f64)> = Vec::new();
        for sample in self.matching(&format!("{name}_bucket"), labels) {
            let bound = sample.label("le").parse().expect("a numeric `le`");
            match buckets.iter_mut().find(|(known, _)| *known == bound) {
                Some((_, count)) => *count += sample.value,
                None => buckets.push((bound, sample.value)),
            }
        }
        buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        Histogram {
            buckets,
            count: self.sum(&format!("{name}_count"), labels),
            sum: self.sum(&format!("{name}_sum"), labels),
        }
    }
}

/// A classic histogram.
#[derive(Clone, Debug, PartialEq)]
pub struct Histogram {
    /// Upper bounds in ascending order, each with its cumulative count.
    pub buckets: Vec<(f64, f64)>,
    /// The number of observations.
    pub count: f64,
    /// Their sum.
    pub sum: f64,
}

impl Histogram {
    /// The observations known to be at most `value`: the count at the last bound not above it.
    pub fn at_most(&self, value: f64) -> f64 {
        let bucket = self.buckets.iter().rfind(|(bound, _)| *bound <= value);
        bucket.map_or(0.0, |(_, count)| *count)
    }

    /// The upper bound of the bucket that holds this quantile.
    #[track_caller]
    pub fn quantile_bound(&self, quantile: f64) -> f64 {
        assert!(self.count > 0.0, "the histogram is empty");
        let rank = quantile * self.count;
        let bucket = self.buckets.iter().find(|(_, count)| *count >= rank);
        bucket.expect("a +Inf bucket").0
    }
}
