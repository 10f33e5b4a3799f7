//! Google's pprof format.

use std::{borrow::Borrow, mem, sync::Arc, time::SystemTime};

use pprof::protos::{self, Message};

use super::{
    batch::Part,
    gzip::Gzip,
    table::{Strings, Table},
};
use crate::model::{Frame, Line, Measure, Module, Profile, ProfileKind, Sample, time::unix_nanos};

/// Addresses are file offsets, so each mapping starts at 0 and is longer than any file.
pub(super) const MAPPING_LIMIT: u64 = 1 << 40;
/// Samples are encoded this many at a time, so that a large profile is never in memory twice.
const BATCH: usize = 256;

/// The parts of a profile type's ID.
pub struct ProfileType {
    pub name: &'static str,
    /// The type and unit of a sample's value.
    pub sample: (&'static str, &'static str),
    /// The type and unit of the period.
    pub period: (&'static str, &'static str),
}

impl From<ProfileKind> for ProfileType {
    fn from(kind: ProfileKind) -> Self {
        let mut parts = kind.type_id.split(':');
        let mut next = || parts.next().unwrap_or_default();
        Self { name: next(), sample: (next(), next()), period: (next(), next()) }
    }
}

/// The profile, gzipped. As in Go's profiles, a count comes before a time.
pub fn encode(profile: &Profile) -> Vec<u8> {
    encode_with_comment(profile, None)
}

/// The same with a remark, which `pprof -comments` shows.
pub fn encode_with_comment(profile: &Profile, comment: Option<&str>) -> Vec<u8> {
    let count = (profile.kind.measure != Measure::Count).then_some(profile.kind.counted);
    let mut gzip = Gzip::default();
    let mut strings = 0;
    write(profile, profile.start, &profile.samples, count, |piece| {
        strings += piece.string_table.len() as i64;
        gzip.write(&piece.encode_to_vec());
    });
    if let Some(comment) = comment {
        let piece = protos::Profile {
            string_table: vec![comment.into()],
            comment: vec![strings],
            ..Default::default()
        };
        gzip.write(&piece.encode_to_vec());
    }
    gzip.finish()
}

/// Some of a profile's samples, uncompressed and with only the value that its type ID names.
pub fn encode_values(part: &Part) -> Vec<u8> {
    let mut message = Vec::new();
    write(part.profile, part.start, part.samples, None, |piece| message.extend(piece.encode_to_vec()));
    message
}

/// The same for all of them, in pieces.
pub fn write_values(profile: &Profile, out: impl FnMut(protos::Profile)) {
    write(profile, profile.start, &profile.samples, None, out);
}

/// Protobuf messages that follow each other merge, so each batch of samples takes its new rows along.
fn write(
    profile: &Profile,
    start: SystemTime,
    samples: &[impl Borrow<Sample>],
    count: Option<&'static str>,
    mut out: impl FnMut(protos::Profile),
) {
    let mut tables = Tables::default();
    for batch in samples.chunks(BATCH) {
        let sample = batch.iter().map(|sample| tables.sample(sample.borrow(), count.is_some())).collect();
        out(protos::Profile { sample, ..tables.take_rows() });
    }
    let types = ProfileType::from(profile.kind);
    let sample_types = count.map(|name| (name, "count")).into_iter().chain([types.sample]);
    let rest = protos::Profile {
        sample_type: sample_types.map(|names| tables.value_type(names)).collect(),
        period_type: Some(tables.value_type(types.period)),
        period: profile.period as i64,
        time_nanos: unix_nanos(start) as i64,
        duration_nanos: profile.duration_from(start).as_nanos() as i64,
        mapping: mem::take(&mut tables.mappings.rows),
        ..tables.take_rows()
    };
    out(rest);
}

/// A row's ID is its index plus one.
#[derive(Default)]
struct Tables<'a> {
    strings: Strings<'a>,
    /// A module's unnamed frames have a mapping of their own, so that pprof renames only those.
    mappings: Table<(&'a Module, bool), protos::Mapping>,
    locations: Table<*const Frame, protos::Location>,
    functions: Table<(i64, i64), protos::Function>,
}

impl<'a> Tables<'a> {
    /// The new rows, but for mappings, which later frames still change.
    fn take_rows(&mut self) -> protos::Profile {
        protos::Profile {
            location: mem::take(&mut self.locations.rows),
            function: mem::take(&mut self.functions.rows),
            string_table: self.strings.take_rows(),
            ..Default::default()
        }
    }

    fn string(&mut self, text: &'a str) -> i64 {
        self.strings.index(text).into()
    }

    fn value_type(&mut self, (name, unit): (&'a str, &'a str)) -> protos::ValueType {
        protos::ValueType { ty: self.string(name), unit: self.string(unit) }
    }

    fn sample(&mut self, sample: &'a Sample, with_count: bool) -> protos::Sample {
        let values = with_count.then_some(sample.count).into_iter().chain([sample.value]);
        protos::Sample {
            location_id: sample.stack.frames().iter().map(|frame| self.location(frame)).collect(),
            value: values.map(|value| value as i64).collect(),
            label: sample.labels.iter().map(|(name, value)| self.label(name, value)).collect(),
        }
    }

    fn label(&mut self, name: &'a str, value: &'a str) -> protos::Label {
        protos::Label { key: self.string(name), str: self.string(value), ..Default::default() }
    }

    fn location(&mut self, frame: &'a Arc<Frame>) -> u64 {
        let key = Arc::as_ptr(frame);
        let index = self.locations.find(&key).unwrap_or_else(|| {
            let location = protos::Location {
                id: self.locations.next_index() as u64 + 1,
                mapping_id: self.mapping(frame),
                address: frame.address,
                line: frame.lines.iter().map(|line| self.line(line)).collect(),
                is_folded: false,
            };
            self.locations.add(key, location)
        });
        index as u64 + 1
    }

    fn mapping(&mut self, frame: &'a Frame) -> u64 {
        let index = self.mappings.intern((&frame.module, frame.named), |index| protos::Mapping {
            id: index as u64 + 1,
            memory_limit: MAPPING_LIMIT,
            filename: self.strings.index(&frame.module.path).into(),
            build_id: self.strings.index(&frame.module.build_id).into(),
            has_functions: frame.named,
            ..Default::default()
        });
        let mapping = &mut self.mappings.rows[index];
        mapping.has_filenames |= frame.lines[0].file.is_some();
        mapping.has_line_numbers |= frame.lines[0].line > 0;
        mapping.has_inline_frames |= frame.lines.len() > 1;
        mapping.id
    }

    fn line(&mut self, line: &'a Line) -> protos::Line {
        let name = self.string(&line.function);
        let filename = self.string(line.file.as_deref().unwrap_or_default());
        // Names are demangled already. With no system name, pprof leaves them as they are.
        let index = self.functions.intern((name, filename), |index| protos::Function {
            id: index as u64 + 1,
            name,
            filename,
            ..Default::default()
        });
        protos::Line { function_id: index as u64 + 1, line: line.line.into() }
    }
}
