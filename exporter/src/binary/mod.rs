//! One file on disk: its identity, unwind data, symbols and lines.
//!
//! Files are read with `pread` and never mapped, so one that is truncated meanwhile gives an error
//! and no signal.

mod debuglink;
pub mod dwarf;
mod elf;
pub mod go;
mod name;
pub mod relocations;
mod root;
mod source;
pub mod symbols;
pub mod unwind;

pub use elf::{Elf, Layout, Section, build_id_in};
pub use name::demangle;
pub use root::Root;
pub use source::{FileId, Source};
pub use symbols::Function;
