//! What could not be read.

use std::{collections::BTreeMap, io::ErrorKind};

use anyhow::Result;
use serde_json::Value;

use super::namespace::is_kind;

/// Whether a privilege is missing.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    is_kind(error, ErrorKind::PermissionDenied)
}

/// A source that could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    HostLinks,
    NamespaceLinks,
    Routes,
    Softnet,
    Counters,
    Sites,
    Qdiscs,
    Conntrack,
    Sockets,
    Drivers,
    Peers,
}

impl Failure {
    /// Its key at `/status`, and its words in the log.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::HostLinks => ("host_links", "the host's link statistics"),
            Self::NamespaceLinks => ("namespace_links", "the link statistics of a network namespace"),
            Self::Routes => ("routes", "the default routes; name the uplinks in drops.uplinks"),
            Self::Softnet => ("softnet", "the counts of backlog drops and squeezes"),
            Self::Counters => ("counters", "the counters of a network namespace"),
            Self::Sites => ("sites", "the tracepoint's counts"),
            Self::Qdiscs => ("qdiscs", "the qdiscs of a network namespace"),
            Self::Conntrack => ("conntrack", "the conntrack statistics of a network namespace"),
            Self::Sockets => ("sockets", "the owners of sockets"),
            Self::Drivers => ("drivers", "a NIC's ethtool statistics"),
            Self::Peers => ("peers", "the namespace to which a veth leads"),
        }
    }
}

/// How often each source has failed.
#[derive(Debug, Default)]
pub struct Failures(BTreeMap<Failure, u64>);

impl Failures {
    /// The value, if there is one. Else the failure is counted, and logged if it is the first of its kind.
    pub fn check<T>(&mut self, failure: Failure, result: Result<T>) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let count = self.0.entry(failure).or_default();
        *count += 1;
        if *count == 1 {
            tracing::warn!("drops: cannot read {}: {error:#}", failure.names().1);
        }
        None
    }

    /// Like [`Self::check`], but a missing privilege is not logged: the tracepoint stands in for these sources.
    pub fn check_quietly<T>(&mut self, failure: Failure, result: Result<T>) -> Option<T> {
        if result.as_ref().is_err_and(is_refusal) {
            *self.0.entry(failure).or_default() += 1;
            return None;
        }
        self.check(failure, result)
    }

    /// The counts, for `/status`.
    pub fn status(&self) -> Value {
        self.0.iter().map(|(failure, &count)| (failure.names().0, count)).collect()
    }
}
