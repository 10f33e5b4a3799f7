//! From names to addresses and back, for files and the kernel alike.

pub mod cache;
pub mod debug_file;
pub mod debuginfod;
mod downloads;
mod file;
mod jit;
mod kallsyms;
pub mod kernel;
mod lookup;
mod name;
mod symbol;
mod symbolizer;
pub mod variant;

pub use self::{
    downloads::Fetch,
    kallsyms::Kallsyms,
    lookup::{Unresolved, cold_parts, did_you_mean, lookup},
    name::last_segments,
    symbol::{Symbol, Symbols},
    symbolizer::{Address, Failures, KernelCode, Sources, Symbolizer},
};
