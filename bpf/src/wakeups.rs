//! Waiting for rings to fill.

use std::{
    io::{self, PipeReader},
    os::fd::AsFd,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

const STOP: u64 = 1;

/// Rings and perf buffers to wait on, and a pipe that says to stop.
pub struct Wakeups {
    epoll: Epoll,
    _stop: PipeReader,
}

impl Wakeups {
    /// Waits on nothing but `stop` so far.
    pub fn new(stop: PipeReader) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&stop, EpollEvent::new(EpollFlags::EPOLLIN, STOP))?;
        Ok(Self { epoll, _stop: stop })
    }

    /// Wakes when the kernel signals `source`, and not merely because it holds data. One that is
    /// watched already, or cannot be, is still drained at each timeout.
    pub fn watch(&self, source: impl AsFd) {
        let _ = self.epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0));
    }

    /// Waits for a signal or the timeout. True if it is time to stop.
    pub fn wait(&self, timeout_ms: u16) -> bool {
        let mut events = [EpollEvent::empty(); 16];
        let ready = self.epoll.wait(&mut events, timeout_ms).unwrap_or(0);
        events[..ready].iter().any(|event| event.data() == STOP)
    }
}
