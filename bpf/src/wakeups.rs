//! Waiting for rings to fill.

use std::{io, os::fd::AsFd};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    eventfd::{EfdFlags, EventFd},
};

/// Rings and perf buffers for one thread to wait on.
pub struct Wakeups {
    epoll: Epoll,
    bell: EventFd,
}

impl Wakeups {
    /// Waits on nothing but [`Self::wake`] so far.
    pub fn new() -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let wakeups = Self { epoll, bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)? };
        wakeups.watch(&wakeups.bell);
        Ok(wakeups)
    }

    /// Wakes when the kernel signals `source`, and not merely because it holds data. One that is
    /// watched already, or cannot be, is still drained at each timeout.
    pub fn watch(&self, source: impl AsFd) {
        let _ = self.epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0));
    }

    /// Ends the current wait, or else the next one.
    pub fn wake(&self) {
        let _ = self.bell.write(1);
    }

    /// Waits for a signal or the timeout.
    pub fn wait(&self, timeout_ms: u16) {
        let _ = self.epoll.wait(&mut [EpollEvent::empty(); 16], timeout_ms);
    }
}
