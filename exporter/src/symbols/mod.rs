//! From names to addresses and back, for files and the kernel alike.

pub mod cache;
mod code_names;
pub mod debug_file;
pub mod debuginfod;
mod downloads;
mod file;
mod jit;
mod kallsyms;
pub mod kernel;
mod kernel_frames;
mod lookup;
mod name;
mod symbol;
mod symbolizer;
pub mod variant;

pub use self::{
    code_names::CodeNames,
    downloads::Fetch,
    kallsyms::Kallsyms,
    kernel_frames::KernelCode,
    lookup::{Unresolved, cold_parts, did_you_mean, lookup, measure},
    name::last_segments,
    symbol::{Symbol, Symbols},
    symbolizer::{Address, Failures, Sources, Symbolizer},
};
