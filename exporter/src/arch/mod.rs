//! What depends on the processor.
//!
//! The types here hold for any processor. Each processor has a folder, whose `mod.rs` exports the same
//! names as the others'. The BPF programs have their own seam, in `pilotlight_bpf::arch` and `arch.h`.

mod code;
mod frame;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;
pub use self::{
    code::{Code, Flow, Instruction, Thunk, Transfer, UsdtOperand},
    frame::{FrameLayout, Value},
};
