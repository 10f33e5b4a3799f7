//! The kernel's records of forks, execs and mappings on each CPU, as CPUs go offline and come back.

use std::collections::BTreeMap;

use pilotlight_bpf::{
    kernel::possible_cpus,
    process_log::{Change, ProcessLog},
    wakeups::Wakeups,
};

use crate::host::{Host, privilege::perf_advice};

/// A machine with more CPUs has smaller buffers for each.
const FEW_CPUS: usize = 16;

#[derive(Default)]
pub(super) struct ProcessLogs {
    by_cpu: BTreeMap<u32, ProcessLog>,
    /// Why a CPU that is online has no log. It is tried again.
    pub failure: Option<String>,
}

impl ProcessLogs {
    /// Opens the CPUs that have come online and closes those that have gone. True if any was opened.
    pub fn follow(&mut self, host: &Host, wakeups: &Wakeups) -> bool {
        let online = host.online_cpus();
        self.by_cpu.retain(|cpu, _| online.contains(cpu));
        let missing: Vec<_> = online.into_iter().filter(|cpu| !self.by_cpu.contains_key(cpu)).collect();
        let before = self.by_cpu.len();
        self.failure = None;
        for cpu in missing {
            match ProcessLog::open(cpu, if possible_cpus() <= FEW_CPUS { 256 << 10 } else { 64 << 10 }) {
                Ok(log) => wakeups.watch(&*self.by_cpu.entry(cpu).or_insert(log)),
                Err(error) => {
                    let advice = perf_advice(host);
                    self.failure =
                        Some(format!("cannot follow the processes of CPU {cpu} ({advice}): {error}"));
                }
            }
        }
        self.by_cpu.len() > before
    }

    /// Closes a CPU's log, for [`Self::follow`] to open it again.
    pub fn close(&mut self, cpu: u32) {
        self.by_cpu.remove(&cpu);
    }

    /// The new records, each with its time.
    pub fn take(&mut self) -> Vec<(u64, Change)> {
        let mut changes = Vec::new();
        self.by_cpu.values_mut().for_each(|log| log.drain(|time, change| changes.push((time, change))));
        changes
    }
}
