//! Timing the calls of one function.

pub mod attach;
mod calls;
pub mod histogram;
pub mod lease;
mod options;
mod receive;
pub(crate) mod scope;
mod series;
mod sites;
mod timer;
pub mod trial;

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use libbpf_rs::{
    ProgramInput, ProgramMut,
    libbpf_sys::{bpf_prog_get_info_by_fd, bpf_prog_info},
};

pub use self::{
    calls::TABLE_BYTES,
    options::{Attachment, Options, Slow},
    scope::Scope,
    series::{Argument, MAX_ARGUMENTS, MAX_POINTERS, OVERFLOW_SERIES, SeriesKey, Split, TEXT_BYTES},
    sites::{Departure, Outside, UserSite},
    timer::{Counters, Timer},
};

skeleton!("probe");

/// Runs a raw tracepoint program that is attached to nothing, with one argument.
fn run_with(program: &ProgramMut<'_>, argument: u64) -> Result<u32> {
    let mut context = argument.to_ne_bytes();
    Ok(program.test_run(ProgramInput { context_in: Some(&mut context), ..Default::default() })?.return_value)
}

/// How often the kernel skipped a loaded program because one was already running on that CPU.
pub(crate) fn recursion_misses(program: &impl AsFd) -> u64 {
    let (mut info, mut length) = (bpf_prog_info::default(), size_of::<bpf_prog_info>() as u32);
    // SAFETY: `info` is as long as is said, and asks for no array to be filled. The call fails only for
    // a descriptor that is no program's, and then leaves `info` alone.
    unsafe { bpf_prog_get_info_by_fd(program.as_fd().as_raw_fd(), &mut info, &mut length) };
    info.recursion_misses
}
