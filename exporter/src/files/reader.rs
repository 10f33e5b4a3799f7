//! The reader process: how it is started, and what it does.

use std::{
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicI32, AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    sys::{
        prctl,
        signal::{SigSet, Signal},
    },
    time::ClockId,
    unistd::Pid,
};
use parking_lot::Mutex;
use pilotlight_bpf::realtime::Realtime;
use rustix::net::RecvFlags;

use super::{
    session::Session,
    stalls::Stalls,
    wire::{self, Packet},
};

/// The hidden subcommand that runs [`serve`].
pub const SUBCOMMAND: &str = "reader";
const THREAD_STACK_BYTES: usize = 128 << 10;
/// How long files get to close at the end. A thread that is stuck keeps the rest open, and their leases.
const LAST_CLOSE: Duration = Duration::from_secs(1);

static READER: Mutex<Option<Reader>> = Mutex::new(None);
/// Apart from the lock, which is held while a reader starts.
static PID: AtomicI32 = AtomicI32::new(0);
static CPU_NANOSECONDS_OF_FORMER_READERS: AtomicU64 = AtomicU64::new(0);

struct Reader {
    program: PathBuf,
    process: Child,
    /// Takes the sockets of new sessions. The reader ends when it is closed.
    control: OwnedFd,
}

/// From now on, leaves all files to a reader process. `program` is pilotlight's own.
pub fn isolate(program: PathBuf) -> Result<()> {
    let mut reader = READER.lock();
    if reader.is_none() {
        *reader = Some(Reader::start(program).context("cannot start the process that reads files")?);
    }
    Ok(())
}

/// The CPU time that reader processes have used.
pub fn reader_cpu_time() -> Duration {
    let pid = Some(PID.load(Relaxed)).filter(|&pid| pid != 0);
    let current = pid.and_then(|pid| ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).ok()?.now().ok());
    Duration::from_nanos(CPU_NANOSECONDS_OF_FORMER_READERS.load(Relaxed))
        + current.map_or(Duration::ZERO, Duration::from)
}

/// The socket of a new session; `None` before [`isolate`]. A reader that was killed is replaced.
pub(super) fn connect() -> io::Result<Option<OwnedFd>> {
    let Some(reader) = &mut *READER.lock() else { return Ok(None) };
    let (ours, theirs) = wire::socket_pair()?;
    let offer = |reader: &Reader| wire::send(&reader.control, 0, &[], Some(theirs.as_fd()));
    match offer(reader) {
        Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
            CPU_NANOSECONDS_OF_FORMER_READERS.store(reader_cpu_time().as_nanos() as u64, Relaxed);
            PID.store(0, Relaxed);
            let _ = reader.process.try_wait();
            *reader = Reader::start(reader.program.clone())?;
            tracing::warn!("the process that reads files had ended, and was started again");
            offer(reader)
        }
        offered => offered,
    }?;
    Ok(Some(ours))
}

impl Reader {
    fn start(program: PathBuf) -> io::Result<Self> {
        let (control, theirs) = wire::socket_pair()?;
        // It may outlive us, and must not hold a pipe that somebody reads to its end. Ctrl-C is for us alone.
        let process = Command::new(&program)
            .arg0("pilotlight")
            .arg(SUBCOMMAND)
            .current_dir("/")
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        wire::receive(&control, RecvFlags::empty())??;
        PID.store(process.id() as i32, Relaxed);
        Ok(Self { program, process, control })
    }
}

/// Serves each session on a thread of its own, until the socket that is standard input closes.
pub fn serve() -> Result<()> {
    // systemd signals a unit's processes all at once, and the last window still needs its names.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    prctl::set_name(c"pilotlight-read")?;
    let (control, (in_session, all_ended)) = (io::stdin(), mpsc::channel::<()>());
    // The unwinding thread waits for these. This one does next to nothing but start them.
    Realtime::take();
    wire::send(&control, 0, &[], None)?;
    while let Ok(Ok(Packet { descriptor, .. })) = wire::receive(&control, RecvFlags::empty()) {
        let in_session = in_session.clone();
        // Without a thread the socket closes, and its client gets an error.
        let _ = thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn(move || {
            let _ = descriptor.map(converse);
            drop(in_session);
        });
    }
    drop(in_session);
    let _ = all_ended.recv_timeout(LAST_CLOSE);
    Ok(())
}

fn converse(socket: OwnedFd) -> io::Result<()> {
    static STALLS: LazyLock<Stalls> = LazyLock::new(Stalls::default);
    let (mut session, mut realtime) = (Session::guarded_by(&STALLS), Realtime::take());
    loop {
        realtime.account();
        let Packet { bytes, descriptor } = wire::receive(&socket, RecvFlags::empty())??;
        match session.answer(&serde_json::from_slice(&bytes)?, descriptor.as_ref().map(AsFd::as_fd)) {
            Ok(answer) => wire::send(&socket, 0, &answer.bytes, answer.descriptor.as_ref().map(AsFd::as_fd)),
            Err(error) => wire::send(&socket, error.raw_os_error().unwrap_or(libc::EIO), &[], None),
        }?;
    }
}
