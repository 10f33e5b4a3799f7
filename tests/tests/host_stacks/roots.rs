//! Where a complete stack begins, judged without pilotlight's own verdict.

use std::sync::LazyLock;

use pilotlight_tests::{FoldedStack, sh};

/// The functions at which the threads of glibc and Go begin.
const NAMED: [&str; 11] = [
    "_start",
    "clone",
    "clone3",
    "__clone",
    "__clone3",
    "runtime.goexit",
    "runtime.mstart",
    "runtime.mcall",
    "runtime.morestack",
    "runtime.rt0_go",
    "runtime.sigtramp",
];

/// A task has no user side while the kernel starts, replaces or ends it.
const WITHOUT_USER_SIDE: [&str; 4] =
    ["ret_from_fork_[k]", "__x64_sys_execve_[k]", "do_exit_[k]", "__x64_sys_exit_group_[k]"];

/// Without its debug file, glibc's `clone3` has only an offset. A thread's first function is known
/// by unwind data that leaves the return address undefined, and readelf says where those start.
static UNNAMED: LazyLock<Vec<String>> = LazyLock::new(|| {
    let starts = sh(r#"readelf --debug-dump=frames,no-follow-links "$(gcc -print-file-name=libc.so.6)" |
        awk '/ CIE/ { start = "" }
             / FDE / { start = $NF; sub(/pc=0*/, "", start); sub(/\..*/, "", start) }
             /DW_CFA_undefined: r16/ && start { print start }'"#);
    assert!(!starts.is_empty(), "the C library marks no function as a thread's first");
    starts.lines().map(|start| format!("libc.so.6+0x{start}")).collect()
});

pub fn starts_or_ends_a_task(stack: &FoldedStack) -> bool {
    WITHOUT_USER_SIDE.iter().any(|frame| stack.has(frame))
}

pub fn reaches_root(stack: &FoldedStack) -> bool {
    let root = &stack.frames[0];
    if root.ends_with("_[k]") {
        return starts_or_ends_a_task(stack);
    }
    NAMED.contains(&root.as_str()) || UNNAMED.contains(root)
}
