use std::{
    collections::BTreeMap,
    fmt::{self, Display},
    fs,
    io::{self, BufRead, BufReader},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use nix::time::ClockId;
use procfs::{FromRead, process::StatM};

use crate::{
    files::{Opened, Root, read_memory, reader_cpu_time},
    model::{Clock, SECOND},
};

/// A machine's `/proc`, `/sys` and clocks. Cloning it is cheap.
#[derive(Clone)]
pub struct Host {
    root: Arc<PathBuf>,
    pub clock: Arc<dyn Clock>,
}

/// The machine's context switches, and each online CPU's idle nanoseconds.
#[derive(Default)]
pub struct SchedulerCounts {
    pub switches: u64,
    pub idle: BTreeMap<usize, u64>,
}

struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> u64 {
        let now = ClockId::CLOCK_MONOTONIC.now().expect("every Linux has the monotonic clock");
        Duration::from(now).as_nanos() as u64
    }

    fn wall(&self) -> SystemTime {
        SystemTime::now()
    }
}

/// The CPU time that pilotlight has used, its reader's included.
pub fn own_cpu_time() -> Duration {
    ClockId::CLOCK_PROCESS_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from) + reader_cpu_time()
}

impl Host {
    /// The machine that this process runs on.
    pub fn own() -> Self {
        Self::at("/")
    }

