//! Floods of which the tracepoint sees only a part, and the counters that carry the rest.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;
use crate::collect::drops::{reading::Owner, stacks};

impl Node {
    /// One with a pod, whose counters have been read once, and a program that then runs part of the time.
    fn flooded() -> (Self, DropLocation) {
        let mut node = Self::traced();
        let pod = node.start_pod(100, "a", "dns");
        node.read();
        node.traced.as_mut().unwrap().coverage = 0.1;
        (node, pod)
    }

    /// Sets a site's count to what was `seen`, and its estimate to ten times that.
    fn glimpse(&mut self, site: Site, seen: u64) {
        self.set_count(site, Amount { packets: seen, buffers: seen }, seen as f64 * 10.0);
    }

    fn at_port(&self, reason: &str, location: &DropLocation, port: u16) -> Site {
        Site { port, ..self.site(reason, Some(location)) }
    }

    /// Sets the count of a socket that was bound to its port, or that listens.
    fn set_socket(
        &mut self,
        location: &DropLocation,
        (protocol, port, comm): (Protocol, u16, &str),
        drops: u32,
    ) {
        let socket = SocketCounts {
            inode: comm.bytes().map(u64::from).sum(),
            netns_inode: self.site("", Some(location)).inode(),
            netns_cookie: 0,
            protocol,
            port,
            is_listening: protocol == Protocol::Tcp,
            chose_its_port: port < 32768,
            drops,
            owner: Owner { comm: comm.into(), ..Owner::default() },
            file: 0,
            holders: Vec::new(),
        };
        let sockets = self.reader.kernel.sockets.get_or_insert_default();
        sockets.retain(|own| own.inode != socket.inode);
        sockets.push(socket);
    }

    /// The socket metric, as `protocol port comm packets`.
    fn owners(&self) -> Vec<String> {
        let row = |(labels, packets): (Labels, f64)| {
            format!("{} {packets}", ["protocol", "port", "comm"].map(|name| labels.get(name)).join(" "))
        };
        self.series(SOCKET_DROPS, &[]).into_iter().map(row).collect()
    }

    /// The table of process 100: its entries, and its `drop`, `insert_failed` and `invalid`.
    fn set_conntrack(&self, [entries, drop, insert_failed, invalid]: [u32; 4]) {
        write(&self.path("proc/sys/net/netfilter/nf_conntrack_max"), "64\n");
        let lines =
            format!("{entries:08x} {invalid:08x} {insert_failed:08x} {drop:08x}\n{entries:08x} 0 0 0\n");
        write(
            &self.path("proc/100/net/stat/nf_conntrack"),
            &format!("entries invalid insert_failed drop\n{lines}"),
        );
    }
}

const DNS: (Protocol, u16, &str) = (Protocol::Udp, 53, "dnsmasq");
const STATSD: (Protocol, u16, &str) = (Protocol::Udp, 8125, "statsd");

#[test]
fn the_counter_gives_the_total_and_each_sockets_own_count_its_share_though_one_was_never_seen() {
    let (mut node, pod) = Node::flooded();
    node.glimpse(node.at_port("SOCKET_RCVBUFF", &pod, 53), 470_000);
    node.set_counters(100, [0, 3_600_000 + 17, 0]);
    node.set_socket(&pod, DNS, 3_600_000);
    node.set_socket(&pod, STATSD, 17);
    node.read();
    assert_eq!(node.drops(), ["SOCKET_RCVBUFF 3600017"]);
    assert_eq!(node.owners(), ["udp 53 dnsmasq 3600000", "udp 8125 statsd 17"]);
    assert_eq!(node.sum(DROPS, &[("pod", "dns"), ("interface", "eth0")]), 3_600_000.0);
}

