//! Dropped packets, and the timing of the NET_RX softirq.
//!
//! [`read`] takes a [`reading::NetworkReading`] from the kernel, and the [`ledger`] turns readings into
//! counts. A reading is plain data, so the ledger's tests replay readings without a kernel.

mod accounting;
mod classify;
mod counters;
mod drivers;
mod dropped;
mod health;
mod inquiry;
mod ledger;
mod location;
mod net_rx;
mod read;
mod reading;
mod renames;
#[cfg(test)]
mod replay;
mod sentinel;
mod stacks;
mod watch;

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use serde_json::json;

pub use self::watch::{KEYS, Row, Split, Watch};
use self::{
    accounting::{Accounting, TICK},
    inquiry::Inquiry,
    net_rx::NetRx,
    read::{Purpose, tracer::Detail},
};
use super::{Collector, Context, Settings, Status};
use crate::{
    config,
    model::{Health, Labels, Measure, Metrics, ProfileKind, SECOND, Verdict, WindowPart},
};

/// The stacks of dropped packets.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "drops",
    type_id: "drops:packets:count:drops:count",
    counted: "packets",
    measure: Measure::Count,
};

/// The drops collector.
pub struct Drops {
    context: Arc<Context>,
    /// `None` while disabled.
    settings: Option<config::drops::Drops>,
    accounting: Option<Accounting>,
    inquiry: Option<Inquiry>,
    net_rx: NetRx,
    /// The last whole second at which it ticked. While a socket is watched, ticks come more often.
    ticked: u64,
    net_rx_due: u64,
    /// Why the ledger or its tracepoint, and why the timing, could not be started.
    ledger_error: Option<String>,
    net_rx_error: Option<String>,
    /// The increases up to the moment of being disabled, until the window closes.
    last_increases: WindowPart,
}

impl Drops {
    /// Keeps what runs already, so that a reload misses nothing.
    fn apply(&mut self, settings: &Settings) {
        let wanted = &settings.config.drops;
        if !wanted.enabled {
            let mut last_increases = WindowPart::default();
            self.refresh();
            self.close_window(&mut last_increases);
            *self = Self { last_increases, ..Self::new(self.context.clone()) };
            return;
        }
        let cause = |started: Result<()>| started.err().map(|error| format!("{error:#}"));
        self.ledger_error = cause(self.configure_accounting(settings));
        self.net_rx_error = if wanted.net_rx_timing {
            cause(self.net_rx.start(&self.context))
        } else {
            self.net_rx.stop();
            None
        };
        if let (Some(accounting), None) = (&self.accounting, &self.inquiry) {
            self.inquiry = Some(Inquiry::new(&self.context, accounting.reader.namespaces.clone()));
        }
        self.settings = Some(wanted.clone());
        self.follow_readings();
    }

    fn configure_accounting(&mut self, settings: &Settings) -> Result<()> {
        let detail = Detail { stacks: settings.config.drops.stacks_per_second.0 > 0, ..Detail::default() };
        match &mut self.accounting {
            Some(accounting) => accounting.configure(settings, detail),
            closed => closed.insert(Accounting::open(&self.context)?).configure(settings, detail),
        }
    }

    /// Brings the timing of NET_RX up to date, and gathers evidence of what the readings have shown.
    fn follow_readings(&mut self) {
        if let Some(accounting) = &self.accounting {
            self.net_rx.note_busy_polled_packets(accounting.reader.busy_polled_packets());
        }
        self.net_rx.refresh();
        for taken in self.accounting.iter_mut().flat_map(|accounting| accounting.taken.drain(..)) {
            if let Some(inquiry) = &mut self.inquiry {
                inquiry.take(taken, self.net_rx.busy_seconds());
            }
        }
    }
}

impl Collector for Drops {
    const NAME: &str = "drops";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    const COUNTERS: &[&str] =
        &[ledger::DROPS, ledger::SOCKET_DROPS, ledger::OFFERED, ledger::SQUEEZES, net_rx::BUSY];
    /// Nothing here refuses a config: what cannot attach gives way to the counters, or is shown as down.
    type Change = Arc<Settings>;

    fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            settings: None,
            accounting: None,
            inquiry: None,
            ticked: 0,
            net_rx_due: 0,
            net_rx: NetRx::default(),
            ledger_error: None,
            net_rx_error: None,
            last_increases: WindowPart::default(),
        }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> Result<Self::Change> {
        Ok(settings.clone())
    }

    fn commit(&mut self, settings: Self::Change) {
        self.apply(&settings);
        for Health { verdict, subject, detail } in health::of(self) {
            match verdict {
                Verdict::Works => tracing::info!("{subject}: {detail}"),
                Verdict::Limited | Verdict::Fails => tracing::warn!("{subject}: {detail}"),
            }
        }
    }

    fn tick(&mut self) -> Option<Duration> {
        self.settings.as_ref()?;
        let now = self.context.host.clock.now();
        if std::mem::replace(&mut self.ticked, now / SECOND) != now / SECOND {
            if now >= self.net_rx_due {
                self.net_rx_due = now - now % SECOND + self.net_rx.tick().unwrap_or(TICK).as_nanos() as u64;
            }
            if let Some(accounting) = &mut self.accounting {
                accounting.tick(self.inquiry.as_ref().is_some_and(|inquiry| inquiry.wants_reading(now)));
            }
            if self.accounting.as_ref().is_some_and(|accounting| !accounting.taken.is_empty()) {
                self.follow_readings();
            }
        }
        self.inquiry.as_mut().and_then(Inquiry::look).or(Some(TICK))
    }

    fn refresh(&mut self) {
        self.accounting.iter_mut().for_each(Accounting::refresh);
        self.follow_readings();
    }

    fn refresh_for_window(&mut self) {
        let purpose =
            if self.context.recorder.is_capturing(PROFILE) { Purpose::Request } else { Purpose::Routine };
        self.accounting.as_mut().map(|accounting| accounting.read(purpose));
        self.follow_readings();
    }

    fn metrics(&self, out: &mut Metrics) {
        let Some(settings) = &self.settings else { return };
        let ledger = self.accounting.as_ref().map(|accounting| &accounting.ledger);
        if let Some(ledger) = ledger {
            ledger.metrics(out);
        }
        if let Some(inquiry) = &self.inquiry {
            out.lost("evidence", "skipped", inquiry.unwatched());
        }
        if self.net_rx.is_running() {
            self.net_rx.metrics(|cpu| ledger.is_none_or(|ledger| ledger.has_seen_cpu(cpu)), out);
        }
        let net_rx = settings.net_rx_timing.then_some(("net_rx", &self.net_rx_error));
        for (part, error) in [("ledger", &self.ledger_error)].into_iter().chain(net_rx) {
            let help =
                "1 if this part of the drop collector runs as configured; else 0, with the cause at /status.";
            out.gauge("pilotlight_drops_up", help, Labels::from([("part", part)]), error.is_none().into());
        }
    }

    fn status(&self, out: &mut Status) {
        let mut status = self.accounting.as_ref().map_or_else(|| json!({}), Accounting::status);
        let problems = health::of(self).into_iter().filter(|health| health.verdict != Verdict::Works);
        let tracer = self.accounting.as_ref().and_then(|accounting| accounting.tracer.as_ref());
        status["enabled"] = self.settings.is_some().into();
        status["net_rx_timing"] = self.net_rx.is_running().into();
        status["watched"] = self.inquiry.as_ref().map_or_else(|| json!([]), Inquiry::status);
        status["problems"] =
            problems.map(|health| format!("{}: {}", health.subject, health.detail)).collect();
        status["map_bytes"] =
            (tracer.map_or(0, |tracer| tracer.map_bytes()) + self.net_rx.map_bytes()).into();
        out.insert("drops".to_owned(), status);
    }

    fn close_window(&mut self, part: &mut WindowPart) {
        part.absorb(std::mem::take(&mut self.last_increases));
        if let Some(accounting) = &mut self.accounting {
            accounting.close_window(part);
        }
        self.inquiry.iter_mut().for_each(|inquiry| inquiry.close_window(part));
        self.net_rx.close_window(part);
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let mut trial = Self::new(context.clone());
        trial.apply(settings);
        health::of(&trial)
    }
}
