//! pilotlight: a continuous profiling exporter for Linux.
//!
//! Data flows one way: kernel → [`collect`] → [`record`] → [`export`] → [`net`]. The library serves
//! the binary and the tests; the stable interface is the command line, the config and HTTP.

pub mod binary;
pub mod collect;
pub mod command;
pub mod config;
pub mod export;
pub mod host;
pub mod model;
pub mod net;
pub mod record;
pub mod symbols;
