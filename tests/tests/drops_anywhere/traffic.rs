//! Ways to lose packets on purpose, and the kernel's own word on them.

use std::{
    net::{Ipv4Addr, UdpSocket},
    process::Command,
};

use pilotlight_tests::{Exporter, NetNamespace, PATIENCE, Process, eventually_within, run, workload};

pub const DROPS: &str = "pilotlight_packet_drops_total";
pub const SOCKET_DROPS: &str = "pilotlight_socket_drops_total";
pub const OFFERED: &str = "pilotlight_rx_offered_packets_total";
pub const CLOSED_PORT: u16 = 9;
pub const FILTERED_PORT: u16 = 7;

/// A config that counts every drop and takes no stacks, with more keys for `drops`.
pub fn exact(drops: &str) -> String {
    format!(
        "cpu: {{enabled: false}}\ndefault_probes: false\nlimits: {{cpu: off, cpu_per_core: off}}\n\
         drops: {{stacks_per_second: 0, {drops}}}"
    )
}

/// The default config, but for short windows and for whose stacks are sampled.
pub fn by_default() -> Exporter {
    Exporter::start_with("window: 1s", &["--comm", "no-such-program"])
}

/// A process of that name which holds a small `udp`, `tcp` or `mptcp` socket and never reads it. With port
/// 0 the kernel picks one. Returns the port too.
pub fn deaf(namespace: &NetNamespace, name: &str, protocol: &str, port: u16) -> (Process, u16) {
    deaf_as(namespace, ["plain", name, protocol, "::"], port)
}

/// The same, with any shape, name, protocol and address that `traffic deaf` takes.
pub fn deaf_as(namespace: &NetNamespace, server: [&str; 4], port: u16) -> (Process, u16) {
    let mut process =
        Process::spawn(namespace.command(workload("traffic")).arg("deaf").args(server).arg(port.to_string()));
    let port = process.wait_for_stdout("port ").trim_start_matches("port ").trim().parse().unwrap();
    (process, port)
}

/// The kernel's count of the drops of the socket that is bound to an address, as `ss` reads it.
pub fn drops_at(namespace: &NetNamespace, protocol: &str, address: &str) -> f64 {
    let row = namespace.sh(&format!("ss --listening --numeric --memory --{protocol} src {address}"));
    row.rsplit_once(",d").and_then(|(_, rest)| rest.split(')').next()?.parse().ok()).expect(&row)
}

/// Sends `udp` datagrams or `syn` segments from this thread's namespace, as fast as it can.
pub fn flood(kind: &str, address: impl ToString, port: u16, packets: u32) {
    run(Command::new(workload("traffic")).args([
        kind,
        &address.to_string(),
        &port.to_string(),
        &packets.to_string(),
    ]))
    .success();
}

/// The kernel's count of the drops of the UDP socket on a port.
pub fn socket_drops(namespace: &NetNamespace, port: u16) -> f64 {
    let table = namespace.sh("cat /proc/net/udp /proc/net/udp6");
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[1].ends_with(&format!(":{port:04X}")))
        .map(|row| row[12].parse::<f64>().unwrap())
        .sum()
}

/// The drops in what `tc -s -j qdisc show` prints for one device.
pub fn qdisc_drops(json: &str) -> f64 {
    serde_json::from_str::<serde_json::Value>(json).unwrap()[0]["drops"].as_f64().unwrap()
}

/// Waits until the stacks that a query selects add up to `truth`.
#[track_caller]
pub fn await_stacks(exporter: &Exporter, query: &str, truth: f64) -> pilotlight_tests::Folded {
    eventually_within(PATIENCE, query, || {
        let stacks = exporter.folded(&format!("/debug/pprof/drops?since=10m&{query}"));
        if stacks.total() as f64 == truth { Ok(stacks) } else { Err(format!("not {truth}:\n{stacks}")) }
    })
}

/// Sends small UDP packets from this thread's namespace.
pub fn send(address: Ipv4Addr, port: u16, packets: u32) {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    for _ in 0..packets {
        socket.send_to(&[0; 64], (address, port)).unwrap();
    }
}

/// A socket inside the namespace whose buffer is full, since nobody reads it.
pub fn clogged_socket(namespace: &NetNamespace) -> (UdpSocket, u16) {
    let socket = namespace.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
    let port = socket.local_addr().unwrap().port();
    while kernel_counter(namespace, "UdpRcvbufErrors") == 0.0 {
        send(namespace.inner_address, port, 500);
    }
    (socket, port)
}

/// Has netfilter drop what goes to [`FILTERED_PORT`], at the `input` or the `output` hook.
pub fn add_filter(namespace: &NetNamespace, hook: &str) {
    namespace.sh(&format!(
        "nft 'add table ip t; add chain ip t {hook} {{ type filter hook {hook} priority 0; }}; \
         add rule ip t {hook} udp dport {FILTERED_PORT} counter drop'"
    ));
}

/// One of the namespace's counters, as iproute2's `nstat` reads it.
pub fn kernel_counter(namespace: &NetNamespace, name: &str) -> f64 {
    let table = namespace.sh(&format!("nstat --ignore --noupdate --zeros {name}"));
    let value = table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    value.unwrap_or_else(|| panic!("no {name} in {table}")).parse().unwrap()
}

/// Waits until the matching series add up to `truth`, which may itself still be settling.
#[track_caller]
pub fn await_sum(exporter: &Exporter, name: &str, labels: &[(&str, &str)], truth: impl Fn() -> f64) {
    eventually_within(PATIENCE, &format!("{name}{labels:?}"), || {
        let (metrics, truth) = (exporter.metrics(), truth());
        let sum = metrics.sum(name, labels);
        let all: Vec<&str> = metrics.text.lines().filter(|line| line.starts_with(name)).collect();
        (sum == truth).then_some(()).ok_or_else(|| format!("{sum} is not {truth}:\n{}", all.join("\n")))
    });
}
