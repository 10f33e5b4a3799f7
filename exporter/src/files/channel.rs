//! Asks a session, and waits no longer than the deadline.

use std::{
    cell::Cell,
    io::{self, ErrorKind},
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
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
    static OWN_TIMEOUTS: Cell<u64> = const { Cell::new(0) };
}

/// The requests that ran into their deadline, or were refused since earlier ones had.
pub fn timeouts() -> u64 {
    TIMEOUTS.load(Relaxed)
}

/// Runs `work`, and says whether a file failed to answer it. Its result is then not the last word.
pub fn attempt<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let before = OWN_TIMEOUTS.get();
    let result = work();
    (result, OWN_TIMEOUTS.get() != before)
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
        let Some(socket) = reader::connect()? else { return Ok(Self::Here(Session::default())) };
        set_socket_timeout(&socket, Timeout::Recv, Some(DEADLINE))?;
        Ok(Self::Reader { socket, is_late: false })
    }

    /// Whether it leads to the reader, and that is free to answer.
    pub fn is_worth_keeping(&self) -> bool {
        matches!(self, Self::Reader { is_late: false, .. })
    }

    /// `name` is for the log.
    pub fn ask(&mut self, request: &Request, with: Option<BorrowedFd>, name: &Path) -> io::Result<Packet> {
        let (socket, is_late) = match self {
            Self::Here(session) => return session.answer(request, with),
            Self::Reader { socket, is_late } => (&*socket, is_late),
        };
        let mut exchange = || {
            if *is_late {
                let _ = wire::receive(socket, RecvFlags::DONTWAIT)?;
            }
            *is_late = true;
            wire::send(socket, 0, &serde_json::to_vec(request)?, with)?;
            let answer = wire::receive(socket, RecvFlags::empty()).inspect_err(|error| {
                if error.kind() == ErrorKind::WouldBlock {
                    let name = printable(name.as_os_str().as_bytes());
                    tracing::warn!(
                        "{name} has not answered for {DEADLINE:?}; going on without it until it does"
                    );
                }
            })?;
            *is_late = false;
            Ok(answer)
        };
        let answer: io::Result<io::Result<Packet>> = exchange();
        vitals::progress();
        match answer {
            Ok(Err(error)) if error.kind() == ErrorKind::TimedOut => Err(give_up()),
            Ok(answer) => answer,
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
    OWN_TIMEOUTS.set(OWN_TIMEOUTS.get() + 1);
    io::Error::new(ErrorKind::TimedOut, "its file system does not answer in time")
}
