//! Which processes get a file's breakpoints, and how this kernel can place them.

use std::{
    collections::BTreeSet,
    fs, io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd},
    sync::LazyLock,
};

use libbpf_rs::libbpf_sys as sys;

/// Whether one link can hold many uprobes. Until commit 46ba0e49b642, such a link for one process saw only its
/// main thread; the next commit, which went into the same releases, made the kernel refuse a negative PID.
pub(crate) static HAS_UPROBE_MULTI: LazyLock<bool> = LazyLock::new(|| {
    empty_program().is_some_and(|program| {
        [0, u32::MAX].map(|pid| refusal(&program, pid)) == [Some(libc::EBADF), Some(libc::EINVAL)]
    })
});

/// The processes that get breakpoints.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    /// All that run the file, now or later.
    Everywhere,
    Processes(BTreeSet<u32>),
}

impl Scope {
    /// What takes links of its own: each process, or `None` for all.
    pub(crate) fn parts(&self) -> Vec<Option<u32>> {
        match self {
            Self::Everywhere => vec![None],
            Self::Processes(pids) => pids.iter().copied().map(Some).collect(),
        }
    }
}

/// Whether attaching to a part failed only since its process has ended.
pub(crate) fn has_ended(part: Option<u32>, error: &anyhow::Error) -> bool {
    part.is_some_and(is_gone) || error.downcast_ref().and_then(io::Error::raw_os_error) == Some(libc::ESRCH)
}

/// A zombie is gone too.
pub(crate) fn is_gone(pid: u32) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
}

fn empty_program() -> Option<OwnedFd> {
    let code = [sys::BPF_ALU64 | sys::BPF_MOV, sys::BPF_JMP | sys::BPF_EXIT]
        .map(|code| sys::bpf_insn { code: code as u8, ..Default::default() });
    let mut options = sys::bpf_prog_load_opts {
        sz: size_of::<sys::bpf_prog_load_opts>() as _,
        expected_attach_type: sys::BPF_TRACE_UPROBE_MULTI,
        ..Default::default()
    };
    let (name, license) = (c"multi_trial".as_ptr(), c"Dual MIT/GPL".as_ptr());
    // SAFETY: all that is pointed to outlives the call, and a descriptor that it returns has no other owner.
    unsafe {
        let fd = sys::bpf_prog_load(sys::BPF_PROG_TYPE_KPROBE, name, license, code.as_ptr(), 2, &mut options);
        (fd >= 0).then(|| OwnedFd::from_raw_fd(fd))
    }
}

/// Why the kernel will not probe `/`, which is no regular file, in a process.
fn refusal(program: &OwnedFd, pid: u32) -> Option<i32> {
    let (mut options, offset) = (sys::bpf_link_create_opts::default(), 0);
    options.sz = size_of_val(&options) as _;
    // SAFETY: this is the union's member for that type of link, and what it points to outlives the call.
    let result = unsafe {
        let multi = &mut options.__bindgen_anon_1.uprobe_multi;
        (multi.path, multi.offsets, multi.cnt, multi.pid) = (c"/".as_ptr(), &offset, 1, pid);
        sys::bpf_link_create(program.as_raw_fd(), 0, sys::BPF_TRACE_UPROBE_MULTI, &options)
    };
    (result < 0).then_some(-result)
}
