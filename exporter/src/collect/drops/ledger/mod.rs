//! Joins the tracepoint, the kernel's counters and the link statistics, so that each lost packet is
//! counted once. It does no I/O: all that it knows comes in [`TracedCounts`] and a [`NetworkReading`].

mod accounts;
mod baselines;
mod conntrack;
mod debt;
mod holders;
mod interfaces;
mod nic;
mod series;
mod sites;
mod sockets;
mod softnet;
mod unseen;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use serde_json::{Value, json};

use self::{
    accounts::{Accounts, Round},
    conntrack::Conntrack,
    interfaces::Interfaces,
    series::DropSeries,
    sites::{Growth, Sites},
    sockets::Sockets,
    softnet::Softnet,
};
pub use self::{
    interfaces::OFFERED,
    series::{DROPS, SOCKET_DROPS},
    softnet::SQUEEZES,
};
use super::{
    classify::{Cause, Classes, Direction},
    counters::{BACKLOG, COUNTED},
    drivers::{ANY_OTHER, DRIVERS},
    dropped::{Dropped, Socket},
    location::{DropLocation, Victim},
    reading::{Amount, LinkKind, NamespaceCounts, Needs, NetworkReading, Site, TracedCounts},
    renames,
};
use crate::{
    config::{self, drops::Class, plan::Plan},
    model::{Metrics, WindowPart, text::is_among},
};

/// More buffers between two readings than a link's ordinary chatter, such as LLDP, could be estimated at.
const FLOOD: u64 = 100;

/// Drops at one site, before they are classified.
struct Entry {
    site: Arc<Site>,
    amount: Amount,
}

impl Entry {
    fn seen(growth: &Growth) -> Self {
        Self { site: growth.site.clone(), amount: growth.seen }
    }

    fn estimated(growth: &Growth) -> Self {
        let basis = if growth.seen.buffers > 0 { growth.seen } else { growth.ever };
        let buffers = (growth.estimate as f64 / basis.packets_in_a_buffer()).round() as u64;
        Self { site: growth.site.clone(), amount: Amount { packets: growth.estimate, buffers } }
    }
}

/// All drops so far.
#[derive(Default)]
pub struct Ledger {
    classes: Classes,
    forget_after: Duration,
    zero_for: Duration,
    sites: Sites,
    accounts: Accounts,
    conntrack: Conntrack,
    sockets: Sockets,
    softnet: Softnet,
    interfaces: Interfaces,
    series: DropSeries,
    /// The tracepoint's, at the last reading; `None` if it was not in use.
    coverage: Option<f64>,
    /// What the offered packets and the squeezes have gained since a window last closed.
    increases: WindowPart,
}

/// The reasons that pilotlight may give though the kernel's tracepoint does not.
pub fn own_reasons() -> impl Iterator<Item = &'static str> {
    let of_nics = DRIVERS.iter().chain([&ANY_OTHER]).flat_map(|driver| driver.rules).map(|rule| rule.reason);
    let counted = COUNTED.iter().map(|counted| counted.reason());
    of_nics.chain(counted).chain(conntrack::REASONS.map(|(reason, _)| reason)).chain(renames::names())
}

impl Ledger {
    /// Applies to the readings from now on.
    pub fn configure(&mut self, settings: &config::drops::Drops, plan: &Plan) {
        self.classes.clone_from(&settings.classes);
        (self.forget_after, self.zero_for) = (settings.forget_after.0, settings.zero_for.0);
        self.series.set_limits(plan);
        self.interfaces.set_limit(plan.interface_series);
    }

