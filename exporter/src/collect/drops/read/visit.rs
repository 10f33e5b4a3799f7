//! Reads one network namespace, as far as is due.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{
    conntrack,
    kernel::Queries,
    links,
    namespace::{Namespace, NetFiles},
    schedule::{CounterSchedule, Depth, Turn},
};
use crate::collect::drops::{
    counters::{COUNTED, Counters, NETSTAT, SNMP6, counter},
    reading::{ConntrackCounts, Link, NamespaceCounts, QdiscCounts},
};

/// What is kept of a namespace from one reading to the next.
#[derive(Clone, Default)]
pub struct Known {
    /// The host's id for it; `None` until that has been asked.
    pub id: Option<i32>,
    pub busy_polled_packets: u64,
    schedule: CounterSchedule,
    counters: Counters,
}

/// What a namespace gave. What was not due is `None`.
pub struct Visit {
    pub known: Known,
    pub depth: Depth,
    /// Empty for the node's.
    pub links: Result<Vec<Link>>,
    pub counters: Option<Result<Counters>>,
    pub qdiscs: Option<Result<Vec<QdiscCounts>>>,
    pub conntrack: Option<Result<ConntrackCounts>>,
    pub id: Option<Result<i32>>,
}

impl Known {
    /// Notes a reading of counters, and says whether it shows new losses at sockets.
    pub fn note(&mut self, counts: &NamespaceCounts, depth: Depth, time: u64) -> bool {
        let mut has_socket_losses = false;
        for ((counted, last), now) in COUNTED.iter().zip(&mut self.counters).zip(counts.counters) {
            has_socket_losses |= counted.socket.is_some() && now.is_some_and(|now| now != last.unwrap_or(0));
            *last = now.or(*last);
        }
        // Entries expire without any traffic.
        let has_entries = counts.conntrack.is_some_and(|table| table.entries > 0);
        self.schedule.note(depth, has_socket_losses, has_entries, time);
        has_socket_losses
    }
}

impl Visit {
    /// Reads what `/proc/net` has.
    pub fn of_files(files: &NetFiles, mut known: Known, is_node: bool, least: Depth, turn: Turn) -> Self {
        let devices = (!is_node).then(|| files.read("dev").and_then(|text| links::parse_net_dev(&text)));
        let traffic = devices.as_ref().and_then(|devices| Some(devices.as_ref().ok()?.1));
        let links = devices.map_or(Ok(Vec::new()), |devices| Ok(devices?.0));
        let depth = known.schedule.due(traffic, turn).max(least);
        let counters = (depth > Depth::Links).then(|| read_counters(files, depth, &mut known));
        let table = (depth > Depth::Links).then(|| files.read_optional(conntrack::FILE));
        let parse = |text: String| conntrack::parse(&text).context("a column is missing");
        let conntrack =
            table.filter(|text| !text.as_ref().is_ok_and(String::is_empty)).map(|text| parse(text?));
        Self { known, depth, links, counters, qdiscs: None, conntrack, id: None }
    }

    /// Asks the kernel for the rest.
    pub fn completed(
        mut self,
        namespace: &Namespace,
        kernel: &impl Queries,
        has_conntrack: bool,
        is_node: bool,
    ) -> Self {
        self.qdiscs = (self.depth == Depth::All).then(|| kernel.qdiscs(namespace));
        if has_conntrack && self.depth > Depth::Links && self.conntrack.is_none() {
            self.conntrack = Some(kernel.conntrack(namespace));
        }
        self.id = (!is_node && self.known.id.is_none()).then(|| kernel.id_of(namespace));
        self
    }
}

fn read_counters(files: &NetFiles, depth: Depth, known: &mut Known) -> Result<Counters> {
    let (mut totals, mut texts) = (Counters::default(), BTreeMap::new());
    for (counted, total) in
        COUNTED.iter().zip(&mut totals).filter(|(own, _)| depth == Depth::All || own.files == NETSTAT)
    {
        for &name in counted.files {
            if !texts.contains_key(name) {
                texts.insert(name, if name == SNMP6 { files.read_optional(name) } else { files.read(name) }?);
            }
            *total.get_or_insert(0) += counted.total_in(&texts[name]);
        }
    }
    known.busy_polled_packets = counter(&texts[NETSTAT[0]], "TcpExtBusyPollRxPackets").unwrap_or(0);
    Ok(totals)
}
