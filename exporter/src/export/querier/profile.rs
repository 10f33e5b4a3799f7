//! A profile as the message `google.v1.Profile`, which is pprof without compression.

use pprof::protos::{self, Message};
use serde_json::{Value, json};

use crate::{export::pprof::write_values, model::Profile};

/// `None` if it is larger than `most_bytes`.
pub fn protobuf(profile: &Profile, most_bytes: usize) -> Option<Vec<u8>> {
    let mut message = Vec::new();
    write_values(profile, |piece| {
        if message.len() <= most_bytes {
            message.extend(piece.encode_to_vec());
        }
    });
    (message.len() <= most_bytes).then_some(message)
}

/// The same in protobuf's JSON, without the samples' labels.
pub fn json(profile: &Profile, most_bytes: usize) -> Option<Vec<u8>> {
    let mut lists = ["sampleType", "sample", "mapping", "location", "function", "stringTable"]
        .map(|name| format!(r#""{name}":["#));
    let mut rest = Value::Null;
    let fits = |lists: &[String]| lists.iter().map(String::len).sum::<usize>() <= most_bytes;
    write_values(profile, |piece| {
        if !fits(&lists) {
            return;
        }
        let [types, samples, mappings, locations, functions, strings] = &mut lists;
        append(types, &piece.sample_type, value_type);
        append(
            samples,
            &piece.sample,
            |own| json!({"locationId": longs(&own.location_id), "value": longs(&own.value)}),
        );
        append(mappings, &piece.mapping, mapping);
        append(locations, &piece.location, location);
        append(
            functions,
            &piece.function,
            |own| json!({"id": long(own.id), "name": long(own.name), "filename": long(own.filename)}),
        );
        append(strings, &piece.string_table, |text| json!(text));
        rest = json!({
            "periodType": piece.period_type.as_ref().map(value_type),
            "period": long(piece.period),
            "timeNanos": long(piece.time_nanos),
            "durationNanos": long(piece.duration_nanos),
        });
    });
    fits(&lists).then(|| format!("{{{}],{}", lists.join("],"), &rest.to_string()[1..]).into_bytes())
}

fn append<Row>(list: &mut String, rows: &[Row], convert: impl Fn(&Row) -> Value) {
    for row in rows {
        list.extend((!list.ends_with('[')).then_some(','));
        list.push_str(&convert(row).to_string());
    }
}

fn long(number: impl ToString) -> String {
    number.to_string()
}

fn longs(numbers: &[impl ToString]) -> Vec<String> {
    numbers.iter().map(ToString::to_string).collect()
}

fn value_type(own: &protos::ValueType) -> Value {
    json!({"type": long(own.ty), "unit": long(own.unit)})
}

fn mapping(own: &protos::Mapping) -> Value {
    json!({
        "id": long(own.id),
        "memoryLimit": long(own.memory_limit),
        "filename": long(own.filename),
        "buildId": long(own.build_id),
        "hasFunctions": own.has_functions,
        "hasFilenames": own.has_filenames,
        "hasLineNumbers": own.has_line_numbers,
        "hasInlineFrames": own.has_inline_frames,
    })
}

fn location(own: &protos::Location) -> Value {
    let lines =
        own.line.iter().map(|line| json!({"functionId": long(line.function_id), "line": long(line.line)}));
    json!({
        "id": long(own.id),
        "mappingId": long(own.mapping_id),
        "address": long(own.address),
        "line": Value::from_iter(lines),
    })
}
