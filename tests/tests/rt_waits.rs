//! Off-CPU stacks on PREEMPT_RT, where most of the work that an interrupt is raised for runs in a thread.

#[allow(dead_code)]
#[path = "waits_anywhere/rig.rs"]
mod rig;

use pilotlight_tests::{Signal, assert_in_guest, sh};
use rig::*;

#[test]
fn a_lock_and_a_sleep_get_their_time() {
    assert_in_guest();
    assert_eq!(sh("cat /sys/kernel/realtime").trim(), "1");
    let mut waits = Waits::start(4.0, &["hold_lock", "wait_for_lock", "take_nap"]);
    let mut profiler = waits.profiler(&[]);
    let jobs = waits.run();
    let profile = Waited::parse(&profiler.stop(Signal::SIGINT).success().stdout);
    for function in ["wait_for_lock", "take_nap"] {
        assert_near(function, profile.seconds(function, "sleep") / jobs[function].asleep, 1.0, 0.1);
    }
}
