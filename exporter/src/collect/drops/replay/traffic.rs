//! Real traffic, as `recorded/record.py` sent it and the kernel wrote it down.

use super::*;
use crate::collect::drops::read::{links::parse_link, netlink::parse_part};

/// What was sent between the two recordings: to a closed port, to a full socket, and to a full accept queue.
const DROPPED: [&str; 3] = ["NO_SOCKET 300", "SOCKET_RCVBUFF 120", "TCP_LISTEN_OVERFLOW 7"];
const SENT: f64 = 300.0 + 120.0 + 7.0;
/// Before the first: 75 datagrams, and the client's two packets of a handshake.
const SENT_EARLIER: f64 = 55.0 + 20.0 + 2.0;

fn recorded(moment: &str, file: &str) -> Vec<u8> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/collect/drops/replay/recorded");
    fs::read(folder.join(moment).join(file)).unwrap()
}

/// Makes the recorded namespace that of `process`.
fn play(node: &mut Node, process: &str, moment: &str) {
    for file in ["dev", "netstat", "route", "snmp", "snmp6"] {
        fs::write(node.path(format!("proc/{process}/net/{file}")), recorded(moment, file)).unwrap();
    }
    fs::write(node.path("proc/net/softnet_stat"), recorded(moment, "softnet_stat")).unwrap();
    if process == SELF {
        assert!(
            parse_part(&recorded(moment, "links"), parse_link, node.reader.kernel.links.insert(Vec::new()))
                .unwrap()
        );
    }
}

#[test]
fn the_hosts_counters_give_what_was_sent_since_the_start_and_its_default_route_the_uplink() {
    let mut node = Node::new();
    play(&mut node, SELF, "before");
    assert!(node.window().0.is_empty());
    play(&mut node, SELF, "after");
    let window = node.window();

    assert_eq!(node.drops(), DROPPED);
    assert_eq!(window.sum(DROPS, &[("netns", "host")]), SENT);
    let uplink = [("interface", "eth0"), ("uplink", "true")];
    assert_eq!((node.sum(OFFERED, &uplink), window.sum(OFFERED, &uplink)), (SENT_EARLIER + SENT, SENT));
    assert_eq!(node.series(SQUEEZES, &[]).len(), 2, "it was recorded on two CPUs");
    assert_eq!(node.reader.failures.status().to_string(), "{}");
}

#[test]
fn a_pods_packet_is_counted_once_though_the_tracepoint_and_a_counter_both_saw_it() {
    let mut node = Node::traced();
    let pod = node.start_pod(100, "a", "web");
    play(&mut node, "100", "before");
    node.read();
    play(&mut node, "100", "after");
    node.set_site("NO_SOCKET", Some(&pod), 300);
    node.set_site("SOCKET_RCVBUFF", Some(&pod), 120);
    // The tracepoint sees only some of an accept queue's drops.
    node.set_site("TCP_LISTEN_OVERFLOW", Some(&pod), 2);
    node.read();
    node.read();

    assert_eq!(node.drops(), DROPPED);
    assert_eq!(node.sum(DROPS, &[("pod", "web")]), SENT);
    assert_eq!(node.sum(OFFERED, &[("pod", "web")]), SENT_EARLIER + SENT);
}

#[test]
fn a_dump_gives_each_links_kind_and_survives_a_name_that_is_not_utf_8() {
    let mut dump = recorded("after", "links");
    let name = dump.windows(5).position(|bytes| bytes == b"eth0\0").unwrap();
    dump[name + 1] = 0xff;
    let mut links = Vec::new();
    parse_part(&dump, parse_link, &mut links).unwrap();
    let seen: Vec<_> =
        links.iter().map(|link| (&*link.name, link.kind, link.is_up, link.peer_id.is_some())).collect();
    assert_eq!(seen, [("lo", LinkKind::Direct, false, false), ("e\u{fffd}h0", LinkKind::Direct, true, true)]);
    assert!(parse_part(&dump[..name], parse_link, &mut links).is_err(), "a dump that is cut short");
}
