//! Looks at sockets that lose packets, and at the threads that should read them.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
    ptr,
};

use anyhow::{Context, Result};
use libbpf_rs::{Link, MapCore, MapFlags, MapHandle, ProgramInput, libbpf_sys};

pub use self::skel::types::thread_record as ThreadRecord;
use self::skel::types::{socket_slot, thread_slot, thread_state};
use crate::{
    Instance, Shared,
    instance::{iterate, read_record},
};

skeleton!("readers");

/// The most sockets that are looked at together, and the most threads for each.
pub const SOCKETS: usize = 8;
pub const THREADS_OF_A_SOCKET: usize = 32;
/// `recvmmsg` is to come first.
const READING_CALLS: [libc::c_long; 8] = [
    libc::SYS_recvmmsg,
    libc::SYS_recvmsg,
    libc::SYS_recvfrom,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_splice,
    libc::SYS_accept,
    libc::SYS_accept4,
];

/// A socket at one moment. A listener's queue is in connections, and any other in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketLook {
    pub queued: u32,
    pub capacity: u32,
    pub is_listener: bool,
    pub is_sized_by_program: bool,
    /// That of its network namespace.
    pub somaxconn: u32,
    /// It wraps.
    pub drops: u32,
    /// The calls that [`ReadHook`] has seen, and whether any of them could take many packets.
    pub reads: u64,
    pub has_batched_reads: bool,
}

/// What a thread is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ThreadState {
    Runnable,
    #[default]
    Sleeping,
    Io,
    Stopped,
    Frozen,
}

/// A thread at one moment. Times are nanoseconds since it began.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadLook {
    pub state: ThreadState,
    /// Where it runs, or last ran.
    pub cpu: u32,
    /// It lags by up to a tick while the thread runs.
    pub running: u64,
    pub waiting: u64,
    /// How often it has left its CPU by itself.
    pub sleeps: u64,
    pub is_throttled: bool,
    pub quota: Option<QuotaLook>,
}

/// A cgroup's CPU quota.
#[derive(Clone, Copy, Debug, Default)]
pub struct QuotaLook {
    pub nanoseconds: u64,
    pub period: u64,
    pub periods: u32,
    pub throttled_periods: u32,
    /// How many cgroups above the thread's own it is set.
    pub level: u32,
}

/// The programs. None of them is attached to anything that runs by itself.
pub struct Readers {
    iterator: Link,
    instance: Instance<skel::ReadersSkel<'static>>,
}

/// The program that sees who reads the sockets. While it is attached, it runs at every system call.
pub struct ReadHook {
    program: OwnedFd,
    calls: MapHandle,
    link: Option<OwnedFd>,
}

impl Readers {
    /// Loads the programs.
    pub fn load(shared: &Shared) -> Result<Self> {
        let instance = Instance::load(skel::ReadersSkelBuilder::default(), shared, |open| {
            let constants = open.maps.rodata_data.as_deref_mut().context("the program has no constants")?;
            constants.reading_calls = READING_CALLS.map(|number| number as u32);
            Ok(())
        })
        .context("cannot load the programs that look at a socket's reader")?;
        Ok(Self { iterator: instance.progs.list_threads.attach()?, instance })
    }

    /// A hook that is not attached yet.
    pub fn hook(&self) -> Result<ReadHook> {
        let program = self.instance.progs.count_reads.as_fd().try_clone_to_owned()?;
        Ok(ReadHook { program, calls: MapHandle::try_from(&self.instance.maps.calls)?, link: None })
    }

    /// Puts a socket in a slot, by the address of its file and its inode. Address 0 frees the slot.
    pub fn set_socket(&mut self, slot: usize, file: u64, inode: u64) {
        if let Some(globals) = self.instance.maps.bss_data.as_deref_mut() {
            globals.sockets[slot] = socket_slot { file, inode, ..Default::default() };
        }
    }

