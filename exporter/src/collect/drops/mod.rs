//! The drop ledger, and the timing of the NET_RX softirq.

mod classify;
mod counters;
mod interfaces;
mod ledger;
mod links;
mod namespaces;
mod net_rx;
mod nic;
mod series;
mod sites;
mod traced;

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use self::{ledger::Ledger, net_rx::NetRx, traced::Traced};
use super::{Collector, Context, Settings, Status};
use crate::model::{Health, Measure, ProfileKind, Verdict};
use crate::{
    config,
    model::{Labels, Metrics, text::did_you_mean},
};

/// Dropped packets, by stack.
pub const PROFILE: ProfileKind = ProfileKind {
    route: "drops",
    type_id: "drops:packets:count:drops:count",
    counted: "packets",
    measure: Measure::Count,
};

/// The drops collector.
pub struct Drops {
    context: Arc<Context>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` while disabled.
    settings: Option<config::drops::Drops>,
    ledger: Option<Ledger>,
    net_rx: Option<NetRx>,
    /// Why the ledger or its tracepoint, and why the timing, could not be started.
    ledger_error: Option<String>,
    net_rx_error: Option<String>,
}

impl State {
    /// Keeps what runs already, so that a reload misses nothing.
    fn apply(&mut self, context: &Context, wanted: &config::drops::Drops) {
        if !wanted.enabled {
            *self = Self::default();
            return;
        }
        self.ledger_error = self.apply_ledger(context, wanted).err().map(|error| format!("{error:#}"));
        self.net_rx_error = None;
        self.net_rx = match self.net_rx.take() {
            _ if !wanted.net_rx_timing => None,
            Some(running) => Some(running),
            None => NetRx::start(&context.budget)
                .map_err(|error| self.net_rx_error = Some(format!("{error:#}")))
                .ok(),
        };
        self.settings = Some(wanted.clone());
    }

    fn apply_ledger(&mut self, context: &Context, wanted: &config::drops::Drops) -> anyhow::Result<()> {
        let program = |settings: &config::drops::Drops| (settings.reasons, settings.stacks_per_second.0 > 0);
        let unchanged =
            self.ledger_error.is_none() && self.settings.as_ref().map(program) == Some(program(wanted));
        let ledger = match &mut self.ledger {
            Some(ledger) => {
                ledger.read_all();
                ledger
            }
            empty => empty.insert(Ledger::open(context)?),
        };
        let mut started = Ok(());
        if !unchanged {
            ledger.set_traced(None);
            if let (true, with_stacks) = program(wanted) {
                started = Traced::start(context, &ledger.namespaces, with_stacks)
                    .map(|traced| ledger.set_traced(traced));
            }
        }
        ledger.configure(wanted);
        started
    }

    fn findings(&self) -> Vec<Health> {
        let Some(settings) = &self.settings else { return Vec::new() };
        let mut findings = vec![self.source_finding(settings)];
        findings.extend(self.ledger.iter().flat_map(|ledger| shortcomings(ledger, settings)));
        if let Some(error) = &self.net_rx_error {
            findings.push(Health::new(Verdict::Fails, "NET_RX timing", error));
        } else if self.net_rx.is_some() {
            findings.push(Health::new(Verdict::Works, "NET_RX timing", "by the softirq tracepoints"));
        }
        findings
    }

    fn source_finding(&self, settings: &config::drops::Drops) -> Health {
        const COUNTERS: &str = "from the kernel's counters, with fewer reasons and no stacks";
        let (verdict, detail) = match (self.ledger.as_ref().map(Ledger::traced), &self.ledger_error) {
            (None, error) => (Verdict::Fails, error.clone().unwrap_or_default()),
            (Some(Some(traced)), _) => {
                let reasons = traced.namer.reasons().len();
                (Verdict::Works, format!("by the kfree_skb tracepoint, with {reasons} reasons"))
            }
            (Some(None), Some(error)) => {
                (Verdict::Limited, format!("{COUNTERS}: cannot trace kfree_skb: {error}"))
            }
            (Some(None), None) if settings.reasons => {
                (Verdict::Limited, format!("{COUNTERS}: this kernel gives no drop reasons; Linux 5.17 does"))
            }
            (Some(None), None) => (Verdict::Works, format!("{COUNTERS}, since drops.reasons is false")),
        };
        Health::new(verdict, "packet drops", detail)
    }
}

/// What would leave the alerts without a denominator, or a setting without effect.
fn shortcomings(ledger: &Ledger, settings: &config::drops::Drops) -> Vec<Health> {
    let mut findings = Vec::new();
    let mut limited =
        |subject: &str, detail: String| findings.push(Health::new(Verdict::Limited, subject, detail));
    if ledger.uplinks().is_empty() {
        let cause = if settings.uplinks.is_empty() {
            "there is no physical device or default route"
        } else {
            "no interface matches"
        };
        limited(
            "drops.uplinks",
            format!("{cause}, so the node's drop ratio has no denominator; name one from `ip link`"),
        );
    }
    if ledger.interfaces.unreadable > 0 {
        let count = ledger.interfaces.unreadable;
        limited(
            "packet drops",
            format!("{count} network namespaces without a process cannot be read; that takes CAP_SYS_ADMIN"),
        );
    }
    if let Some(traced) = ledger.traced() {
        let mut known = traced.namer.reasons();
        known.extend(
            nic::REASONS
                .into_iter()
                .chain(counters::COUNTED.iter().map(|counted| counted.reason))
                .map(str::to_owned),
        );
        for reason in settings.classes.keys().filter(|reason| !known.contains(reason)) {
            let near = did_you_mean(reason, &known);
            limited(
                "drops.classes",
                format!("this kernel has no reason {reason}, unless a module adds it{near}"),
            );
        }
    }
    findings
}

impl Collector for Drops {
    const NAME: &str = "drops";
    const PROFILES: &[ProfileKind] = &[PROFILE];
    type Change = Arc<Settings>;

    fn new(context: Arc<Context>) -> Self {
        Self { context, state: Mutex::default() }
    }

    fn prepare(&self, settings: &Arc<Settings>) -> anyhow::Result<Self::Change> {
        Ok(settings.clone())
    }

    fn commit(&mut self, settings: Self::Change) {
        let config = &settings.config;
        let mut state = self.state.lock();
        state.apply(&self.context, &config.drops);
        for Health { verdict, subject, detail } in state.findings() {
            match verdict {
                Verdict::Works => tracing::info!("{subject}: {detail}"),
                Verdict::Limited | Verdict::Fails => tracing::warn!("{subject}: {detail}"),
            }
        }
    }

    fn tick(&mut self) -> Option<std::time::Duration> {
        if let Some(ledger) = &mut self.state.lock().ledger {
            ledger.tick();
        }
        Some(std::time::Duration::from_secs(1))
    }

    fn metrics(&self, out: &mut Metrics) {
        let state = &mut *self.state.lock();
        let Some(settings) = &state.settings else { return };
        if let Some(ledger) = &mut state.ledger {
            ledger.metrics(out);
        }
        if let Some(net_rx) = &state.net_rx {
            let online = state.ledger.as_ref().map(|ledger| &ledger.softnet.squeezes);
            net_rx.metrics(|cpu| online.is_none_or(|online| online.contains_key(&cpu)), out);
        }
        let net_rx = settings.net_rx_timing.then_some(("net_rx", &state.net_rx_error));
        for (part, error) in [("ledger", &state.ledger_error)].into_iter().chain(net_rx) {
            let help =
                "1 if this part of the drop collector runs as configured; else 0, with the cause at /status.";
            out.gauge(
                "pilotlight_drops_up",
                help,
                Labels::from([("part", part)]),
                f64::from(error.is_none()),
            );
        }
    }

    fn status(&self, out: &mut Status) {
        let mut state = self.state.lock();
        let mut status = state.ledger.as_mut().map_or_else(|| json!({}), Ledger::status);
        let problems = state.findings().into_iter().filter(|finding| finding.verdict != Verdict::Works);
        let traced = state.ledger.as_ref().and_then(Ledger::traced);
        status["enabled"] = state.settings.is_some().into();
        status["net_rx_timing"] = state.net_rx.is_some().into();
        status["problems"] =
            problems.map(|finding| format!("{}: {}", finding.subject, finding.detail)).collect();
        status["map_bytes"] =
            (traced.map_or(0, Traced::map_bytes) + state.net_rx.as_ref().map_or(0, NetRx::map_bytes)).into();
        out.insert("drops".to_owned(), status);
    }

    fn check(context: &Arc<Context>, settings: &Arc<Settings>) -> Vec<Health> {
        let config = &settings.config;
        let mut state = State::default();
        state.apply(context, &config.drops);
        state.findings()
    }
}
