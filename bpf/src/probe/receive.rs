//! What a probe on the tracepoints of NET_RX can measure beside its calls: the wait and the busy time.

use std::{mem::offset_of, sync::atomic::Ordering::Relaxed};

use anyhow::Result;

use super::{Attachment, Options, Timer, histogram::Counts, skel::types::cpu_state};
use crate::kernel;

const NET_RX: u32 = 3;
const RAISED: usize = offset_of!(cpu_state, receive.raised);
/// As the time of a raise, it keeps later ones out, and gives the run that clears it no wait.
const FAR_FUTURE: u64 = i64::MAX as u64;

impl Options {
    /// Programs that time no call, for when no probe has any on those tracepoints.
    pub const RECEIVING_ONLY: Self = Self {
        attachment: Attachment::Softirq,
        softirq: Some(NET_RX),
        sample: 0,
        slow: None,
        split: None,
        readings: Vec::new(),
    };

    /// Whether [`Timer::time_receiving`] is open to these programs.
    pub fn can_time_receiving(&self) -> bool {
        matches!(self.attachment, Attachment::Softirq) && self.softirq == Some(NET_RX)
    }
}

impl Timer {
    /// Starts measuring the wait and the busy time, with a third program. The other two stay as they are.
    pub fn time_receiving(&mut self) -> Result<()> {
        if self.attached {
            self.attach_raise()?;
            self.heed_raises();
        }
        self.times_receiving = true;
        self.set_periods();
        Ok(())
    }

    /// Stops that, and keeps its counts.
    pub fn stop_timing_receiving(&mut self) {
        (self.raise, self.times_receiving) = (None, false);
        self.set_periods();
    }

    /// Whether it measures them.
    pub fn times_receiving(&self) -> bool {
        self.times_receiving
    }

    /// Leaves out of the busy time whatever the kernel counts as the CPU time of a NAPI thread.
    pub fn leave_out_napi_threads(&self, leave_out: bool) {
        let flags = self.fields(offset_of!(cpu_state, receive.threads_are_counted));
        flags.for_each(|flag| flag.store(leave_out.into(), Relaxed));
    }

    /// The waits between raising NET_RX and running it.
    pub fn waits(&self) -> Counts {
        self.waits.as_ref().map_or(Counts::NONE, |waits| waits.sum(0..kernel::possible_cpus()))
    }

    /// Each CPU's nanoseconds in NET_RX.
    pub fn busy_by_cpu(&self) -> Vec<u64> {
        self.fields(offset_of!(cpu_state, receive.busy_nanoseconds)).map(|busy| busy.load(Relaxed)).collect()
    }

    /// Raises are ignored until a run is seen, or [`Self::heed_raises`]. One whose run was missed would count as a long wait.
    pub(super) fn attach_raise(&mut self) -> Result<()> {
        self.fields(RAISED).for_each(|raised| raised.store(FAR_FUTURE, Relaxed));
        self.raise = Some(self.instance.progs.net_rx_raised.attach()?);
        Ok(())
    }

    /// For when the runs are watched too.
    pub(super) fn heed_raises(&self) {
        self.fields(RAISED).for_each(|raised| _ = raised.compare_exchange(FAR_FUTURE, 0, Relaxed, Relaxed));
    }
}
