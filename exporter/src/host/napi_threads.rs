//! The kernel threads that poll for packets in place of the NET_RX softirq, and their CPU time.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs,
    time::Duration,
};

use super::Host;

/// `kthreadd`, the parent of every kernel thread.
const PARENT: u32 = 2;
const PF_KTHREAD: u64 = 0x0020_0000;
const MAX_KERNEL_THREADS: usize = 65_536;

/// Whether a kernel thread with this name polls for packets. `napi_thread.h` has the same names.
pub fn is_napi_thread(name: &[u8]) -> bool {
    name.starts_with(b"napi/") || name.starts_with(b"backlog_napi/")
}

/// A thread's CPU time since it was last read, and the CPU that it ran on last.
#[derive(Debug, PartialEq)]
pub struct Run {
    pub pid: u32,
    pub cpu: usize,
    pub time: Duration,
}

/// The threads that are known.
#[derive(Default)]
pub struct NapiThreads {
    threads: BTreeMap<u32, Thread>,
    /// The other kernel threads, in order. They are not read again.
    others: Vec<u32>,
    has_looked: bool,
}

struct Thread {
    ticks: u64,
    is_worth_reading: bool,
}

struct Stat {
    name: Vec<u8>,
    flags: u64,
    ticks: u64,
    cpu: usize,
}

impl NapiThreads {
    /// Whether there is none.
    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    /// Finds new threads. The time of those that the first look finds counts from then. The next [`Self::runs`] reads all.
    pub fn look(&mut self, host: &Host) {
        let mut others = Vec::new();
        let has_looked = std::mem::replace(&mut self.has_looked, true);
        self.threads.values_mut().for_each(|thread| thread.is_worth_reading = true);
        for pid in kernel_threads(host) {
            if self.others.binary_search(&pid).is_ok() {
                others.push(pid);
            } else if let Entry::Vacant(new) = self.threads.entry(pid) {
                match Stat::read(host, pid) {
                    Some(stat) if stat.polls() => {
                        new.insert(Thread {
                            ticks: if has_looked { 0 } else { stat.ticks },
                            is_worth_reading: true,
                        });
                    }
                    // A new thread has its parent's name for a moment.
                    Some(stat) if stat.name != b"kthreadd" => others.push(pid),
                    _ => {}
                }
            }
        }
        others.sort_unstable();
        self.others = others;
    }

    /// Reads the threads that ran last time, and forgets those that have ended.
    pub fn runs(&mut self, host: &Host) -> Vec<Run> {
        let mut runs = Vec::new();
        self.threads.retain(|&pid, thread| {
            if !thread.is_worth_reading {
                return true;
            }
            let Some(Stat { ticks, cpu, .. }) = Stat::read(host, pid).filter(Stat::polls) else {
                return false;
            };
            let ran = ticks.saturating_sub(thread.ticks);
            *thread = Thread { ticks, is_worth_reading: ran > 0 };
            let time = Duration::from_millis(ran * 1000 / procfs::ticks_per_second());
            runs.extend((ran > 0).then_some(Run { pid, cpu, time }));
            true
        });
        runs
    }
}

/// Without CONFIG_PROC_CHILDREN, these are all processes.
fn kernel_threads(host: &Host) -> Vec<u32> {
    match fs::read_to_string(host.proc(format_args!("{PARENT}/task/{PARENT}/children"))) {
        Ok(list) => list.split_whitespace().flat_map(str::parse).take(MAX_KERNEL_THREADS).collect(),
        Err(_) => host.pids().take(MAX_KERNEL_THREADS).collect(),
    }
}

impl Stat {
    fn read(host: &Host, pid: u32) -> Option<Self> {
        let text = fs::read(host.proc(format_args!("{pid}/stat"))).ok()?;
        let (open, close) =
            (text.iter().position(|&byte| byte == b'(')?, text.iter().rposition(|&byte| byte == b')')?);
        let fields: Vec<_> = str::from_utf8(&text[close + 1..]).ok()?.split_whitespace().collect();
        // Numbered as in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let name = text.get(open + 1..close)?.to_vec();
        Some(Self { name, flags: field(9)?, ticks: field(14)? + field(15)?, cpu: field(39)? as usize })
    }

    fn polls(&self) -> bool {
        self.flags & PF_KTHREAD != 0 && is_napi_thread(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: u64 = 2_129_984;
    const USER: u64 = 4_194_560;

    fn set(host: &Host, pid: u32, name: &str, flags: u64, ticks: u64, cpu: u32) {
        let stat = format!(
            "{pid} ({name}) S 2 0 0 0 -1 {flags} 0 0 0 0 0 {ticks} 0 0 20 0 1 0 9 0 0 18446744073709551615 \
             0 0 0 0 0 0 0 2147483647 0 1 0 0 17 {cpu} 0 0 0 0 0 0 0 0 0 0 0 0 0\n"
        );
        fs::create_dir_all(host.proc(pid)).unwrap();
        fs::write(host.proc(format_args!("{pid}/stat")), stat).unwrap();
    }

    #[test]
    fn only_the_kernels_polling_threads_count_from_the_first_look_until_they_end() {
        let root = tempfile::tempdir().unwrap();
        let (host, mut threads) = (Host::at(root.path()), NapiThreads::default());
        let run = |pid, cpu, milliseconds| Run { pid, cpu, time: Duration::from_millis(milliseconds) };
        let all_at = |ticks, newest| {
            set(&host, 10, "napi/a) b-8193", KERNEL, ticks, 3);
            set(&host, 11, "ksoftirqd/0", KERNEL, ticks, 0);
            set(&host, 12, "napi/impostor", USER, ticks, 0);
            set(&host, 13, newest, KERNEL, ticks, 1);
        };
        all_at(500, "kthreadd");
        threads.look(&host);
        all_at(525, "backlog_napi/1");
        threads.look(&host);
        assert_eq!(threads.runs(&host), [run(10, 3, 250), run(13, 1, 5250)]);
        set(&host, 10, "napi/a) b-8193", KERNEL, 526, 3);
        assert_eq!(threads.runs(&host), [run(10, 3, 10)]);

        all_at(625, "backlog_napi/1");
        assert_eq!(threads.runs(&host), [run(10, 3, 990)], "an idle thread waits for the next look");
        threads.look(&host);
        assert_eq!(threads.runs(&host), [run(13, 1, 1000)]);

        fs::remove_dir_all(host.proc(10)).unwrap();
        set(&host, 13, "sh", USER, 900, 1);
        threads.look(&host);
        assert!(threads.runs(&host).is_empty() && threads.is_empty());
    }
}
