//! One file on disk: its identity, unwind data, symbols and lines.

pub mod code;
