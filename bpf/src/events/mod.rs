//! Counts tracepoints.

pub(crate) mod perf;
mod rule;
pub mod trace;
mod tracefs;

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use libbpf_rs::{
    Link, MapCore, MapFlags, ProgramType, RawTracepointOpts, libbpf_sys::BPF_FUNC_get_attach_cookie,
};

use self::perf::Anchor;
pub use self::{
    rule::{ACCEPT, Field, Glob, KEY_BYTES, MAX_KEYS, MAX_TESTS, Operation, REJECT, Rule, Storage, Test},
    tracefs::Tracefs,
};
use crate::{Instance, Shared, probe::recursion_misses};

skeleton!("events");

/// How the kernel knows an event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// One of `syscalls:*`. They all share two hooks, which come and go at once.
    Syscall { number: u16, at_exit: bool },
    /// Any other, by its id in tracefs. Those that tracefs makes up, such as somebody's kprobe,
    /// have no raw tracepoint.
    Tracepoint { id: u64, raw_name: Option<String> },
}

/// What to count.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The events. Every rule has tests if one has, and the same number of keys.
    pub events: Vec<(Origin, Rule)>,
    pub globs: Vec<Glob>,
    /// The most distinct keys.
    pub max_rows: u32,
    /// The `stack_cause.source` of stacks, whose first detail is the event's index.
    pub stack_source: Option<u32>,
    /// Whether to note the time of each match.
    pub note_time: bool,
}

/// One count.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// The index in [`Settings::events`].
    pub event: usize,
    /// The values of the rule's keys. Empty for an unsplit count, and for what found no room.
    pub parts: Vec<[u8; KEY_BYTES]>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Activity {
    calls: u64,
    last_match: u64,
    stack_sampling: [u64; 2],
}

enum Route {
    /// A raw tracepoint: the cheapest, but with no record to read.
    Bare(String),
    /// Through perf. Releasing an anchor waits for the kernel, so it is kept between attachments.
    Record(Anchor),
}

/// The programs and counts of one list of events.
pub struct Counter {
    links: Vec<Link>,
    perf_links: Vec<OwnedFd>,
    routes: Vec<(usize, Route)>,
    instance: Instance<skel::EventsSkel<'static>>,
    events: usize,
}

impl Counter {
    /// Loads the programs, without attaching them. Also returns the events that the kernel
    /// refuses, by index, each with the cause.
    pub fn load(shared: &Shared, settings: &Settings) -> Result<(Self, Vec<(usize, String)>)> {
        let events = &settings.events;
        // Raw tracepoints can be told apart by a cookie from Linux 6.10.
        let bare = !events.iter().any(|(_, rule)| rule.reads_record())
            && ProgramType::RawTracepoint.is_helper_supported(BPF_FUNC_get_attach_cookie).unwrap_or(false);
        let instance = Instance::load(skel::EventsSkelBuilder::default(), shared, |open| {
            configure(open, settings, bare)
        })
        .context("cannot load the program that counts events")?;
        for (index, glob) in (0u32..).zip(&settings.globs) {
            instance.maps.globs.update(&index.to_ne_bytes(), bytemuck::bytes_of(glob), MapFlags::ANY)?;
        }
        let (mut routes, mut refused) = (Vec::new(), Vec::new());
        for (index, (origin, rule)) in events.iter().enumerate() {
            if *rule != Rule::default() {
                instance.maps.rules.update(&(index as u32).to_ne_bytes(), &rule.to_bytes(), MapFlags::ANY)?;
            }
            match origin {
                Origin::Syscall { .. } => {}
                Origin::Tracepoint { raw_name: Some(name), .. } if bare => {
                    routes.push((index, Route::Bare(name.clone())));
                }
                Origin::Tracepoint { id, .. } => match Anchor::tracepoint(*id) {
                    Ok(anchor) => routes.push((index, Route::Record(anchor))),
                    Err(error) => refused.push((index, error.to_string())),
                },
            }
        }
        Ok((
            Self { links: Vec::new(), perf_links: Vec::new(), routes, instance, events: events.len() },
            refused,
        ))
    }

    /// Starts counting.
    pub fn attach(&mut self) -> Result<()> {
        let programs = &self.instance.progs;
        for program in [&programs.on_syscall_entry, &programs.on_syscall_exit] {
            if program.autoload() {
                self.links.push(program.attach().context("cannot attach to system calls")?);
            }
        }
        for (index, route) in &self.routes {
            match route {
                Route::Bare(name) => self.links.push(attach_bare(&self.instance, name, *index)?),
                Route::Record(anchor) => {
                    let link = anchor.link(&programs.on_record, *index as u64);
                    self.perf_links.push(link.context("cannot attach to a tracepoint")?);
                }
            }
        }
        Ok(())
    }

