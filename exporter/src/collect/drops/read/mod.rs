//! Takes a [`NetworkReading`] from the kernel.

pub mod conntrack;
pub mod failures;
pub mod kernel;
pub mod links;
pub mod namespace;
pub mod namespaces;
pub mod netlink;
pub mod nics;
pub mod pace;
mod qdiscs;
mod schedule;
pub mod sites;
pub mod tracer;
mod uplinks;
mod visit;

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Result};

use self::{
    failures::{Failure, Failures, is_refusal},
    kernel::Queries,
    namespace::{Namespace, NetFiles, read_text},
    namespaces::Namespaces,
    schedule::{Depth, Turn},
    visit::{Known, Visit},
};
use super::{
    counters::parse_softnet,
    reading::{Link, NamespaceCounts, Needs, NetworkReading, SocketCounts},
};
use crate::host::Host;

/// Who asks for a reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A window, or nobody. While drops are traced, counters that stood still last time may wait.
    Routine,
    /// A scrape, `/status`, a capture or a reload, which get everything as it is now.
    Request,
}

/// Reads every namespace.
pub struct NetworkReader<K> {
    host: Host,
    pub kernel: K,
    pub namespaces: Arc<Namespaces>,
    pub failures: Failures,
    /// The namespaces that we were not allowed to enter at the last reading.
    pub closed_namespaces: usize,
    /// Whether conntrack's statistics were refused then.
    pub is_conntrack_closed: bool,
    /// They stand in while the next cannot be read.
    host_links: Vec<Link>,
    /// By inode.
    known: BTreeMap<u64, Known>,
    /// Whether a socket may have lost packets since they were last listed.
    are_sockets_due: bool,
}

impl<K: Queries> NetworkReader<K> {
    pub fn new(host: Host, kernel: K, namespaces: Arc<Namespaces>) -> Self {
        Self {
            host,
            kernel,
            namespaces,
            failures: Failures::default(),
            closed_namespaces: 0,
            is_conntrack_closed: false,
            host_links: Vec::new(),
            known: BTreeMap::new(),
            are_sockets_due: true,
        }
    }

    /// The packets that busy polling has received in the namespaces that exist.
    pub fn busy_polled_packets(&self) -> u64 {
        self.known.values().map(|known| known.busy_polled_packets).sum()
    }

    /// Begins a reading. The host's links come before the tracepoint, so that what they show of the kernel's
    /// own drops has been traced by the time that is read.
    pub fn read_links(&mut self) {
        let Some(links) = self.kernel.links(&mut self.failures) else { return };
        // A pod's veth comes and goes with it.
        let ends = |link: &Link| (link.index, link.peer_id);
        if !links.iter().map(ends).eq(self.host_links.iter().map(ends)) {
            self.namespaces.scanned_since(self.host.clock.now());
            self.known.values_mut().for_each(|known| known.id = None);
        }
        self.host_links = links;
    }

    /// Completes a reading, after the tracepoint.
    pub fn read(&mut self, needs: &Needs, uplink_patterns: &[String], purpose: Purpose) -> NetworkReading {
        let (time, path) = (self.host.clock.now(), self.host.proc("net/softnet_stat"));
        let softnet = read_text(&path).and_then(|text| parse_softnet(&text).context("a line has no CPU"));
        let softnet = self.failures.check(Failure::Softnet, softnet).unwrap_or_default();
        let conntrack_limit =
            self.host.sysctl("net/netfilter/nf_conntrack_max").and_then(|text| text.parse().ok());
        let turn = Turn {
            time,
            is_urgent: purpose == Purpose::Request,
            is_untraced: needs.is_untraced,
            namespaces: self.known.len(),
        };
        let namespaces = self.read_namespaces(needs, turn, conntrack_limit.is_some());
        let (sockets, uplinks) = (self.read_sockets(needs), self.uplinks(uplink_patterns));
        NetworkReading { time, softnet, namespaces, uplinks, conntrack_limit, sockets }
    }

