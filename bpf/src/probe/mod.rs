//! Timing the calls of one function.

pub mod attach;
mod calls;
pub mod histogram;
pub mod lease;
mod series;
mod sites;
mod timer;
pub mod trial;

use anyhow::Result;
use libbpf_rs::{ProgramInput, ProgramMut};

pub use self::{
    calls::TABLE_BYTES,
    series::{Argument, MAX_ARGUMENTS, MAX_POINTERS, OVERFLOW_SERIES, SeriesKey, Split, TEXT_BYTES},
    sites::{Departure, UserSite},
    timer::{Attachment, Counters, Options, Slow, Timer},
};

skeleton!("probe");

/// Runs a raw tracepoint program that is attached to nothing, with one argument.
fn run_with(program: &ProgramMut<'_>, argument: u64) -> Result<u32> {
    let mut context = argument.to_ne_bytes();
    Ok(program.test_run(ProgramInput { context_in: Some(&mut context), ..Default::default() })?.return_value)
}
