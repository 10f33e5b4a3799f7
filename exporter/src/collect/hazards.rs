//! The places in the kernel where a program of ours could hang or crash the machine.
//!
//! A program takes locks only inside the kernel's hash maps, queues and rings, with interrupts off. So it
//! can meet a lock that its own CPU holds only in the few functions that run in there, or in an NMI,
//! where those maps give up rather than wait. `make sweep` tests this.

use anyhow::{Result, bail};

use crate::{model::glob::Glob, symbols::variant};

/// Why, and the globs of the functions.
const FUNCTIONS: [(&str, &str); 4] = [
    (
        "it is part of taking a spin lock, as the probe's own maps do, so the kernel could deadlock",
        "*_raw_spin_* *raw_res_spin_* *queued_spin_* pv_hash pv_unhash pv_*_node pv_wait_* __raw_callee_save_* \
         kvm_wait kvm_kick_cpu *_qlock_* *vcpu_is_preempted rt_spin_* rtlock_* in_lock_functions lock_acquire \
         lock_acquired lock_contended lock_release __lock_acquire lockdep_* *contention_begin *contention_end",
    ),
    (
        "it runs inside the probe's own maps while they are locked, so the kernel could deadlock",
        "*htab_* *pcpu_freelist_* lookup_elem_raw lookup_nulls_elem_raw *array_map_lookup_elem \
         array_of_map_lookup_elem *queue_map_* queue_stack_map_* *bpf_ringbuf_* bpf_map_*_elem bpf_obj_* \
         bpf_percpu_hash_* pcpu_copy_value pcpu_init_value check_and_free_* copy_map_value_locked jhash jhash2 \
         memcpy __memcpy memcpy_orig memcpy_erms memset __memset memset_orig memset_erms memmove __memmove \
         memcmp bcmp",
    ),
    (
        "the kernel calls it on the way to every probe, so the probe could call itself without end",
        "preempt_count_* preempt_schedule* migrate_disable migrate_enable *rcu_read_lock* *rcu_read_unlock* \
         rcu_is_watching *smp_processor_id check_preemption_disabled __this_cpu_preempt_check trace_hardirqs_* \
         trace_preempt_* __bpf_prog_enter* __bpf_prog_exit* __bpf_tramp_* bpf_prog_inc_misses_counter \
         trace_call_bpf *kprobe* *kretprobe* *rethook* objpool_* ftrace_*",
    ),
    (
        "it runs while the CPU is idle and RCU is not watching, so a probe could use freed memory",
        "default_idle default_idle_call default_enter_idle arch_cpu_idle *mwait_idle* intel_idle* acpi_idle_* \
         acpi_processor_ffh_cstate_enter *_e400_idle poll_idle cpu_idle_poll *safe_halt native_halt *play_dead*",
    ),
];

/// The events that happen while a spin lock is taken or waited for. Some hypervisors' locks wait in an MSR.
const LOCK_EVENTS: &str = "lock:* preemptirq:* msr:*";

/// Fails, with the reason, if the kernel function or a compiler's copy of it must not be probed.
pub fn require_safe_function(symbol: &str) -> Result<()> {
    let (function, _) = variant::split(symbol);
    match FUNCTIONS.iter().find(|(_, globs)| matches(globs, function)) {
        Some((why, _)) => bail!("it is not safe to probe: {why}; a CPU profile shows the time spent in it"),
        None => Ok(()),
    }
}

/// Whether this `category:name` can happen while the ring or a map of ours is locked.
pub fn is_inside_spin_locks(event: &str) -> bool {
    matches(LOCK_EVENTS, event)
}

fn matches(globs: &str, name: &str) -> bool {
    globs.split(' ').any(|glob| Glob::parse(glob).matches(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::presets;

    #[test]
    fn the_locks_of_our_maps_are_refused_under_any_of_their_names() {
        for function in ["_raw_spin_lock", "_raw_spin_unlock_irqrestore", "alloc_htab_elem.isra.0"] {
            assert!(require_safe_function(function).unwrap_err().to_string().contains("deadlock"));
        }
    }

    #[test]
    fn sleeping_locks_and_all_presets_are_allowed() {
        let presets = presets::all()
            .iter()
            .flat_map(|preset| &preset.probes)
            .flat_map(|probe| probe.kernel_functions().map(|(_, function)| function));
        for function in presets.chain(["mutex_lock", "down_read", "__lock_sock", "schedule", "memcpy_to_msg"])
        {
            assert!(require_safe_function(function).is_ok(), "{function}");
        }
    }
}
