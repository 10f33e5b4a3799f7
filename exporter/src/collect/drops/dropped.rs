//! Packets as the ledger has counted them. The metrics, the stacks and `pilotlight drops` all show these.

use std::sync::Arc;

use super::{
    classify::Cause,
    location::Victim,
    reading::{Owner, Protocol, Site},
};
use crate::model::Labels;

/// Packets that were dropped alike.
#[derive(Clone, Debug)]
pub struct Dropped {
    pub packets: u64,
    pub cause: Cause,
    /// `None` if the kernel's table was too full to tell.
    pub victim: Option<Victim>,
    /// `None` unless they are a loss at a socket.
    pub socket: Option<Socket>,
    pub site: Arc<Site>,
    /// Whether their series is the one for what is past the limit.
    pub is_overflow: bool,
}

/// A socket that has lost packets.
#[derive(Clone, Debug)]
pub struct Socket {
    pub protocol: Protocol,
    /// `None` if it may be ephemeral.
    pub port: Option<u16>,
    /// `None` if it was closed before it could be found, or is the kernel's own.
    pub owner: Option<Owner>,
}

impl Socket {
    /// Its `protocol`, `port` and `comm`.
    pub fn labels(&self) -> Labels {
        Labels::from([
            ("protocol", self.protocol.name().to_owned()),
            ("port", self.port.map(|port| port.to_string()).unwrap_or_default()),
            ("comm", self.owner.as_ref().map(|owner| owner.comm.clone()).unwrap_or_default()),
        ])
    }
}

impl Dropped {
    /// The labels of both metrics.
    pub fn labels(&self) -> Labels {
        let mut labels = self.socket.as_ref().map(Socket::labels).unwrap_or_default();
        labels.extend(self.cause.labels().iter());
        match &self.victim {
            Some(victim) => victim.location.label(labels),
            None => labels,
        }
    }
}
