//! Timing the calls of one function, or a span from one point to another.

pub mod attach;
mod calls;
pub mod histogram;
pub mod lease;
mod options;
mod receive;
mod returns;
pub(crate) mod scope;
mod series;
mod sites;
mod span;
mod timer;
pub mod trial;
mod values;

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use libbpf_rs::{
    ProgramInput, ProgramMut,
    libbpf_sys::{bpf_prog_get_info_by_fd, bpf_prog_info},
};

pub use self::{
    calls::TABLE_BYTES,
    options::{Attachment, Options, Slow},
    returns::ReturnPlace,
    scope::Scope,
    series::{OVERFLOW_SERIES, SeriesKey, Split},
    sites::{Departure, Outside, UserSite},
    span::{Point, Span},
    timer::{Counters, Timer},
    values::{Argument, Base, MAX_ARGUMENTS, MAX_POINTERS, Reading, Shape, TEXT_BYTES},
};

skeleton!("probe");

/// Runs a raw tracepoint program that is attached to nothing, with these arguments.
fn run_with(program: &ProgramMut<'_>, arguments: &mut [u64]) -> Result<u32> {
    Ok(program
        .test_run(ProgramInput {
            context_in: Some(bytemuck::cast_slice_mut(arguments)),
            ..Default::default()
        })?
        .return_value)
}

/// How often the kernel skipped a loaded program because one was already running on that CPU.
pub(crate) fn recursion_misses(program: &impl AsFd) -> u64 {
    let (mut info, mut length) = (bpf_prog_info::default(), size_of::<bpf_prog_info>() as u32);
    // SAFETY: `info` is as long as is said, and asks for no array to be filled. The call fails only for
    // a descriptor that is no program's, and then leaves `info` alone.
    unsafe { bpf_prog_get_info_by_fd(program.as_fd().as_raw_fd(), &mut info, &mut length) };
    info.recursion_misses
}
