//! Namespaces and series that come and go, and what windows keep of them.

use super::*;
use crate::config::value::{Count, Span};

#[test]
fn a_namespace_with_the_inode_of_one_that_ended_counts_from_zero() {
    for is_seen_gone in [true, false] {
        let mut node = Node::new();
        node.read();
        let first = node.start_pod(100, "a", "first");
        node.set_received(100, 520);
        node.set_counters(100, [500, 20, 0]);
        node.read();
        node.end(100);
        if is_seen_gone {
            node.read();
        }
        let second = node.start_pod(200, "a", "second");
        node.set_received(200, 33);
        node.set_counters(200, [3, 30, 0]);
        node.read();

        assert_eq!(first.netns, second.netns);
        assert_eq!(["first", "second"].map(|pod| node.sum(DROPS, &[("pod", pod)])), [520.0, 33.0]);
        assert_eq!(node.sum(OFFERED, &[("netns", &second.netns)]), 33.0);
    }
}

#[test]
fn a_namespace_that_outlives_its_first_process_goes_on_counting() {
    let mut node = Node::new();
    for pid in [100, 101] {
        node.start_process(pid, "a", Workload::in_pod("shop", "web", "app"));
        node.set_received(pid, 500);
        node.set_counters(pid, [500, 0, 0]);
    }
    node.window();
    node.end(100);
    node.set_received(101, 509);
    node.set_counters(101, [509, 0, 0]);
    let window = node.window();
    assert_eq!((window.sum(DROPS, &[]), window.sum(OFFERED, &[])), (9.0, 9.0));
    assert_eq!(node.reader.failures.status().to_string(), "{}");
}

#[test]
fn a_series_outlives_its_interface_by_forget_after_and_its_last_drop_by_an_hour() {
    let mut node = Node::traced();
    node.configure(|config| config.drops.forget_after = Span::seconds(120));
    for (pid, name) in [(100, "stays"), (200, "goes")] {
        let pod = node.start_pod(pid, name, name);
        node.set_site("NETFILTER_DROP", Some(&pod), 1);
    }
    node.read();
    node.end(200);
    for (seconds, left) in [(120, 2), (1, 1), (3479, 1), (1, 0)] {
        node.read_after(seconds, Purpose::Routine);
        assert_eq!(node.series(DROPS, &[("class", "policy")]).len(), left);
    }
    assert_eq!(node.series(DROPS, &[("netns", "host")]).len(), 6, "the uplink's stand ready for good");
    assert_eq!(node.window().sum(DROPS, &[]), 2.0, "the window keeps what has expired");
}

#[test]
fn past_the_limit_noise_leaves_room_for_losses_and_no_packet_is_forgotten() {
    let mut node = Node::traced();
    node.configure(|config| {
        (config.drops.max_series, config.drops.uplinks) = (Count(20), vec!["none".into()])
    });
    for (reason, places) in [("NO_SOCKET", 100), ("SOCKET_RCVBUFF", 15)] {
        (0..places).for_each(|netns| {
            node.set_site(reason, Some(&DropLocation::in_netns((netns + 1).to_string())), 1)
        });
    }
    // The kernel's own table was full for these.
    node.set_site("SOCKET_RCVBUFF", None, 1000);
    let window = node.window();

    assert_eq!(node.series(DROPS, &[]).len(), 22);
    for (class, own, folded) in [("benign", 10.0, 90.0), ("loss", 10.0, 1005.0)] {
        assert_eq!(node.sum(DROPS, &[("class", class), ("overflow", "")]), own);
        let overflow = [("class", class), ("direction", "rx"), ("overflow", "true"), ("reason", "")];
        assert_eq!((node.sum(DROPS, &overflow), window.sum(DROPS, &overflow)), (folded, folded));
    }
}

#[test]
fn interfaces_past_their_limit_share_a_series_which_an_uplink_never_joins() {
    let mut node = Node::new();
    let mut plan = Plan::of(&node.config);
    plan.interface_series = 2;
    node.ledger.configure(&node.config.drops, &plan);
    let pids = [100, 200, 300, 400, 500];
    pids.into_iter().for_each(|pid| drop(node.start_pod(pid, &pid.to_string(), "web")));
    let windows = [7000, 7010].map(|packets| {
        pids.into_iter().for_each(|pid| node.set_received(pid, packets));
        node.nic().packets = packets;
        node.window().sum(OFFERED, &[])
    });
    assert_eq!(windows, [0.0, 60.0]);
    assert_eq!(node.series(OFFERED, &[]).len(), 4);
    assert_eq!(node.sum(OFFERED, &[("overflow", "true")]), 30.0);
    assert_eq!(node.sum(OFFERED, &[("uplink", "true")]), 7010.0);
}

#[test]
fn a_new_loss_has_its_true_value_at_every_read_and_asks_to_start_at_zero() {
    let mut node = Node::traced();
    node.configure(|config| config.drops.zero_for = Span::seconds(15));
    let pod = node.start_pod(100, "a", "web");
    node.set_site("SOCKET_RCVBUFF", Some(&pod), 355);
    node.set_site("NO_SOCKET", Some(&pod), 9);
    node.read();
    for _ in 0..2 {
        assert_eq!(node.drops(), ["NO_SOCKET 9", "SOCKET_RCVBUFF 355"]);
    }
    let metrics = node.metrics();
    let of_pod =
        metrics.family(DROPS).unwrap().starts.iter().filter(|(labels, _)| labels.get("pod") == "web");
    let marked: Vec<_> =
        of_pod.map(|(labels, start)| (labels.get("reason"), start.zero_for.as_secs())).collect();
    assert_eq!(marked, [("SOCKET_RCVBUFF", 15)]);
}

#[test]
fn each_series_increases_over_all_windows_sum_to_that_of_its_counter() {
    let mut node = Node::traced();
    let pod = node.start_pod(100, "a", "web");
    node.nic().packets = 1_000_000;
    node.set_received(100, 50_000);
    node.read();
    let values = |node: &Node| -> BTreeMap<_, _> {
        let of =
            |name| node.series(name, &[]).into_iter().map(move |(labels, value)| ((name, labels), value));
        [DROPS, SOCKET_DROPS, OFFERED, SQUEEZES].into_iter().flat_map(of).collect()
    };
    let mut expected = values(&node);

    let mut random = fastrand::Rng::with_seed(1);
    let mut totals = [0; 6];
    for step in 1..=200 {
        totals.iter_mut().for_each(|total| *total += random.u64(0..40));
        (node.nic().packets, node.nic().missed) = (1_000_000 + totals[0], totals[1]);
        node.set_received(100, 50_000 + totals[2] + totals[3]);
        node.set_counters(100, [0, 0, totals[3]]);
        let seen = Amount { packets: totals[4], buffers: totals[4] };
        node.set_count(node.site("NEIGH_FAILED", Some(&pod)), seen, totals[4] as f64 / 0.7);
        node.set_softnet(&[(0, 0, totals[5] as u32)]);
        if random.bool() {
            node.read();
        }
        if step == 200 || random.bool() {
            node.window()
                .0
                .into_iter()
                .for_each(|(series, amount)| *expected.entry(series).or_default() += amount);
        }
    }
    assert_eq!(values(&node), expected);
    assert_eq!(node.sum(OFFERED, &[("uplink", "true")]), (1_000_000 + totals[0] + totals[1]) as f64);
    assert_eq!(node.sum(DROPS, &[("reason", "TCP_LISTEN_OVERFLOW")]), totals[3] as f64);
    assert_eq!(node.sum(SQUEEZES, &[]), totals[5] as f64);
}
