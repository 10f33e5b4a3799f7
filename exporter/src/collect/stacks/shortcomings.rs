//! What this kernel and these privileges take away from stacks.

use std::{
    fs::File,
    io::{BufRead, BufReader},
};

use pilotlight_bpf::{Shared, kernel};

use crate::host::{
    Host,
    privilege::{Capability, kallsyms_advice, too_old},
};

/// Each thing that stacks will lack here, with its fix.
pub fn shortcomings(host: &Host, bpf: &Shared) -> Vec<String> {
    let lacks = |capability: Capability| !capability.is_held(host);
    let hidden = format!(
        "kernel frames have no names, since the kernel hides its addresses; {}",
        kallsyms_advice(host)
    );
    let all = [
        (addresses_are_hidden(host), hidden.as_str()),
        (
            lacks(Capability::SysPtrace),
            "other users' and containers' programs cannot be unwound or named; grant CAP_SYS_PTRACE",
        ),
        (
            lacks(Capability::DacReadSearch) && lacks(Capability::DacOverride),
            "files that only their owner may read give no names; grant CAP_DAC_READ_SEARCH",
        ),
        (
            lacks(Capability::CheckpointRestore) && lacks(Capability::SysAdmin),
            "libraries that were deleted or replaced give no names; grant CAP_CHECKPOINT_RESTORE",
        ),
        (
            kernel::nested_pid_namespace().is_some(),
            "processes outside this PID namespace have no user frames; share the host's (hostPID, --pid=host)",
        ),
        (
            kernel::user_reads_can_lock_up(),
            "stacks taken in the kernel have one user frame, since reading more can lock up this kernel; \
             upgrade to 6.1.37, 6.3.11 or later",
        ),
        (
            // A kernel that is too old lacks it whatever its options, and has a message of its own.
            !bpf.knows_context() && too_old(host).is_none(),
            "interrupt work is recognised only by its frames, since the kernel's BTF does not lead to its preempt \
             count; that takes CONFIG_FAIR_GROUP_SCHED",
        ),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text.to_owned()).collect()
}

/// Of the first lines, those of per-CPU variables read as zero in any case.
fn addresses_are_hidden(host: &Host) -> bool {
    let Ok(file) = File::open(host.proc("kallsyms")) else { return true };
    let mut lines = BufReader::new(file).lines().map_while(Result::ok);
    lines.find(|line| line.contains(" T ")).is_none_or(|line| line.starts_with("0000000000000000"))
}
