//! What depends on the processor. Each processor's file defines the same names; `c/arch.h` is the
//! counterpart for the programs.

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;
