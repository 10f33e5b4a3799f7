//! Matches an `events` entry with the running kernel.

use std::{cell::OnceCell, collections::BTreeSet, ops::Range};

use anyhow::Result;
use pilotlight_bpf::events::{Glob, Origin, Rule};

use super::{
    catalog::{Catalog, Mistake},
    compile::{COMMON_FIELDS, Compiler, Record, Unfit, ambient_key, key_field},
    meaning::Meaning,
};
use crate::{
    collect::hazards::is_inside_spin_locks,
    config::events::Event,
    host::Host,
    model::text::did_you_mean,
    symbols::{self, Kallsyms, lookup},
};

/// What is wrong with [`Selection::hazardous`].
const HAZARD: &str = "they happen inside spin locks, where stacks, a trace, or a `by` that is shared with system calls, \
                          could deadlock the kernel";

/// The events of one entry, ready to be loaded.
pub struct Selection {
    /// Each event's `category:name`.
    pub names: Vec<String>,
    pub events: Vec<(Origin, Rule)>,
    pub globs: Vec<Glob>,
    /// By event, what each key of `by` stands for.
    pub meanings: Vec<Vec<Meaning>>,
    /// Selected events that lack a field that the entry uses.
    left_out: Vec<String>,
    /// Selected events at which the entry could take a lock that its CPU holds.
    hazardous: Vec<String>,
}

impl Selection {
    /// Selects the events and compiles their rules. What the kernel lacks is a [`Mistake`].
    pub fn of(entry: &Event, catalog: &Catalog, host: &Host) -> Result<Self> {
        Self::select(entry, catalog, host, false)
    }

    /// The same for a trace, in which either event of a system call has the fields of both.
    pub fn to_trace(entry: &Event, catalog: &Catalog, host: &Host) -> Result<Self> {
        Self::select(entry, catalog, host, true)
    }

    /// What the user should know about selected events that are left out.
    pub fn notes(&self) -> Vec<String> {
        let causes = [("`where` or `by` does not fit them", &self.left_out), (HAZARD, &self.hazardous)];
        let causes = causes.into_iter().filter(|(_, events)| !events.is_empty());
        causes.map(|(cause, events)| format!("left out, since {cause}: {}", some_of(events))).collect()
    }

    fn select(entry: &Event, catalog: &Catalog, host: &Host, is_traced: bool) -> Result<Self> {
        let kallsyms = OnceCell::new();
        let code = |name: &str| {
            code_of(kallsyms.get_or_init(|| Kallsyms::read(host, |_| true).unwrap_or_default()), name)
        };
        let is_used = |field: &str| {
            entry.by.iter().any(|key| key_field(key) == field)
                || entry.filter.as_ref().is_some_and(|filter| filter.text.contains(field))
        };
        let uses_fields = entry.filter.is_some() || entry.by.iter().any(|key| ambient_key(key).is_none());
        let mut compiler =
            Compiler { filter: entry.filter.as_ref(), by: &entry.by, globs: Vec::new(), code: &code };
        let (mut names, mut events, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
        let (mut known_fields, mut failures, mut meanings) = (BTreeSet::new(), Vec::new(), Vec::new());
        let selected = catalog.select(&entry.patterns)?;
        // The kernel keeps tracepoints' programs from nesting, but not those on the hooks of system calls.
        let can_nest = !entry.by.is_empty() && selected.iter().any(|name| name.starts_with("syscalls:"));
        let is_hazardous =
            |name: &String| (entry.stacks || can_nest || is_traced) && is_inside_spin_locks(name);
        let (hazardous, selected): (Vec<_>, Vec<_>) = selected.into_iter().partition(is_hazardous);
        if selected.is_empty() {
            return Err(Mistake(format!("{}: {HAZARD}; count them without stacks", entry.patterns)).into());
        }
        for name in selected {
            let origin = safe_origin(entry, &name, catalog)?;
            let fields = match origin {
                _ if !uses_fields => Vec::new(),
                Origin::Syscall { .. } if is_traced => catalog.call_fields(&name, is_used)?,
                _ => catalog.decoded_fields(&name, is_used)?,
            };
            let record = Record { fields: &fields, of_syscall: name.starts_with("syscalls:") };
            match compiler.rule(record) {
                Ok(rule) => {
                    meanings.push(entry.by.iter().map(|key| record.meaning(key_field(key))).collect());
                    events.push((origin, rule));
                    names.push(name);
                }
                Err(unfit) => {
                    failures.push(unfit);
                    left_out.push(name);
                }
            }
            known_fields.extend(fields.into_iter().map(|field| field.name));
        }
        if names.is_empty() {
            return Err(Mistake(explain(entry, failures, &known_fields)).into());
        }
        Ok(Self { names, events, globs: compiler.globs, meanings, left_out, hazardous })
    }
}

/// The first three of some names.
pub fn some_of(names: &[String]) -> String {
    match names {
        [first, second, third, _, ..] => format!("{first}, {second}, {third} and {} more", names.len() - 3),
        _ => names.join(", "),
    }
}

/// The code of a kernel function, with the parts that the compiler has moved out of it.
fn code_of(kallsyms: &Kallsyms, name: &str) -> Result<Vec<Range<u64>>, String> {
    let describe = |error: anyhow::Error| format!("cannot be compared: {error:#}");
    let mut found = Vec::from_iter(lookup(kallsyms, name).map_err(describe)?.in_full().cloned());
    found.extend(symbols::cold_parts(kallsyms, &found).map_err(describe)?);
    match found.first() {
        None => Err(format!(
            "is in no such kernel function{}",
            symbols::did_you_mean(kallsyms, name).map_err(describe)?
        )),
        Some(first) if first.address == 0 => {
            Err("cannot be compared, since the kernel hides its addresses".into())
        }
        _ => Ok(found.iter().map(|symbol| symbol.address..symbol.address + symbol.size).collect()),
    }
}

/// While pilotlight itself has a map locked, the kernel withholds perf's events, but not raw tracepoints.
fn safe_origin(entry: &Event, name: &str, catalog: &Catalog) -> Result<Origin> {
    Ok(match catalog.origin(name)? {
        Origin::Tracepoint { id, .. } if !entry.by.is_empty() && is_inside_spin_locks(name) => {
            Origin::Tracepoint { id, raw_name: None }
        }
        origin => origin,
    })
}

/// The most telling of the reasons why no event fits.
fn explain(entry: &Event, failures: Vec<Unfit>, known: &BTreeSet<String>) -> String {
    let telling = failures.into_iter().min_by_key(|unfit| match unfit {
        Unfit::Lacks { field, .. } if !known.contains(field) => 0,
        Unfit::Misused(_) => 1,
        Unfit::Lacks { .. } => 2,
    });
    let (field, at) = match telling {
        Some(Unfit::Lacks { field, at }) if !known.contains(&field) => (field, at),
        Some(Unfit::Misused(problem)) => return problem,
        _ => return format!("no event of {} has all of these fields", entry.patterns),
    };
    let common =
        if at.is_some() { COMMON_FIELDS.map(|(name, _)| name).to_vec() } else { vec!["comm", "cpu", "pod"] };
    let mut hint = did_you_mean(&field, known.iter().map(String::as_str).chain(common));
    if hint.is_empty() {
        hint = format!("; `pilotlight events --list '{}'` shows the fields", entry.patterns);
    }
    let problem = format!("{} has no field {field}{hint}", entry.patterns);
    match entry.filter.as_ref().zip(at) {
        Some((filter, at)) => filter.error_at(at, &problem),
        None => format!("by: {problem}"),
    }
}
