//! From names to addresses and back, for files and the kernel alike.

pub mod cache;
mod downloads;
mod file;
mod jit;
pub mod kernel;
mod symbolizer;

pub use downloads::Fetch;
pub use symbolizer::{Address, Failures, KernelCode, Sources, Symbolizer};
