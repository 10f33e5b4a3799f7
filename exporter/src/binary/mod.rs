//! One file on disk: its identity, unwind data, symbols and lines.
//!
//! Files are read with `pread` and never mapped, so one that is truncated meanwhile gives an error
//! and no signal. Any size in a file may be a lie, so each that decides an allocation is held against the
//! file's room, and each that decides a loop against a limit.

mod debuglink;
pub mod dwarf;
mod elf;
mod exports;
pub mod go;
mod metered;
mod name;
mod pages;
pub mod relocations;
mod room;
mod source;
pub mod symbols;
mod unpack;
pub mod unwind;
pub mod usdt;

pub use elf::{Elf, Layout, Section, build_id_in};
pub use name::demangle;
pub use pages::Pages;
pub use room::NoRoom;
pub use source::{FileId, Source};
pub use symbols::Function;
pub use unpack::unpack_xz;
