//! The causes that take a setting of the whole machine, its stacks or an emulated NIC; and the readers on older kernels.

#[path = "../explain_anywhere/mod.rs"]
#[allow(dead_code)]
mod explain_anywhere;
#[path = "../drops_in_guest/rig.rs"]
#[allow(dead_code)]
mod rig;
#[path = "../drops_anywhere/traffic.rs"]
#[allow(dead_code)]
mod traffic;

mod disks;

use std::{
    fs,
    net::{TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use explain_anywhere::{
    SECONDS, Scene, Truth, each_is_named_first, network::*, readers::*, sender, steadily,
};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use pilotlight_tests::{Cgroup, NetNamespace, assert_in_guest, run, sh};
use rig::{Pair, column, set};
use traffic::{CLOSED_PORT, kernel_counter};

mod undisturbed {
    use super::*;

    #[test]
    fn each_cause_is_named_first_also_after_a_restart() {
        assert_in_guest();
        let locked = Scene { stage: locked_out_for_long, ..LOCKED_OUT };
        let own = [
            Scene { name: "dnsmasq_frozen", cause: "reader_stopped", stage: frozen },
            Scene { name: "udp_mem", cause: "socket_memory", stage: udp_mem },
            Scene { name: "slow_rules", cause: "rx_path_slow", stage: slow_rules },
            Scene { name: "conntrack", cause: "conntrack_full", stage: conntrack },
            Scene { name: "neighbours", cause: "neighbour_table_full", stage: neighbours },
            Scene { name: "vmxnet3_ring", cause: "nic_ring_full", stage: ring },
        ];
        // Emulation makes everything twenty times as dear, so the floods come last: they use up the budget.
        each_is_named_first(&[&[locked, WORKER_STOPPED, THROTTLED, QDISC], &own[..]].concat(), &[]);
    }
}

/// Under emulation the off-CPU profiler takes seconds to load, and the budget lets few reads be counted. So the lock
/// is held three times as long, and the traffic goes on afterwards.
fn locked_out_for_long(pod: &NetNamespace) -> Truth {
    let mut server = collector(pod, &["0", "spin"]);
    server.send_line("lock");
    (0..3).for_each(|_| steadily("udp", pod, 514, 200));
    server.send_line("unlock");
    steadily("udp", pod, 514, 200);
    at_udp(pod, &server).mentioning(&["slept in append_to_journal", "futex"])
}

fn frozen(pod: &NetNamespace) -> Truth {
    let (cgroup, server) = (Cgroup::create(), dnsmasq(pod));
    let freeze = |value| fs::write(format!("/sys/fs/cgroup/{}/cgroup.freeze", cgroup.unit), value).unwrap();
    cgroup.add(server.pid());
    freeze("1");
    steadily("udp", pod, 53, 500);
    freeze("0");
    at_udp(pod, &server).mentioning(&["frozen"])
}

fn udp_mem(pod: &NetNamespace) -> Truth {
    let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:514").unwrap());
    setsockopt(&socket, RcvBufForce, &(64 << 20)).unwrap();
    let _limit = set("net.ipv4.udp_mem", "100 100 100");
    run(&mut sender(0, "udp", (pod.inner_address, 514), 10, Duration::from_millis(10))).success();
    linger();
    Truth { packets: Some(kernel_counter(pod, "UdpMemErrors")), ..Truth::default() }
        .mentioning(&["net.ipv4.udp_mem allows 100"])
}

fn slow_rules(pod: &NetNamespace) -> Truth {
    add_long_rule_list(pod);
    overload_second_cpu(pod, "udp", 60, Duration::from_millis(10))
        .mentioning(&["netfilter's rules", "nft_do_chain"])
}

/// Established connections fill the table, since the kernel evicts any other entry to make room.
fn conntrack(pod: &NetNamespace) -> Truth {
    pod.sh("nft 'add table ip t; add chain ip t in { type filter hook input priority 0; }; add rule ip t in ct state new counter'");
    let _limit = set("net.netfilter.nf_conntrack_max", "64");
    let listener = pod.enter(|| TcpListener::bind((pod.inner_address, 0)).unwrap());
    let connect =
        |_| (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap());
    let _flows: Vec<_> = (0..64).map(connect).collect();
    steadily("udp", pod, CLOSED_PORT, 100);
    linger();
    let packets = Some(column(&pod.sh("cat /proc/net/stat/nf_conntrack"), "drop"));
    Truth { packets, ..Truth::default() }.mentioning(&["full at 64 entries", "nf_conntrack_max is 64"])
}

/// A scan of addresses that nobody has: each holds its entry for three seconds.
fn neighbours(pod: &NetNamespace) -> Truth {
    pod.sh(&format!("ip route add 198.19.252.0/22 dev {}", pod.inner_interface));
    let refusals = || column(&sh("cat /proc/net/stat/arp_cache"), "table_fulls");
    let (before, _limit) = (refusals(), set("net.ipv4.neigh.default.gc_thresh3", "32"));
    trickle_out(pod, 64, |index| (u32::from_be_bytes([198, 19, 252, 1]) + index).into());
    Truth { packets: Some(refusals() - before), ..Truth::default() }
        .mentioning(&["net.ipv4.neigh.default.gc_thresh3 is 32"])
}

/// The thread that empties the ring gets next to no time while the sender keeps their CPU.
fn ring(_: &NetNamespace) -> Truth {
    let pair = Pair::of("vmxnet3");
    let nic = &pair.receiver;
    sh(&format!(
        "echo 1 >/sys/class/net/{nic}/threaded; for thread in $(pgrep ^napi/{nic}-); do taskset -p 1 $thread; done"
    ));
    // A NIC's losses count from the first reading that has it.
    std::thread::sleep(Duration::from_secs(11));
    let began = Instant::now();
    while began.elapsed().as_secs() < SECONDS {
        pair.send(3000);
    }
    std::thread::sleep(Duration::from_secs(11));
    let truth =
        Truth { packets: Some(pair.statistic("pkts rx OOB")), netns: Some("host"), ..Truth::default() };
    truth.mentioning(&["pkts rx OOB", "vmxnet3", "ethtool -G"])
}
