//! One window as a file: lines of JSON, each a gzip member of its own. The first line has all but the
//! stacks, so most queries read no further.

use std::{
    collections::BTreeMap,
    hash::Hash,
    io::{Read, Write},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, bufread::GzDecoder, write::GzEncoder};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::format::{self, VERSION};
use crate::{
    model::{
        Frame, Increase, Labels, Latency, Line, Module, Observation, Profile, ProfileKind, Sample, Stack,
        Window, time::as_nanos,
    },
    record::{Detail, Vocabulary, interner::Interner},
};

const MAX_LINE_BYTES: u64 = 64 << 20;

/// A number in a row is the index of a row of another table, unless its name says otherwise.
#[derive(Serialize, Deserialize)]
struct Head {
    format: u32,
    #[serde(with = "as_nanos")]
    start: SystemTime,
    #[serde(with = "as_nanos")]
    end: SystemTime,
    labels: Vec<Arc<Labels>>,
    /// For each counter: labels, and the amount.
    increases: BTreeMap<String, Vec<(usize, f64)>>,
    latencies: Vec<Latency>,
    observations: Vec<Observation>,
    /// In the order of the lines that follow.
    profiles: Vec<Totals>,
}

#[derive(Serialize, Deserialize)]
struct Totals {
    route: String,
    period: u64,
    /// Labels, the count and the value.
    totals: Vec<(usize, u64, u64)>,
}

/// A function, a file and the number of a line.
type LineRow = (usize, Option<usize>, u32);

#[derive(Serialize, Deserialize)]
struct Stacks {
    route: String,
    texts: Vec<Arc<str>>,
    modules: Vec<Arc<Module>>,
    /// A module, the address, whether it has a name, and its lines.
    frames: Vec<(usize, u64, bool, Vec<LineRow>)>,
    /// Labels, the count, the value, and the frames from the root.
    samples: Vec<(usize, u64, u64, Vec<u32>)>,
}

/// Numbers the distinct values in the order in which they come.
struct Table<K, V> {
    indexes: FxHashMap<K, usize>,
    rows: Vec<V>,
}

impl<K: Eq + Hash, V> Table<K, V> {
    fn new() -> Self {
        Self { indexes: FxHashMap::default(), rows: Vec::new() }
    }

    fn index(&mut self, key: K, row: impl FnOnce() -> V) -> usize {
        *self.indexes.entry(key).or_insert_with(|| {
            self.rows.push(row());
            self.rows.len() - 1
        })
    }
}

/// The content of a window's file.
pub fn encode(window: &Window) -> Vec<u8> {
    let (mut labels, mut increases) = (Table::new(), BTreeMap::<_, Vec<_>>::new());
    let mut index = |own: &Arc<Labels>| labels.index(own.clone(), || own.clone());
    for Increase { metric, labels, amount } in &window.increases {
        increases.entry((*metric).to_owned()).or_default().push((index(labels), *amount));
    }
    // A reader passes the small ones on its way to the large.
    let mut profiles: Vec<_> = window.profiles.iter().collect();
    profiles.sort_by_key(|profile| profile.samples.len());
    let (mut rest, mut all_totals) = (Vec::new(), Vec::new());
    for profile in profiles {
        let (stacks, mut sums) = (stacks_of(profile, &mut index), BTreeMap::<_, (u64, u64)>::new());
        for &(labels, count, value, _) in &stacks.samples {
            let sum = sums.entry(labels).or_default();
            *sum = (sum.0 + count, sum.1 + value);
        }
        let totals = sums.into_iter().map(|(labels, (count, value))| (labels, count, value)).collect();
        all_totals.push(Totals { route: stacks.route.clone(), period: profile.period, totals });
        rest = member(rest, &stacks);
    }
    let head = Head {
        format: VERSION,
        start: window.start,
        end: window.end,
        labels: labels.rows,
        increases,
        latencies: window.latencies.clone(),
        observations: window.observations.clone(),
        profiles: all_totals,
    };
    [member(Vec::new(), &head), rest].concat()
}

fn member(before: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    let mut gzip = GzEncoder::new(before, Compression::new(2));
    gzip.write_all(&format::line(value)).and_then(|()| gzip.finish()).expect("a Vec takes any write")
}

