//! Matches an `events` entry with the running kernel.

use std::collections::BTreeSet;

use anyhow::Result;
use pilotlight_bpf::events::{Glob, Origin, Rule};

use super::{
    catalog::{Catalog, Mistake},
    compile::{COMMON_FIELDS, Compiler, Record, Unfit, ambient_key},
};
use crate::{collect::hazards::is_inside_spin_locks, config::events::Event, model::text::did_you_mean};

/// What is wrong with [`Selection::hazardous`].
pub const HAZARD: &str = "they happen inside spin locks, where stacks, or a `by` that is shared with system calls, \
                          could deadlock the kernel";

/// The events of one entry, ready to be loaded.
pub struct Selection {
    /// Each event's `category:name`.
    pub names: Vec<String>,
    pub events: Vec<(Origin, Rule)>,
    pub globs: Vec<Glob>,
    /// Selected events that lack a field that the entry uses.
    pub left_out: Vec<String>,
    /// Selected events at which the entry could take a lock that its CPU holds.
    pub hazardous: Vec<String>,
}

impl Selection {
    /// Selects the events and compiles their rules. What the kernel lacks is a [`Mistake`].
    pub fn of(entry: &Event, catalog: &Catalog) -> Result<Self> {
        let uses_fields = entry.filter.is_some() || entry.by.iter().any(|key| ambient_key(key).is_none());
        let mut compiler = Compiler { filter: entry.filter.as_ref(), by: &entry.by, globs: Vec::new() };
        let (mut names, mut events, mut left_out) = (Vec::new(), Vec::new(), Vec::new());
        let (mut known_fields, mut failures) = (BTreeSet::new(), Vec::new());
        let selected = catalog.select(&entry.patterns)?;
        // The kernel keeps tracepoints' programs from nesting, but not those on the hooks of system calls.
        let can_nest = !entry.by.is_empty() && selected.iter().any(|name| name.starts_with("syscalls:"));
        let is_hazardous = |name: &String| (entry.stacks || can_nest) && is_inside_spin_locks(name);
        let (hazardous, selected): (Vec<_>, Vec<_>) = selected.into_iter().partition(is_hazardous);
        if selected.is_empty() {
            return Err(Mistake(format!("{}: {HAZARD}; count them without stacks", entry.patterns)).into());
        }
        for name in selected {
            let fields = if uses_fields { catalog.fields(&name)? } else { Vec::new() };
            match compiler.rule(Record { fields: &fields, of_syscall: name.starts_with("syscalls:") }) {
                Ok(rule) => {
                    events.push((safe_origin(entry, &name, catalog)?, rule));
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
        Ok(Self { names, events, globs: compiler.globs, left_out, hazardous })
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