    /// Counts what has been dropped since the last reading, and returns that. The kernel's counters count
    /// from the first. `read` takes the rest of the reading, with what the tracepoint's counts call for.
    pub fn record(
        &mut self,
        traced: Option<&TracedCounts>,
        read: impl FnOnce(&Needs) -> NetworkReading,
    ) -> Vec<Dropped> {
        self.coverage = traced.map(|traced| traced.coverage);
        let mut growths = self.sites.advance(traced);
        let (reading, has_gaps) = (read(&self.needs(&growths)), self.sites.has_gaps);
        let Some(host) = reading.namespaces.iter().find(|own| own.victim.location.is_on_host()) else {
            return Vec::new();
        };
        self.series.now = reading.time;

        let backlog = self.softnet.advance(&reading.softnet, &mut self.increases);
        self.interfaces
            .advance(&reading, |interface| added_by_kernel(&growths, interface, has_gaps.then_some(backlog)));
        self.sockets.advance(reading.sockets.as_deref(), reading.time);
        let mut entries = self.conntrack.advance(&reading, &mut growths, has_gaps);
        let round =
            Round { reading: &reading, growths: &growths, has_gaps, backlog: (host.victim.clone(), backlog) };
        entries.extend(self.accounts.settle(round, &mut self.sockets));

        let pods = pods_behind_veths(host, &reading);
        let entries = entries.into_iter().filter(|entry| entry.amount.packets > 0);
        let mut drops: Vec<_> = entries.flat_map(|entry| self.attribute(entry, &pods)).collect();
        drops.extend(self.nic_losses(&host.victim));
        for dropped in &mut drops {
            let location = dropped.victim.as_ref().map(|victim| &victim.location);
            dropped.is_overflow = self.series.add(&dropped.cause, location, dropped.packets);
            dropped.socket.iter().for_each(|socket| self.series.add_at(socket, location, dropped.packets));
            self.sites.note(&dropped.site, dropped.packets);
        }

        let namespaces = reading.namespaces.iter().map(|namespace| &namespace.victim).chain(pods.values());
        let interfaces = self.interfaces.all().map(|(location, _)| location);
        let existing: HashSet<_> = interfaces.chain(namespaces.map(|victim| &victim.location)).collect();
        self.series.expire(&existing, self.forget_after);
        self.interfaces.update_series(&self.series.lossy_interfaces(), &mut self.increases);
        drops.retain(|dropped| dropped.packets > 0);
        drops
    }

    fn needs(&self, growths: &[Growth]) -> Needs {
        let grown = || growths.iter().filter(|growth| growth.seen.buffers > 0).map(|growth| &*growth.site);
        let at_sockets = grown().filter(|site| site.port != 0 && self.cause(site).is_socket_loss());
        let is_traced = self.coverage.is_some();
        Needs {
            is_untraced: !is_traced,
            all_counters: is_traced && (self.sites.has_gaps || growths.iter().any(accounts::is_placeless)),
            counters: if is_traced { self.accounts.ahead() } else { Default::default() },
            conntrack: grown().filter(|site| conntrack::is_suspect(site)).map(Site::inode).collect(),
            ports: at_sockets.map(|site| site.port).collect(),
        }
    }

    /// Whether a reading may find that a site's drops are losses.
    pub fn may_be_loss(&self, site: &Site) -> bool {
        self.cause(site).class == Class::Loss || (conntrack::is_suspect(site) && site.is_untracked)
    }

    fn cause(&self, site: &Site) -> Cause {
        Cause::new(&site.reason, &site.function, site.direction, &self.classes)
    }

    /// A loss at a socket is its owner's, and one on the way into a pod is that pod's.
    fn attribute(&mut self, Entry { site, amount }: Entry, pods: &HashMap<&str, Victim>) -> Vec<Dropped> {
        let cause = self.cause(&site);
        let shares = match cause.is_socket_loss() {
            true => self.sockets.divide(&site, amount),
            false => vec![(None, amount.packets)],
        };
        let dropped = |(socket, packets): (Option<Socket>, u64)| {
            let owner = socket.as_ref().and_then(|socket| socket.owner.as_ref());
            let victim = site.victim.clone().map(|victim| {
                let is_leaving_host = (cause.class, cause.direction) == (Class::Loss, Direction::Tx)
                    && victim.location.is_on_host();
                match (owner, pods.get(&*victim.location.interface)) {
                    (Some(owner), _) => victim.owned_by(owner.workload.clone()),
                    (_, Some(pod)) if is_leaving_host => pod.clone(),
                    _ => victim,
                }
            });
            Dropped { packets, cause: cause.clone(), victim, socket, site: site.clone(), is_overflow: false }
        };
        shares.into_iter().map(dropped).collect()
    }

