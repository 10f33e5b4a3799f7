//! The NET_RX softirq's wait, and each CPU's time receiving packets.

mod busy_poll;
mod sources;
mod threads;

use std::{sync::Arc, time::Duration};

use anyhow::Result;

use self::sources::Sources;
use crate::{
    collect::{Context, probes::receiving::ReceiveTimes},
    model::{Labels, Metrics, WindowPart},
};

pub const BUSY: &str = "pilotlight_net_rx_busy_seconds_total";

/// The timing. Its counts go on when it is switched off and on again.
#[derive(Default)]
pub struct NetRx {
    timing: Option<Sources>,
    /// Those of the programs that ran before the present ones.
    earlier: ReceiveTimes,
    total: ReceiveTimes,
    /// Each CPU's busy seconds when a window last closed.
    in_windows: Vec<f64>,
}

impl NetRx {
    /// Starts timing, unless that runs already.
    pub fn start(&mut self, context: &Arc<Context>) -> Result<()> {
        match &mut self.timing {
            Some(timing) => timing.resume(),
            None => Sources::start(context).map(|timing| self.timing = Some(timing)),
        }
    }

    /// Unloads the programs.
    pub fn stop(&mut self) {
        self.refresh();
        (self.timing, self.earlier) = (None, self.total.clone());
    }

    pub fn is_running(&self) -> bool {
        self.timing.is_some()
    }

    /// Why busy polling, which is in use, is missing from the busy time.
    pub fn busy_poll_error(&self) -> Option<&String> {
        self.timing.as_ref()?.polling.error()
    }

    /// Keeps up with NAPI threads and busy polling, and says how often to do so.
    pub fn tick(&mut self) -> Option<Duration> {
        self.timing.as_mut().map(Sources::follow)
    }

    /// Takes the sum of `TcpExtBusyPollRxPackets`. Busy polling is timed while that rises.
    pub fn note_busy_polled_packets(&mut self, total: u64) {
        self.timing.iter_mut().for_each(|timing| timing.note_busy_polled_packets(total));
    }

    /// Reads the programs' counts and the threads' CPU time.
    pub fn refresh(&mut self) {
        if let Some(times) = self.timing.as_mut().map(Sources::read) {
            self.record(times);
        }
    }

    fn record(&mut self, mut times: ReceiveTimes) {
        times.waits.merge(&self.earlier.waits);
        let of = |times: &ReceiveTimes, cpu| times.busy_seconds.get(cpu).copied().unwrap_or(0.0);
        for (cpu, seconds) in times.busy_seconds.iter_mut().enumerate() {
            // An estimate may fall, which a counter must not.
            *seconds = (*seconds + of(&self.earlier, cpu)).max(of(&self.total, cpu));
        }
        self.total = times;
    }

    /// Adds the wait, and the time of each CPU that `has_been_online`.
    pub fn metrics(&self, has_been_online: impl Fn(usize) -> bool, out: &mut Metrics) {
        let help = "The time from raising the NET_RX softirq to running it.";
        out.histogram("pilotlight_net_rx_wait_seconds", help, Labels::new(), self.total.waits.clone());
        let help = "Time spent receiving packets: in the NET_RX softirq, NAPI threads and busy polling.";
        for (cpu, &seconds) in self.total.busy_seconds.iter().enumerate() {
            if seconds > 0.0 || has_been_online(cpu) {
                out.counter(BUSY, help, labels(cpu), seconds);
            }
        }
    }

    /// Each CPU's busy time so far; empty if that is not timed.
    pub fn busy_seconds(&self) -> &[f64] {
        if self.is_running() { &self.total.busy_seconds } else { &[] }
    }

    /// Adds each CPU's busy time since the last call.
    pub fn close_window(&mut self, part: &mut WindowPart) {
        self.in_windows.resize(self.total.busy_seconds.len(), 0.0);
        for (cpu, (given, &total)) in self.in_windows.iter_mut().zip(&self.total.busy_seconds).enumerate() {
            part.add_increase(BUSY, labels(cpu), total - std::mem::replace(given, total));
        }
    }

    /// The kernel memory of its maps.
    pub fn map_bytes(&self) -> u64 {
        self.timing.as_ref().map_or(0, Sources::map_bytes)
    }
}

fn labels(cpu: usize) -> Labels {
    Labels::from([("cpu", cpu.to_string())])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Value;

    #[test]
    fn windows_share_out_each_cpus_busy_time_across_a_restart_and_a_falling_estimate() {
        let mut net_rx = NetRx::default();
        let window = |net_rx: &mut NetRx, busy_seconds: [f64; 2]| {
            net_rx.record(ReceiveTimes { busy_seconds: busy_seconds.to_vec(), ..ReceiveTimes::default() });
            let mut part = WindowPart::default();
            net_rx.close_window(&mut part);
            let increases = part.into_sums().1.into_iter();
            increases.map(|one| format!("{}: {}", one.labels.get("cpu"), one.amount)).collect::<Vec<_>>()
        };
        assert_eq!(window(&mut net_rx, [1.5, 0.0]), ["0: 1.5"]);
        assert_eq!(window(&mut net_rx, [1.25, 2.0]), ["1: 2"]);
        assert_eq!(window(&mut net_rx, [2.0, 2.0]), ["0: 0.5"]);
        net_rx.stop();
        assert_eq!(window(&mut net_rx, [0.25, 1.0]), ["0: 0.25", "1: 1"]);

        let mut metrics = Metrics::default();
        net_rx.metrics(|_| true, &mut metrics);
        let totals: Vec<_> = metrics.family(BUSY).unwrap().series.values().collect();
        assert_eq!(totals, [&Value::Number(2.25), &Value::Number(3.0)]);
    }
}
