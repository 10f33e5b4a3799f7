//! Incidents of real nodes: each is a loss with a place, or is none.

use std::net::UdpSocket;

use pilotlight_tests::{Exporter, NetNamespace, Process, eventually, run, sh, wait_until};

use super::traffic::*;

fn loss<'a>(pod: &'a NetNamespace, reason: &'a str) -> [(&'a str, &'a str); 3] {
    [("netns", &pod.name), ("reason", reason), ("class", "loss")]
}

fn send_large(to: std::net::Ipv4Addr, bytes: usize, packets: u32) {
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    (0..packets).for_each(|_| drop(socket.send_to(&vec![0; bytes], (to, CLOSED_PORT))));
}

#[test]
fn what_is_lost_on_the_way_into_a_pod_is_that_pods_loss() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    let (veth, eth0) = (&pod.outer_interface, &pod.inner_interface);
    pod.sh(&format!("ip link set {eth0} mtu 1000"));
    send_large(pod.inner_address, 1400, 60);
    assert_eq!(pod.sh(&format!("cat /sys/class/net/{eth0}/statistics/rx_dropped")), "60\n");
    await_sum(&exporter, DROPS, &loss(&pod, "MTU_MISMATCH"), || 60.0);

    sh(&format!("tc qdisc add dev {veth} root tbf rate 8kbit burst 2kb limit 2kb"));
    send(pod.inner_address, CLOSED_PORT, 300);
    let refused = qdisc_drops(&sh(&format!("tc -s -j qdisc show dev {veth}")));
    assert!(refused > 200.0);
    let queue =
        [("netns", pod.name.as_str()), ("interface", veth), ("direction", "tx"), ("reason", "QDISC_DROP")];
    await_sum(&exporter, DROPS, &queue, || refused);
    assert_eq!(
        exporter.metrics().sum(DROPS, &[("netns", "host"), ("interface", veth), ("class", "loss")]),
        0.0
    );
}

#[test]
fn a_pod_whose_link_is_down_loses_nothing() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    let veth = &pod.outer_interface;
    pod.sh(&format!("ip link set {} down", pod.inner_interface));
    sh(&format!(
        "ip neighbour replace {} lladdr 02:00:00:00:00:09 dev {veth} nud permanent",
        pod.inner_address
    ));
    send(pod.inner_address, CLOSED_PORT, 40);
    await_sum(&exporter, DROPS, &[("interface", veth), ("reason", "DEV_READY"), ("class", "benign")], || {
        40.0
    });
    assert_eq!(exporter.metrics().sum(DROPS, &[("interface", veth), ("class", "loss")]), 0.0);
}

/// A kernel worker starts an interface's queue after the carrier has come. Here it has 20 other links to see to first.
#[test]
fn a_link_that_is_coming_up_loses_nothing() {
    const RAISE_AND_SEND: &str = "import os, socket, struct
own, routing = socket.socket(socket.AF_PACKET, socket.SOCK_RAW), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
own.bind(('early', 0))
frame = bytes.fromhex('020000000009 020000000008 88b5') + bytes(46)
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(50))
routing.send(struct.pack('IHH8x 8xII HHI', 40, 16, 1, 1, 1, 8, 27, 0))  # ip link set group default up
for _ in range(5): own.send(frame)";
    let exporter = Exporter::start(&exact(""));
    let pod = eventually("packets that are ahead of the worker", || {
        let pod = NetNamespace::create();
        pod.sh("echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
             { seq -f 'link add other%g type veth' 20
               echo 'link add late type veth peer name early'; echo 'link set early up'; } | ip -batch -");
        run(pod.command("python3").args(["-c", RAISE_AND_SEND])).success();
        let late = pod.sh("cd /sys/class/net/late; cat carrier statistics/rx_packets");
        (late == "1\n0\n").then_some(pod)
    });
    let early = [("netns", pod.name.as_str()), ("interface", "early")];
    await_sum(&exporter, DROPS, &early, || 5.0);
    let not_ready = [&early[..], &[("reason", "DEV_READY"), ("class", "benign")]].concat();
    assert_eq!(exporter.metrics().sum(DROPS, &not_ready), 5.0);
}

