//! Software perf events.

use std::{
    io,
    os::fd::{FromRawFd, OwnedFd},
};

use perf_event_open_sys::{bindings, perf_event_open};

/// Opens an event for every task on one CPU.
pub(crate) fn open_on_cpu(
    config: u32,
    cpu: u32,
    configure: impl FnOnce(&mut bindings::perf_event_attr),
) -> io::Result<OwnedFd> {
    let mut attributes = bindings::perf_event_attr {
        size: size_of::<bindings::perf_event_attr>() as u32,
        type_: bindings::PERF_TYPE_SOFTWARE,
        config: config.into(),
        ..Default::default()
    };
    configure(&mut attributes);
    // SAFETY: the attributes are initialised and state their own size.
    let fd = unsafe {
        perf_event_open(&mut attributes, -1, cpu as i32, -1, bindings::PERF_FLAG_FD_CLOEXEC.into())
    };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
