//! The evidence does not decide. All of it is shown.

use super::{
    Account, Cause, Inquest, neighbour_table_full, nic_ring_full, qdisc_full, reader_starved,
    reader_throttled, rx_one_cpu, socket_memory,
};
use crate::{
    explain::{case::Kind, reader::queue_evidence},
    model::Finding,
};

pub const CAUSE: Cause = Cause { name: Finding::UNKNOWN, holds: |_| true, tell };

fn tell(inquest: &Inquest) -> Account {
    let (case, reader) = (inquest.case, inquest.reader.as_ref());
    let runbook = format!("Look up {} in the runbooks, and follow the stacks of the drops.", case.reason());
    let (why, fix) = match (case.key.kind, reader) {
        (Kind::SocketQueue, Some(reader)) if reader.is_measured() => (
            "Its queue overflowed, and no one state of its reader accounts for that.",
            "Look at the reader's CPU and off-CPU profiles of this time.".into(),
        ),
        (Kind::SocketQueue, _) => (
            "Its queue overflowed, but its reader was not watched for long enough to tell why. That takes about two seconds of loss, and a long loss is watched for one minute in five.",
            "A burst, or a short pause of the reader, would do this. A larger buffer or backlog helps with both.".into(),
        ),
        (Kind::SocketMemory, _) => (
            "The kernel had no memory for its packets, although the node's sockets were not seen at their limit.",
            "Check its cgroup's memory limit, and its receive buffer.".into(),
        ),
        (Kind::Backlog, _) => (
            "A receive queue overflowed, although no CPU was seen to be busy receiving.",
            "For bursts, raise net.core.netdev_max_backlog. If pilotlight_net_rx_wait_seconds is high, other work keeps ksoftirqd from running.".into(),
        ),
        _ => qdisc_full::doubt(inquest).map_or(("The evidence goes no further than the drop reason.", runbook), |(why, fix)| (why, fix.into())),
    };
    let mut evidence = match (reader, case.holder()) {
        (Some(reader), _) => [reader.evidence(), reader_starved::rivals(inquest, reader)].concat(),
        (None, socket) => socket.map(queue_evidence).into_iter().collect(),
    };
    evidence.extend(reader.and_then(|reader| reader.quota()).map(reader_throttled::evidence));
    evidence.extend(case.receiving.evidence().filter(|_| case.key.kind == Kind::Backlog));
    let limits = [
        socket_memory::evidence,
        rx_one_cpu::backlog,
        neighbour_table_full::evidence,
        qdisc_full::evidence,
        nic_ring_full::counter,
    ];
    evidence.extend(limits.iter().filter_map(|limit| limit(inquest)));
    Account { why: format!("The cause is not known. {why}"), evidence, fix }
}