    fn read_namespaces(&mut self, needs: &Needs, turn: Turn, has_conntrack: bool) -> Vec<NamespaceCounts> {
        let all = self.namespaces.clone();
        let visit = |namespace: &Namespace| {
            let least = match needs.conntrack.contains(&namespace.inode) {
                _ if needs.all_counters || needs.counters.contains(&namespace.inode) => Depth::All,
                true => Depth::Untraced,
                false => Depth::Links,
            };
            let known = self.known.get(&namespace.inode).cloned().unwrap_or_default();
            let is_node = namespace.inode == all.node.inode;
            let visit =
                namespace.visit(&self.host, |files| Visit::of_files(&files, known, is_node, least, turn));
            let visit = visit.map(|visit| visit.completed(namespace, &self.kernel, has_conntrack, is_node));
            // The files were its own only if it is still there.
            namespace.is_reachable().then_some(visit)
        };
        let mut scan = all.current();
        let mut visits: BTreeMap<_, _> =
            scan.found.values().filter_map(|namespace| Some((namespace.inode, visit(namespace)?))).collect();
        if visits.len() < scan.found.len() {
            // One has ended, or only the process by which we knew it.
            scan = all.scanned_since(self.host.clock.now());
        }
        let visits: Vec<_> = (scan.found.values().chain([&all.node]))
            .map(|namespace| (namespace, visits.remove(&namespace.inode).or_else(|| visit(namespace))))
            .collect();
        self.closed_namespaces = 0;
        self.known.retain(|inode, _| *inode == all.node.inode || scan.found.contains_key(inode));
        visits.into_iter().map(|(namespace, visit)| self.settle(namespace, visit, turn.time)).collect()
    }

    /// `visit` is `None` if the namespace went away meanwhile, which is no failure. The node's comes last.
    fn settle(&mut self, namespace: &Namespace, visit: Option<Result<Visit>>, time: u64) -> NamespaceCounts {
        let mut counts = NamespaceCounts { victim: namespace.victim(), ..NamespaceCounts::default() };
        let visit = match visit {
            Some(Err(error)) if is_refusal(&error) => {
                self.closed_namespaces += 1;
                None
            }
            visit => visit.and_then(|visit| self.failures.check(Failure::NamespaceLinks, visit)),
        };
        let Some(Visit { mut known, depth, links, counters, qdiscs, conntrack, id }) = visit else {
            return counts;
        };
        let is_node = namespace.inode == self.namespaces.node.inode;
        if let Some(conntrack) = conntrack.as_ref().filter(|_| is_node) {
            self.is_conntrack_closed = conntrack.as_ref().is_err_and(is_refusal);
        }
        let failures = &mut self.failures;
        counts.links = failures.check(Failure::NamespaceLinks, links).unwrap_or_default();
        counts.qdiscs = qdiscs.and_then(|qdiscs| failures.check_quietly(Failure::Qdiscs, qdiscs));
        counts.conntrack = conntrack.and_then(|table| failures.check_quietly(Failure::Conntrack, table));
        known.id = id.and_then(|id| failures.check(Failure::Peers, id)).or(known.id);
        if let Some(counters) = counters.and_then(|counters| failures.check(Failure::Counters, counters)) {
            counts.counters = counters;
            self.are_sockets_due |= known.note(&counts, depth, time);
        }
        self.known.insert(namespace.inode, known);
        if is_node {
            counts.links = self.host_links.clone();
            for link in counts.links.iter_mut().filter(|link| link.peer_id.is_some_and(|id| id >= 0)) {
                link.peer_inode =
                    self.known.iter().find(|(_, known)| known.id == link.peer_id).map(|(&inode, _)| inode);
            }
        }
        counts
    }

    fn read_sockets(&mut self, needs: &Needs) -> Option<Vec<SocketCounts>> {
        self.are_sockets_due |= !needs.ports.is_empty();
        let sockets = self.are_sockets_due.then(|| self.kernel.sockets(&needs.ports))?;
        let sockets = self.failures.check(Failure::Sockets, sockets)??;
        self.are_sockets_due = false;
        Some(sockets)
    }

    fn uplinks(&mut self, patterns: &[String]) -> Vec<String> {
        let chosen = uplinks::chosen(&self.host_links, patterns);
        if !chosen.is_empty() || !patterns.is_empty() {
            return chosen;
        }
        let routed =
            |files: NetFiles| uplinks::routed(&files.read("route")?, &files.read_optional("ipv6_route")?);
        let routed = self.namespaces.node.visit(&self.host, routed).and_then(|routed| routed);
        self.failures.check(Failure::Routes, routed).unwrap_or_default()
    }
}
