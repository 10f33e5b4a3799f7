//! Timing the calls of one function.

pub mod attach;
pub mod histogram;
pub mod trial;
