//! x86-64.

use libbpf_rs::{
    Btf,
    btf::{
        HasSize, ReferencesType,
        types::{DataSec, Int, Var},
    },
};

use crate::kernel::{PreemptCount, member_offset};

/// The size of a page.
pub const PAGE_BYTES: usize = 4096;

/// The registers that pass a function's first arguments, as indexes of words in `struct pt_regs`.
pub const ARGUMENT_REGISTERS: [u32; 6] = [14, 13, 12, 11, 9, 8];

/// The same for Go, whose functions have a convention of their own.
pub const GO_ARGUMENT_REGISTERS: [u32; 9] = [10, 5, 11, 14, 13, 9, 8, 7, 6];
/// The register of a function's first result, in Go too.
pub const RESULT_REGISTER: u32 = 10;

/// The frame pointer.
pub const FRAME_POINTER_REGISTER: usize = 4;
/// With five-level paging too, the kernel maps nothing higher unless a program asks it to.
pub const USER_ADDRESS_BITS: u32 = 47;

/// A function of one instruction, which like any function's exit the kernel must step over out of line.
#[unsafe(naked)]
pub extern "C" fn lone_return() {
    std::arch::naked_asm!("ret")
}

/// The preempt count is a per-CPU variable, and its location is its distance from the CPU's run queue.
pub(crate) fn preempt_count(btf: &Btf<'_>) -> Option<PreemptCount> {
    // A task points to its run queue only with CONFIG_FAIR_GROUP_SCHED.
    member_offset(btf, "cfs_rq", "rq")?;
    let section: DataSec<'_> = btf.type_by_name(".data..percpu")?;
    let variable = |name: &str| {
        section.iter().find_map(|entry| {
            let variable: Var<'_> = btf.type_by_id(entry.ty)?;
            (variable.name()? == name).then(|| (i64::from(entry.offset), variable.referenced_type()))
        })
    };
    let (offset, wide) = match variable("__preempt_count") {
        Some((offset, kind)) => {
            (offset, Int::try_from(kind.skip_mods_and_typedefs()).is_ok_and(|int| int.size() == 8))
        }
        // From 6.2 to 6.14 it is a field of `pcpu_hot`.
        None => (variable("pcpu_hot")?.0 + member_offset(btf, "pcpu_hot", "preempt_count")?, false),
    };
    Some(PreemptCount {
        from_run_queue: offset - variable("runqueues")?.0,
        // The 64-bit count has eight more bits, for disabled interrupts, below these.
        hardirq_shift: if wide { 24 } else { 16 },
    })
}