#[test]
fn drops_that_the_counter_showed_before_the_tracepoint_did_are_counted_once() {
    let (mut node, pod) = Node::flooded();
    node.glimpse(node.site("NO_SOCKET", Some(&pod)), 1000);
    node.set_counters(100, [9000, 0, 0]);
    node.read();
    node.traced.as_mut().unwrap().coverage = 1.0;
    // The last 300 came between the two reads.
    node.glimpse(node.site("NO_SOCKET", Some(&pod)), 1300);
    node.read();
    assert_eq!(node.drops(), ["NO_SOCKET 9000"]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// A reading takes the tracepoint, the counter and the sockets in turn, while drops go on.
    #[test]
    fn wherever_bursts_fall_among_the_reads_each_socket_ends_with_its_own_count(
        mut bursts in vec((select(&[0, 0, 1, 40, 9000, 300_000u32][..]), select(&[0, 0, 40, 5000u32][..]), any::<bool>()), 3..24),
        second_port in select(&[53, 8125u16][..]),
    ) {
        bursts.resize(bursts.len().next_multiple_of(3) + 6, (0, 0, true));
        let (mut node, pod) = Node::flooded();
        node.traced.as_mut().unwrap().coverage = 1.0;
        let (mut lost, mut seen, mut detached) = ([0; 2], [0; 2], 0);
        for (index, (dns, statsd, is_attached)) in bursts.into_iter().enumerate() {
            lost = [lost[0] + dns, lost[1] + statsd];
            match is_attached {
                true => seen = [seen[0] + dns, seen[1] + statsd],
                false => detached += SECOND,
            }
            match index % 3 {
                0 => {
                    node.traced.as_mut().unwrap().estimated = detached;
                    let seen = if second_port == 53 { [seen[0] + seen[1], 0] } else { seen };
                    for (port, seen) in [53, 8125].into_iter().zip(seen).filter(|&(_, seen)| seen > 0) {
                        let seen = Amount { packets: seen.into(), buffers: seen.into() };
                        node.set_count(node.at_port("SOCKET_RCVBUFF", &pod, port), seen, seen.packets as f64);
                    }
                }
                1 => node.set_counters(100, [0, u64::from(lost[0] + lost[1]), 0]),
                _ => {
                    node.set_socket(&pod, DNS, lost[0]);
                    node.set_socket(&pod, (Protocol::Udp, second_port, "statsd"), lost[1]);
                    node.read();
                }
            }
        }
        let counted = ["dnsmasq", "statsd"].map(|comm| node.sum(SOCKET_DROPS, &[("comm", comm)]));
        prop_assert_eq!(counted, lost.map(f64::from));
        prop_assert_eq!(node.sum(DROPS, &[("pod", "dns")]), f64::from(lost[0] + lost[1]));
    }
}

#[test]
fn a_flood_after_hours_of_exact_counts_adds_only_itself() {
    let mut node = Node::traced();
    let pod = node.start_pod(100, "a", "dns");
    node.read();
    for minute in 1..=187 {
        node.set_site("NO_SOCKET", Some(&pod), 50 * minute);
        node.set_counters(100, [50 * minute, 0, 0]);
        node.read_after(60, Purpose::Routine);
    }
    node.traced.as_mut().unwrap().estimated = SECOND;
    node.set_counters(100, [9350 + 100_000, 0, 0]);
    node.window();
    assert_eq!(node.drops(), ["NO_SOCKET 109350"]);
}

#[test]
fn without_a_counter_or_once_its_namespace_has_ended_the_estimate_stands_and_never_falls() {
    let (mut node, pod) = Node::flooded();
    let [neighbour, closed] = ["NEIGH_FAILED", "NO_SOCKET"].map(|reason| node.site(reason, Some(&pod)));
    node.end(100);
    node.glimpse(closed, 5);
    for (estimate, shown) in [(103.3, 103), (206.7, 207), (190.0, 207), (240.0, 240)] {
        node.set_count(neighbour.clone(), Amount { packets: 31, buffers: 31 }, estimate);
        node.read();
        assert_eq!(node.drops(), [format!("NEIGH_FAILED {shown}"), "NO_SOCKET 50".to_owned()]);
    }
}

#[test]
fn an_estimate_that_rises_after_its_flood_adds_nothing_to_what_the_counter_showed() {
    for (has_place, pod_ends) in [(true, true), (false, true), (false, false)] {
        let (mut node, pod) = Node::flooded();
        let site = node.site("SOCKET_RCVBUFF", Some(&if has_place { pod } else { DropLocation::default() }));
        node.set_counters(100, [0, 1000, 0]);
        for round in 1..=4 {
            node.set_count(site.clone(), Amount { packets: 90, buffers: 90 }, 900.0 * f64::from(round));
            if pod_ends && round == 2 {
                node.end(100);
            }
            node.read();
        }
        assert_eq!(node.drops(), ["SOCKET_RCVBUFF 1000"], "{has_place}, {pod_ends}");
    }
}

#[test]
fn a_new_namespace_with_an_old_ones_inode_owes_nothing_of_its_drops() {
    let mut node = Node::traced();
    let first = node.start_pod(100, "a", "first");
    node.read();
    node.set_count(
        Site { netns_cookie: 1, ..node.site("NO_SOCKET", Some(&first)) },
        Amount { packets: 700, buffers: 700 },
        700.0,
    );
    node.read();
    node.end(100);
    let second = node.start_pod(200, "a", "second");
    node.traced.as_mut().unwrap().coverage = 0.1;
    node.glimpse(Site { netns_cookie: 2, ..node.site("NO_SOCKET", Some(&second)) }, 90);
    node.set_counters(200, [1000, 0, 0]);
    node.read();
    assert_eq!(["first", "second"].map(|pod| node.sum(DROPS, &[("pod", pod)])), [700.0, 1000.0]);
}

#[test]
fn the_last_drops_of_an_old_namespace_do_not_make_the_flood_of_a_new_one_count_twice() {
    // The readings at which the old one's site has grown, and from which the new one's does. It ends after the first.
    for (old_at, new_from) in
        [(&[0, 1][..], 2), (&[1], 2), (&[1], 1), (&[0, 1], 1), (&[0, 2], 3), (&[0, 3], 1)]
    {
        let (mut node, old) = Node::flooded();
        let (mut new, mut last_drops) = (None, 0);
        for round in 0..5 {
            if old_at.contains(&round) {
                last_drops += 1;
                let site =
                    Site { netns_cookie: 1, has_ended: round > 1, ..node.site("QUEUE_PURGE", Some(&old)) };
                node.set_count(site, Amount { packets: last_drops, buffers: last_drops }, last_drops as f64);
            }
            if round == 1 {
                node.end(100);
                new = Some(node.start_pod(200, "a", "new"));
            }
            let of_old = node
                .traced
                .iter_mut()
                .flat_map(|own| &mut own.sites)
                .filter(|own| own.site.netns_cookie == 1);
            of_old.for_each(|own| Arc::make_mut(&mut own.site).has_ended = round > 0);
            if round >= new_from && round != 3 {
                node.glimpse(
                    Site { netns_cookie: 2, ..node.site("SOCKET_RCVBUFF", new.as_ref()) },
                    90 * round,
                );
            }
            new.iter().for_each(|_| node.set_counters(200, [0, 1000 * round, 0]));
            node.read();
        }
        assert_eq!(node.sum(DROPS, &[("pod", "new")]), 4000.0, "{old_at:?}, {new_from}");
    }
}

#[test]
fn the_backlog_is_as_softnet_stat_has_it_in_every_window_and_the_nic_is_not_blamed() {
    let (mut node, _) = Node::flooded();
    for round in 1..=9 {
        node.glimpse(node.site("CPU_BACKLOG", Some(&on_host("eth0"))), 31 * round);
        node.set_softnet(&[(0, 110 * round as u32, 0)]);
        node.nic().dropped = 110 * round;
        assert_eq!(node.window().sum(DROPS, &[("interface", "eth0")]), 110.0);
    }
    assert_eq!(node.drops(), ["CPU_BACKLOG 990"]);
    assert_eq!(node.ledger.status()["coverage"], 0.1);
}

#[test]
fn the_backlog_of_a_flood_that_is_seldom_seen_does_not_go_to_the_pod_of_an_earlier_one() {
    let (mut node, earlier) = Node::flooded();
    let later = node.start_pod(200, "a", "later");
    for (round, seen) in [Some(&earlier), Some(&later), None, None].into_iter().enumerate() {
        seen.into_iter().for_each(|pod| node.glimpse(node.site("CPU_BACKLOG", Some(pod)), 100));
        node.set_softnet(&[(0, 1000 * (round as u32 + 1), 0)]);
        node.read();
    }
    assert_eq!(["dns", "later"].map(|pod| node.sum(DROPS, &[("pod", pod)])), [1000.0, 3000.0]);
}

#[test]
fn a_qdisc_on_the_way_into_a_pod_is_as_its_count_has_it_and_is_that_pods_while_it_exists() {
    let (mut node, _) = Node::flooded();
    let (host, veth) = (node.reader.namespaces.node.inode, on_host("veth100"));
    node.glimpse(Site { interface: 100, ..node.site("QDISC_DROP", Some(&veth)) }, 40);
    let qdisc =
        |index, interface: &str, drops| QdiscCounts { index, interface: interface.into(), handle: 1, drops };
    node.reader.kernel.qdiscs.insert(host, vec![qdisc(2, "eth0", 7), qdisc(100, "veth100", 5000)]);
    node.read();
    node.read_after(600, Purpose::Routine);
    let sent = [("reason", "QDISC_DROP"), ("direction", "tx"), ("class", "loss")];
    assert_eq!(node.sum(DROPS, &[&sent[..], &[("pod", "dns"), ("interface", "veth100")]].concat()), 5000.0);
    assert_eq!(node.sum(DROPS, &[&sent[..], &[("netns", "host"), ("interface", "eth0")]].concat()), 7.0);
}

#[test]
fn a_loss_that_the_tracepoint_cannot_place_is_placed_by_the_counter_that_moved() {
    let mut node = Node::traced();
    let pod = node.start_pod(100, "a", "dns");
    node.start_pod(200, "b", "web");
    node.read();
    let nowhere = node.at_port("SOCKET_RCVBUFF", &DropLocation::default(), 53);
    for (seen, counted) in [(60, 64), (64, 64), (70, 64)] {
        node.set_count(nowhere.clone(), Amount { packets: seen, buffers: seen }, seen as f64);
        node.set_counters(100, [0, counted, 0]);
        node.set_socket(&pod, DNS, counted as u32);
        node.read();
    }
    assert_eq!(node.owners(), ["udp 53 dnsmasq 64", "udp   6"]);
    assert_eq!(["dns", "web", ""].map(|pod| node.sum(DROPS, &[("pod", pod)])), [64.0, 0.0, 6.0]);
}

#[test]
fn accept_queue_overflows_go_to_the_listener_whose_count_rose_also_while_sockets_cannot_be_listed() {
    let mut node = Node::traced();
    let pod = node.start_pod(100, "a", "web");
    let [nginx, redis] =
        [(80, "nginx"), (6379, "redis-server")].map(|(port, comm)| (Protocol::Tcp, port, comm));
    node.set_socket(&pod, nginx, 900);
    node.set_socket(&pod, redis, 0);
    node.read();
    node.set_socket(&pod, redis, 2799);
    for overflows in [2799, 2800] {
        node.set_received(100, overflows);
        node.set_counters(100, [0, 0, overflows]);
        node.read();
        node.reader.kernel.sockets = None;
    }
    assert_eq!(node.owners(), ["tcp 6379 redis-server 2800"]);
}

#[test]
fn a_closed_socket_keeps_its_losses_and_an_ephemeral_port_is_never_a_label() {
    let (mut node, pod) = Node::flooded();
    node.set_socket(&pod, (Protocol::Udp, 41000, "dig"), 5);
    node.glimpse(Site { port_is_fixed: true, ..node.at_port("SOCKET_RCVBUFF", &pod, 514) }, 10);
    node.set_counters(100, [0, 305, 0]);
    node.read();
    assert_eq!(node.owners(), ["udp  dig 5", "udp 514  300"]);
}

#[test]
fn what_a_server_lost_just_before_its_restart_is_its_own_and_not_its_neighbours_on_the_port() {
    for lost_since in [0, 1000] {
        let (mut node, pod) = Node::flooded();
        node.glimpse(node.at_port("SOCKET_RCVBUFF", &pod, 53), 50_000);
        node.set_counters(100, [0, 600_000, 0]);
        node.set_socket(&pod, DNS, 600_000);
        node.read();
        let sockets = node.reader.kernel.sockets.as_mut().unwrap();
        (sockets[0].inode, sockets[0].drops) = (1, lost_since);
        sockets.retain(|socket| socket.drops > 0);
        node.set_socket(&pod, (Protocol::Udp, 53, "resolver"), 100);
        node.glimpse(node.at_port("SOCKET_RCVBUFF", &pod, 53), 90_000);
        node.set_counters(100, [0, 1_000_100 + u64::from(lost_since), 0]);
        node.read();
        let restarted = format!("udp 53 dnsmasq {}", 1_000_000 + lost_since);
        assert_eq!(node.owners(), [&restarted, "udp 53 resolver 100"]);
    }
}

#[test]
fn past_the_limit_a_stack_has_its_own_labels_and_those_of_the_overflow_series() {
    let mut node = Node::traced();
    node.configure(|config| config.drops.max_series = crate::config::value::Count(20));
    (1..=40).for_each(|netns| {
        node.set_site("SOCKET_RCVBUFF", Some(&DropLocation::in_netns(netns.to_string())), netns)
    });
    let counted: Vec<_> = node.read().iter().map(|dropped| stacks::counted(dropped, "node")).collect();
    for (labels, packets) in node.series(DROPS, &[]) {
        let selector: Vec<_> = labels.iter().collect();
        let own = counted.iter().filter(|one| matches(&one.labels, &selector));
        assert_eq!(own.map(|one| one.count).sum::<u64>() as f64, packets, "{labels:?}");
    }
    assert!(counted.iter().all(|one| one.labels.get("netns") == one.count.to_string()));
    assert_eq!((node.series(SOCKET_DROPS, &[]).len(), node.sum(SOCKET_DROPS, &[])), (10 + 1, 820.0));
}

#[test]
fn a_full_conntrack_table_is_a_loss_apart_from_the_rules_also_in_a_flood() {
    let mut node = Node::traced();
    let pod = node.start_pod(100, "a", "web");
    node.set_conntrack([64, 9, 0, 0]);
    node.read();
    let untracked = Site { is_untracked: true, ..node.site("NETFILTER_DROP", Some(&pod)) };
    // 500 found the table full, 3 clashed, and rules dropped 20 before conntrack and 200 after it.
    node.set_count(untracked.clone(), Amount { packets: 520, buffers: 520 }, 520.0);
    node.set_site("NETFILTER_DROP", Some(&pod), 203);
    node.set_conntrack([64, 9 + 503, 3, 0]);
    node.window();
    assert_eq!(node.drops(), ["CONNTRACK_FULL 500", "CONNTRACK_INSERT_FAILED 3", "NETFILTER_DROP 220"]);
    assert_eq!(
        ["entries", "limit"].map(|name| node.sum(&format!("pilotlight_conntrack_{name}"), &[])),
        [64.0; 2]
    );

    node.traced.as_mut().unwrap().coverage = 0.1;
    node.set_count(untracked, Amount { packets: 520 + 12_000, buffers: 520 + 12_000 }, 520.0 + 120_000.0);
    node.set_conntrack([64, 9 + 503 + 100_000, 3, 0]);
    node.read();
    assert_eq!(node.drops(), ["CONNTRACK_FULL 100500", "CONNTRACK_INSERT_FAILED 3", "NETFILTER_DROP 220"]);
    assert_eq!(node.sum(DROPS, &[("class", "loss"), ("pod", "web"), ("interface", "eth0")]), 100_503.0);
}

#[test]
fn what_a_protocols_tracker_refuses_does_not_pass_for_a_full_table() {
    let mut node = Node::traced();
    let pod = node.start_pod(100, "a", "web");
    node.set_conntrack([5, 0, 0, 0]);
    node.read();
    let untracked = Site { is_untracked: true, ..node.site("NETFILTER_DROP", Some(&pod)) };
    node.set_count(untracked, Amount { packets: 4, buffers: 4 }, 4.0);
    node.set_conntrack([5, 4, 0, 30]);
    node.read();
    assert_eq!(node.drops(), ["NETFILTER_DROP 4"]);
}

#[test]
fn a_flood_of_unknown_protocols_is_no_nic_loss_however_wrong_its_estimate() {
    let (mut node, _) = Node::flooded();
    let function = "__netif_receive_skb_core".to_owned();
    node.glimpse(Site { function, ..node.site("UNHANDLED_PROTO", Some(&on_host("eth0"))) }, 93_000);
    node.nic().dropped = 1_000_000;
    node.read();
    assert_eq!(node.sum(DROPS, &[("class", "loss")]), 0.0);
}

#[test]
fn a_new_namespace_that_is_noticed_late_is_not_counted_again() {
    let mut node = Node::traced();
    node.start_process(100, "a", Workload::default());
    node.set_counters(100, [50, 0, 0]);
    node.read();
    node.end(100);
    let second = DropLocation::in_netns(node.start_process(200, "a", Workload::default()).to_string());
    node.set_site("NO_SOCKET", Some(&second), 20);
    node.set_received(200, 27);
    node.set_counters(200, [20, 0, 7]);
    node.read();
    node.traced.as_mut().unwrap().coverage = 0.1;
    node.read();
    assert_eq!(node.drops(), ["NO_SOCKET 20", "TCP_LISTEN_OVERFLOW 7"]);
}

#[test]
fn a_qdisc_that_is_replaced_counts_from_zero_and_a_sum_that_falls_adds_nothing() {
    let (mut node, _) = Node::flooded();
    for (handle, drops, total) in [(1, 1000, 1000.0), (1, 900, 1000.0), (1, 905, 1005.0), (2, 2000, 3005.0)] {
        let qdisc = QdiscCounts { index: 2, interface: "eth0".into(), handle, drops };
        node.reader.kernel.qdiscs.insert(node.reader.namespaces.node.inode, vec![qdisc]);
        node.read();
        assert_eq!(node.sum(DROPS, &[("reason", "QDISC_DROP")]), total);
    }
}
