//! What the kernel has accounted to each thread.

use anyhow::{Context, Result};
use libbpf_rs::Link;

use self::skel::types::{account, stage};
use crate::{
    Instance, Shared,
    instance::{iterate, read_record},
    mapped::read_global,
    ring,
};

skeleton!("accounts");

/// Room for the exits of 40,000 threads between two readings.
const EXIT_RING_BYTES: u32 = 8 << 20;

/// Nanoseconds and bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cpu: u64,
    pub runqueue: u64,
    pub io_wait: u64,
    pub memory_wait: u64,
    pub read_bytes: u64,
    pub write_bytes: u64,
}

impl Usage {
    /// Each counter of this one with that of another.
    #[must_use]
    pub fn combine(self, other: Self, how: fn(u64, u64) -> u64) -> Self {
        Self {
            cpu: how(self.cpu, other.cpu),
            runqueue: how(self.runqueue, other.runqueue),
            io_wait: how(self.io_wait, other.io_wait),
            memory_wait: how(self.memory_wait, other.memory_wait),
            read_bytes: how(self.read_bytes, other.read_bytes),
            write_bytes: how(self.write_bytes, other.write_bytes),
        }
    }
}

/// Whose a thread is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub pid: u32,
    /// The process's name.
    pub comm: [u8; 16],
    pub cgroup: u64,
}

/// One thread's counters since it began.
#[derive(Clone, Copy, Debug)]
pub struct Account {
    /// Its id in the initial PID namespace, and when it began by the monotonic clock.
    pub thread: (u32, u64),
    /// `None` in the last account of a thread, which comes for those that are no targets too.
    pub owner: Option<Owner>,
    pub is_exiting: bool,
    /// Whether it has `io_wait` and `memory_wait`: delay accounting was on when it began.
    pub has_delays: bool,
    pub usage: Usage,
}

impl From<account> for Account {
    fn from(raw: account) -> Self {
        let account {
            pid, comm, cgroup, cpu, runqueue, io_wait, memory_wait, read_bytes, write_bytes, ..
        } = raw;
        Self {
            thread: (raw.thread, raw.started),
            owner: (stage(raw.stage) != stage::STAGE_FREED).then_some(Owner { pid, comm, cgroup }),
            is_exiting: stage(raw.stage) == stage::STAGE_EXITING,
            has_delays: raw.has_delays != 0,
            usage: Usage { cpu, runqueue, io_wait, memory_wait, read_bytes, write_bytes },
        }
    }
}

/// The programs that read the accounts.
pub struct Accounts {
    _hooks: Vec<Link>,
    iterator: Link,
    exits: ring::Reader,
    instance: Instance<skel::AccountsSkel<'static>>,
}

impl Accounts {
    /// Loads the programs. Only with `follow_exits` is anything hooked.
    pub fn load(shared: &Shared, follow_exits: bool) -> Result<Self> {
        let instance = Instance::load(skel::AccountsSkelBuilder::default(), shared, |open| {
            open.progs.thread_exits.set_autoload(follow_exits);
            open.progs.thread_is_freed.set_autoload(follow_exits);
            if follow_exits {
                open.maps.exits.set_max_entries(EXIT_RING_BYTES)?;
            }
            Ok(())
        })
        .context("cannot load the program that reads the threads' accounts")?;
        let programs = &instance.progs;
        let hooks = [&programs.thread_is_freed, &programs.thread_exits].into_iter().filter(|_| follow_exits);
        Ok(Self {
            _hooks: hooks.map(|program| program.attach()).collect::<Result<_, _>>()?,
            iterator: programs.list_threads.attach()?,
            exits: ring::Reader::of(&instance.maps.exits)?,
            instance,
        })
    }

    /// The accounts of the threads that are targets now.
    pub fn threads(&self) -> Result<impl Iterator<Item = Account> + use<>> {
        let mut output = iterate(&self.iterator)?;
        Ok(std::iter::from_fn(move || {
            // SAFETY: an account is made of integers.
            unsafe { read_record::<account>(&mut output, usize::MAX) }.map(Into::into)
        }))
    }

    /// The next account that a thread has left as it ended.
    pub fn next_exit(&mut self) -> Option<Account> {
        // SAFETY: an account is made of integers.
        let exit = unsafe { read_record::<account>(&mut self.exits.peek()?, usize::MAX) };
        self.exits.advance();
        exit.map(Into::into)
    }

    /// The accounts of that kind for which there was no room.
    pub fn exits_lost(&self) -> u64 {
        self.instance.maps.bss_data.as_deref().map_or(0, |globals| read_global(&globals.ring_full))
    }
}
