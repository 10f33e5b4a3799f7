//! Enums, symbols and addresses, in `--where`, `--by` and the lines of a trace.

use std::net::{TcpListener, UdpSocket};

use pilotlight_tests::http;

use super::*;

fn counted(flags: &[&str], command: &str) -> Vec<Value> {
    let result =
        run_pilotlight(&[&["events", "-o", "json", "--cpu-per-core", "off", "-c", command], flags].concat());
    result.success().json()["events"].as_array().unwrap().clone()
}

#[test]
fn a_drop_has_its_reason_and_its_function_by_name_beside_the_released_numbers() {
    let port = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let command = format!("bash -c 'echo x >/dev/udp/127.0.0.1/{port}'");
    let drops = traced(&["skb:kfree_skb", "--where", "reason == NO_SOCKET"], &command);
    assert!(drops.iter().all(|drop| drop["fields"]["reason"] == "NO_SOCKET"), "{drops:?}");
    let mut functions = drops.iter().filter_map(|drop| drop["fields"]["location"].as_str());
    let function = functions.find(|name| ["udp_rcv", "__udp4_lib_rcv"].contains(name)).unwrap();

    let filter = format!("reason == SKB_DROP_REASON_NO_SOCKET && location == {function}");
    let row = &counted(&["skb:kfree_skb", "--by", "reason,location", "--where", &filter], &command)[0];
    assert!(row["field_reason_name"] == "NO_SOCKET" && row["field_location_name"] == function, "{row}");
    assert!(
        ["field_reason", "field_location"].iter().all(|label| row[label]
            .as_str()
            .unwrap()
            .parse::<u64>()
            .is_ok()),
        "{row}"
    );
}

#[test]
fn addresses_and_states_are_written_and_compared_as_text() {
    let listener = TcpListener::bind("127.0.0.77:0").unwrap();
    let (port, closed) = (listener.local_addr().unwrap().port(), http::free_address().port());
    let command = format!("bash -c ': >/dev/tcp/127.0.0.1/{closed}; : >/dev/tcp/127.0.0.77/{port}'");
    for address in ["daddr == 127.0.0.77", "daddr_v6 == '::ffff:127.0.0.77'"] {
        let filter = format!("{address} && newstate == TCP_SYN_SENT && dport == {port}");
        let rows =
            counted(&["sock:inet_sock_set_state", "--by", "daddr,oldstate", "--where", &filter], &command);
        assert!(
            rows.len() == 1
                && rows[0]["field_daddr"] == "127.0.0.77"
                && rows[0]["field_oldstate_name"] == "TCP_CLOSE",
            "{rows:?}"
        );
    }
    let connects = traced(&["connect"], &command);
    assert_eq!(connects.last().unwrap()["fields"]["uservaddr"], format!("127.0.0.77:{port}"));
    let probes = traced(
        &["tcp:tcp_probe", "--where", &format!("saddr == 127.0.0.77:{port}")],
        &format!("{command}; sleep 0.2"),
    );
    assert!(
        !probes.is_empty()
            && probes.iter().all(|probe| probe["fields"]["saddr"] == format!("127.0.0.77:{port}")),
        "{probes:?}"
    );
}

#[test]
fn a_name_that_the_field_does_not_have_is_refused_with_a_near_one() {
    for (filter, hint) in [
        ("reason == NO_SOKET", "did you mean NO_SOCKET"),
        ("location == tcp_v4_rvc", "did you mean tcp_v4_rcv"),
        ("protocol == tcp", "is a number"),
        ("reason ~ *", "comparisons, and a filter can have 16"),
    ] {
        let refused = trace(&["skb:kfree_skb", "--where", filter], "true").exits_with(2);
        assert!(refused.stderr.contains(hint), "{}", refused.stderr);
    }
}
