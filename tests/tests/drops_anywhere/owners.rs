//! Whose socket lost the packets, in the metrics and in the stacks.

use std::{net::TcpStream, thread, time::Duration};

use pilotlight_tests::{Exporter, NetNamespace, wait_until};

use super::traffic::*;

/// The labels of a loss at a socket, as the metric and a query have them.
fn socket<'a>(
    pod: &'a NetNamespace,
    [protocol, port, comm]: [&'a str; 3],
) -> ([(&'a str, &'a str); 4], String) {
    let labels = [("netns", pod.name.as_str()), ("protocol", protocol), ("port", port), ("comm", comm)];
    (labels, format!("netns={}&protocol={protocol}&comm={comm}", pod.name))
}

#[test]
fn of_three_servers_in_one_namespace_each_has_its_own_losses() {
    let pod = NetNamespace::create();
    let _servers =
        [("nginx", "tcp", 80), ("caddy", "mptcp", 443), ("dnsmasq", "udp", 53), ("quiet", "udp", 123)]
            .map(|(name, protocol, port)| deaf(&pod, name, protocol, port));
    let _accepted = [80, 443].map(|port| TcpStream::connect((pod.inner_address, port)).unwrap());
    flood("syn", pod.inner_address, 80, 50);
    let exporter = by_default();

    flood("syn", pod.inner_address, 80, 2799);
    flood("syn", pod.inner_address, 443, 31);
    flood("udp", pod.inner_address, 53, 200);
    pod.enter(|| flood("udp", "::1", 53, 100));
    assert_eq!(kernel_counter(&pod, "TcpExtListenOverflows"), 50.0 + 2799.0 + 31.0);
    let dns = socket_drops(&pod, 53);
    for (owner, truth) in
        [(["tcp", "80", "nginx"], 2799.0), (["tcp", "443", "caddy"], 31.0), (["udp", "53", "dnsmasq"], dns)]
    {
        let (labels, query) = socket(&pod, owner);
        await_sum(&exporter, SOCKET_DROPS, &labels, || truth);
        let stacks = await_stacks(
            &exporter,
            &format!("{query}&port={}&stage=socket&class=loss&direction=rx", owner[1]),
            truth,
        );
        assert_eq!(
            stacks.share(|stack| stack.has(&format!("[{}:{} {}]", owner[0], owner[1], owner[2]))),
            1.0,
            "{stacks}"
        );
    }
    assert_eq!(exporter.metrics().matching(SOCKET_DROPS, &[("netns", &pod.name)]).len(), 3);
    let overflows =
        await_stacks(&exporter, &format!("netns={}&reason=TCP_LISTEN_OVERFLOW", pod.name), 2830.0);
    assert_eq!(overflows.share(|stack| stack.comm == "[TCP_LISTEN_OVERFLOW]"), 1.0, "{overflows}");
    let by_interface = exporter.metrics().sum(DROPS, &[("netns", &pod.name), ("interface", "lo")]);
    await_stacks(&exporter, &format!("netns={}&interface=lo", pod.name), by_interface);
}

#[test]
fn two_servers_on_one_port_each_have_their_own_losses() {
    let exporter = by_default();
    let pod = NetNamespace::create();
    let servers = [("cache", "127.0.0.1", 100), ("resolver", "127.0.0.2", 300)];
    for (protocol, kind) in [("udp", "udp"), ("tcp", "syn")] {
        let _running =
            servers.map(|(name, address, _)| deaf_as(&pod, ["plain", name, protocol, address], 53));
        let _accepted = (protocol == "tcp")
            .then(|| pod.enter(|| servers.map(|(_, address, _)| TcpStream::connect((address, 53)).unwrap())));
        for _ in 0..2 {
            pod.enter(|| servers.map(|(_, address, packets)| flood(kind, address, 53, packets)));
            for (name, address, _) in servers {
                let (labels, query) = socket(&pod, [protocol, "53", name]);
                let truth = drops_at(&pod, protocol, address);
                assert!(truth > 50.0, "{truth}");
                await_sum(&exporter, SOCKET_DROPS, &labels, || truth);
                await_stacks(&exporter, &query, truth);
            }
        }
    }
}

#[test]
fn an_ephemeral_port_is_no_label_but_one_that_was_asked_for_is_whatever_its_number() {
    let exporter = by_default();
    let pod = NetNamespace::create();
    for (name, asked, label) in [("tunnel", 51820, "51820"), ("client", 0, "")] {
        let (_process, port) = deaf(&pod, name, "udp", asked);
        flood("udp", pod.inner_address, port, 100);
        await_sum(&exporter, SOCKET_DROPS, &socket(&pod, ["udp", label, name]).0, || {
            socket_drops(&pod, port)
        });
    }
}

#[test]
fn a_fork_is_never_named_while_its_parent_holds_the_socket_however_long_it_stays() {
    let exporter = by_default();
    let pod = NetNamespace::create();
    let _servers = [("forks", 53), ("daemon", 54)]
        .map(|(shape, port)| deaf_as(&pod, [shape, "server", "udp", "::"], port));
    // Long enough for a program that is given a socket to become its owner.
    thread::sleep(Duration::from_secs(3));
    for (port, comm) in [(53, "server"), (54, "fork")] {
        flood("udp", pod.inner_address, port, 100);
        await_sum(&exporter, SOCKET_DROPS, &socket(&pod, ["udp", &port.to_string(), comm]).0, || {
            socket_drops(&pod, port)
        });
    }
}

#[test]
fn without_reasons_the_sockets_own_counts_name_the_owners() {
    let exporter = Exporter::start(&exact("reasons: false"));
    let pod = NetNamespace::create();
    let _servers = [("dnsmasq", 53, 300), ("statsd", 8125, 40)].map(|(name, port, packets)| {
        let server = deaf(&pod, name, "udp", port);
        flood("udp", pod.inner_address, port, packets);
        server
    });
    for (name, port) in [("dnsmasq", 53), ("statsd", 8125)] {
        let number = port.to_string();
        await_sum(&exporter, SOCKET_DROPS, &socket(&pod, ["udp", &number, name]).0, || {
            socket_drops(&pod, port)
        });
    }
}

#[test]
fn a_profile_of_the_next_seconds_has_their_drops_and_no_earlier_ones() {
    let exporter = Exporter::start_with("window: 1m", &["--comm", "no-such-program"]);
    let pod = NetNamespace::create();
    let _server = deaf(&pod, "nginx", "tcp", 80);
    let _accepted = TcpStream::connect((pod.inner_address, 80)).unwrap();
    // On a busy machine the burst may miss the profile, in whole or in part.
    wait_until("a profile of the whole burst", || {
        flood("syn", pod.inner_address, 80, 1000);
        let total = thread::scope(|scope| {
            let profile =
                scope.spawn(|| exporter.folded(&format!("/debug/pprof/drops?seconds=3&netns={}", pod.name)));
            thread::sleep(Duration::from_secs(1));
            flood("syn", pod.inner_address, 80, 70);
            profile.join().unwrap().total()
        });
        assert!(total <= 70, "{total}");
        total == 70
    });
}
