//! What one run of a program costs on this machine, the trap included.

use std::{hint::black_box, sync::LazyLock};

use pilotlight_bpf::probe::trial::TrialUprobe;

/// The time of a call through a pointer on a machine that has the costs in [`Trap::seconds`].
const REFERENCE_CALL_SECONDS: f64 = 2.5e-9;
/// Only an emulator is this many times slower, and it slows kernel code twice as much again.
const EMULATED: f64 = 4.0;

/// How many times slower than that machine this one is. A system call would be no measure of it,
/// since seccomp and mitigations make one dearer and leave a hook alone.
static SLOWNESS: LazyLock<f64> = LazyLock::new(|| {
    let ratio = fastest(2000, || black_box((|| {}) as fn())()) / REFERENCE_CALL_SECONDS;
    if ratio > EMULATED { ratio * 2.0 } else { ratio.max(1.0) }
});

/// Stepping over a breakpoint costs what the hypervisor makes it cost, so it is tried.
static UPROBE_SECONDS: LazyLock<Option<f64>> = LazyLock::new(|| {
    let trial =
        TrialUprobe::place().inspect_err(|error| tracing::debug!("no trial uprobe: {error:#}")).ok()?;
    Some(fastest(20, || trial.hit()))
});

/// How a hook is entered, which decides what each call costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    Tracepoint,
    Fentry,
    Kprobe,
    /// A kprobe inside a function, or a kretprobe.
    KprobeInside,
    Uprobe,
}

impl Trap {
    /// The estimated time of one trap and the program that it runs.
    pub fn seconds(self) -> f64 {
        let scaled = |nanoseconds: f64| nanoseconds * 1e-9 * *SLOWNESS;
        match self {
            Self::Tracepoint | Self::Fentry => scaled(140.0),
            Self::Kprobe => scaled(250.0),
            Self::KprobeInside => scaled(700.0),
            Self::Uprobe => UPROBE_SECONDS.unwrap_or(scaled(2000.0)) + scaled(200.0),
        }
    }

    /// The share of that which an untimed call saves.
    pub(super) fn timing_share(self) -> f64 {
        match self {
            Self::Tracepoint | Self::Fentry => 0.25,
            Self::Kprobe | Self::KprobeInside => 0.15,
            Self::Uprobe => 0.05,
        }
    }
}

/// The seconds that `action` takes in the fastest of a few batches, which nothing interrupted.
fn fastest(repeats: u32, action: impl Fn()) -> f64 {
    let batch = || {
        let start = std::time::Instant::now();
        (0..repeats).for_each(|_| action());
        start.elapsed().as_secs_f64() / f64::from(repeats)
    };
    let seconds = (0..5).map(|_| batch()).fold(f64::INFINITY, f64::min);
    tracing::debug!("calibration: {:.1} ns", seconds * 1e9);
    seconds
}
