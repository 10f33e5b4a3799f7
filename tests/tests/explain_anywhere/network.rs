//! Packets that are lost before they reach a socket.

use std::{fs, net::UdpSocket, thread::sleep, time::Duration};

use pilotlight_tests::{NetNamespace, run, sh};

use super::{SECONDS, Scene, Truth, sender};
use crate::traffic::{CLOSED_PORT, qdisc_drops};

pub const QDISC: Scene = Scene { name: "rate_limit", cause: "qdisc_full", stage: rate_limit };
pub const SMALL_BURST: Scene = Scene { name: "tbf_small_burst", cause: "unknown", stage: small_burst };
pub const BLACKHOLE: Scene = Scene { name: "blackhole", cause: "unknown", stage: blackhole };
pub const MINBURST: Scene = Scene { name: "tbf_minburst", cause: "unknown", stage: minburst };
pub const MTU: Scene = Scene { name: "veth_mtu", cause: "mtu_mismatch", stage: veth_mtu };
pub const ONE_CPU: Scene = Scene { name: "one_cpu", cause: "rx_one_cpu", stage: one_cpu };

/// Long enough for the exporter to read what is about to be removed.
pub fn linger() {
    sleep(Duration::from_millis(1500));
}

/// Sends a datagram of this size every 5 ms for [`SECONDS`], from inside the namespace. Returns their number.
pub fn trickle_out(pod: &NetNamespace, bytes: usize, to: impl Fn(u32) -> std::net::Ipv4Addr + Send) -> f64 {
    pod.enter(move || {
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket.set_nonblocking(true).unwrap();
        for index in 0..SECONDS as u32 * 200 {
            let _ = socket.send_to(&vec![0; bytes], (to(index), CLOSED_PORT));
            sleep(Duration::from_millis(5));
        }
    });
    linger();
    SECONDS as f64 * 200.0
}

fn rate_limit(pod: &NetNamespace) -> Truth {
    let interface = &pod.inner_interface;
    pod.sh(&format!("tc qdisc add dev {interface} root tbf rate 200kbit burst 2000 limit 3000"));
    trickle_out(pod, 1000, |_| pod.outer_address);
    let packets = Some(qdisc_drops(&pod.sh(&format!("tc -s -j qdisc show dev {interface}"))));
    Truth { packets, ..Truth::default() }.mentioning(&["tbf", "200 kbit/s", "limit is 3000 bytes", interface])
}

/// The queue stays empty, since no packet fits in the bucket.
fn small_burst(pod: &NetNamespace) -> Truth {
    pod.sh(&format!("tc qdisc add dev {} root tbf rate 1mbit burst 500 limit 100k", pod.inner_interface));
    let packets = Some(trickle_out(pod, 1000, |_| pod.outer_address));
    Truth { packets, ..Truth::default() }.mentioning(&["larger than its burst", "burst is 500 bytes"])
}

/// The rate and the burst are ample.
fn minburst(pod: &NetNamespace) -> Truth {
    let qdisc = "tbf rate 100mbit burst 100k limit 100k peakrate 200mbit mtu 500";
    pod.sh(&format!("tc qdisc add dev {} root {qdisc}", pod.inner_interface));
    let packets = Some(trickle_out(pod, 1000, |_| pod.outer_address));
    Truth { packets, ..Truth::default() }.mentioning(&["not seen to be full", "minburst"])
}

fn blackhole(pod: &NetNamespace) -> Truth {
    let interface = &pod.inner_interface;
    pod.sh(&format!("tc qdisc add dev {interface} root blackhole"));
    trickle_out(pod, 1000, |_| pod.outer_address);
    let packets = Some(qdisc_drops(&pod.sh(&format!("tc -s -j qdisc show dev {interface}"))));
    Truth { packets, ..Truth::default() }.mentioning(&["set to drop packets", "blackhole qdisc"])
}

fn veth_mtu(pod: &NetNamespace) -> Truth {
    sh(&format!("ip link set {} mtu 1280", pod.outer_interface));
    let packets = Some(trickle_out(pod, 1400, |_| pod.outer_address));
    Truth { packets, ..Truth::default() }
        .mentioning(&[&format!("MTU is 1500, but {} takes only 1280", pod.outer_interface)])
}

/// The sum of the second column of `softnet_stat`.
fn backlog_drops() -> f64 {
    let table = fs::read_to_string("/proc/net/softnet_stat").unwrap();
    table
        .lines()
        .map(|line| f64::from(u32::from_str_radix(line.split(' ').nth(1).unwrap(), 16).unwrap()))
        .sum()
}

/// Sends from the first CPU, and has the second receive it all.
pub fn overload_second_cpu(pod: &NetNamespace, kind: &str, burst: u32, interval: Duration) -> Truth {
    pod.sh(&format!("echo 2 >/sys/class/net/{}/queues/rx-0/rps_cpus", pod.inner_interface));
    sh(&format!("ethtool -K {} tx-udp-segmentation off", pod.outer_interface));
    let before = backlog_drops();
    run(&mut sender(0, kind, (pod.inner_address, CLOSED_PORT), burst, interval)).success();
    linger();
    let packets = backlog_drops() - before;
    assert!(packets > 0.0, "the second CPU kept up");
    Truth { packets: Some(packets), ..Truth::default() }
}

/// 5,000 firewall rules that each packet must pass.
pub fn add_long_rule_list(pod: &NetNamespace) {
    pod.sh(
        "{ echo 'table ip t { chain rules {'; yes 'udp sport 1 counter' | head -n 100
           echo '}; chain input { type filter hook input priority 0'; yes 'jump rules' | head -n 50; echo '}; }'; } | nft -f -",
    );
}

/// Cutting packets from a buffer is cheaper than receiving them.
fn one_cpu(pod: &NetNamespace) -> Truth {
    overload_second_cpu(pod, "joined", 5000, Duration::ZERO).mentioning(&["CPU 1 did", "rps_cpus"])
}
