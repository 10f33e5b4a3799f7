//! A profile as a table of stacks, and as JSON.

use std::{collections::BTreeMap, str::FromStr};

use serde_json::json;

use super::latency::duration;
use crate::model::{Measure, Profile, ProfileKind, Sample, text::did_you_mean};

const INDENT: &str = "        ";

/// A column of the table: its name, and the label that it shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Column {
    name: &'static str,
    label: &'static str,
}

const fn column(name: &'static str, label: &'static str) -> Column {
    Column { name, label }
}

const COUNT: Column = column("count", "");
const TIME: Column = column("time", "");
/// The default columns in Kubernetes are the first seven, and elsewhere the next four. Waits add the last three.
const COLUMNS: [Column; 17] = [
    column("k8s.node", "node"),
    column("k8s.namespace", "namespace"),
    column("k8s.pod", "pod"),
    column("k8s.container", "container"),
    column("pid", "pid"),
    column("comm", "comm"),
    COUNT,
    column("runtime.containerName", "container"),
    column("pid", "pid"),
    column("comm", "comm"),
    COUNT,
    column("unit", "unit"),
    column("service", "service_name"),
    column("context", "context"),
    TIME,
    column("state", "state"),
    column("idle", "idle"),
];

impl Column {
    /// The columns to show when none are named.
    pub fn defaults(in_kubernetes: bool, kind: ProfileKind) -> Vec<Self> {
        let of_waits = if kind.measure == Measure::ElapsedTime { &COLUMNS[14..] } else { &[] };
        [if in_kubernetes { &COLUMNS[..7] } else { &COLUMNS[7..11] }, of_waits].concat()
    }
}

impl FromStr for Column {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        COLUMNS.into_iter().find(|column| column.name.eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let distinct =
                COLUMNS.iter().enumerate().filter(|(index, column)| !COLUMNS[..*index].contains(column));
            let names: Vec<_> = distinct.map(|(_, column)| column.name).collect();
            format!(
                "unknown column {name:?}; the columns are {}{}",
                names.join(", "),
                did_you_mean(name, &names)
            )
        })
    }
}

/// The values of the columns, and the functions from the root, each marked if it is the kernel's.
type Row<'a> = (Vec<&'a str>, Vec<(bool, &'a str)>);

/// Sums the counts and the nanoseconds of the samples that look alike, and sorts them with the hottest last.
/// Idle threads come first.
fn rows<'a>(profile: &'a Profile, columns: &[Column], with_frames: bool) -> Vec<(Row<'a>, (u64, u64))> {
    let mut totals = BTreeMap::<_, (u64, u64)>::new();
    for Sample { stack, labels, count, value } in &profile.samples {
        let functions = stack.functions_from_root().filter(|_| with_frames);
        let cells = columns.iter().map(|column| labels.get(column.label)).collect();
        let row: Row = (cells, functions.map(|(frame, line)| (frame.is_kernel(), &*line.function)).collect());
        let total = totals.entry(row).or_default();
        *total = (total.0 + count, total.1 + value);
    }
    let idle = columns.iter().position(|column| column.label == "idle");
    let mut rows: Vec<_> = totals.into_iter().collect();
    rows.sort_by_key(|((cells, _), (_, value))| (idle.is_none_or(|idle| cells[idle].is_empty()), *value));
    rows
}

/// One row for each distinct stack, with its frames below it if `count` or `time` is among the columns.
pub fn table(profile: &Profile, columns: &[Column]) -> String {
    let header = (columns.iter().map(|column| column.name.to_uppercase()).collect(), Vec::new());
    let with_frames = columns.contains(&COUNT) || columns.contains(&TIME);
    let rows = rows(profile, columns, with_frames).into_iter().map(|((cells, frames), (count, value))| {
        let cell = |(column, cell): (&Column, &str)| match *column {
            COUNT => count.to_string(),
            TIME => duration(value as f64 / 1e9),
            _ => cell.to_owned(),
        };
        (columns.iter().zip(cells).map(cell).collect::<Vec<_>>(), frames)
    });
    let rows: Vec<_> = [header].into_iter().chain(rows).collect();
    let width = |index: usize| rows.iter().map(|(cells, _)| cells[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    let mut text = String::new();
    for (cells, frames) in &rows {
        let padded: Vec<_> =
            cells.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        text.extend([padded.join(" ").trim_end(), "\n"]);
        text.extend(frames.iter().flat_map(|(_, function)| [INDENT, function, "\n"]));
    }
    text
}

/// An array with an object for each distinct stack, the hottest last. Frames are listed root first.
pub fn json(profile: &Profile) -> String {
    let mut names =
        vec!["node", "namespace", "pod", "container", "unit", "service_name", "comm", "context", "pid"];
    let is_time = profile.kind.measure == Measure::ElapsedTime;
    names.extend(["state", "idle"].into_iter().filter(|_| is_time));
    let columns: Vec<_> = names.iter().map(|name| column(name, name)).collect();
    let stacks = rows(profile, &columns, true).into_iter().map(|((cells, frames), (count, value))| {
        let side =
            |kernel| frames.iter().filter(|frame| frame.0 == kernel).map(|frame| frame.1).collect::<Vec<_>>();
        let mut stack = json!({"count": count, "user_stack": side(false), "kernel_stack": side(true)});
        for (&name, cell) in names.iter().zip(cells) {
            stack[name] = match name {
                "pid" => json!(cell.parse::<u32>().ok()),
                "idle" => json!(!cell.is_empty()),
                _ => json!(cell),
            };
        }
        if is_time {
            stack["ns"] = value.into();
        }
        stack.to_string()
    });
    format!("[\n{}\n]\n", stacks.collect::<Vec<_>>().join(",\n"))
}
