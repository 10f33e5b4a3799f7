//! The interfaces by which packets enter the node.

use anyhow::Result;
use procfs::{FromBufRead, net::RouteEntries};

use crate::{
    collect::drops::reading::{Link, LinkKind},
    model::text::matches,
};

/// Those that match `patterns`; without patterns, the physical devices.
pub fn chosen(links: &[Link], patterns: &[String]) -> Vec<String> {
    let is_physical = |index| links.iter().any(|link| link.index == index && link.kind == LinkKind::Physical);
    let chosen = links.iter().filter(|link| match patterns {
        // On Hyper-V a virtual function is enslaved to a synthetic NIC, which counts its packets too.
        [] => link.kind == LinkKind::Physical && link.is_up && !is_physical(link.master),
        _ => patterns.iter().any(|pattern| matches(pattern, &link.name)),
    });
    chosen.map(|link| link.name.clone()).collect()
}

/// Those of the default routes in `/proc/net/route` and `/proc/net/ipv6_route`.
pub fn routed(ipv4: &str, ipv6: &str) -> Result<Vec<String>> {
    let four = RouteEntries::from_buf_read(ipv4.as_bytes())?.0.into_iter();
    let four = four.filter(|route| route.mask.is_unspecified()).map(|route| route.iface);
    // `procfs` has no `ipv6_route`. Its second column is the prefix's length, and its tenth the device.
    let six = ipv6.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let six = six.filter(|row| row.len() == 10 && row[1] == "00").map(|row| row[9].to_owned());
    Ok(four.chain(six).filter(|name| name != "lo").collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(name: &str, index: u32, kind: LinkKind, master: u32) -> Link {
        Link { name: name.to_owned(), index, kind, master, is_up: true, ..Link::default() }
    }

    #[test]
    fn a_packet_enters_by_one_uplink_only() {
        let bonded = [link("bond0", 2, LinkKind::Stacked, 0), link("eno1", 3, LinkKind::Physical, 2)];
        assert_eq!(chosen(&bonded, &[]), ["eno1"]);
        assert_eq!(chosen(&bonded, &["bond*".to_owned()]), ["bond0"]);
        let hyper_v = [link("eth0", 2, LinkKind::Physical, 0), link("enP1s1", 3, LinkKind::Physical, 2)];
        assert_eq!(chosen(&hyper_v, &[]), ["eth0"]);
    }
}
