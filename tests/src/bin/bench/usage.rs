//! What a process costs, by the kernel's accounts.

use std::{collections::BTreeMap, fs, process::Command, str::FromStr};

use pilotlight_tests::{Process, children_of, workload};

const MIB: f64 = 1048576.0;

/// Has the kernel time BPF programs for as long as the result lives.
pub fn time_bpf_programs() -> Process {
    let mut holder = Process::spawn(&mut Command::new(workload("bench_bpf")));
    holder.wait_for_stdout("attached");
    holder
}

/// CPU time in seconds, and memory in MiB.
#[derive(Clone, Copy)]
pub struct Usage {
    pub process: f64,
    pub bpf: f64,
    pub anonymous: f64,
    pub resident: f64,
    pub peak: f64,
    pub maps: f64,
}

/// The text of each file in `/proc/PID/fdinfo`.
pub fn descriptor_infos(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).expect("the process runs");
    entries.filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok()).collect()
}

/// The first word after `name`, in such a text.
pub fn field<T: FromStr>(text: &str, name: &str) -> Option<T> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        let infos = descriptor_infos(pid);
        let sum = |id, value| {
            let objects =
                infos.iter().filter_map(|info| Some((field::<u64>(info, id)?, field::<f64>(info, value)?)));
            objects.collect::<BTreeMap<_, _>>().values().sum::<f64>()
        };
        let figure = |pid, name| {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("the process runs");
            field::<f64>(&status, name).expect("a memory figure") / 1024.0
        };
        // The reader process shares its code with the main one.
        let memory =
            |name| figure(pid, name) + children_of(pid).map(|reader| figure(reader, "RssAnon:")).sum::<f64>();
        Self {
            process: children_of(pid).chain([pid]).map(cpu_seconds).sum(),
            bpf: sum("prog_id:", "run_time_ns:") / 1e9,
            anonymous: memory("RssAnon:"),
            resident: memory("VmRSS:"),
            peak: memory("VmHWM:"),
            maps: sum("map_id:", "memlock:") / MIB,
        }
    }

    /// The CPU time since `earlier`, and the memory now.
    pub fn since(self, earlier: Self) -> Self {
        Self { process: self.process - earlier.process, bpf: self.bpf - earlier.bpf, ..self }
    }

    pub fn cpu(&self) -> f64 {
        self.process + self.bpf
    }
}

/// The process's CPU clock, which includes threads that have ended.
pub fn cpu_seconds(pid: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32));
    std::time::Duration::from(clock.and_then(nix::time::clock_gettime).expect("the process runs"))
        .as_secs_f64()
}
