//! What a probe times, and how that is set in its programs before they are loaded.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};

use super::{
    Point, Reading, Span, Split, attach::KernelSite, histogram, scope::HAS_UPROBE_MULTI, skel::OpenProbeSkel,
};

/// How the programs get to run.
#[derive(Clone, Debug)]
pub enum Attachment {
    /// fentry and fexit on this function, which may be written `module:name`.
    Fentry(String),
    /// A kprobe and a kretprobe at each site. With the address of the kernel's return trampoline,
    /// the calls that a kretprobe misses are soon found.
    Kprobe {
        sites: Vec<KernelSite>,
        return_trampoline: u64,
    },
    /// The tracepoints around the softirq in [`Options::softirq`].
    Softirq,
    /// Uprobes in the files given to [`super::Timer::add_file`].
    Uprobe,
    Span(Span),
}

impl Attachment {
    /// Whether it takes files.
    pub fn uses_uprobes(&self) -> bool {
        matches!(self, Self::Uprobe)
            || matches!(self, Self::Span(span) if span.has(|point| *point == Point::User))
    }

    pub fn uses_kprobes(&self) -> bool {
        matches!(self, Self::Kprobe { .. })
            || matches!(self, Self::Span(span) if span.has(|point| matches!(point, Point::Kprobe(_))))
    }
}

/// Which calls keep their stack.
#[derive(Clone, Copy, Debug)]
pub struct Slow {
    pub threshold: Duration,
    /// The source that the stacks are sent as. Their first detail is the call's series.
    pub source: u32,
}

/// What to time, and how.
#[derive(Clone, Debug)]
pub struct Options {
    pub attachment: Attachment,
    /// The softirq vector whose handler the function is.
    pub softirq: Option<u32>,
    /// One call in this many is timed; with 0, none is.
    pub sample: u32,
    pub slow: Option<Slow>,
    pub split: Option<Split>,
    /// What is read in the kernel: one for a function, and two for a span. Files bring their own.
    pub readings: Vec<Reading>,
}

pub(super) fn choose_programs(open: &mut OpenProbeSkel<'_>, options: &Options) -> Result<()> {
    let (programs, attachment) = (&mut open.progs, &options.attachment);
    for program in [&mut programs.probe_fentry, &mut programs.probe_fexit] {
        program.set_autoload(matches!(attachment, Attachment::Fentry(_)));
        if let Attachment::Fentry(function) = attachment {
            program.set_attach_target(0, Some(function.clone())).context("not in the kernel's BTF")?;
        }
    }
    for program in [&mut programs.probe_kprobe, &mut programs.probe_kretprobe] {
        program.set_autoload(matches!(attachment, Attachment::Kprobe { .. }));
    }
    for program in [&mut programs.probe_softirq, &mut programs.probe_softirq_end] {
        program.set_autoload(matches!(attachment, Attachment::Softirq) && !options.can_time_receiving());
    }
    for program in [&mut programs.net_rx_raised, &mut programs.net_rx_entered, &mut programs.net_rx_left] {
        program.set_autoload(options.can_time_receiving());
    }
    for program in [
        &mut programs.span_from,
        &mut programs.span_to,
        &mut programs.span_kprobe,
        &mut programs.span_tracepoint,
    ] {
        program.set_autoload(false);
    }
    programs.probe_uprobe.set_autoload(attachment.uses_uprobes() && !*HAS_UPROBE_MULTI);
    programs.probe_uprobes.set_autoload(attachment.uses_uprobes() && *HAS_UPROBE_MULTI);
    programs.sweep_calls.set_autoload(options.softirq.is_none());
    if let Attachment::Span(span) = attachment { span.configure(open) } else { Ok(()) }
}

pub(super) fn set_constants(open: &mut OpenProbeSkel<'_>, options: &Options) -> Result<()> {
    static NEXT_ID: AtomicU32 = AtomicU32::new(1);
    let constants = open.maps.rodata_data.as_mut().context("the probe has no constants")?;
    constants.probe_id = NEXT_ID.fetch_add(1, Relaxed);
    (constants.bucket_bounds, constants.bucket_guesses) = (histogram::bounds(), histogram::guesses());
    constants.vector = options.softirq.unwrap_or(u32::MAX);
    constants.in_user_code = matches!(options.attachment, Attachment::Uprobe);
    if let Attachment::Kprobe { return_trampoline, .. } = options.attachment {
        constants.return_trampoline = return_trampoline;
    }
    constants.through_kprobe = options.attachment.uses_kprobes();
    if let Some(slow) = options.slow {
        (constants.slow_nanoseconds, constants.slow_source) = (slow.threshold.as_nanos() as u64, slow.source);
    }
    if let Some(split) = &options.split {
        constants.shards = split.shards() as u32;
        (constants.by_cpu, constants.by_comm, constants.by_cgroup) = (split.cpu, split.comm, split.cgroup);
        constants.by_arguments = split.arguments;
        if let Some(index) = split.result {
            (constants.result_index, constants.series_for_errors) = (index as u32, split.max_series / 8);
        }
    }
    Ok(())
}
