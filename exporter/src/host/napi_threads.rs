//! The kernel threads that poll for packets in place of the NET_RX softirq, and their CPU time.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fs,
    time::Duration,
};

use procfs::{
    FromRead,
    process::{Stat, StatFlags},
};

use super::Host;

/// `kthreadd`, the parent of every kernel thread.
const PARENT: u32 = 2;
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
                match stat_of(host, pid) {
                    Some(stat) if polls(&stat) => {
                        new.insert(Thread {
                            ticks: if has_looked { 0 } else { stat.utime + stat.stime },
                            is_worth_reading: true,
                        });
                    }
                    // A new thread has its parent's name for a moment.
                    Some(stat) if stat.comm != "kthreadd" => others.push(pid),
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
            let Some(Stat { utime, stime, processor: Some(cpu), .. }) = stat_of(host, pid).filter(polls)
            else {
                return false;
            };
            let (ticks, cpu) = (utime + stime, cpu as usize);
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

fn stat_of(host: &Host, pid: u32) -> Option<Stat> {
    Stat::from_file(host.proc(format_args!("{pid}/stat"))).ok()
}

fn polls(stat: &Stat) -> bool {
    stat.flags & StatFlags::PF_KTHREAD.bits() != 0 && is_napi_thread(stat.comm.as_bytes())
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