    /// Replaces the threads of a slot.
    pub fn set_threads<'a>(&mut self, slot: usize, mut threads: impl Iterator<Item = &'a ThreadRecord>) {
        let Some(globals) = self.instance.maps.bss_data.as_deref_mut() else { return };
        for own in &mut globals.threads[slot * THREADS_OF_A_SOCKET..][..THREADS_OF_A_SOCKET] {
            let (task, started) = threads.next().map_or((0, 0), |thread| (thread.task, thread.started));
            *own = thread_slot { task, started, ..Default::default() };
        }
    }

    /// Looks at all sockets and threads.
    pub fn look(&self) -> Result<()> {
        Ok(self.instance.progs.look.test_run(ProgramInput::default()).map(drop)?)
    }

    /// A socket at the last look; `None` if it has been closed.
    pub fn socket(&self, slot: usize) -> Option<SocketLook> {
        // SAFETY: the reference is valid; the read is volatile because the hook writes to the slot.
        let own = unsafe { ptr::read_volatile(&self.instance.maps.bss_data.as_deref()?.sockets[slot]) };
        (own.is_open != 0).then_some(SocketLook {
            queued: own.queued,
            capacity: own.capacity,
            is_listener: own.is_listener != 0,
            is_sized_by_program: own.is_sized_by_program != 0,
            somaxconn: own.somaxconn,
            drops: own.drops,
            reads: own.reads,
            has_batched_reads: own.has_batched_reads != 0,
        })
    }

    /// One of its threads at the last look; `None` if that has ended.
    pub fn thread(&self, slot: usize, index: usize) -> Option<ThreadLook> {
        let own = &self.instance.maps.bss_data.as_deref()?.threads[slot * THREADS_OF_A_SOCKET + index];
        let state = match thread_state(own.state) {
            thread_state::THREAD_RUNNABLE => ThreadState::Runnable,
            thread_state::THREAD_SLEEPING => ThreadState::Sleeping,
            thread_state::THREAD_IO => ThreadState::Io,
            thread_state::THREAD_STOPPED => ThreadState::Stopped,
            thread_state::THREAD_FROZEN => ThreadState::Frozen,
            _ => return None,
        };
        let &thread_slot { running, waiting, sleeps, cpu, period, periods, throttled_periods, .. } = own;
        let quota =
            QuotaLook { nanoseconds: own.quota, period, periods, throttled_periods, level: own.quota_level };
        let (is_throttled, quota) = (own.is_throttled != 0, (own.quota != 0).then_some(quota));
        Some(ThreadLook { state, cpu, running, waiting, sleeps, is_throttled, quota })
    }

    /// Who has read since the last call: each thread's [`ThreadRecord::id`], with the socket's inode.
    pub fn take_readers(&self) -> Vec<[u64; 2]> {
        let keys: Vec<_> = self.instance.maps.readers.keys().take(SOCKETS * THREADS_OF_A_SOCKET).collect();
        keys.iter().for_each(|key| drop(self.instance.maps.readers.delete(key)));
        keys.iter().map(|key| bytemuck::pod_read_unaligned(key)).collect()
    }

    /// Every thread of the machine, whatever the targets.
    pub fn all_threads(&self) -> Result<impl Iterator<Item = ThreadRecord> + use<>> {
        let mut output = iterate(&self.iterator)?;
        // SAFETY: a record is made of integers.
        Ok(std::iter::from_fn(move || unsafe { read_record(&mut output, usize::MAX) }))
    }
}

impl ReadHook {
    /// Attaches the program, unless it is attached.
    pub fn attach(&mut self) -> Result<()> {
        if self.link.is_none() {
            // SAFETY: a program of this type takes no name, and a descriptor that comes back is ours alone.
            self.link = Some(unsafe {
                match libbpf_sys::bpf_raw_tracepoint_open(ptr::null(), self.program.as_raw_fd()) {
                    link @ 0.. => OwnedFd::from_raw_fd(link),
                    error => return Err(io::Error::from_raw_os_error(-error).into()),
                }
            });
        }
        Ok(())
    }

    /// Undoes that.
    pub fn detach(&mut self) {
        self.link = None;
    }

    /// The system calls that it has run at, on each CPU.
    pub fn calls_by_cpu(&self) -> Vec<u64> {
        let counts = self.calls.lookup_percpu(&[0; 4], MapFlags::ANY).into_iter().flatten().flatten();
        counts.map(|count| bytemuck::pod_read_unaligned(&count)).collect()
    }
}
