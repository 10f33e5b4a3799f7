//! What was lost between two readings of the drops, and the evidence that was gathered meanwhile.
//!
//! These types are part of the [stored format](../../../docs/storage.md): a field may be added with a
//! default, and none may be renamed. Times are in nanoseconds.

use std::{sync::Arc, time::SystemTime};

use serde::{Deserialize, Serialize};

use super::{Labels, SocketWatch, time::as_nanos};

/// The most losses that one observation tells apart. The rest keep only their reason, stage and direction.
const MAX_LOSSES: usize = 128;
/// The most sockets that one holds, once it stands for many readings.
const MAX_SOCKETS: usize = 16;
/// The most that one window holds: one a second, in the longest that is ever filled.
const MAX_OBSERVATIONS: usize = 600;

/// One reading's losses and evidence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    #[serde(with = "as_nanos")]
    pub start: SystemTime,
    #[serde(with = "as_nanos")]
    pub end: SystemTime,
    pub losses: Vec<Loss>,
    pub sockets: Vec<SocketWatch>,
    /// Empty unless received packets were lost.
    pub cpus: Vec<CpuLoad>,
}

/// Packets of the class `loss` that were dropped alike.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Loss {
    /// Those of both metrics of drops.
    pub labels: Arc<Labels>,
    pub packets: u64,
    pub limit: Option<Limit>,
}

/// The table, queue or device that a reason points to, as it was just after the loss.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Conntrack {
        entries: u64,
        limit: u64,
    },
    Neighbours {
        entries: u64,
        limit: u64,
        setting: String,
    },
    /// The kernel's count may lag by `slack` pages.
    SocketMemory {
        pages: u64,
        limit: u64,
        slack: u64,
        page_bytes: u64,
        setting: String,
    },
    Backlog {
        limit: u64,
    },
    Qdisc(Qdisc),
    /// `others` are the interfaces that it passes packets to, each with its MTU.
    Mtu {
        mtu: u32,
        others: Vec<(String, u32)>,
    },
    /// `ring` is the entries of its receive rings, and the most that they can have.
    Nic {
        driver: String,
        counter: String,
        ring: Option<(u32, u32)>,
    },
}

/// A queueing discipline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Qdisc {
    pub kind: String,
    pub queued_packets: u32,
    pub queued_bytes: u32,
    pub limit_packets: Option<u32>,
    pub limit_bytes: Option<u32>,
    pub bytes_per_second: Option<u64>,
    /// The size of its token bucket.
    pub burst_bytes: Option<u64>,
    /// The share of packets that it is told to drop at random.
    pub random_loss: f64,
}

/// What one CPU did since the reading before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CpuLoad {
    pub cpu: u32,
    pub elapsed: u64,
    pub receiving: u64,
    /// The packets that it received, at each device that they crossed.
    pub packets: u64,
    /// The share of the time for which it had nothing to do.
    pub idle: Option<f64>,
}

impl Limit {
    /// How much of it was taken, in its own unit. A table or a queue can drain before it is read, so the
    /// fullest reading is the nearest to the moment of the loss.
    pub fn in_use(&self) -> u64 {
        match self {
            Self::Conntrack { entries, .. } | Self::Neighbours { entries, .. } => *entries,
            Self::SocketMemory { pages, .. } => *pages,
            Self::Qdisc(qdisc) => qdisc.queued_packets.into(),
            Self::Backlog { .. } | Self::Mtu { .. } | Self::Nic { .. } => 0,
        }
    }
}

impl Observation {
    /// Adds to a loss, or past the limit to one without a victim.
    pub fn add_loss(&mut self, mut new: Loss) {
        if self.losses.len() >= MAX_LOSSES && self.losses.iter().all(|own| own.labels != new.labels) {
            let kept = new.labels.iter().filter(|(name, _)| ["reason", "stage", "direction"].contains(name));
            (new.labels, new.limit) = (Arc::new(kept.chain([("overflow", "true")]).collect()), None);
        }
        match self.losses.iter_mut().find(|own| own.labels == new.labels) {
            Some(own) => {
                own.packets += new.packets;
                own.limit = new.limit.into_iter().chain(own.limit.take()).max_by_key(Limit::in_use);
            }
            None => self.losses.push(new),
        }
    }

    /// About its memory, without the labels that windows share.
    pub fn bytes(&self) -> usize {
        let sockets: usize = self.sockets.iter().map(SocketWatch::bytes).sum();
        size_of::<Self>() + size_of_val(&*self.losses) + size_of_val(&*self.cpus) + sockets
    }

    /// Joins the closest neighbours until there are no more than a window holds.
    pub fn bound(all: &mut Vec<Self>) {
        Self::reduce(all, MAX_OBSERVATIONS);
    }

    /// Joins the closest neighbours until there are no more than `most`.
    pub fn reduce(all: &mut Vec<Self>, most: usize) {
        while all.len() > most.max(1) {
            let span =
                |&index: &usize| all[index].end.duration_since(all[index - 1].start).unwrap_or_default();
            let index = (1..all.len()).min_by_key(span).unwrap_or(1);
            let later = all.remove(index);
            all[index - 1].absorb(later);
        }
    }

    fn absorb(&mut self, later: Self) {
        self.end = later.end;
        later.losses.into_iter().for_each(|loss| self.add_loss(loss));
        for socket in &later.sockets {
            SocketWatch::add_to(&mut self.sockets, socket, MAX_SOCKETS);
        }
        for new in later.cpus {
            match self.cpus.iter_mut().find(|own| own.cpu == new.cpu) {
                Some(own) => {
                    own.elapsed += new.elapsed;
                    own.receiving += new.receiving;
                    own.packets += new.packets;
                    own.idle = None;
                }
                None => self.cpus.push(new),
            }
        }
    }
}
