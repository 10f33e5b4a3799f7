//! The lines of `pilotlight trace`.

use std::time::SystemTime;

use serde_json::{Map, Value, json};

use super::latency::duration;
use crate::model::{Returned, Shown, Traced, text::error_name, time::unix};

/// Results from here on are addresses.
const LEAST_ADDRESS: i64 = 1 << 32;

/// For people. The time of day is in UTC.
pub fn text(traced: &Traced, time: SystemTime) -> String {
    let Traced { event, tid, comm, cpu, .. } = traced;
    let (seconds, microseconds) = (unix(time).as_secs(), unix(time).subsec_micros());
    let clock =
        format!("{:02}:{:02}:{:02}.{microseconds:06}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
    let fields: Vec<_> =
        traced.fields.iter().map(|(name, value)| format!("{name}={}", spelled(value))).collect();
    let what = match traced.syscall {
        Some(call) => {
            format!("{call}({}) = {}", fields.join(", "), traced.returned.map_or("?".into(), outcome))
        }
        None => format!("{event} {}", fields.join(" ")),
    };
    format!("{clock} {comm:>15} {tid:<7} [{cpu:03}] {}\n", what.trim_end())
}

/// One JSON object, on one line.
pub fn json(traced: &Traced, time: SystemTime) -> String {
    let Traced { event, pid, tid, comm, cpu, .. } = traced;
    let mut fields: Map<_, _> =
        traced.fields.iter().map(|(name, value)| (name.clone(), as_json(value))).collect();
    let time = unix(time).as_micros() as f64 / 1e6;
    let mut line = json!({"time": time, "event": **event, "pid": pid, "tid": tid, "comm": comm, "cpu": cpu});
    if let Some(call) = traced.syscall {
        let result = traced.returned.map(|returned| returned.result);
        fields.insert("ret".into(), result.into());
        line["syscall"] = call.into();
        line["error"] = result.and_then(error_name).into();
        line["duration_ns"] = traced.returned.map(|returned| returned.nanoseconds).into();
    }
    line["fields"] = fields.into();
    format!("{line}\n")
}

fn outcome(Returned { result, nanoseconds }: Returned) -> String {
    let result = match error_name(result) {
        Some(name) => format!("{result} {name}"),
        None if result >= LEAST_ADDRESS => format!("{result:#x}"),
        None => result.to_string(),
    };
    format!("{result} <{}>", duration(nanoseconds as f64 / 1e9))
}

fn spelled(value: &Shown) -> String {
    match value {
        Shown::Number(number) if *number >= LEAST_ADDRESS.into() => format!("{number:#x}"),
        Shown::Number(number) => number.to_string(),
        Shown::Pointer(address) => format!("{address:#x}"),
        Shown::Spelled(_, name) | Shown::Name(name) => name.clone(),
        Shown::Text(text) => format!("{text:?}"),
        Shown::List(numbers) => {
            format!("[{}]", numbers.iter().map(|number| format!("{number:#x}")).collect::<Vec<_>>().join(","))
        }
    }
}

fn as_json(value: &Shown) -> Value {
    match value {
        Shown::Number(number) => json!(number),
        Shown::Spelled(number, _) => json!(number),
        Shown::Pointer(_) => spelled(value).into(),
        Shown::Name(text) | Shown::Text(text) => text.as_str().into(),
        Shown::List(numbers) => numbers.as_slice().into(),
    }
}
