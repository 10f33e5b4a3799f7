//! Tests of the drop ledger that stay inside their own namespaces, and so run on every kernel.

mod classes;
mod command;
mod owners;
pub mod traffic;

use std::{
    net::{TcpListener, TcpStream, UdpSocket},
    path::Path,
    process::Command,
    time::Duration,
};

use pilotlight_tests::{Exporter, Metrics, NetNamespace, Process, eventually, run, sh, wait_until, workload};
use traffic::*;

fn at<'a>(namespace: &'a NetNamespace, more: &[(&'a str, &'a str)]) -> Vec<(&'a str, &'a str)> {
    [&[("netns", namespace.name.as_str()), ("interface", &namespace.inner_interface)], more].concat()
}

fn kind<'a>(reason: &'a str, stage: &'a str, class: &'a str) -> [(&'a str, &'a str); 4] {
    [("reason", reason), ("direction", "rx"), ("stage", stage), ("class", class)]
}

fn rename_to_eth0(pod: &NetNamespace) {
    let name = &pod.inner_interface;
    pod.sh(&format!("ip link set {name} down; ip link set {name} name eth0; ip link set eth0 up"));
    pod.await_link();
}

#[test]
fn a_closed_port_a_full_socket_and_a_rule_each_have_their_reason_and_the_kernels_count() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    add_filter(&pod, "input");
    send(pod.inner_address, CLOSED_PORT, 300);
    send(pod.inner_address, FILTERED_PORT, 200);
    let _socket = clogged_socket(&pod);

    await_sum(&exporter, DROPS, &at(&pod, &kind("NO_SOCKET", "stack", "benign")), || 300.0);
    assert_eq!(kernel_counter(&pod, "UdpNoPorts"), 300.0);
    await_sum(&exporter, DROPS, &at(&pod, &kind("NETFILTER_DROP", "stack", "policy")), || 200.0);
    assert!(pod.sh("nft list ruleset").contains("packets 200 "));
    let overflowed = || kernel_counter(&pod, "UdpRcvbufErrors");
    await_sum(&exporter, DROPS, &at(&pod, &kind("SOCKET_RCVBUFF", "socket", "loss")), overflowed);
    await_sum(&exporter, DROPS, &[("netns", &pod.name)], || 500.0 + overflowed());
    let received = format!("cat /sys/class/net/{}/statistics/rx_packets", pod.inner_interface);
    await_sum(&exporter, OFFERED, &at(&pod, &[("uplink", "false")]), || {
        pod.sh(&received).trim().parse().unwrap()
    });

    let status = exporter.status();
    let functions = status["drops"]["functions"].as_array().unwrap();
    let filtered = functions.iter().find(|site| site["reason"] == "NETFILTER_DROP").unwrap();
    assert!(filtered["function"].as_str().unwrap().starts_with("nf"), "{filtered}");
}

#[test]
fn a_new_loss_is_true_at_the_first_read_and_zero_once_to_each_scraper() {
    let exporter = by_default();
    let pod = NetNamespace::create();
    let _socket = clogged_socket(&pod);
    let labels = [("netns", pod.name.as_str()), ("reason", "SOCKET_RCVBUFF")];
    let read = |agent| Metrics::parse(&exporter.get_with("/metrics", &[("user-agent", agent)]).ok().text());
    let first = eventually("the series", || {
        Some(read("curl/8.5.0")).filter(|metrics| !metrics.matching(DROPS, &labels).is_empty())
    });
    assert!(first.sum(DROPS, &labels) > 0.0);
    let truth = kernel_counter(&pod, "UdpRcvbufErrors");
    await_sum(&exporter, DROPS, &labels, || truth);
    for agent in ["Prometheus/2.42.0", "Prometheus/3.5.0"] {
        let shown = [read(agent), read(agent)]
            .map(|own| [own.sum(DROPS, &labels), own.sum(SOCKET_DROPS, &labels[..1])]);
        assert_eq!(shown, [[0.0; 2], [truth; 2]]);
    }
}

#[test]
fn a_renamed_interfaces_drops_have_its_new_name_at_once() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    let (_socket, port) = clogged_socket(&pod);
    let before = kernel_counter(&pod, "UdpRcvbufErrors");
    await_sum(&exporter, DROPS, &at(&pod, &[]), || before);
    rename_to_eth0(&pod);
    send(pod.inner_address, port, 100);
    await_sum(&exporter, DROPS, &[("netns", &pod.name), ("interface", "eth0")], || 100.0);
    assert_eq!(exporter.metrics().sum(DROPS, &at(&pod, &[])), before);
}

