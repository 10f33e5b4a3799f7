//! Asks a session, and waits no longer than the deadline.

use std::{
    cell::Cell,
    io::{self, ErrorKind},
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    sync::{
        Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::LocalKey,
    time::Duration,
};

use rustix::net::{
    RecvFlags,
    sockopt::{Timeout, set_socket_timeout},
};

use super::{
    reader,
    session::Session,
    wire::{self, Packet, Request},
};
use crate::model::{text::printable, vitals};

const DEADLINE: Duration = Duration::from_secs(2);

static TIMEOUTS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static SETBACKS: Cell<u64> = const { Cell::new(0) };
    static SHORTAGES: Cell<u64> = const { Cell::new(0) };
    static BRIEF: Cell<Option<Channel>> = const { Cell::new(None) };
}

/// The requests that ran into their deadline, or were refused since earlier ones had.
pub fn timeouts() -> u64 {
    TIMEOUTS.load(Relaxed)
}

/// Runs `work`, and says whether a file failed to answer it or descriptors ran out. Its result is then not the last word.
pub fn attempt<T>(work: impl FnOnce() -> T) -> (T, bool) {
    rises(&SETBACKS, work)
}

/// Runs `work`, and says whether descriptors ran out. Unlike a file that does not answer, that is cheap to try again.
pub fn runs_short<T>(work: impl FnOnce() -> T) -> (T, bool) {
    rises(&SHORTAGES, work)
}

/// Tells the [`attempt`] at hand that a file is out of reach for now.
pub fn set_back() {
    SETBACKS.set(SETBACKS.get() + 1);
}

fn rises<T>(count: &'static LocalKey<Cell<u64>>, work: impl FnOnce() -> T) -> (T, bool) {
    let before = count.get();
    let result = work();
    (result, count.get() != before)
}

/// Passes an error on, and notes it if it is for want of descriptors.
pub(super) fn noted(error: io::Error) -> io::Error {
    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| tracing::warn!("stacks are cut short while files cannot be opened: {error}"));
        SHORTAGES.set(SHORTAGES.get() + 1);
        set_back();
    }
    error
}

/// Makes a request that leaves nothing open, on a channel that the thread keeps for those.
pub(super) fn ask_briefly(request: &Request, name: &Path) -> io::Result<Packet> {
    let mut channel = BRIEF.take().map_or_else(Channel::connect, Ok)?;
    let answer = channel.ask(request, None, name);
    BRIEF.set(Some(channel).filter(Channel::is_worth_keeping));
    answer
}

pub(super) enum Channel {
    Here(Session),
    /// `is_late` while an answer that was given up is still to come.
    Reader {
        socket: OwnedFd,
        is_late: bool,
    },
}

impl Channel {
    pub fn connect() -> io::Result<Self> {
        Self::connect_within(DEADLINE)
    }

    pub fn connect_within(deadline: Duration) -> io::Result<Self> {
        let Some(socket) = reader::connect().map_err(noted)? else {
            return Ok(Self::Here(Session::default()));
        };
        set_socket_timeout(&socket, Timeout::Recv, Some(deadline))?;
        Ok(Self::Reader { socket, is_late: false })
    }

    /// Whether it leads to the reader, and that is free to answer.
    pub fn is_worth_keeping(&self) -> bool {
        matches!(self, Self::Reader { is_late: false, .. })
    }

    /// The answer. The outer error is the channel's own: `WouldBlock` while an answer is overdue.
    pub fn exchange(
        &mut self,
        request: &Request,
        with: Option<BorrowedFd>,
    ) -> io::Result<io::Result<Packet>> {
        let (socket, is_late) = match self {
            Self::Here(session) => return Ok(session.answer(request, with)),
            Self::Reader { socket, is_late } => (&*socket, is_late),
        };
        if *is_late {
            let _ = wire::receive(socket, RecvFlags::DONTWAIT)?;
        }
        *is_late = true;
        wire::send(socket, 0, &serde_json::to_vec(request)?, with)?;
        wire::receive(socket, RecvFlags::empty()).inspect(|_| *is_late = false)
    }

    /// The same for somebody else's file, whose delays are counted. `name` is for the log.
    pub fn ask(&mut self, request: &Request, with: Option<BorrowedFd>, name: &Path) -> io::Result<Packet> {
        let was_late = match self {
            Self::Here(session) => return session.answer(request, with),
            Self::Reader { is_late, .. } => *is_late,
        };
        let answer = self.exchange(request, with);
        if !was_late && answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            let name = printable(name.as_os_str().as_bytes());
            tracing::warn!("{name} has not answered for {DEADLINE:?}; going on without it until it does");
        }
        vitals::progress();
        match answer {
            Ok(Err(error)) if error.kind() == ErrorKind::TimedOut => Err(give_up()),
            Ok(answer) => answer.map_err(noted),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Err(give_up()),
            // The reader has ended, which is not the file's fault either.
            Err(error) => {
                give_up();
                Err(error)
            }
        }
    }
}

fn give_up() -> io::Error {
    TIMEOUTS.fetch_add(1, Relaxed);
    set_back();
    io::Error::new(ErrorKind::TimedOut, "its file system does not answer in time")
}
