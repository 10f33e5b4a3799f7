//! Losses that take a setting of the whole machine, or an emulated NIC.

mod nics;
mod rig;

use std::net::{TcpListener, TcpStream, UdpSocket};

use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use pilotlight_tests::{Exporter, NetNamespace, sh, wait_until};

use self::rig::{column, set};
use crate::drops_anywhere::traffic::*;

#[test]
fn a_full_conntrack_table_is_a_loss_and_a_rules_drops_stay_policy() {
    let pod = NetNamespace::create();
    // Established connections fill the table, since the kernel evicts any other entry to make room.
    pod.sh(&format!(
        "nft 'add table ip t; add chain ip t in {{ type filter hook input priority 0; }}; add rule ip t in ct state new counter
              add chain ip t raw {{ type filter hook prerouting priority -300; }}; add rule ip t raw udp dport {FILTERED_PORT} drop'"
    ));
    let _limit = set("net.netfilter.nf_conntrack_max", "64");
    let exporter = by_default();
    let listener = pod.enter(|| TcpListener::bind((pod.inner_address, 0)).unwrap());
    let _flows: Vec<_> = (0..64)
        .map(|_| (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap()))
        .collect();
    send(pod.inner_address, CLOSED_PORT, 500);
    send(pod.inner_address, FILTERED_PORT, 30);

    assert_eq!(column(&pod.sh("cat /proc/net/stat/nf_conntrack"), "drop"), 500.0);
    let here = ("netns", pod.name.as_str());
    await_sum(
        &exporter,
        DROPS,
        &[here, ("reason", "CONNTRACK_FULL"), ("class", "loss"), ("direction", "rx")],
        || 500.0,
    );
    await_sum(&exporter, DROPS, &[here, ("class", "policy")], || 30.0);
    let stacks = await_stacks(&exporter, "reason=CONNTRACK_FULL", 500.0);
    assert_eq!(stacks.share(|stack| stack.has("nf_hook_slow_[k]")), 1.0, "{stacks}");
    let metrics = exporter.metrics();
    assert_eq!(
        ["entries", "limit"].map(|name| metrics.value(&format!("pilotlight_conntrack_{name}"), &[])),
        [64.0; 2]
    );
}

#[test]
fn sockets_that_are_out_of_memory_have_their_place_and_their_owner() {
    let exporter = by_default();
    let pod = NetNamespace::create();
    let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:514").unwrap());
    setsockopt(&socket, RcvBufForce, &(64 << 20)).unwrap();
    let _limit = set("net.ipv4.udp_mem", "1 1 1");
    wait_until("UDP to run out of memory", || {
        let sender = UdpSocket::bind("0.0.0.0:0").unwrap();
        (0..20).for_each(|_| drop(sender.send_to(&[0; 60_000], (pod.inner_address, 514))));
        kernel_counter(&pod, "UdpMemErrors") > 0.0
    });
    let lost = || kernel_counter(&pod, "UdpMemErrors");
    await_sum(&exporter, DROPS, &[("netns", &pod.name), ("reason", "PROTO_MEM"), ("class", "loss")], lost);
    await_sum(&exporter, DROPS, &[("reason", "PROTO_MEM")], lost);
    let comm = std::fs::read_to_string("/proc/self/comm").unwrap();
    await_sum(
        &exporter,
        SOCKET_DROPS,
        &[("netns", &pod.name), ("port", "514"), ("comm", comm.trim())],
        || socket_drops(&pod, 514),
    );
}

#[test]
fn a_full_neighbour_table_is_a_loss() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    pod.sh(&format!("ip route add 198.19.254.0/24 dev {}", pod.inner_interface));
    let before = column(&sh("cat /proc/net/stat/arp_cache"), "table_fulls");
    let limit = set("net.ipv4.neigh.default.gc_thresh3", "1");
    pod.enter(|| (1..=50).for_each(|host| send([198, 19, 254, host].into(), CLOSED_PORT, 1)));
    // Loopback needs entries too: for our requests, and for the pod's own "host unreachable" seconds later.
    drop(limit);
    let refused = column(&sh("cat /proc/net/stat/arp_cache"), "table_fulls") - before;
    assert!(refused >= 40.0, "{refused}");
    await_sum(
        &exporter,
        DROPS,
        &[("netns", &pod.name), ("reason", "NEIGH_CREATEFAIL"), ("class", "loss")],
        || refused,
    );
}
