//! Sources that overlap, restart or fail, in sequences that no test machine can produce.

use super::*;
use crate::config::drops::Class;

#[test]
fn a_backlog_drop_is_in_three_sources_and_one_series() {
    for mut node in [Node::traced(), Node::new()] {
        node.read();
        // The driver dropped 30 and missed 5; the kernel's backlog refused 70.
        *node.nic() = LinkStatistics { packets: 1000, dropped: 100, missed: 5, ..LinkStatistics::default() };
        node.set_softnet(&[(0, 70, 0)]);
        if node.traced.is_some() {
            node.set_site("CPU_BACKLOG", Some(&on_host("eth0")), 70);
        }
        node.read();
        assert_eq!(node.drops(), ["CPU_BACKLOG 70", "NIC_DROPPED 30", "NIC_MISSED 5"]);
        assert_eq!(node.sum(OFFERED, &[("uplink", "true")]), 1035.0);
    }
}

#[test]
fn a_nic_that_is_reset_adds_what_it_counts_afterwards() {
    let mut node = Node::new();
    let mut window = |packets, missed| {
        *node.nic() = LinkStatistics { packets, missed, ..LinkStatistics::default() };
        let window = node.window();
        (window.sum(OFFERED, &[]), window.sum(DROPS, &[]))
    };
    assert_eq!(window(5000, 900), (0.0, 0.0));
    assert_eq!(window(6000, 910), (1010.0, 10.0));
    assert_eq!(window(200, 3), (203.0, 3.0));
    assert_eq!(node.drops(), ["NIC_MISSED 13"]);
    assert_eq!(node.sum(OFFERED, &[]), 5000.0 + 1010.0 + 203.0);
}

#[test]
fn softnet_counts_survive_a_wrap_and_an_offline_cpu() {
    let mut node = Node::new();
    node.set_softnet(&[(0, 4, 1), (5, u32::MAX - 1, 7)]);
    node.read();
    node.set_softnet(&[(5, 8, 10)]);
    assert_eq!(node.window().sum(SQUEEZES, &[("cpu", "5")]), 3.0);
    node.set_softnet(&[(0, 5, 1), (5, 8, 10)]);
    node.read();
    assert_eq!(node.drops(), ["CPU_BACKLOG 11"]);
    assert_eq!((node.sum(SQUEEZES, &[("cpu", "0")]), node.sum(SQUEEZES, &[("cpu", "5")])), (0.0, 3.0));
}

#[test]
fn switching_reasons_off_and_on_counts_each_drop_once_and_keeps_the_totals() {
    let mut node = Node::traced();
    let lo = on_host("lo");
    node.set_counters(SELF, [1000, 0, 50]);
    node.read();
    node.set_site("NO_SOCKET", Some(&lo), 40);
    node.traced.as_mut().unwrap().table_full = 6;
    node.set_counters(SELF, [1040, 0, 51]);
    node.read();

    node.traced = None;
    node.set_counters(SELF, [1040, 0, 53]);
    node.read();
    node.set_counters(SELF, [1065, 0, 53]);
    node.read();
    assert_eq!(node.ledger.status()["source"], "counters");
    assert_eq!(node.drops(), ["NO_SOCKET 65", "TCP_LISTEN_OVERFLOW 3"]);

    // The second of these programs follows the first with no reading in between.
    for kernel_count in [1072, 1079] {
        node.load_program();
        node.set_site("NO_SOCKET", Some(&lo), 7);
        node.traced.as_mut().unwrap().table_full = 1;
        node.set_counters(SELF, [kernel_count, 0, 53]);
        node.read();
    }
    assert_eq!(node.drops(), ["NO_SOCKET 79", "TCP_LISTEN_OVERFLOW 3"]);
    assert_eq!(node.sum("pilotlight_lost_total", &[("reason", "table_full")]), 8.0);
}

