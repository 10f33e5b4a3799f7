//! Perf events that serve only as a place to attach a program.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
};

use libbpf_rs::libbpf_sys::{BPF_PERF_EVENT, bpf_link_create, bpf_link_create_opts};
use perf_event_open_sys::{
    bindings::{PERF_FLAG_FD_CLOEXEC, PERF_TYPE_TRACEPOINT, perf_event_attr},
    perf_event_open,
};

/// A trace event that is registered with perf. It is never enabled, so perf itself records nothing;
/// a program that is linked to it runs all the same, on every CPU.
pub(crate) struct Anchor(OwnedFd);

impl Anchor {
    /// The tracepoint that tracefs gives this id.
    pub(crate) fn tracepoint(id: u64) -> io::Result<Self> {
        let size = size_of::<perf_event_attr>() as u32;
        let mut attributes =
            perf_event_attr { size, type_: PERF_TYPE_TRACEPOINT, config: id, ..Default::default() };
        attributes.set_disabled(1);
        // SAFETY: the attributes hold no pointer, and state their own size.
        let fd = unsafe { perf_event_open(&mut attributes, -1, 0, -1, PERF_FLAG_FD_CLOEXEC.into()) };
        owned(fd).map(Self)
    }

    /// Runs a program at the event until the returned descriptor is closed.
    pub(crate) fn link(&self, program: &impl AsFd, cookie: u64) -> io::Result<OwnedFd> {
        let mut options =
            bpf_link_create_opts { sz: size_of::<bpf_link_create_opts>() as _, ..Default::default() };
        options.__bindgen_anon_1.perf_event.bpf_cookie = cookie;
        // SAFETY: both descriptors are open, and the options hold no pointer.
        owned(unsafe {
            bpf_link_create(program.as_fd().as_raw_fd(), self.0.as_raw_fd(), BPF_PERF_EVENT, &options)
        })
    }
}

fn owned(new_fd: i32) -> io::Result<OwnedFd> {
    if new_fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(new_fd) })
}
