//! Facts about the running kernel that the programs are given.

mod btf;
mod faults;

use std::{fs, os::unix::fs::MetadataExt};

use libbpf_rs::{Btf, ProgramType, btf::types::Enum, libbpf_sys};

pub(crate) use self::btf::member_offset;
pub use self::{
    btf::{btf, module_btf},
    faults::{unwinder_warns_of_return_probes, user_reads_can_lock_up},
};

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
