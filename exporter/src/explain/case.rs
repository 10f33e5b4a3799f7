//! One victim's loss over one stretch of time, with the evidence that goes with it.

use std::{collections::BTreeMap, time::SystemTime};

use super::receiving::Receiving;
use crate::model::{Labels, Limit, Loss, Observation, SocketWatch, text::is_among};

/// The most sockets of a case that are told apart, and the most reasons and interfaces.
const MAX_SOCKETS: usize = 8;
const MAX_NAMES: usize = 16;

/// What has overflowed. Losses of different kinds have different causes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    SocketQueue,
    SocketMemory,
    /// A queue that the receive softirq empties.
    Backlog,
    NicRing,
    NicAllowance,
    Conntrack,
    Neighbours,
    Qdisc,
    Mtu,
    Other,
}

const PLACE: &str = "netns namespace pod overflow";
const SOCKET: &str = "protocol port comm";

/// Each kind's reasons, and the labels besides [`PLACE`] that tell its victims apart.
const KINDS: [(Kind, &str, &str); 9] = [
    (Kind::SocketQueue, "SOCKET_RCVBUFF SOCKET_BACKLOG TCP_LISTEN_OVERFLOW TCP_ZEROWINDOW", SOCKET),
    (Kind::SocketMemory, "PROTO_MEM", SOCKET),
    (Kind::Backlog, "CPU_BACKLOG VETH_RING_FULL TUNNEL_BACKLOG", ""),
    (Kind::NicRing, "NIC_MISSED NIC_FIFO", "interface"),
    (Kind::NicAllowance, "NIC_ALLOWANCE_*", "interface reason"),
    (Kind::Conntrack, "CONNTRACK_FULL", ""),
    (Kind::Neighbours, "NEIGH_CREATEFAIL", ""),
    (Kind::Qdisc, "QDISC_* FQ_*", "interface"),
    (Kind::Mtu, "MTU_MISMATCH PKT_TOO_BIG", "interface reason"),
];

/// Whose loss, of which kind.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub kind: Kind,
    pub labels: Labels,
}

#[derive(Clone, Debug)]
pub struct Case {
    pub key: Key,
    pub from: SystemTime,
    pub until: SystemTime,
    /// The loss goes on while its socket's queue stays full.
    pub active_until: SystemTime,
    pub packets: u64,
    pub reasons: BTreeMap<String, u64>,
    interfaces: BTreeMap<String, u64>,
    /// As it was when it was fullest, or else at the reading with the most packets; and those packets.
    limit: Option<(u64, Limit)>,
    sockets: Vec<SocketWatch>,
    /// The looks since the last loss. They count only if another follows.
    pending: Vec<SocketWatch>,
    /// The end of the last looks that count.
    pub watched_until: Option<SystemTime>,
    pub receiving: Receiving,
}

impl Key {
    pub fn of_loss(labels: &Labels) -> Self {
        let found = KINDS.into_iter().find(|(_, reasons, _)| is_among(reasons, labels.get("reason")));
        let (kind, _, names) = found.unwrap_or((Kind::Other, "", "reason protocol port comm"));
        Self::keeping(kind, labels, names)
    }

    pub fn of_socket(socket: &SocketWatch) -> Self {
        Self::keeping(Kind::SocketQueue, &socket.labels, SOCKET)
    }

    fn keeping(kind: Kind, labels: &Labels, names: &str) -> Self {
        Self {
            kind,
            labels: labels
                .iter()
                .filter(|(name, _)| is_among(PLACE, name) || is_among(names, name))
                .collect(),
        }
    }
}

impl Case {
    pub fn new(key: Key, start: SystemTime) -> Self {
        let (reasons, interfaces, sockets, pending, receiving) = Default::default();
        let (from, until, active_until) = (start, start, start);
        Self {
            key,
            from,
            until,
            active_until,
            packets: 0,
            reasons,
            interfaces,
            limit: None,
            sockets,
            pending,
            watched_until: None,
            receiving,
        }
    }

