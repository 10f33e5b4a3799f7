//! pilotlight: a continuous profiling exporter for Linux.
//!
//! Data flows one way: kernel → `collect` → `record` → `export` → `net`. The modules are internal; the
//! stable interface is the command line, the config and HTTP.

mod arch;
mod binary;
mod collect;
mod command;
mod config;
mod explain;
mod export;
mod files;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod host;
#[cfg(test)]
mod layout;
mod model;
mod net;
mod record;
mod symbols;
mod unwind;

pub use command::main;