    /// Stops counting, and keeps the counts.
    pub fn detach(&mut self) {
        self.links.clear();
        self.perf_links.clear();
    }

    /// How often the programs have run on each CPU.
    pub fn calls_by_cpu(&self) -> Vec<u64> {
        self.activity().iter().map(|cpu| cpu.calls).collect()
    }

    /// The monotonic clock, in nanoseconds, at the latest match; 0 before the first.
    pub fn last_match(&self) -> u64 {
        self.activity().iter().map(|cpu| cpu.last_match).max().unwrap_or(0)
    }

    /// Events that the kernel withheld because another BPF program was running.
    pub fn skipped(&self) -> u64 {
        let all = &self.instance.progs;
        let programs = [&all.on_record, &all.on_bare_event, &all.on_syscall_entry, &all.on_syscall_exit];
        programs.into_iter().filter(|program| program.autoload()).map(recursion_misses).sum()
    }

    /// Every count that is not zero.
    pub fn counts(&self) -> Vec<(Key, u64)> {
        let maps = &self.instance.maps;
        let whole = (0..self.events).map(|event| {
            (Key { event, parts: Vec::new() }, total(&maps.counts, &(event as u32).to_ne_bytes()))
        });
        let split = maps.split_counts.keys().map(|bytes| {
            let (event, parts) = bytes.split_at(size_of::<u64>());
            let key = Key { event: bytemuck::pod_read_unaligned(event), parts: parts.as_chunks().0.to_vec() };
            (key, total(&maps.split_counts, &bytes))
        });
        whole.chain(split).filter(|(_, count)| *count > 0).collect()
    }

    /// Frees the row of a split count.
    pub fn forget(&self, key: &Key) {
        let bytes = [&(key.event as u64).to_ne_bytes(), key.parts.as_flattened()].concat();
        let _ = self.instance.maps.split_counts.delete(&bytes);
    }

    fn activity(&self) -> Vec<Activity> {
        per_cpu(&self.instance.maps.activity, &[0; 4])
    }
}

fn attach_bare(instance: &skel::EventsSkel<'_>, name: &str, index: usize) -> Result<Link> {
    let options = RawTracepointOpts { cookie: index as u64, ..Default::default() };
    let link = instance.progs.on_bare_event.attach_raw_tracepoint_with_opts(name, options);
    link.with_context(|| format!("cannot attach to {name}"))
}

fn configure(open: &mut skel::OpenEventsSkel<'_>, settings: &Settings, bare: bool) -> Result<()> {
    let events = &settings.events;
    let first = events.first().map(|(_, rule)| rule).context("there are no events to count")?;
    let constants = open.maps.rodata_data.as_deref_mut().context("the program has no constants")?;
    constants.filter_fields = !first.tests.is_empty();
    constants.key_count = first.keys.len() as u32;
    constants.note_time = settings.note_time;
    constants.stack_source = settings.stack_source.unwrap_or(0);
    let (mut syscalls, mut tracepoints) = ([false; 2], false);
    for (index, (origin, _)) in (1u16..).zip(events) {
        if let Origin::Syscall { number, at_exit } = *origin {
            constants.syscall_events[usize::from(at_exit)][usize::from(number)] = index;
            syscalls[usize::from(at_exit)] = true;
        } else {
            tracepoints = true;
        }
    }
    open.progs.on_syscall_entry.set_autoload(syscalls[0]);
    open.progs.on_syscall_exit.set_autoload(syscalls[1]);
    open.progs.on_bare_event.set_autoload(tracepoints && bare);
    open.progs.on_record.set_autoload(tracepoints);
    open.maps.counts.set_max_entries(events.len() as u32)?;
    open.maps.globs.set_max_entries(settings.globs.len().max(1) as u32)?;
    if *first != Rule::default() {
        open.maps.rules.set_max_entries(events.len() as u32)?;
    }
    if !first.keys.is_empty() {
        open.maps.split_counts.set_max_entries(settings.max_rows)?;
        open.maps.split_counts.set_key_size((size_of::<u64>() + first.keys.len() * KEY_BYTES) as u32)?;
    }
    Ok(())
}

/// Each CPU's value under a key; none if the key is absent.
pub(crate) fn per_cpu<T: Pod>(map: &impl MapCore, key: &[u8]) -> Vec<T> {
    let values = map.lookup_percpu(key, MapFlags::ANY).ok().flatten().unwrap_or_default();
    values.iter().map(|value| bytemuck::pod_read_unaligned(value)).collect()
}

/// The sum of all CPUs' counts under a key.
pub(crate) fn total(map: &impl MapCore, key: &[u8]) -> u64 {
    per_cpu::<u64>(map, key).iter().sum()
}
