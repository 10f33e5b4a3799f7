//! The busy time of NAPI threads, from the kernel's own accounts.

use std::cell::OnceCell;

use pilotlight_bpf::{kernel::possible_cpus, napi::SpinCheck};

use crate::host::{Host, napi_threads::NapiThreads};

/// The threads, and their time so far.
#[derive(Default)]
pub struct Threads {
    pub known: NapiThreads,
    /// By CPU.
    pub busy_seconds: Vec<f64>,
    /// Loaded when a thread first runs.
    spin_check: OnceCell<Option<SpinCheck>>,
}

impl Threads {
    /// Adds what the threads have run. One that spins is left to the timing of busy polling, and the result
    /// says whether there is one.
    pub fn read(&mut self, host: &Host) -> bool {
        let mut has_spinner = false;
        for run in self.known.runs(host) {
            let check = self.spin_check.get_or_init(|| SpinCheck::load().ok());
            if check.as_ref().is_some_and(|check| check.is_spinning(run.pid)) {
                has_spinner = true;
            } else if run.cpu < possible_cpus() {
                self.busy_seconds.resize(possible_cpus(), 0.0);
                self.busy_seconds[run.cpu] += run.time.as_secs_f64();
            }
        }
        has_spinner
    }
}
