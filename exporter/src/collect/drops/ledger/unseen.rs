//! Shares out drops that only a counter has seen: by the sockets' own counts, and else like those that were seen.

use std::sync::Arc;

use super::{Entry, baselines::Counter, sites::Growth, sockets::Sockets};
use crate::{
    collect::drops::{
        classify::Direction,
        location::Victim,
        reading::{Amount, Site},
    },
    model::apportion,
};

/// What is known of them.
pub struct Unseen<'a> {
    pub counter: Counter,
    pub victim: &'a Victim,
    /// The counter's sites in the victim's namespace, and those in no known one.
    pub own: &'a [&'a Growth],
    pub placeless: &'a [&'a Growth],
}

impl Unseen<'_> {
    pub fn share(&self, buffers: u64, sockets: &mut Sockets) -> Vec<Entry> {
        let (counted, inode) = (self.counter.counted(), self.victim.inode);
        let by_port = counted.socket.filter(|_| counted.is_in_socket_counts());
        let at_ports = |shares: Vec<(u16, u64)>| {
            shares.into_iter().flat_map(|(port, buffers)| self.at_port(port, buffers))
        };
        let mut entries: Vec<_> = by_port
            .into_iter()
            .flat_map(|protocol| at_ports(sockets.explain(inode, protocol, buffers)))
            .collect();

        // The rest was lost at sockets that have been closed, or that could not be asked.
        let rest = buffers - entries.iter().map(|entry| entry.amount.buffers).sum::<u64>();
        let is_suspect =
            |site: &Site| !by_port.is_some_and(|protocol| sockets.has_answered((inode, protocol, site.port)));
        let is_here =
            |site: &Site| counted.socket.is_some_and(|protocol| sockets.has((inode, protocol, site.port)));
        let of_rest = [
            self.like(rest, self.own, is_suspect),
            self.like(rest, self.placeless, |site| is_suspect(site) && is_here(site)),
            by_port.into_iter().flat_map(|protocol| at_ports(sockets.guess(inode, protocol, rest))).collect(),
            self.like(rest, self.placeless, is_suspect),
        ];
        entries.extend(
            of_rest
                .into_iter()
                .find(|entries| !entries.is_empty())
                .unwrap_or_else(|| vec![self.bare(0, rest)]),
        );
        entries.iter().for_each(|entry| sockets.note(entry));
        entries
    }

    fn at_port(&self, port: u16, buffers: u64) -> Vec<Entry> {
        let found =
            [self.own, self.placeless].map(|sites| self.like(buffers, sites, |site| site.port == port));
        found
            .into_iter()
            .find(|entries| !entries.is_empty())
            .unwrap_or_else(|| vec![self.bare(port, buffers)])
    }

    fn like(&self, buffers: u64, growths: &[&Growth], is_wanted: impl Fn(&Site) -> bool) -> Vec<Entry> {
        let growths: Vec<_> = growths.iter().copied().filter(|growth| is_wanted(&growth.site)).collect();
        // The series of a reason that is hardly ever traced has no interface, whichever way its drops were seen.
        let has_place = |site: &Site| {
            self.counter == Counter::Backlog
                || (site.inode() == self.victim.inode && self.counter.counted().is_traced)
        };
        spread(buffers, &growths, |site| match has_place(site) {
            true => site.clone(),
            false => Arc::new(Site { victim: Some(self.victim.clone()), ..Site::clone(site) }),
        })
    }

    fn bare(&self, port: u16, buffers: u64) -> Entry {
        let counted = self.counter.counted();
        let direction = if let Counter::Qdisc(_) = self.counter { Direction::Tx } else { Direction::Rx };
        let site = Site {
            protocol: counted.socket,
            port,
            direction,
            ..Site::counted(counted.reason(), self.victim)
        };
        Entry { site: Arc::new(site), amount: Amount { packets: buffers, buffers } }
    }
}

/// Shares `buffers` among sites as they were seen to drop since the last reading, or failing that, among those that
/// were seen last. A site whose flood ended before another's began gets none of that.
pub fn spread(buffers: u64, growths: &[&Growth], site: impl Fn(&Arc<Site>) -> Arc<Site>) -> Vec<Entry> {
    let latest = growths.iter().map(|growth| growth.quiet).min();
    let basis = |growth: &Growth| match growth.quiet {
        0 => growth.seen,
        quiet if Some(quiet) == latest => growth.ever,
        _ => Amount::default(),
    };
    let shares = apportion(buffers, growths.iter().map(|growth| basis(growth).buffers));
    let entry = |(growth, buffers): (&&Growth, u64)| {
        let packets = (buffers as f64 * basis(growth).packets_in_a_buffer()).round() as u64;
        Entry { site: site(&growth.site), amount: Amount { packets, buffers } }
    };
    growths.iter().zip(shares).filter(|&(_, buffers)| buffers > 0).map(entry).collect()
}
