//! Kprobes and uprobes through perf events: they need no tracefs, and end with the process.

use std::{
    ffi::CString,
    fs, io,
    os::fd::{AsRawFd, FromRawFd, IntoRawFd, OwnedFd},
    thread,
};

use anyhow::{Context, Result};
use libbpf_rs::{Link, PerfEventOpts, ProgramMut, UprobeMultiOpts};
use perf_event_open_sys::{bindings, perf_event_open};

/// Bit 0 of a probe event's configuration makes it a return probe.
const RETURN_PROBE: u64 = 1;
/// From this bit on it has the offset of a semaphore.
const SEMAPHORE_SHIFT: u32 = 32;
const MAX_CLOSING_THREADS: usize = 16;

/// A place in the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KernelSite {
    /// `offset` bytes into `symbol`, which may be written `module:name`.
    Symbol { symbol: String, offset: u64 },
    /// For a symbol whose name is not unique.
    Address(u64),
}

/// Whether this kernel was built with kprobes.
pub fn has_kprobes() -> bool {
    event_type("kprobe").is_ok()
}

/// Runs `program` at a place in the kernel.
pub fn kprobe(program: &ProgramMut<'_>, site: &KernelSite, cookie: u64) -> Result<Link> {
    link(program, kernel_event(site, 0)?, cookie)
}

/// Runs `program` when the function at `site` returns.
pub fn kretprobe(program: &ProgramMut<'_>, site: &KernelSite) -> Result<Link> {
    link(program, kernel_event(site, RETURN_PROBE)?, 0)
}

/// A place in a file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Uprobe {
    pub offset: u64,
    /// The offset of a USDT semaphore; 0 for none.
    pub semaphore: u64,
    pub cookie: u64,
}

/// Runs `program` at a place in `file`, in one process or in all.
pub fn uprobe(program: &ProgramMut<'_>, file: &OwnedFd, pid: Option<u32>, site: Uprobe) -> Result<Link> {
    let (config, thread) = (site.semaphore << SEMAPHORE_SHIFT, pid.map(|pid| pid as i32));
    link(program, open_event("uprobe", config, Some(&path_of(file)), site.offset, thread)?, site.cookie)
}

/// Runs a `uprobe.multi` program at each place. From Linux 6.6; far quicker to detach than single uprobes.
pub fn uprobes(program: &ProgramMut<'_>, file: &OwnedFd, pid: Option<u32>, sites: &[Uprobe]) -> Result<Link> {
    let options = UprobeMultiOpts {
        offsets: sites.iter().map(|site| site.offset as usize).collect(),
        ref_ctr_offsets: sites.iter().map(|site| site.semaphore as usize).collect(),
        cookies: sites.iter().map(|site| site.cookie).collect(),
        ..Default::default()
    };
    Ok(program.attach_uprobe_multi_with_opts(pid.map_or(-1, |pid| pid as i32), path_of(file), "", options)?)
}

/// Drops the links of several processes side by side, since each waits for grace periods that they can share.
pub(crate) fn close_together<T: Send>(parts: impl IntoIterator<Item = T>) {
    let mut parts = Vec::from_iter(parts);
    let each = parts.len().div_ceil(MAX_CLOSING_THREADS);
    thread::scope(|scope| {
        while parts.len() > each {
            let some = parts.split_off(parts.len() - each);
            // If there is no thread to be had, they are dropped here.
            let _ = thread::Builder::new().name("closing".into()).spawn_scoped(scope, move || drop(some));
        }
        drop(parts);
    });
}

/// A path to an open file, wherever it lies and whatever has its name by now.
pub(crate) fn path_of(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn kernel_event(site: &KernelSite, config: u64) -> Result<OwnedFd> {
    match site {
        KernelSite::Symbol { symbol, offset } => open_event("kprobe", config, Some(symbol), *offset, None),
        KernelSite::Address(address) => open_event("kprobe", config, None, *address, None),
    }
}

fn event_type(kind: &str) -> Result<u32> {
    let text = fs::read_to_string(format!("/sys/bus/event_source/devices/{kind}/type"));
    text.ok()
        .and_then(|text| text.trim().parse().ok())
        .with_context(|| format!("this kernel has no {kind}s (CONFIG_{}_EVENTS is off)", kind.to_uppercase()))
}

/// Opens a probe event for the machine, or for one thread and all that share its memory.
pub(super) fn open_event(
    kind: &str,
    config: u64,
    name: Option<&str>,
    offset: u64,
    thread: Option<i32>,
) -> Result<OwnedFd> {
    let name = name.map(CString::new).transpose()?;
    let mut attributes = bindings::perf_event_attr {
        size: size_of::<bindings::perf_event_attr>() as u32,
        type_: event_type(kind)?,
        config,
        ..Default::default()
    };
    attributes.__bindgen_anon_3.config1 = name.as_ref().map_or(0, |name| name.as_ptr() as u64);
    attributes.__bindgen_anon_4.config2 = offset;
    // A BPF program on a probe event runs on every CPU, whichever the event names.
    let (pid, cpu) = thread.map_or((-1, 0), |thread| (thread, -1));
    // SAFETY: the attributes, and the name that they point to, outlive the call.
    let fd = unsafe { perf_event_open(&mut attributes, pid, cpu, -1, bindings::PERF_FLAG_FD_CLOEXEC.into()) };
    if fd < 0 {
        return Err(io::Error::last_os_error().into());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn link(program: &ProgramMut<'_>, event: OwnedFd, cookie: u64) -> Result<Link> {
    let options = PerfEventOpts { cookie, ..Default::default() };
    let link = program.attach_perf_event_with_opts(event.as_raw_fd(), options)?;
    // The link closes the event.
    let _ = event.into_raw_fd();
    Ok(link)
}
