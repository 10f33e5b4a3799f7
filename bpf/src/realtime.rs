//! Lets a thread run ahead of all ordinary ones, for as long as it asks for little.
//!
//! A nice value is not enough. Since Linux 6.6, a thread that wakes among a thousand others may wait until each
//! of them has had a tick, whatever its weight, and by then the rings have overflowed.

use std::time::{Duration, Instant};

/// A thread may use this much CPU time at a stretch, and from then on one part in [`SHARE`] of the time.
const BURST: Duration = Duration::from_millis(100);
const SHARE: u32 = 5;

/// The calling thread's lowest real-time priority, if the kernel grants it. Threads that it starts inherit it.
pub struct Realtime {
    is_on: bool,
    credit: Duration,
    counted: (Instant, Duration),
}

impl Realtime {
    /// Asks for it. It takes `CAP_SYS_NICE`, or an `RLIMIT_RTPRIO`.
    pub fn take() -> Self {
        set_policy(true);
        Self { is_on: true, credit: BURST, counted: (Instant::now(), thread_cpu_time()) }
    }

    /// Call often while working. A thread that has used up its time is an ordinary one until it has rested.
    pub fn account(&mut self) {
        let now = Instant::now();
        if now - self.counted.0 < BURST / 20 {
            return;
        }
        let used = thread_cpu_time();
        let (then, used_then) = std::mem::replace(&mut self.counted, (now, used));
        self.credit = (self.credit + (now - then) / SHARE).saturating_sub(used - used_then).min(BURST);
        let may = self.credit > if self.is_on { Duration::ZERO } else { BURST / 2 };
        if std::mem::replace(&mut self.is_on, may) != may {
            set_policy(may);
        }
    }
}

/// musl has no working `sched_setscheduler`.
fn set_policy(is_realtime: bool) {
    let policy = if is_realtime { libc::SCHED_RR } else { libc::SCHED_OTHER };
    let priority = i32::from(is_realtime);
    // SAFETY: the kernel's `sched_param` is one integer, which outlives the call.
    unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const priority) };
}

fn thread_cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
