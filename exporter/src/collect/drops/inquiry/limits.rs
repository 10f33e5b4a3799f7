//! Reads the table, queue or device that a drop reason points to.

use std::{collections::HashMap, os::fd::AsFd, sync::Arc};

use anyhow::{Context, Result};
use pilotlight_bpf::{ethtool::Ethtool, kernel::possible_cpus};

use super::{links, qdisc};
use crate::{
    collect::drops::{
        drivers::{ANY_OTHER, Driver},
        dropped::Dropped,
        location::DropLocation,
        read::{
            conntrack,
            namespace::{Namespace, NetFiles},
            namespaces::Namespaces,
            netlink::Netlink,
        },
        reading::Protocol,
    },
    host::Host,
    model::{
        Limit, SECOND,
        text::{is_among, printable},
    },
};

/// A place that goes on losing packets is read again after this long.
const FRESH: u64 = 5 * SECOND;
/// The most places that are read within that time.
const MAX_PLACES: usize = 32;
/// Each CPU may hold this much of a protocol's memory that the total does not show yet.
const UNCOUNTED_BYTES_OF_A_CPU: u64 = 1 << 20;

/// What has been read lately, by reason, place, and the cookie of the place's namespace.
pub struct Limits {
    host: Host,
    namespaces: Arc<Namespaces>,
    known: HashMap<(String, DropLocation, u32), (u64, Option<Limit>)>,
}

impl Limits {
    pub fn new(host: Host, namespaces: Arc<Namespaces>) -> Self {
        Self { host, namespaces, known: HashMap::new() }
    }

    /// `None` if its reason points to nothing, or that cannot be read.
    pub fn of(&mut self, dropped: &Dropped, now: u64) -> Option<Limit> {
        // Not the victim of the metric, which may be the pod at the other end of the interface.
        let (site, reason) = (&dropped.site, &dropped.cause.reason);
        let key = (reason.clone(), site.victim.as_ref()?.location.clone(), site.netns_cookie);
        self.known.retain(|_, (time, _)| now - *time < FRESH);
        if !site.has_ended && !self.known.contains_key(&key) && self.known.len() < MAX_PLACES {
            let (scan, node) = (self.namespaces.current(), &self.namespaces.node);
            let namespace = scan.found.get(&site.inode()).or((site.inode() == node.inode).then_some(node))?;
            let limit = self.read(reason, site.protocol, namespace, &key.1.interface);
            let limit =
                limit.inspect_err(|error| tracing::debug!("drops: no evidence of {reason}: {error:#}"));
            self.known.insert(key.clone(), (now, limit.ok().flatten()));
        }
        self.known.get(&key)?.1.clone()
    }

    fn read(
        &self,
        reason: &str,
        protocol: Option<Protocol>,
        place: &Namespace,
        name: &str,
    ) -> Result<Option<Limit>> {
        let route = || place.inside(Netlink::route);
        Ok(Some(match reason {
            "CONNTRACK_FULL" => self.conntrack(place)?,
            "NEIGH_CREATEFAIL" => self.neighbours()?,
            "PROTO_MEM" => self.socket_memory(protocol.unwrap_or(Protocol::Tcp).name())?,
            "CPU_BACKLOG" => Limit::Backlog { limit: self.setting("net.core.netdev_max_backlog")? },
            "MTU_MISMATCH" | "PKT_TOO_BIG" => links::mtus(&route()?, name)?,
            _ if is_among("QDISC_* FQ_*", reason) => Limit::Qdisc(qdisc::of(&route()?, name)?),
            _ if is_among("NIC_*", reason) => nic(&route()?, name, reason)?,
            _ => return Ok(None),
        }))
    }

    /// The last number of a sysctl.
    fn setting(&self, name: &str) -> Result<u64> {
        let text = self.host.sysctl(&name.replace('.', "/")).unwrap_or_default();
        text.split_whitespace().last().and_then(|last| last.parse().ok()).context(name.to_owned())
    }

    fn of_node(&self, file: &str) -> Result<String> {
        self.namespaces.node.visit(&self.host, |files: NetFiles| files.read_optional(file))?
    }

    fn conntrack(&self, place: &Namespace) -> Result<Limit> {
        let text = place.visit(&self.host, |files: NetFiles| files.read_optional(conntrack::FILE))??;
        let ask = || conntrack::ask(&place.inside(Netlink::netfilter)?);
        let entries = conntrack::parse(&text).map_or_else(ask, Ok)?.entries;
        Ok(Limit::Conntrack { entries, limit: self.setting("net.netfilter.nf_conntrack_max")? })
    }

    /// The fuller of IPv4's table and IPv6's. All namespaces share them.
    fn neighbours(&self) -> Result<Limit> {
        let table = |(file, family): (&str, &str)| {
            let (text, setting) =
                (self.of_node(file).ok()?, format!("net.{family}.neigh.default.gc_thresh3"));
            let entries = u64::from_str_radix(text.lines().nth(1)?.split_whitespace().next()?, 16).ok()?;
            Some((entries, self.setting(&setting).ok()?, setting))
        };
        let tables = [("stat/ndisc_cache", "ipv6"), ("stat/arp_cache", "ipv4")].into_iter().filter_map(table);
        let fuller = tables.max_by_key(|(entries, limit, _)| 1000 * (entries + 1) / limit.max(&1));
        let (entries, limit, setting) = fuller.context("the neighbour tables cannot be read")?;
        Ok(Limit::Neighbours { entries, limit, setting })
    }

    fn socket_memory(&self, protocol: &str) -> Result<Limit> {
        let (text, setting) = (self.of_node("sockstat")?, format!("net.ipv4.{protocol}_mem"));
        let line = text.lines().find(|line| line.starts_with(&format!("{}:", protocol.to_uppercase())));
        let pages = line.and_then(|line| line.split_once(" mem ")?.1.trim().parse::<i64>().ok());
        let (pages, page_bytes) = (pages.context("sockstat has no mem")?.max(0) as u64, procfs::page_size());
        let slack = possible_cpus() as u64 * UNCOUNTED_BYTES_OF_A_CPU / page_bytes;
        Ok(Limit::SocketMemory { pages, limit: self.setting(&setting)?, slack, page_bytes, setting })
    }
}

fn nic(route: &Netlink, interface: &str, reason: &str) -> Result<Limit> {
    let ethtool = Ethtool { socket: route.as_fd(), interface };
    let driver = printable(&ethtool.driver()?.0);
    let rules =
        Driver::named(&driver).unwrap_or(&ANY_OTHER).rules.iter().filter(|rule| rule.reason == reason);
    let counters: Vec<_> = rules.flat_map(|rule| rule.added()).map(as_shown).collect();
    Ok(Limit::Nic { driver, counter: counters.join(" + "), ring: ethtool.receive_ring().ok() })
}

/// A term of a driver's formula, by the name that `ethtool -S` or `/sys/class/net` gives it.
fn as_shown(term: &str) -> &str {
    match term {
        "link.missed" => "rx_missed_errors",
        "link.fifo" => "rx_fifo_errors",
        "link.dropped" => "rx_dropped",
        _ if term.starts_with("link.") => "rx_errors",
        _ => term,
    }
}
