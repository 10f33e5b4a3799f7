//! The busy time of busy polling. Its programs run for every packet, so they are loaded only while it is in use.

use anyhow::Result;
use pilotlight_bpf::napi::BusyPollTimer;

use crate::{
    collect::{
        Context,
        budget::{Budgeted, Hook, TimeTally, Trap},
        probes::receiving::ReceiveTimes,
    },
    host::Host,
    model::SECOND,
};

/// The programs stay for this long after the last sign of busy polling.
const LINGER: u64 = 5 * 60 * SECOND;

/// Whether anything polls.
#[derive(Default)]
pub struct Signs {
    packets: Option<u64>,
    last: Option<u64>,
}

impl Signs {
    /// Takes a sum of `TcpExtBusyPollRxPackets`. It falls when a namespace goes.
    pub fn note_packets(&mut self, total: u64, now: u64) {
        if self.packets.replace(total).is_some_and(|before| total > before) {
            self.note(now);
        }
    }

    /// Takes the settings that make sockets poll without asking for it.
    pub fn note_settings(&mut self, host: &Host, now: u64) {
        let is_set = |name| host.sysctl(name).is_some_and(|microseconds| microseconds != "0");
        if is_set("net/core/busy_poll") || is_set("net/core/busy_read") {
            self.note(now);
        }
    }

    /// Something has just been seen to poll.
    pub fn note(&mut self, now: u64) {
        self.last = Some(now);
    }

    pub fn are_recent(&self, now: u64) -> bool {
        self.last.is_some_and(|last| now < last + LINGER)
    }
}

/// The programs while they are wanted, and all that they have measured.
#[derive(Default)]
pub struct BusyPolling {
    /// An error stays until they are no longer wanted, or until [`Self::retry`].
    hook: Option<Result<Budgeted<Timed>, String>>,
    earlier: ReceiveTimes,
}

impl BusyPolling {
    /// Loads or unloads the programs.
    pub fn set_wanted(&mut self, is_wanted: bool, context: &Context) {
        if is_wanted && self.hook.is_none() {
            let started = Timed::start(context).map_err(|error| format!("{error:#}"));
            match &started {
                Ok(_) => tracing::info!("busy polling is in use, so it is timed"),
                Err(error) => tracing::warn!("busy polling is in use, but cannot be timed: {error}"),
            }
            self.hook = Some(started);
        } else if !is_wanted && self.hook.is_some() {
            (self.earlier, self.hook) = (self.read(), None);
        }
    }

    /// Forgets that the programs could not be started.
    pub fn retry(&mut self) {
        self.hook.take_if(|hook| hook.is_err());
    }

    pub fn error(&self) -> Option<&String> {
        self.hook.as_ref()?.as_ref().err()
    }

    pub fn read(&self) -> ReceiveTimes {
        let mut times = self.earlier.clone();
        if let Some(Ok(hook)) = &self.hook {
            times.add_busy(&hook.with(|timed, scale| timed.busy.read(&timed.timer.busy_by_cpu(), scale)));
        }
        times
    }

    pub fn map_bytes(&self) -> u64 {
        self.hook.iter().flatten().map(|hook| hook.with(|timed, _| timed.timer.map_bytes())).sum()
    }
}

struct Timed {
    timer: BusyPollTimer,
    busy: TimeTally,
}

impl Timed {
    fn start(context: &Context) -> Result<Budgeted<Self>> {
        let timer = BusyPollTimer::load(&context.bpf)?;
        context.budget.add("drops", "busy_poll", Self { timer, busy: TimeTally::default() })
    }
}

impl Hook for Timed {
    fn traps(&self) -> (Trap, u32) {
        (Trap::Tracepoint, 1)
    }

    fn calls_by_cpu(&self) -> Vec<u64> {
        self.timer.runs_by_cpu()
    }

    fn attach(&mut self) -> Result<()> {
        self.timer.attach()
    }

    fn detach(&mut self) {
        self.timer.detach();
    }

    fn settle(&mut self, scale: f64) {
        self.busy.settle(&self.timer.busy_by_cpu(), scale);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rising_count_is_a_sign_and_it_lasts_five_minutes() {
        let mut signs = Signs::default();
        let readings = [(0, 70), (1, 70), (2, 30), (3, 31), (7, 31), (8, 31)];
        let wanted = readings.map(|(minute, packets)| {
            signs.note_packets(packets, minute * 60 * SECOND);
            signs.are_recent(minute * 60 * SECOND)
        });
        assert_eq!(wanted, [false, false, false, true, true, false]);
    }
}