    /// An uplink's likeliest losses have a series from the start, for every scraper.
    fn nic_losses(&self, host: &Victim) -> Vec<Dropped> {
        let mut losses = Vec::new();
        for (location, interface) in self.interfaces.all() {
            let is_traced_uplink = interface.is_uplink && self.coverage.is_some();
            let in_stack = [BACKLOG.reason(), "SOCKET_RCVBUFF"].into_iter().filter(|_| is_traced_uplink);
            let in_nic = interface
                .lost
                .iter()
                .filter(|&&(reason, lost)| lost > 0 || (interface.is_uplink && reason.starts_with("NIC_")));
            for (reason, packets, is_in_nic) in in_nic
                .map(|&(reason, lost)| (reason, lost, true))
                .chain(in_stack.map(|reason| (reason, 0, false)))
            {
                let site = Arc::new(Site::counted(reason, &host.at(&location.interface)));
                let cause = self.cause(&site);
                let cause = Cause { stage: if is_in_nic { "nic" } else { cause.stage }, ..cause };
                losses.push(Dropped {
                    packets,
                    cause,
                    victim: site.victim.clone(),
                    socket: None,
                    site,
                    is_overflow: false,
                });
            }
        }
        losses
    }

    /// Adds the drops, the offered packets, the squeezes, conntrack's gauges, and what the tracepoint could not count.
    pub fn metrics(&self, out: &mut Metrics) {
        self.series.metrics(self.zero_for, out);
        self.interfaces.metrics(out);
        self.softnet.metrics(out);
        self.conntrack.metrics(out);
        self.sites.metrics(out);
    }

    /// Hands over the increases since the last call.
    pub fn close_window(&mut self, part: &mut WindowPart) {
        part.absorb(std::mem::take(&mut self.increases));
        part.absorb(std::mem::take(&mut self.series.increases));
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

/// The buffers that the kernel itself has added to the `dropped` of one of the host's interfaces. If some went
/// unseen, any of the machine's `backlog` drops may have been this interface's, and the error of a flood's
/// estimate must not pass for the NIC's drops.
fn added_by_kernel(growths: &[Growth], interface: &str, backlog: Option<u64>) -> u64 {
    let is_added = |site: &Site| match site.function.trim_start_matches('_') {
        "enqueue_to_backlog" => backlog.is_none() || !BACKLOG.covers(site),
        "netif_receive_skb_core" => {
            is_among("UNHANDLED_PROTO SKB_RX_HEADROOM PFMEMALLOC RECURSION_LIMIT", &site.reason)
        }
        _ => false,
    };
    let is_here = |location: &DropLocation| location.is_on_host() && location.interface == interface;
    let here = growths
        .iter()
        .filter(|growth| growth.site.victim.as_ref().is_some_and(|victim| is_here(&victim.location)));
    let traced =
        here.filter(|growth| is_added(&growth.site)).map(|growth| Entry::estimated(growth).amount.buffers);
    match (traced.sum::<u64>(), backlog) {
        (FLOOD.., Some(_)) => u32::MAX.into(),
        (traced, backlog) => traced + backlog.unwrap_or(0),
    }
}

/// The namespace to which each of the host's veths leads, at the name of the host's end.
fn pods_behind_veths<'a>(host: &'a NamespaceCounts, reading: &NetworkReading) -> HashMap<&'a str, Victim> {
    let veths = host
        .links
        .iter()
        .filter(|link| link.kind == LinkKind::Direct && !reading.uplinks.contains(&link.name));
    let behind = |inode| reading.namespaces.iter().find(|namespace| Some(namespace.victim.inode) == inode);
    veths.filter_map(|link| Some((&*link.name, behind(link.peer_inode)?.victim.at(&link.name)))).collect()
}