fn stacks_of(profile: &Profile, labels: &mut impl FnMut(&Arc<Labels>) -> usize) -> Stacks {
    let (mut texts, mut modules, mut frames) = (Table::new(), Table::new(), Table::new());
    let mut frame_index = |frame: &Arc<Frame>| {
        let mut text = |text: &Arc<str>| texts.index(text.clone(), || text.clone());
        frames.index(Arc::as_ptr(frame), || {
            let lines = frame
                .lines
                .iter()
                .map(|own| (text(&own.function), own.file.as_ref().map(&mut text), own.line));
            let lines = lines.collect();
            (modules.index(frame.module.clone(), || frame.module.clone()), frame.address, frame.named, lines)
        }) as u32
    };
    let row = |Sample { stack, labels: own, count, value }: &Sample| {
        (labels(own), *count, *value, stack.frames().iter().rev().map(&mut frame_index).collect::<Vec<_>>())
    };
    let mut samples: Vec<_> = profile.samples.iter().map(row).collect();
    // Neighbours that begin alike compress well.
    samples.sort_unstable_by(|left, right| (left.0, &left.3).cmp(&(right.0, &right.3)));
    let route = profile.kind.route.to_owned();
    Stacks { route, texts: texts.rows, modules: modules.rows, frames: frames.rows, samples }
}

/// The window in a file. Counters and kinds of profile that this release does not know are left out.
pub fn decode(
    mut bytes: &[u8],
    known: &Vocabulary,
    detail: Detail,
    interner: &mut Interner,
) -> Result<Window> {
    let head: Head = format::parse(&next_line(&mut bytes)?)?;
    let labels: Vec<_> =
        head.labels.into_iter().map(|own| interner.labels(Arc::unwrap_or_clone(own))).collect();
    let mut window = Window {
        latencies: head.latencies,
        observations: head.observations,
        ..Window::empty(head.start, head.end)
    };
    for (name, rows) in &head.increases {
        let Some(&metric) = known.counters.iter().find(|own| *own == name) else { continue };
        for &(index, amount) in rows {
            window.increases.push(Increase { metric, labels: row(&labels, index)?, amount });
        }
    }
    let kind_of = |totals: &Totals| {
        let is_wanted = |kind: &ProfileKind| {
            matches!(detail, Detail::Totals | Detail::All) || detail == Detail::Stacks(*kind)
        };
        known.kinds.iter().copied().find(|kind| kind.route == totals.route).filter(is_wanted)
    };
    let needed =
        head.profiles.iter().rposition(|totals| kind_of(totals).is_some()).map_or(0, |last| last + 1);
    for totals in &head.profiles[..needed] {
        let line = (detail != Detail::Totals).then(|| next_line(&mut bytes)).transpose()?;
        let Some(kind) = kind_of(totals) else { continue };
        let samples = match line {
            Some(line) => samples_of(serde_json::from_slice(&line)?, &labels, interner)?,
            None => {
                let stack = Stack::from_iter([]);
                let sample = |&(index, count, value)| {
                    Ok(Sample { stack: stack.clone(), labels: row(&labels, index)?, count, value })
                };
                totals.totals.iter().map(sample).collect::<Result<_>>()?
            }
        };
        window.profiles.push(Profile {
            kind,
            start: window.start,
            end: window.end,
            period: totals.period,
            samples,
        });
    }
    Ok(window)
}

fn next_line(bytes: &mut &[u8]) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    GzDecoder::new(bytes).take(MAX_LINE_BYTES).read_to_end(&mut line)?;
    ensure!((line.len() as u64) < MAX_LINE_BYTES, "a line is longer than {MAX_LINE_BYTES} bytes");
    Ok(line)
}

fn row<T: Clone>(table: &[T], index: usize) -> Result<T> {
    table.get(index).cloned().context("an index is out of range")
}

fn samples_of(stacks: Stacks, labels: &[Arc<Labels>], interner: &Interner) -> Result<Vec<Sample>> {
    let Stacks { texts, modules, frames, samples, .. } = stacks;
    let line = |(function, file, line): LineRow| {
        Ok(Line {
            function: row(&texts, function)?,
            file: file.map(|file| row(&texts, file)).transpose()?,
            line,
        })
    };
    let frame = |(module, address, named, lines): (usize, u64, bool, Vec<LineRow>)| {
        let (module, lines) =
            (row(&modules, module)?, lines.into_iter().map(line).collect::<Result<Vec<_>>>()?);
        let placeholder = lines.first().context("a frame has no function")?.function.clone();
        Ok(if named {
            interner.frames.named(&module, address, lines)
        } else {
            interner.frames.unnamed(&module, address, &placeholder)
        })
    };
    let frames = frames.into_iter().map(frame).collect::<Result<Vec<_>>>()?;
    let sample = |(index, count, value, path): (usize, u64, u64, Vec<u32>)| {
        let stack =
            path.into_iter().rev().map(|frame| row(&frames, frame as usize)).collect::<Result<_>>()?;
        Ok(Sample { stack, labels: row(labels, index)?, count, value })
    };
    samples.into_iter().map(sample).collect()
}
