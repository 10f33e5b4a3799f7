//! Asks the kernel whether a NAPI thread is set to busy polling.

use anyhow::Result;
use libbpf_rs::ProgramInput;

use crate::Instance;

skeleton!("napi_spin");

/// A program that is attached to nothing.
pub struct SpinCheck(Instance<skel::NapiSpinSkel<'static>>);

impl SpinCheck {
    /// Fails on older kernels, none of which can set a thread to busy polling.
    pub fn load() -> Result<Self> {
        Instance::load_alone(skel::NapiSpinSkelBuilder::default(), |_| Ok(())).map(Self)
    }

    /// Whether the NAPI thread with this PID polls without pause.
    pub fn is_spinning(&self, pid: u32) -> bool {
        let mut context = pid.to_ne_bytes();
        let input = ProgramInput { context_in: Some(&mut context), ..Default::default() };
        self.0.progs.is_spinning.test_run(input).is_ok_and(|output| output.return_value != 0)
    }
}
