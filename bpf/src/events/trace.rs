//! Sends each event to user space.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore, MapFlags};

use self::skel::types::{call, call_record, traced};
use super::{Field, Glob, Rule, per_cpu, perf::Anchor, rule::RawField};
use crate::{Instance, Shared, instance::read_record, mapped::read_global, probe::recursion_misses, ring};

skeleton!("trace");

/// The most values of an event that are fetched from outside its record.
pub const MAX_TEXTS: usize = 6;
/// The room for one, a final NUL included.
pub const TEXT_BYTES: usize = 256;
/// The most of a record that is sent.
pub const RECORD_BYTES: usize = 511;
/// Where the record of a system call has its result and its nanoseconds, once it has returned.
pub const RESULT_OFFSET: u16 = std::mem::offset_of!(call_record, result) as u16;
pub const DURATION_OFFSET: u16 = std::mem::offset_of!(call_record, duration) as u16;
const RING_BYTES: u32 = 32 << 20;
const MAX_CALLS: u32 = 32_768;
const ALWAYS: u16 = 0xffff;

/// What to do where an event happens. Each rule without tests is always passed.
#[derive(Clone, Debug, Default)]
pub struct Hook {
    pub print: Option<Rule>,
    pub start: Option<Rule>,
    pub stop: Option<Rule>,
    pub record_bytes: u16,
    pub texts: Vec<Field>,
}

/// Where a hook is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Tracepoint {
        id: u64,
    },
    /// The hook of a call's exit must follow that of its entry. It is sent whenever the entry was.
    Syscall {
        number: u16,
        at_exit: bool,
    },
}

/// What to trace.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub hooks: Vec<(Place, Hook)>,
    pub globs: Vec<Glob>,
    pub is_on: bool,
    /// Processes whose events are left out; at most 64.
    pub left_out: Vec<u32>,
    /// A process that is left out until it runs another program, and where its stack begins until then.
    pub held: Option<(u32, u64)>,
}

/// One event.
pub struct Traced<'a> {
    /// The index in [`Settings::hooks`].
    pub hook: usize,
    /// By the monotonic clock; for a system call, when it began.
    pub time: u64,
    /// Tells the thread from all others that live.
    pub task: u64,
    pub pid: u32,
    pub tid: u32,
    pub cpu: u32,
    pub comm: [u8; 16],
    pub in_interrupt: bool,
    pub record: &'a [u8],
    /// Empty where it could not be read.
    pub texts: [&'a [u8]; MAX_TEXTS],
}

/// The programs. They are attached apart from the reading of their output.
pub struct Tracer {
    links: Vec<Link>,
    perf_links: Vec<OwnedFd>,
    anchors: Vec<(usize, Anchor)>,
    instance: Instance<skel::TraceSkel<'static>>,
}

/// What a [`Tracer`] sends.
pub struct Output {
    ring: ring::Reader,
    record_bytes: Vec<u16>,
}

/// The hooks that the kernel refuses, each with the cause.
pub type Refused = Vec<(usize, String)>;

impl Tracer {
    /// Loads the programs, without attaching them.
    pub fn load(shared: &Shared, settings: &Settings) -> Result<(Self, Output, Refused)> {
        let all =
            settings.hooks.iter().flat_map(|(_, hook)| [&hook.print, &hook.start, &hook.stop]).flatten();
        let mut rules: Vec<&Rule> = Vec::new();
        all.filter(|rule| !rule.tests.is_empty())
            .for_each(|rule| rules.extend((!rules.contains(&rule)).then_some(rule)));
        let instance = Instance::load(skel::TraceSkelBuilder::default(), shared, |open| {
            configure(open, settings, rules.len())
        })
        .context("cannot load the program that traces events")?;
        let put = |map: &dyn MapCore, index: usize, value: &[u8]| {
            map.update(&(index as u32).to_ne_bytes(), value, MapFlags::ANY)
        };
        let maps = &instance.maps;
        settings
            .globs
            .iter()
            .enumerate()
            .try_for_each(|(index, glob)| put(&maps.globs, index, bytemuck::bytes_of(glob)))?;
        rules.iter().enumerate().try_for_each(|(index, rule)| put(&maps.rules, index, &rule.to_bytes()))?;
        settings.left_out.iter().try_for_each(|&pid| put(&maps.left_out, pid as usize, &[1]))?;
        let number = |rule: &Option<Rule>| {
            let index =
                |rule| rules.iter().position(|own| *own == rule).map_or(ALWAYS, |index| index as u16 + 1);
            rule.as_ref().map_or(0, index)
        };
        let (mut anchors, mut refused) = (Vec::new(), Vec::new());
        for (index, (place, hook)) in settings.hooks.iter().enumerate() {
            let head = [number(&hook.print), number(&hook.start), number(&hook.stop), hook.record_bytes];
            let mut texts = [RawField::default(); MAX_TEXTS];
            texts.iter_mut().zip(&hook.texts).for_each(|(slot, &field)| *slot = field.into());
            put(&maps.hooks, index, &[bytemuck::bytes_of(&head), bytemuck::bytes_of(&texts)].concat())?;
            if let Place::Tracepoint { id } = *place {
                match Anchor::tracepoint(id) {
                    Ok(anchor) => anchors.push((index, anchor)),
                    Err(error) => refused.push((index, error.to_string())),
                }
            }
        }
        let record_bytes = settings.hooks.iter().map(|(_, hook)| hook.record_bytes).collect();
        let output = Output { ring: ring::Reader::of(&maps.output)?, record_bytes };
        Ok((Self { links: Vec::new(), perf_links: Vec::new(), anchors, instance }, output, refused))
    }

