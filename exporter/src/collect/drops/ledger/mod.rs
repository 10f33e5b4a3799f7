//! Joins the tracepoint, the kernel's counters and the link statistics, so that each lost packet is
//! counted once. It does no I/O: all that it knows comes in a [`NetworkReading`].

mod counters;
mod interfaces;
pub mod nic;
mod series;
mod sites;

use std::{collections::HashSet, time::Duration};

use serde_json::{Value, json};

pub use self::{counters::SQUEEZES, interfaces::OFFERED, series::DROPS};
use self::{
    counters::{NamespaceCounters, Softnet},
    interfaces::Interfaces,
    series::DropSeries,
    sites::Sites,
};
use super::{
    classify::{Cause, Classes, Direction},
    location::{DropLocation, HOST},
    reading::{BACKLOG, LISTEN_OVERFLOW, LinkKind, NetworkReading, is_traced},
};
use crate::{
    config::{self, plan::Plan},
    model::{Metrics, WindowPart},
};

/// The one reason besides the backlog that the kernel adds to an interface's `dropped`.
const UNHANDLED: &str = "UNHANDLED_PROTO";

/// All drops so far.
#[derive(Default)]
pub struct Ledger {
    classes: Classes,
    forget_after: Duration,
    zero_for: Duration,
    sites: Sites,
    counters: NamespaceCounters,
    softnet: Softnet,
    interfaces: Interfaces,
    series: DropSeries,
    /// The tracepoint's, at the last reading; `None` if it was not in use.
    coverage: Option<f64>,
    /// What the counters have gained since a window last closed.
    increases: WindowPart,
}

impl Ledger {
    /// Applies to the readings from now on.
    pub fn configure(&mut self, settings: &config::drops::Drops, plan: &Plan) {
        self.classes.clone_from(&settings.classes);
        (self.forget_after, self.zero_for) = (settings.forget_after.0, settings.zero_for.0);
        self.series.limit = plan.drop_series;
        self.interfaces.set_limit(plan.interface_series);
    }

    /// Counts what has happened since the last reading. The kernel's counters count from the first.
    pub fn record(&mut self, reading: &NetworkReading) {
        let (traced, now) = (reading.traced.as_ref(), reading.time);
        self.coverage = traced.map(|traced| traced.coverage);
        let new_at_sites = self.sites.advance(traced);
        for (site, packets) in new_at_sites.iter().filter(|(site, _)| site.reason != LISTEN_OVERFLOW) {
            let cause = Cause::new(&site.reason, &site.function, site.direction, &self.classes);
            self.series.add(&cause, site.location.as_ref(), *packets, now, &mut self.increases);
        }

        let backlog = self.softnet.advance(&reading.softnet, &mut self.increases);
        let traces_backlog = is_traced(traced, BACKLOG);
        if !traces_backlog {
            self.add(BACKLOG, &DropLocation::in_netns(HOST), backlog, now);
        }
        for (reason, location, packets) in self.counters.advance(reading) {
            self.add(reason, location, packets, now);
        }

        let traced_at = |reason: &str, interface: &str| {
            let is_here = |location: &DropLocation| location.is_on_host() && location.interface == interface;
            let here = new_at_sites.iter().filter(|(site, _)| site.reason == reason);
            let here = here.filter(|(site, _)| site.location.as_ref().is_some_and(is_here));
            here.map(|(_, packets)| packets).sum::<f64>() as u64
        };
        // Without exact counts, any of the machine's backlog drops may have been this interface's.
        let is_exact = traces_backlog && self.coverage == Some(1.0);
        self.interfaces.advance(reading, |interface| {
            traced_at(UNHANDLED, interface) + if is_exact { traced_at(BACKLOG, interface) } else { backlog }
        });
        self.add_nic_losses(traces_backlog, now);

        let namespaces = reading.namespaces.iter().map(|namespace| &namespace.location);
        let existing: HashSet<_> =
            self.interfaces.all().map(|(location, _)| location).chain(namespaces).collect();
        self.series.expire(&existing, self.forget_after, now);
        self.interfaces.update_series(&self.series.lossy_interfaces(), &mut self.increases);
    }

    fn add(&mut self, reason: &str, location: &DropLocation, packets: u64, now: u64) {
        let cause = Cause::new(reason, "", Direction::Rx, &self.classes);
        self.series.add(&cause, Some(location), packets as f64, now, &mut self.increases);
    }

    fn add_nic_losses(&mut self, traces_backlog: bool, now: u64) {
        let mut losses = Vec::new();
        for (location, interface) in self.interfaces.all() {
            // An uplink's likeliest losses have a series from the start, for every scraper.
            let stands_ready = interface.is_uplink && interface.link.kind == LinkKind::Physical;
            let lost =
                nic::REASONS.into_iter().zip(interface.lost).filter(|&(_, lost)| lost > 0 || stands_ready);
            losses.extend(lost.map(|(reason, packets)| (reason, location.clone(), packets)));
            if interface.is_uplink && traces_backlog {
                losses.extend([BACKLOG, "SOCKET_RCVBUFF"].map(|reason| (reason, location.clone(), 0)));
            }
        }
        losses.into_iter().for_each(|(reason, location, packets)| self.add(reason, &location, packets, now));
    }

    /// Adds the drops, the offered packets, the squeezes, and what the tracepoint could not count.
    pub fn metrics(&self, out: &mut Metrics) {
        self.series.metrics(self.zero_for, out);
        self.interfaces.metrics(out);
        self.softnet.metrics(out);
        self.sites.metrics(out);
    }

    /// Hands over the increases since the last call.
    pub fn close_window(&mut self, part: &mut WindowPart) {
        part.absorb(std::mem::take(&mut self.increases));
    }

    /// Whether a CPU has been online at any reading.
    pub fn has_seen_cpu(&self, cpu: usize) -> bool {
        self.softnet.has_seen(cpu)
    }

    /// The names of the uplinks.
    pub fn uplinks(&self) -> Vec<&str> {
        let uplinks = self.interfaces.all().filter(|(_, interface)| interface.is_uplink);
        uplinks.map(|(location, _)| location.interface.as_str()).collect()
    }

    /// The ledger's part of `/status`.
    pub fn status(&self) -> Value {
        json!({
            "source": if self.coverage.is_some() { "tracepoint" } else { "counters" },
            "coverage": self.coverage.unwrap_or(1.0),
            "uplinks": self.uplinks(),
            "interfaces": self.interfaces.all().count(),
            "series": self.series.len(),
            "functions": self.sites.functions(),
        })
    }
}
