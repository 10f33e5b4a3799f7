//! The NET_RX softirq's wait and each CPU's time in it.

use anyhow::Result;
use pilotlight_bpf::net_rx::NetRxTimer;

use crate::{
    collect::budget::{Budget, Budgeted, HistogramTally, Hook, Tally, Trap},
    model::{Labels, Metrics},
};

/// The timing, attached under the budget.
pub struct NetRx(Budgeted<Timed>);

struct Timed {
    timer: NetRxTimer,
    waits: HistogramTally,
    busy: Vec<Tally>,
}

impl Hook for Timed {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 3)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.timer.softirqs_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.timer.attach()
    }

    fn detach(&mut self) {
        self.timer.detach();
    }

    fn settle(&mut self, scale: f64) {
        self.waits.settle(&self.timer.waits(), scale);
        self.busy.iter_mut().zip(self.timer.busy_by_cpu()).for_each(|(tally, raw)| tally.settle(raw, scale));
    }
}

impl NetRx {
    /// Loads and attaches the programs.
    pub fn start(budget: &Budget) -> Result<Self> {
        let timer = NetRxTimer::load()?;
        let busy = vec![Tally::default(); timer.busy_by_cpu().len()];
        budget.add("drops", "net_rx", Timed { timer, waits: HistogramTally::default(), busy }).map(Self)
    }

    /// Adds the wait, and the time of each CPU that `has_been_online`.
    pub fn metrics(&self, has_been_online: impl Fn(usize) -> bool, out: &mut Metrics) {
        self.0.with(|hook, scale| {
            let help = "The time from raising the NET_RX softirq to running it.";
            let waits = hook.waits.read(&hook.timer.waits(), scale);
            out.histogram("pilotlight_net_rx_wait_seconds", help, Labels::new(), waits);
            for (cpu, (tally, raw)) in hook.busy.iter().zip(hook.timer.busy_by_cpu()).enumerate() {
                if raw > 0 || has_been_online(cpu) {
                    let (help, labels) =
                        ("Time spent in the NET_RX softirq.", Labels::from([("cpu", cpu.to_string())]));
                    out.counter(
                        "pilotlight_net_rx_busy_seconds_total",
                        help,
                        labels,
                        tally.read(raw, scale) / 1e9,
                    );
                }
            }
        });
    }

    /// The kernel memory of its maps.
    pub fn map_bytes(&self) -> u64 {
        self.0.with(|hook, _| hook.timer.map_bytes())
    }
}
