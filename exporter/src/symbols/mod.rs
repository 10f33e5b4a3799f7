//! From names to addresses and back, for files and the kernel alike.

pub mod kernel;