    /// A machine whose `proc` and `sys` lie in `root`, with this machine's clocks.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: Arc::new(root.into()), clock: Arc::new(SystemClock) }
    }

    /// A path that is given from the root, such as `run/netns`.
    pub fn path(&self, path: impl Display) -> PathBuf {
        self.root.join(path.to_string())
    }

    /// A path in `/proc`.
    pub fn proc(&self, path: impl Display) -> PathBuf {
        self.path(format_args!("proc/{path}"))
    }

    /// A path in `/sys`.
    pub fn sys(&self, path: impl Display) -> PathBuf {
        self.path(format_args!("sys/{path}"))
    }

    /// A process's root. That of process 1 is the node's, if the PID namespace is.
    pub fn root_of(&self, pid: u32) -> Root {
        Root::at(self.proc(format_args!("{pid}/root")))
    }

    /// The processes that run now.
    pub fn pids(&self) -> impl Iterator<Item = u32> + use<> {
        let entries = fs::read_dir(self.proc("")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
    }

    /// The last number on a line of a task's `status`; `None` if the task has ended. The file is not
    /// given to `procfs`, which refuses it whole if the task's name is not UTF-8.
    pub fn status_field(&self, pid: u32, name: &str) -> Option<u32> {
        let status = fs::read(self.proc(format_args!("{pid}/status"))).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next_back()?.parse().ok())
    }

    /// The lines of a task's `maps`.
    pub fn maps(&self, task: u32) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>> + use<>> {
        let file = Opened::of_process(self.proc(format_args!("{task}/maps")))?;
        Ok(BufReader::with_capacity(32 << 10, file).split(b'\n'))
    }

    /// The path of a process's executable, as its `maps` spell it.
    pub fn program_of(&self, pid: u32) -> Option<Vec<u8>> {
        Some(fs::read_link(self.proc(format_args!("{pid}/exe"))).ok()?.into_os_string().into_encoded_bytes())
    }

    /// Each of these ranges of a process's memory that can be read whole. Only this machine's processes have any.
    pub fn read_memory(
        &self,
        pid: u32,
        tid: u32,
        ranges: &[(u64, usize)],
    ) -> io::Result<Vec<Option<Vec<u8>>>> {
        if self.root.parent().is_some() {
            Err(io::ErrorKind::NotFound.into())
        } else {
            read_memory(pid, tid, ranges)
        }
    }

    /// The inode numbers of the files that a process has mapped; those of neighbouring mappings once.
    pub fn mapped_inodes(&self, pid: u32) -> impl Iterator<Item = u64> + use<> {
        let inode =
            |line: Vec<u8>| str::from_utf8(line.split(|&byte| byte == b' ').nth(4)?).ok()?.parse().ok();
        let (lines, mut last) = (self.maps(pid).into_iter().flatten().map_while(Result::ok), 0);
        lines
            .filter_map(inode)
            .filter(move |&inode| inode != 0 && std::mem::replace(&mut last, inode) != inode)
    }

    /// Whether a process's main thread has ended while others run on.
    pub fn has_outlived_its_main_thread(&self, pid: u32) -> bool {
        let has_program = |task: PathBuf| fs::read_link(task.join("exe")).is_ok();
        let threads = || fs::read_dir(self.proc(format_args!("{pid}/task"))).into_iter().flatten().flatten();
        !has_program(self.proc(pid)) && threads().any(|thread| has_program(thread.path()))
    }

    /// How long ago a process was forked.
    pub fn age_of(&self, pid: u32) -> Option<Duration> {
        let ticks = self.stat_field(pid, 22)?;
        let since_boot = Duration::from(ClockId::CLOCK_BOOTTIME.now().ok()?);
        Some(since_boot.saturating_sub(Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())))
    }

    /// Where the stack of a process begins. Each exec gives it another.
    pub fn stack_start_of(&self, pid: u32) -> Option<u64> {
        self.stat_field(pid, 28)
    }

    /// A field of `stat`, by its number in proc(5).
    fn stat_field(&self, pid: u32, number: usize) -> Option<u64> {
        let stat = Opened::of_process(self.proc(format_args!("{pid}/stat"))).ok()?.read_at(0, 4096).ok()?;
        let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        after_name.split_whitespace().nth(number - 3)?.parse().ok()
    }

    /// All that this process has resident.
    pub fn own_resident_bytes(&self) -> usize {
        let pages = StatM::from_file(self.proc("self/statm")).map_or(0, |memory| memory.resident);
        (pages * procfs::page_size()) as usize
    }

    /// What this process has resident of files and shared memory, such as its code and the rings.
    pub fn own_mapped_bytes(&self) -> usize {
        let pages = StatM::from_file(self.proc("self/statm")).map_or(0, |memory| memory.shared);
        (pages * procfs::page_size()) as usize
    }

    /// What `/proc/stat` has counted since the boot.
    pub fn scheduler_counts(&self) -> SchedulerCounts {
        // `procfs` leaves out the CPUs' numbers, which have gaps when one is offline.
        let (text, mut counts) =
            (fs::read_to_string(self.proc("stat")).unwrap_or_default(), SchedulerCounts::default());
        for (name, rest) in text.lines().filter_map(|line| line.split_once(' ')) {
            let numbers = rest.split(' ').filter_map(|number| number.parse::<u64>().ok());
            match name.strip_prefix("cpu").and_then(|number| number.parse().ok()) {
                Some(cpu) => {
                    let idle_and_iowait: u64 = numbers.skip(3).take(2).sum();
                    counts.idle.insert(cpu, idle_and_iowait * (SECOND / procfs::ticks_per_second()));
                }
                None if name == "ctxt" => counts.switches = numbers.sum(),
                None => {}
            }
        }
        counts
    }

    /// A kernel setting such as `kernel/osrelease`.
    pub fn sysctl(&self, name: &str) -> Option<String> {
        Some(fs::read_to_string(self.proc(format_args!("sys/{name}"))).ok()?.trim().to_owned())
    }

    /// The CPUs that are online; without sysfs, all that may be.
    pub fn online_cpus(&self) -> Vec<u32> {
        let Ok(list) = fs::read_to_string(self.sys("devices/system/cpu/online")) else {
            return (0..pilotlight_bpf::kernel::possible_cpus() as u32).collect();
        };
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse::<u32>().ok()?..=last.parse().ok()?)
        };
        list.trim().split(',').filter_map(range).flatten().collect()
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.fmt(out)
    }
}
