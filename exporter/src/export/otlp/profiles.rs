//! Stacks as OTLP profiles.

use std::sync::Arc;

use opentelemetry_proto::tonic::{
    collector::profiles::v1development::ExportProfilesServiceRequest, profiles::v1development as otlp,
    resource::v1::Resource,
};
use prost::Message;

use super::{attribute, scope, string};
use crate::{
    export::{
        batch::Part,
        pprof::{MAPPING_LIMIT, ProfileType},
        table::{Strings, Table},
    },
    model::{Frame, Labels, Line, Measure, Module, ModuleKind, Sample, Stack, time::unix_nanos},
};

/// An `ExportProfilesServiceRequest`. The service is its resource, with the attributes in `common`.
pub fn encode(part: &Part, common: &Labels) -> Vec<u8> {
    let mut dictionary = Dictionary::default();
    let attributes = common.clone().with("service_name", "").with("service.name", part.service);
    let resource_profiles = vec![otlp::ResourceProfiles {
        resource: Some(Resource {
            attributes: attributes.iter().map(attribute).collect(),
            ..Default::default()
        }),
        scope_profiles: vec![otlp::ScopeProfiles {
            scope: Some((scope(), None).into()),
            profiles: vec![dictionary.profile(part, common)],
            ..Default::default()
        }],
        ..Default::default()
    }];
    ExportProfilesServiceRequest { resource_profiles, dictionary: Some(dictionary.finish()) }.encode_to_vec()
}

/// On the wire each table starts with a zero value, so a row's index there is one more than here.
#[derive(Default)]
struct Dictionary<'a> {
    strings: Strings<'a>,
    attributes: Table<(&'a str, &'a str), otlp::KeyValueAndUnit>,
    mappings: Table<&'a Module, otlp::Mapping>,
    functions: Table<(i32, i32), otlp::Function>,
    locations: Table<*const Frame, otlp::Location>,
    stacks: Table<&'a Stack, otlp::Stack>,
}

fn wire_index(index: usize) -> i32 {
    index as i32 + 1
}

fn after_zero_value<K, Row: Default>(table: Table<K, Row>) -> Vec<Row> {
    let mut rows = table.rows;
    rows.insert(0, Row::default());
    rows
}

impl<'a> Dictionary<'a> {
    fn finish(mut self) -> otlp::ProfilesDictionary {
        otlp::ProfilesDictionary {
            mapping_table: after_zero_value(self.mappings),
            location_table: after_zero_value(self.locations),
            function_table: after_zero_value(self.functions),
            link_table: vec![otlp::Link { trace_id: vec![0; 16], span_id: vec![0; 8] }],
            string_table: self.strings.take_rows(),
            attribute_table: after_zero_value(self.attributes),
            stack_table: after_zero_value(self.stacks),
        }
    }

    fn profile(&mut self, part: &Part<'a>, common: &Labels) -> otlp::Profile {
        let (profile, types) = (part.profile, ProfileType::from(part.profile.kind));
        // Receivers know a CPU profile by the type samples/count, and multiply by the period.
        let (sample_type, per_value) = match profile.kind.measure {
            Measure::SampledTime => ((profile.kind.counted, "count"), profile.period.max(1)),
            _ => (types.sample, 1),
        };
        otlp::Profile {
            sample_type: self.value_type(sample_type),
            period_type: self.value_type(types.period),
            period: profile.period as i64,
            time_unix_nano: unix_nanos(part.start),
            duration_nano: profile.duration_from(part.start).as_nanos() as u64,
            samples: part.samples.iter().map(|sample| self.sample(sample, per_value, common)).collect(),
            profile_id: fastrand::u128(1..).to_be_bytes().into(),
            ..Default::default()
        }
    }

    fn value_type(&mut self, (name, unit): (&'a str, &'a str)) -> Option<otlp::ValueType> {
        Some(otlp::ValueType {
            type_strindex: self.strings.index(name),
            unit_strindex: self.strings.index(unit),
        })
    }

    fn sample(&mut self, sample: &'a Sample, per_value: u64, common: &Labels) -> otlp::Sample {
        let own =
            sample.labels.iter().filter(|&(name, _)| name != "service_name" && common.get(name).is_empty());
        otlp::Sample {
            stack_index: self.stack(&sample.stack),
            attribute_indices: own.map(|(name, value)| self.attribute(name, value)).collect(),
            values: vec![((sample.value + per_value / 2) / per_value) as i64],
            ..Default::default()
        }
    }

    fn attribute(&mut self, key: &'a str, value: &'a str) -> i32 {
        wire_index(self.attributes.intern((key, value), |_| otlp::KeyValueAndUnit {
            key_strindex: self.strings.index(key),
            value: string(value),
            unit_strindex: 0,
        }))
    }

    fn stack(&mut self, stack: &'a Stack) -> i32 {
        wire_index(self.stacks.find(&stack).unwrap_or_else(|| {
            let location_indices = stack.frames().iter().map(|frame| self.location(frame)).collect();
            self.stacks.add(stack, otlp::Stack { location_indices })
        }))
    }

    fn location(&mut self, frame: &'a Arc<Frame>) -> i32 {
        let key = Arc::as_ptr(frame);
        wire_index(self.locations.find(&key).unwrap_or_else(|| {
            let frame_type = match frame.module.kind {
                ModuleKind::Kernel => Some("kernel"),
                ModuleKind::Native => Some("native"),
                ModuleKind::Runtime(language) => Some(language.frame_type()),
                ModuleKind::Jit | ModuleKind::Marker => None,
            };
            let location = otlp::Location {
                mapping_index: self.mapping(&frame.module),
                address: frame.address,
                lines: frame.lines.iter().map(|line| self.line(line)).collect(),
                attribute_indices: Vec::from_iter(
                    frame_type.map(|name| self.attribute("profile.frame.type", name)),
                ),
            };
            self.locations.add(key, location)
        }))
    }

    fn mapping(&mut self, module: &'a Module) -> i32 {
        wire_index(self.mappings.find(&module).unwrap_or_else(|| {
            let build_id = Some(module.build_id.as_str()).filter(|id| !id.is_empty());
            let build_id = build_id.map(|id| self.attribute("process.executable.build_id.gnu", id));
            let mapping = otlp::Mapping {
                memory_limit: MAPPING_LIMIT,
                filename_strindex: self.strings.index(&module.path),
                attribute_indices: Vec::from_iter(build_id),
                ..Default::default()
            };
            self.mappings.add(module, mapping)
        }))
    }

    fn line(&mut self, line: &'a Line) -> otlp::Line {
        let name_strindex = self.strings.index(&line.function);
        let filename_strindex = self.strings.index(line.file.as_deref().unwrap_or_default());
        let function = self.functions.intern((name_strindex, filename_strindex), |_| otlp::Function {
            name_strindex,
            filename_strindex,
            ..Default::default()
        });
        otlp::Line { function_index: wire_index(function), line: line.line.into(), column: 0 }
    }
}