    /// Starts tracing.
    pub fn attach(&mut self) -> Result<()> {
        let programs = &self.instance.progs;
        for program in [&programs.forget_thread, &programs.trace_exit, &programs.trace_entry] {
            if program.autoload() {
                self.links.push(program.attach().context("cannot attach to system calls")?);
            }
        }
        for (index, anchor) in &self.anchors {
            let link = anchor.link(&programs.trace_record, *index as u64);
            self.perf_links.push(link.context("cannot attach to a tracepoint")?);
        }
        Ok(())
    }

    /// Stops tracing, and forgets the calls in progress, which some later call's exit would be taken to end.
    pub fn detach(&mut self) {
        self.links.clear();
        self.perf_links.clear();
        let calls = &self.instance.maps.calls;
        Vec::from_iter(calls.keys()).iter().for_each(|key| drop(calls.delete(key)));
    }

    /// The threads that are in a system call, each with the time at which that began.
    pub fn in_progress(&self) -> Vec<(u64, u64)> {
        let calls = &self.instance.maps.calls;
        let word = |bytes: &[u8]| bytes.first_chunk().map(|word| u64::from_ne_bytes(*word));
        let of_key = |key: Vec<u8>| {
            let value = calls.lookup(&key, MapFlags::ANY).ok()??;
            word(&key).zip(word(&value[std::mem::offset_of!(call, start)..]))
        };
        // A walk begins again when its last key has gone.
        calls.keys().take(4 * MAX_CALLS as usize).filter_map(of_key).collect()
    }

    /// How often the programs have run on each CPU.
    pub fn runs_by_cpu(&self) -> Vec<u64> {
        per_cpu(&self.instance.maps.runs, &[0; 4])
    }

    /// Whether an event has turned tracing off.
    pub fn has_stopped(&self) -> bool {
        self.instance.maps.bss_data.as_deref().is_some_and(|globals| read_global(&globals.has_stopped) != 0)
    }

    /// What was lost so far, by reason.
    pub fn lost(&self) -> [(&'static str, u64); 3] {
        let (globals, all) = (self.instance.maps.bss_data.as_deref(), &self.instance.progs);
        let programs = [&all.trace_record, &all.trace_entry, &all.trace_exit].into_iter();
        [
            ("ring_full", globals.map_or(0, |globals| read_global(&globals.ring_full))),
            ("table_full", globals.map_or(0, |globals| read_global(&globals.table_full))),
            ("recursion", programs.filter(|program| program.autoload()).map(recursion_misses).sum()),
        ]
    }
}

impl Output {
    /// Gives the oldest event to `visit`; `None` if there is none.
    pub fn take<T>(&mut self, visit: impl FnOnce(Traced<'_>) -> T) -> Option<T> {
        let mut rest = self.ring.peek()?;
        // SAFETY: the header is made of integers.
        let header: traced = unsafe { read_record(&mut rest, usize::MAX) }?;
        let traced { time, task, hook, pid, tid, cpu, comm, context, text_bytes } = header;
        let mut cut = |bytes: u16| rest.split_off(..usize::from(bytes)).unwrap_or_default();
        let (hook, in_interrupt) = (hook as usize, context != 0);
        let (record, texts) = (cut(self.record_bytes[hook]), text_bytes.map(cut));
        let result = visit(Traced { hook, time, task, pid, tid, cpu, comm, in_interrupt, record, texts });
        self.ring.advance();
        Some(result)
    }
}

fn configure(open: &mut skel::OpenTraceSkel<'_>, settings: &Settings, rules: usize) -> Result<()> {
    let constants = open.maps.rodata_data.as_deref_mut().context("the program has no constants")?;
    (constants.held_pid, constants.held_stack) = settings.held.unwrap_or_default();
    constants.exec_number = libc::SYS_execve as u32;
    let mut has_syscalls = false;
    for (index, (place, _)) in (1u16..).zip(&settings.hooks) {
        if let Place::Syscall { number, at_exit: false } = *place {
            (constants.syscall_hooks[usize::from(number)], has_syscalls) = (index, true);
        }
    }
    open.maps.bss_data.iter_mut().for_each(|globals| globals.is_on = settings.is_on.into());
    for program in [&mut open.progs.trace_entry, &mut open.progs.trace_exit, &mut open.progs.forget_thread] {
        program.set_autoload(has_syscalls);
    }
    open.maps.calls.set_max_entries(if has_syscalls { MAX_CALLS } else { 1 })?;
    open.maps.hooks.set_max_entries(settings.hooks.len() as u32)?;
    open.maps.rules.set_max_entries(rules.max(1) as u32)?;
    open.maps.globs.set_max_entries(settings.globs.len().max(1) as u32)?;
    Ok(open.maps.output.set_max_entries(RING_BYTES)?)
}