#[test]
fn a_rule_against_sending_is_no_receive_drop_and_a_joined_buffer_counts_as_its_packets() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    add_filter(&pod, "output");
    add_filter(&pod, "input");
    pod.enter(|| {
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        (0..7).for_each(|_| drop(socket.send_to(b"x", (pod.outer_address, FILTERED_PORT)).unwrap_err()));
    });
    let target = [pod.inner_address.to_string(), FILTERED_PORT.to_string()];
    run(Command::new(workload("udp_gso")).args(target).arg("20")).success();
    for (direction, packets) in [("tx", 7.0), ("rx", 20.0)] {
        let labels = [("netns", pod.name.as_str()), ("reason", "NETFILTER_DROP"), ("direction", direction)];
        await_sum(&exporter, DROPS, &labels, || packets);
    }
}

#[test]
fn a_full_accept_queue_is_a_loss() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    pod.sh("echo 1 >/proc/sys/net/core/somaxconn");
    let listener = pod.enter(|| TcpListener::bind((pod.inner_address, 0)).unwrap());
    let mut clients = Vec::new();
    wait_until("the queue to overflow", || {
        clients
            .extend(TcpStream::connect_timeout(&listener.local_addr().unwrap(), Duration::from_millis(200)));
        kernel_counter(&pod, "TcpExtListenOverflows") >= 3.0
    });
    let labels =
        [&[("netns", pod.name.as_str())], &kind("TCP_LISTEN_OVERFLOW", "socket", "loss")[..]].concat();
    await_sum(&exporter, DROPS, &labels, || kernel_counter(&pod, "TcpExtListenOverflows"));
}

#[test]
fn without_reasons_the_kernels_counters_give_the_drops_since_the_start() {
    let pod = NetNamespace::create();
    send(pod.inner_address, CLOSED_PORT, 55);
    let exporter = Exporter::start(&exact("reasons: false"));
    assert_eq!(exporter.status()["drops"]["source"], "counters");
    send(pod.inner_address, CLOSED_PORT, 300);
    let _socket = clogged_socket(&pod);
    await_sum(&exporter, DROPS, &[("netns", &pod.name), ("reason", "NO_SOCKET")], || 300.0);
    let losses = [("netns", pod.name.as_str()), ("direction", "rx"), ("class", "loss")];
    await_sum(&exporter, DROPS, &losses, || kernel_counter(&pod, "UdpRcvbufErrors"));
}

#[test]
fn each_eth0_has_its_own_series_until_its_namespace_ends() {
    let exporter = Exporter::start(&exact("forget_after: 1s"));
    let (bare, inhabited) = (NetNamespace::create(), NetNamespace::create());
    let mut process = Process::spawn(inhabited.command("sh").args(["-c", "echo inside; exec sleep 600"]));
    process.wait_for_stdout("inside");
    for (pod, packets) in [(&bare, 30), (&inhabited, 50)] {
        rename_to_eth0(pod);
        send(pod.inner_address, CLOSED_PORT, packets);
    }
    for (pod, packets) in [(&bare, 30.0), (&inhabited, 50.0)] {
        let eth0 = [("netns", pod.name.as_str()), ("interface", "eth0")];
        await_sum(&exporter, DROPS, &[eth0[0], eth0[1], ("reason", "NO_SOCKET")], || packets);
        let received = || pod.sh("cat /sys/class/net/eth0/statistics/rx_packets").trim().parse().unwrap();
        await_sum(&exporter, OFFERED, &eth0, received);
        assert!(exporter.metrics().matching(OFFERED, &[("interface", &pod.outer_interface)]).is_empty());
    }

    drop(process);
    for pod in [&bare, &inhabited] {
        sh(&format!("ip netns delete {}", pod.name));
        // The host's end goes with the namespace, so it shows that nothing keeps that alive.
        wait_until("the namespace to end", || {
            !Path::new("/sys/class/net").join(&pod.outer_interface).exists()
        });
        wait_until("its series to go", || !exporter.metrics().text.contains(&format!("\"{}\"", pod.name)));
    }
}

#[test]
fn a_reload_changes_classes_and_uplinks_and_keeps_the_counts() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    send(pod.inner_address, CLOSED_PORT, 40);
    let changed = format!("classes: {{NO_SOCKET: loss, NO_SOKET: loss}}, uplinks: [{}]", pod.outer_interface);
    exporter.reload(&exact(&changed)).ok();
    send(pod.inner_address, CLOSED_PORT, 25);
    await_sum(&exporter, DROPS, &at(&pod, &kind("NO_SOCKET", "stack", "benign")), || 40.0);
    await_sum(&exporter, DROPS, &at(&pod, &kind("NO_SOCKET", "stack", "loss")), || 25.0);

    let metrics = exporter.metrics();
    let uplink = ("interface", pod.outer_interface.as_str());
    assert_eq!(metrics.matching(OFFERED, &[("uplink", "true")]), metrics.matching(OFFERED, &[uplink]));
    assert_eq!(metrics.value(DROPS, &[uplink, ("reason", "CPU_BACKLOG")]), 0.0);
    assert!(exporter.status()["drops"]["problems"].to_string().contains("did you mean NO_SOCKET"));

    exporter.reload("cpu: {enabled: false}\ndefault_probes: false\ndrops: {enabled: false}").ok();
    assert!(!exporter.metrics().text.contains(DROPS));
}