    /// Adds a loss of an observation.
    pub fn add_loss(&mut self, loss: &Loss, observation: &Observation) {
        self.packets += loss.packets;
        (self.until, self.active_until) = (observation.end, observation.end);
        add(&mut self.reasons, loss.labels.get("reason"), loss.packets);
        add(&mut self.interfaces, loss.labels.get("interface"), loss.packets);
        self.keep_limit(loss.limit.clone().map(|limit| (loss.packets, limit)));
        self.receiving.add(&observation.cpus, loss.packets);
    }

    /// Adds looks at a socket, after the losses of the observation that ended at `end`.
    pub fn add_looks(&mut self, socket: &SocketWatch, end: SystemTime) {
        SocketWatch::add_to(&mut self.pending, socket, MAX_SOCKETS);
        if self.until == end || socket.queue.pressed > 0 {
            std::mem::take(&mut self.pending)
                .iter()
                .for_each(|own| SocketWatch::add_to(&mut self.sockets, own, MAX_SOCKETS));
            (self.active_until, self.watched_until) = (end, Some(end));
        }
    }

    /// Learns from later looks which of a socket's threads read it.
    pub fn learn_readers(&mut self, later: &SocketWatch) {
        for thread in
            self.sockets.iter_mut().filter(|own| own.inode == later.inode).flat_map(|own| &mut own.threads)
        {
            thread.is_reader |= later.threads.iter().any(|own| own.is_reader && own.tid == thread.tid);
        }
    }

    /// Adds a later case of the same victim.
    pub fn absorb(&mut self, later: &Self) {
        (self.until, self.active_until) = (later.until, later.active_until);
        self.packets += later.packets;
        later.reasons.iter().for_each(|(name, &packets)| add(&mut self.reasons, name, packets));
        later.interfaces.iter().for_each(|(name, &packets)| add(&mut self.interfaces, name, packets));
        self.keep_limit(later.limit.clone());
        let looks = std::mem::replace(&mut self.pending, later.pending.clone());
        looks
            .iter()
            .chain(&later.sockets)
            .for_each(|own| SocketWatch::add_to(&mut self.sockets, own, MAX_SOCKETS));
        self.watched_until = later.watched_until.or(self.watched_until);
        self.receiving.absorb(&later.receiving);
    }

    pub fn label(&self, name: &str) -> &str {
        self.key.labels.get(name)
    }

    /// The reason with the most packets.
    pub fn reason(&self) -> &str {
        most(&self.reasons)
    }

    /// The interface with the most packets; empty if none is known.
    pub fn interface(&self) -> &str {
        most(&self.interfaces)
    }

    pub fn limit(&self) -> Option<&Limit> {
        self.limit.as_ref().map(|(_, limit)| limit)
    }

    /// Of the sockets that were watched, the one that lost most.
    pub fn socket(&self) -> Option<&SocketWatch> {
        self.sockets.iter().max_by_key(|own| (own.queue.dropped, own.queue.pressed))
    }

    /// A case for each other socket on its port that lost a tenth as much, with its own count.
    pub fn siblings(&self) -> Vec<Self> {
        let Some(first) = self.socket() else { return Vec::new() };
        let is_notable =
            |own: &&SocketWatch| own.inode != first.inode && own.queue.dropped > first.queue.dropped / 10;
        let alone = |own: &SocketWatch| Self {
            sockets: vec![own.clone()],
            packets: own.queue.dropped,
            ..self.clone()
        };
        self.sockets.iter().filter(is_notable).map(alone).collect()
    }

    /// The process that holds its socket, even if that was watched only after the loss.
    pub fn holder(&self) -> Option<&SocketWatch> {
        self.socket().or(self.pending.first())
    }

    fn keep_limit(&mut self, new: Option<(u64, Limit)>) {
        self.limit = self
            .limit
            .take()
            .into_iter()
            .chain(new)
            .max_by_key(|(packets, limit)| (limit.in_use(), *packets));
    }
}

fn add(counts: &mut BTreeMap<String, u64>, name: &str, packets: u64) {
    if !name.is_empty() && (counts.len() < MAX_NAMES || counts.contains_key(name)) {
        *counts.entry(name.to_owned()).or_default() += packets;
    }
}

fn most(counts: &BTreeMap<String, u64>) -> &str {
    counts.iter().max_by_key(|&(_, packets)| packets).map_or("", |(name, _)| name)
}
