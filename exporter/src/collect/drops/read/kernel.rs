//! What a reading asks of the kernel other than by reading files.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::File,
    os::fd::AsRawFd,
    sync::Arc,
};

use anyhow::{Context as _, Result, anyhow};
use netlink_packet_core::Parseable;
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use pilotlight_bpf::{
    drops::{OwnerSearch, SocketRecord},
    readers::THREADS_OF_A_SOCKET,
};

use super::{
    conntrack,
    failures::{Failure, Failures},
    links,
    namespace::Namespace,
    netlink::Netlink,
    nics::Nics,
    pace::{Pace, thread_cpu_time},
    qdiscs,
};
use crate::{
    collect::{
        Context,
        drops::reading::{ConntrackCounts, Link, Owner, Protocol, QdiscCounts, SocketCounts},
    },
    model::{SECOND, text::printable},
};

const MAX_SOCKETS: usize = 8192;
/// A helper that inherits a socket and exits within this time is not its owner.
const PASSING: u64 = 2 * SECOND;

/// The questions, so that a replay can answer them.
pub trait Queries {
    /// The host's.
    fn links(&mut self, failures: &mut Failures) -> Option<Vec<Link>>;
    /// The host's id for a namespace; negative if it has none.
    fn id_of(&self, namespace: &Namespace) -> Result<i32>;
    fn qdiscs(&self, namespace: &Namespace) -> Result<Vec<QdiscCounts>>;
    /// For a kernel that has no file for it.
    fn conntrack(&self, namespace: &Namespace) -> Result<ConntrackCounts>;
    /// The listeners, the UDP sockets that have dropped packets, and on each of `ports` one TCP connection that
    /// has. `None` if they cannot be listed now.
    fn sockets(&mut self, ports: &BTreeSet<u16>) -> Result<Option<Vec<SocketCounts>>>;
}

/// The running kernel.
pub struct Kernel {
    context: Arc<Context>,
    node: u64,
    /// In the node's namespace.
    route: Netlink,
    nics: Nics,
    /// Or why it could not be loaded.
    pub owners: Result<OwnerSearch>,
    /// The processes that had a thread among the targets, at the last look.
    targets: HashSet<u32>,
    pace: Pace,
}

impl Kernel {
    pub fn new(context: &Arc<Context>, node: &Namespace, route: Netlink) -> Self {
        let (owners, nics, pace) = (OwnerSearch::load(&context.bpf), Nics::default(), Pace::default());
        Self {
            context: context.clone(),
            node: node.inode,
            route,
            nics,
            owners,
            targets: HashSet::new(),
            pace,
        }
    }

    /// Looks for the targets' threads, and adds the inodes of their network namespaces to `namespaces`.
    pub fn find_targets(&mut self, namespaces: &mut HashSet<u64>) -> Result<()> {
        let owners =
            self.owners.as_ref().map_err(|error| anyhow!("cannot find the targets' sockets: {error:#}"))?;
        self.targets.clear();
        owners.targets(|inode, process| {
            namespaces.insert(inode.into());
            self.targets.insert(process);
        })
    }

    fn counts(&self, (record, holders): (SocketRecord, Vec<u32>)) -> Option<SocketCounts> {
        Some(SocketCounts {
            protocol: Protocol::numbered(record.protocol.into())?,
            inode: record.inode,
            netns_inode: record.netns_inode.into(),
            netns_cookie: record.netns_cookie,
            port: record.port,
            is_listening: record.is_listening != 0,
            chose_its_port: record.chose_its_port != 0,
            drops: record.drops,
            file: record.file,
            holders,
            owner: Owner {
                comm: printable(&record.comm),
                workload: self.context.workloads.of_cgroup(record.cgroup),
                is_target: record.is_target != 0,
            },
        })
    }
}

impl Queries for Kernel {
    fn links(&mut self, failures: &mut Failures) -> Option<Vec<Link>> {
        let mut links = failures.check(Failure::HostLinks, links::dump(&self.route))?;
        self.nics.complete(&mut links, &self.route, self.context.host.clock.now(), failures);
        Some(links)
    }

    fn id_of(&self, namespace: &Namespace) -> Result<i32> {
        let (handle, mut request) = (File::open(&namespace.handle)?, NsidMessage::default());
        request.attributes.push(NsidAttribute::Fd(handle.as_raw_fd() as u32));
        let answer =
            self.route.get(libc::RTM_GETNSID, &request, |message| Ok(NsidMessage::parse(message)?))?;
        let mut attributes = answer.into_iter().flat_map(|answer| answer.attributes);
        attributes
            .find_map(|own| if let NsidAttribute::Id(id) = own { Some(id) } else { None })
            .context("no id")
    }

    fn qdiscs(&self, namespace: &Namespace) -> Result<Vec<QdiscCounts>> {
        if namespace.inode == self.node {
            qdiscs::dump(&self.route)
        } else {
            qdiscs::dump(&namespace.inside(Netlink::route)?)
        }
    }

    fn conntrack(&self, namespace: &Namespace) -> Result<ConntrackCounts> {
        conntrack::ask(&namespace.inside(Netlink::netfilter)?)
    }

    fn sockets(&mut self, ports: &BTreeSet<u16>) -> Result<Option<Vec<SocketCounts>>> {
        let now = self.context.host.clock.now();
        let Some(owners) = self.owners.as_ref().ok().filter(|_| self.pace.allows(now)) else {
            return Ok(None);
        };
        let (began, mut found) = (thread_cpu_time(), HashMap::<u64, (SocketRecord, Vec<u32>)>::new());
        let mut connected = BTreeSet::new();
        let mut is_first_on_wanted_port = |record: &SocketRecord| {
            ports.contains(&record.port) && connected.insert((record.netns_inode, record.port))
        };
        owners.sockets(|mut record| {
            // The record knows of a process that began since the last look, and that look of other threads.
            record.is_target |= u8::from(self.targets.contains(&record.process));
            let is_connection = i32::from(record.protocol) == libc::IPPROTO_TCP && record.is_listening == 0;
            let has_room = found.len() < MAX_SOCKETS;
            match found.get_mut(&record.inode) {
                Some((known, holders)) => {
                    let is_target = known.is_target | record.is_target;
                    if claim(&record, now) > claim(known, now) {
                        *known = record;
                        holders.insert(0, record.process);
                    } else if !holders.contains(&record.process) {
                        holders.push(record.process);
                    }
                    holders.truncate(THREADS_OF_A_SOCKET);
                    known.is_target = is_target;
                }
                None if has_room && (!is_connection || is_first_on_wanted_port(&record)) => {
                    found.insert(record.inode, (record, vec![record.process]));
                }
                None => {}
            }
        })?;
        self.pace.charge(now, thread_cpu_time() - began);
        Ok(Some(found.into_values().filter_map(|record| self.counts(record)).collect()))
    }
}

/// Of the processes that share a socket, the youngest that has stayed was given it to read, as by systemd.
/// If all are new, it is the oldest's.
fn claim(holder: &SocketRecord, now: u64) -> i64 {
    let start = holder.process_start as i64;
    if holder.process_start + PASSING <= now { start } else { -start }
}