#[test]
fn a_packet_too_large_to_forward_and_fragments_that_time_out_are_losses() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    // The pod forwards 198.19.255.0/24 to a link of its own, and tells the sender nothing.
    pod.sh(
        "ip link add narrow mtu 1000 type veth peer name beyond; ip link set narrow up; ip link set beyond up
         ip route add 198.19.255.0/24 dev narrow
         echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv4/ipfrag_time
         nft 'add table ip t; add chain ip t out { type filter hook output priority 0; }; add rule ip t out drop'
         nft 'add chain ip t in { type filter hook prerouting priority -450; }; add rule ip t in ip frag-off & 0x1fff > 0 drop'",
    );
    let sender = NetNamespace::create();
    sh(&format!("ip link set {} netns {}", pod.outer_interface, sender.name));
    sender.sh(&format!(
        "ip address add {}/30 dev {link}; ip link set {link} up; ip route add 198.19.255.0/24 via {to}
         ip neighbour replace {to} lladdr 02:70:6c:00:00:02 dev {link} nud permanent",
        pod.outer_address,
        link = pod.outer_interface,
        to = pod.inner_address,
    ));
    wait_until("the link", || {
        sender.sh(&format!("ip link show {}", pod.outer_interface)).contains("state UP")
    });

    sender.enter(|| send_large([198, 19, 255, 1].into(), 1400, 25));
    assert_eq!(kernel_counter(&pod, "IpFragFails"), 25.0);
    await_sum(&exporter, DROPS, &loss(&pod, "PKT_TOO_BIG"), || 25.0);
    sender.enter(|| send_large(pod.inner_address, 2000, 12));
    wait_until("the fragments to time out", || kernel_counter(&pod, "IpReasmTimeout") == 12.0);
    await_sum(&exporter, DROPS, &loss(&pod, "FRAG_REASM_TIMEOUT"), || 12.0);
}

/// With GRO a veth has a ring of 256 slots, which cannot be emptied while one buffer's segments are sent.
#[test]
fn a_full_veth_ring_is_a_loss() {
    const THOUSAND_SEGMENTS: &str = "import socket, struct
PACKET_VNET_HDR, NEEDS_CHECKSUM, TCP_IPV4 = 15, 1, 1
own = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
own.setsockopt(263, PACKET_VNET_HDR, 1)
offload = struct.pack('BBHHHH', NEEDS_CHECKSUM, TCP_IPV4, 54, 50, 34, 16)
headers = struct.pack('!12xH BxH4xBB10x 12xB7x', 0x800, 0x45, 50040, 64, 6, 0x50)
own.sendto(offload + headers + bytes(50000), ('from', 0x800))";
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    pod.sh("ip link add from type veth peer name ring; echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
         ethtool -K from tso off; ethtool -K ring gro on; ip link set from up; ip link set ring up");
    wait_until("the link", || pod.sh("ip link show from").contains("state UP"));
    pod.command("python3").args(["-c", THOUSAND_SEGMENTS]).status().unwrap();
    let refused: f64 = pod.sh("cat /sys/class/net/from/statistics/tx_dropped").trim().parse().unwrap();
    assert_eq!(refused, 1000.0 - 256.0);
    await_sum(&exporter, DROPS, &loss(&pod, "VETH_RING_FULL"), || refused);
}

#[test]
fn a_capture_that_lags_is_no_loss() {
    const CAPTURES: &str = "import socket, time
held = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)), socket.socket(type=socket.SOCK_RAW, proto=17)]
for one in held: one.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
print('capturing', flush=True)
time.sleep(600)";
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    let mut captures = Process::spawn(pod.command("python3").args(["-c", CAPTURES]));
    captures.wait_for_stdout("capturing");
    pod.enter(|| {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        for _ in 0..100 {
            socket.send_to(b"x", socket.local_addr().unwrap()).unwrap();
            socket.recv(&mut [0; 8]).unwrap();
        }
    });
    let copies = [("netns", pod.name.as_str()), ("reason", "PACKET_SOCK_ERROR"), ("class", "benign")];
    wait_until("the capture's drops", || exporter.metrics().sum(DROPS, &copies) > 90.0);
    assert_eq!(exporter.metrics().sum(DROPS, &[copies[0], ("class", "loss")]), 0.0);
}