#[test]
fn a_reloaded_class_applies_to_later_drops_only() {
    let mut node = Node::traced();
    node.set_site("NO_SOCKET", Some(&on_host("eth0")), 40);
    node.read();
    node.configure(|config| config.drops.classes = [("NO_SOCKET".to_owned(), Class::Loss)].into());
    node.set_site("NO_SOCKET", Some(&on_host("eth0")), 65);
    node.read();
    assert_eq!(["benign", "loss"].map(|class| node.sum(DROPS, &[("class", class)])), [40.0, 25.0]);
}

#[test]
fn a_source_that_fails_for_a_while_is_reported_and_loses_nothing() {
    let mut node = Node::new();
    node.set_counters(SELF, [10, 0, 0]);
    node.read();
    let links = node.reader.kernel.links.take();
    fs::remove_file(node.path("proc/self/net/snmp")).unwrap();
    write(&node.path("proc/net/softnet_stat"), "0 9 0\n");
    node.read();
    node.read();
    let failures = node.reader.failures.status();
    assert_eq!(["host_links", "counters", "softnet"].map(|source| failures[source].as_u64()), [Some(2); 3]);
    assert_eq!(node.ledger.uplinks(), ["eth0"]);

    node.reader.kernel.links = links;
    node.nic().missed = 4;
    node.set_counters(SELF, [15, 0, 0]);
    node.set_softnet(&[(0, 9, 0)]);
    node.read();
    assert_eq!(node.drops(), ["CPU_BACKLOG 9", "NIC_MISSED 4", "NO_SOCKET 5"]);
}

#[test]
fn the_counters_of_a_namespace_without_traffic_are_left_unread() {
    let mut node = Node::new();
    node.start_pod(100, "a", "web");
    node.set_received(100, 5);
    node.read();
    // The interface had counted these before the stack dropped them.
    node.set_counters(100, [5, 0, 0]);
    node.read();
    assert_eq!(node.drops(), ["NO_SOCKET 5"]);

    fs::remove_file(node.path("proc/100/net/netstat")).unwrap();
    node.read();
    assert_eq!(node.reader.failures.status().to_string(), "{}");
    node.set_received(100, 6);
    node.read();
    assert_eq!(node.reader.failures.status()["counters"], 1);
}

#[test]
fn on_a_full_node_windows_notice_a_full_accept_queue_within_30_seconds_and_a_scrape_at_once() {
    let mut node = Node::traced();
    (100..220).for_each(|pid| drop(node.start_pod(pid, &pid.to_string(), "web")));
    node.read();
    let overflow = |node: &Node, packets| {
        node.set_received(100, packets);
        node.set_counters(100, [0, 0, packets]);
    };
    let windows = [4, 8, 12, 16, 20, 20, 20].map(|packets| {
        overflow(&node, packets);
        node.window().sum(DROPS, &[])
    });
    assert_eq!(windows, [0.0, 0.0, 12.0, 4.0, 4.0, 0.0, 0.0]);
    overflow(&node, 21);
    node.read();
    assert_eq!(node.drops(), ["TCP_LISTEN_OVERFLOW 21"]);
}

#[test]
fn with_few_namespaces_every_window_has_its_own_accept_queue_overflows() {
    let mut node = Node::traced();
    (100..120).for_each(|pid| drop(node.start_pod(pid, &pid.to_string(), "web")));
    node.read();
    let windows = [0, 0, 4, 4, 9].map(|packets| {
        node.set_received(100, packets);
        node.set_counters(100, [0, 0, packets]);
        node.window().sum(DROPS, &[])
    });
    assert_eq!(windows, [0.0, 0.0, 4.0, 0.0, 5.0]);
}

#[test]
fn a_joined_buffer_that_the_backlog_refuses_hides_none_of_the_drivers_drops() {
    let mut node = Node::traced();
    node.read();
    node.nic().dropped = 30 + 2;
    node.set_softnet(&[(0, 2, 0)]);
    node.set_count(
        node.site("CPU_BACKLOG", Some(&on_host("eth0"))),
        Amount { packets: 80, buffers: 2 },
        80.0,
    );
    node.read();
    assert_eq!(node.drops(), ["CPU_BACKLOG 80", "NIC_DROPPED 30"]);
}
