//! Takes a [`NetworkReading`] from the kernel.

pub mod failures;
pub mod links;
pub mod namespace;
pub mod namespaces;
mod schedule;
pub mod sites;
pub mod tracer;
mod uplinks;

use std::{collections::BTreeMap, io::ErrorKind, sync::Arc};

use anyhow::{Context, Result};

use self::{
    failures::{Failure, Failures},
    namespace::{Namespace, NetFiles, is_kind, read_text},
    namespaces::Namespaces,
    schedule::CounterSchedule,
};
use super::{
    counters::{COUNTED, Counted, Counters, SNMP6, parse_softnet},
    reading::{Link, NamespaceCounts, NetworkReading, TracedCounts, is_traced},
};
use crate::host::Host;

/// Who asks for a reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// A window, or nobody. While drops are traced, counters that stood still last time may wait.
    Routine,
    /// A scrape, `/status` or a reload, which get everything as it is now.
    Request,
}

/// What has been read before the files are. The links come first, so that what they show of the
/// kernel's own drops has been traced and counted by the time the rest is read.
pub struct Begun {
    pub time: u64,
    pub host_links: Result<Vec<Link>>,
    pub traced: Option<TracedCounts>,
}

/// Reads `/proc/net` in every namespace.
pub struct NetworkReader {
    host: Host,
    pub namespaces: Arc<Namespaces>,
    pub failures: Failures,
    /// The namespaces that we were not allowed to enter at the last reading.
    pub closed_namespaces: usize,
    /// They stand in while the next cannot be read.
    host_links: Vec<Link>,
    /// The places in [`COUNTED`] of the reasons that are not traced.
    untraced: Vec<usize>,
    /// By inode.
    schedules: BTreeMap<u64, CounterSchedule>,
}

/// What one namespace's files gave.
struct Visit {
    links: Result<Vec<Link>>,
    counters: Option<Result<Counters>>,
    schedule: CounterSchedule,
}

impl NetworkReader {
    pub fn new(host: Host, namespaces: Arc<Namespaces>) -> Self {
        Self {
            host,
            namespaces,
            failures: Failures::default(),
            closed_namespaces: 0,
            host_links: Vec::new(),
            untraced: Vec::new(),
            schedules: BTreeMap::new(),
        }
    }

    /// Completes a reading.
    pub fn read(&mut self, begun: Begun, uplink_patterns: &[String], purpose: Purpose) -> NetworkReading {
        let Begun { time, host_links, traced } = begun;
        let path = self.host.proc("net/softnet_stat");
        let softnet = read_text(&path).and_then(|text| parse_softnet(&text).context("a line has no CPU"));
        let softnet = self.failures.check(Failure::Softnet, softnet).unwrap_or_default();

        if let Some(links) = self.failures.check(Failure::HostLinks, host_links) {
            // A pod's veth comes and goes with it.
            if !links.iter().map(|link| link.index).eq(self.host_links.iter().map(|link| link.index)) {
                self.namespaces.scanned_since(time);
            }
            self.host_links = links;
        }
        let untraced = (0..COUNTED.len()).filter(|&index| !is_traced(traced.as_ref(), COUNTED[index].reason));
        let untraced: Vec<usize> = untraced.collect();
        if untraced != self.untraced {
            self.untraced = untraced;
            self.schedules.clear();
        }
        let namespaces = self.read_namespaces(purpose == Purpose::Request || traced.is_none(), time);
        NetworkReading { time, traced, softnet, namespaces, uplinks: self.uplinks(uplink_patterns) }
    }

    fn read_namespaces(&mut self, urgent: bool, time: u64) -> Vec<NamespaceCounts> {
        let all = self.namespaces.clone();
        let (mut scan, mut visits) = (all.current(), BTreeMap::new());
        for namespace in scan.found.values() {
            let visit = self.visit(namespace, urgent, time);
            visits.extend(namespace.is_reachable().then_some((namespace.inode, visit)));
        }
        if visits.len() < scan.found.len() {
            // One has ended, or only the process by which we knew it.
            scan = all.scanned_since(self.host.clock.now());
        }
        self.closed_namespaces = 0;
        let mut counts = Vec::new();
        for namespace in scan.found.values().chain([&all.node]) {
            let visit = visits
                .remove(&namespace.inode)
                .or_else(|| Some(self.visit(namespace, urgent, time)).filter(|_| namespace.is_reachable()));
            counts.push(self.settle(namespace, visit));
        }
        self.schedules.retain(|inode, _| *inode == all.node.inode || scan.found.contains_key(inode));
        counts
    }

    fn visit(&self, namespace: &Namespace, urgent: bool, time: u64) -> Result<Visit> {
        let mut schedule = self.schedules.get(&namespace.inode).copied().unwrap_or_default();
        namespace.visit(&self.host, |files| {
            let (links, traffic) = if namespace.inode == self.namespaces.node.inode {
                (Ok(self.host_links.clone()), None)
            } else {
                match files.read("dev").and_then(|text| links::parse_net_dev(&text)) {
                    Ok((links, traffic)) => (Ok(links), Some(traffic)),
                    Err(error) => (Err(error), None),
                }
            };
            let counters = schedule.is_due(traffic, urgent, time).then(|| self.counters(&files));
            if let Some(Ok(counters)) = counters {
                schedule.note(counters, time);
            }
            Visit { links, counters, schedule }
        })
    }

    /// `visit` is `None` if the namespace went away meanwhile, which is no failure.
    fn settle(&mut self, namespace: &Namespace, visit: Option<Result<Visit>>) -> NamespaceCounts {
        let (inode, location) = (namespace.inode, namespace.location());
        let visit = match visit {
            Some(Err(error)) if is_kind(&error, ErrorKind::PermissionDenied) => {
                self.closed_namespaces += 1;
                None
            }
            visit => visit.and_then(|visit| self.failures.check(Failure::NamespaceLinks, visit)),
        };
        let Some(Visit { links, counters, schedule }) = visit else {
            return NamespaceCounts { inode, location, links: Vec::new(), counters: None };
        };
        self.schedules.insert(inode, schedule);
        let links = self.failures.check(Failure::NamespaceLinks, links).unwrap_or_default();
        let counters = counters.and_then(|counters| self.failures.check(Failure::Counters, counters));
        NamespaceCounts { inode, location, links, counters }
    }

    /// Reads only the files that hold a reason which is not traced.
    fn counters(&self, files: &NetFiles) -> Result<Counters> {
        let (mut counters, mut texts) = (Counters::default(), BTreeMap::new());
        for &index in &self.untraced {
            let counted: &Counted = &COUNTED[index];
            for &name in counted.files {
                if !texts.contains_key(name) {
                    texts.insert(name, if name == SNMP6 { files.read_ipv6(name) } else { files.read(name) }?);
                }
                counters[index] += counted.total_in(&texts[name]);
            }
        }
        Ok(counters)
    }

    fn uplinks(&mut self, patterns: &[String]) -> Vec<String> {
        let chosen = uplinks::chosen(&self.host_links, patterns);
        if !chosen.is_empty() || !patterns.is_empty() {
            return chosen;
        }
        let routed =
            |files: NetFiles| uplinks::routed(&files.read("route")?, &files.read_ipv6("ipv6_route")?);
        let routed = self.namespaces.node.visit(&self.host, routed).and_then(|routed| routed);
        self.failures.check(Failure::Routes, routed).unwrap_or_default()
    }
}
