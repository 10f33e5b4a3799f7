//! Facts about the running kernel that the programs are given.

mod btf;

use std::{fs, os::unix::fs::MetadataExt};

use libbpf_rs::{Btf, ProgramType, btf::types::Enum, libbpf_sys};

pub(crate) use self::btf::member_offset;
pub use self::btf::{btf, module_btf};

/// The inode that the kernel reserves for the initial PID namespace.
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// The number of CPUs that may ever be online; CPU numbers lie below it.
pub fn possible_cpus() -> usize {
    libbpf_rs::num_possible_cpus().unwrap_or(1)
}

/// Whether tracing programs load, but may not read the kernel's memory, as under lockdown.
pub fn forbids_kernel_reads() -> bool {
    let has = |helper| ProgramType::RawTracepoint.is_helper_supported(helper).ok();
    (has(libbpf_sys::BPF_FUNC_probe_read_user), has(libbpf_sys::BPF_FUNC_probe_read_kernel))
        == (Some(true), Some(false))
}

/// Where a program finds the preempt count, and how to read it.
pub(crate) struct PreemptCount {
    pub from_run_queue: i64,
    pub hardirq_shift: u32,
}

impl PreemptCount {
    pub(crate) fn locate(btf: &Btf<'_>) -> Option<Self> {
        crate::arch::preempt_count(btf)
    }
}

/// The index of a cgroup controller, such as `pids`, in a task's `css_set`.
pub(crate) fn controller_index(btf: &Btf<'_>, controller: &str) -> Option<i32> {
    let ids: Enum<'_> = btf.type_by_name("cgroup_subsys_id")?;
    let wanted = format!("{controller}_cgrp_id");
    let found = ids.iter().find(|id| id.name.is_some_and(|name| name == wanted.as_str()))?;
    i32::try_from(found.value).ok()
}

/// The inode of this process's PID namespace, unless that is the initial one.
pub fn nested_pid_namespace() -> Option<u32> {
    let inode = fs::metadata("/proc/self/ns/pid").ok()?.ino();
    (inode != INITIAL_PID_NAMESPACE).then_some(inode as u32)
}

/// Whether reading user memory from an interrupt can lock this kernel up. There is no way to ask
/// but the version: the fault came with 5.19, and commit d319f344561d fixes it.
pub fn user_reads_can_lock_up() -> bool {
    let read = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    let signature = fs::read_to_string("/proc/version_signature").unwrap_or_default();
    lock_up_affects(&read("osrelease"), &read("version"), &signature)
}

/// Debian and Ubuntu keep the upstream version out of the release string.
fn lock_up_affects(release: &str, build: &str, ubuntu_signature: &str) -> bool {
    let debian = build.split_once("Debian ").map(|(_, version)| version);
    let version = debian.or(ubuntu_signature.split_whitespace().nth(2)).unwrap_or(release);
    let mut parts = version.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0u32));
    let mut next = || parts.next().unwrap_or(0);
    matches!((next(), next(), next()), (5, 19, _) | (6, 0 | 2, _) | (6, 1, ..=36) | (6, 3, ..=10))
}

#[cfg(test)]
mod tests {
    use super::lock_up_affects;

    #[test]
    fn only_unpatched_kernels_take_the_careful_path() {
        assert!(lock_up_affects("5.19.17", "#1 SMP", ""));
        assert!(lock_up_affects("6.1.0-9-amd64", "#1 SMP Debian 6.1.27-1 (2023-05-08)", ""));
        assert!(lock_up_affects("6.2.0-39-generic", "#40", "Ubuntu 6.2.0-39.40-generic 6.2.16"));
        assert!(!lock_up_affects("6.1.0-18-amd64", "#1 SMP Debian 6.1.76-1 (2024-02-01)", ""));
        assert!(!lock_up_affects("5.15.0-91-generic", "#101", "Ubuntu 5.15.0-91.101-generic 5.15.131"));
        assert!(!lock_up_affects("6.4.0", "#1 SMP", ""));
    }
}
