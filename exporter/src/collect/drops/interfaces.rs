//! The interfaces of every namespace: what each was offered, and what its NIC lost.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
};

use super::{
    links::{self, Kind, Link, Netlink},
    namespaces::{DropLocation, HOST, Namespace},
    nic::Meter,
};
use crate::model::{Labels, Metrics};

/// The most interfaces that have a series of their own.
const MOST_SERIES: usize = 1000;

/// One interface, followed over time.
pub struct Interface {
    pub link: Link,
    pub is_uplink: bool,
    /// What the NIC lost between the last two readings, for each of [`super::nic::REASONS`].
    pub lost: [u64; 4],
    meter: Meter,
    /// The part of the meter's offered packets that was there at the last [`Interfaces::metrics`].
    shown: u64,
}

/// The interfaces at the last reading.
pub struct Interfaces {
    netlink: Netlink,
    host_links: Vec<Link>,
    pub all: BTreeMap<DropLocation, Interface>,
    /// Namespaces whose statistics could not be read.
    pub unreadable: usize,
    overflow: u64,
}

impl Interfaces {
    /// None so far. `netlink` is in the host's namespace.
    pub fn new(netlink: Netlink) -> Self {
        Self { netlink, host_links: Vec::new(), all: BTreeMap::new(), unreadable: 0, overflow: 0 }
    }

    /// Reads the host's statistics, and says whether an interface has come or gone.
    pub fn read_host(&mut self) -> io::Result<bool> {
        let links = self.netlink.links()?;
        let changed = !links.iter().map(|link| link.index).eq(self.host_links.iter().map(|link| link.index));
        self.host_links = links;
        Ok(changed)
    }

    /// Completes a reading with the `others` namespaces. `by_kernel` gives, by the name of a host's
    /// interface, the drops in its `dropped` that were the kernel's own.
    pub fn advance(
        &mut self,
        host: &Namespace,
        others: &[Namespace],
        uplink_patterns: &[String],
        by_kernel: impl Fn(&str) -> u64,
    ) {
        let uplinks = links::uplinks(&self.host_links, uplink_patterns, || {
            let tables = host.read(&["route", "ipv6_route"]).unwrap_or_else(|| vec![String::new(); 2]);
            links::default_routes(&tables[0], &tables[1]).into_iter().map(str::to_owned).collect()
        });
        let mut read: HashMap<DropLocation, Link> =
            self.host_links.iter().map(|link| (host.location.at(&link.name), link.clone())).collect();
        self.unreadable = 0;
        for namespace in others {
            match namespace.read(&["dev"]) {
                Some(texts) => read.extend(
                    links::parse_net_dev(&texts[0])
                        .into_iter()
                        .map(|link| (namespace.location.at(&link.name), link)),
                ),
                None => self.unreadable += 1,
            }
        }
        let mut before = std::mem::take(&mut self.all);
        for (location, link) in read {
            let on_host = location.netns == HOST;
            let known = before.remove(&location).filter(|known| known.link.index == link.index);
            let (mut meter, shown) =
                known.map_or_else(|| (Meter::new(link.kind, link.rx), 0), |known| (known.meter, known.shown));
            let lost = meter.advance(link.kind, link.rx, if on_host { by_kernel(&link.name) } else { 0 });
            let is_uplink = on_host && uplinks.contains(&link.name);
            self.all.insert(location, Interface { link, is_uplink, lost, meter, shown });
        }
    }

    /// Adds the offered packets. Interfaces that repeat or add little are left out, unless they are
    /// among the `lossy` ones, whose losses need a denominator.
    pub fn metrics(&mut self, lossy: &HashSet<DropLocation>, out: &mut Metrics) {
        let mut emit = |labels: Labels, is_uplink: bool, packets: u64| {
            let help = "Packets received, plus those lost before the driver counted them.";
            let labels = labels.with("uplink", is_uplink.to_string());
            out.counter("pilotlight_rx_offered_packets_total", help, labels, packets as f64);
        };
        let mut series = 0;
        for (location, interface) in &mut self.all {
            let offered = interface.meter.offered;
            let new = offered - std::mem::replace(&mut interface.shown, offered);
            if !interface.is_uplink && !lossy.contains(location) && !interface.is_worth_a_series(location) {
                continue;
            }
            if interface.is_uplink || series < MOST_SERIES {
                emit(location.label(Labels::new()), interface.is_uplink, offered);
                series += 1;
            } else {
                self.overflow += new;
            }
        }
        if self.overflow > 0 {
            emit(Labels::from([("overflow", "true")]), false, self.overflow);
        }
    }
}

impl Interface {
    fn is_worth_a_series(&self, location: &DropLocation) -> bool {
        let link = &self.link;
        let is_a_pods_peer = link.leads_elsewhere && link.kind == Kind::Direct;
        link.is_up && !is_a_pods_peer && (location.netns == HOST || link.name != "lo")
    }
}
