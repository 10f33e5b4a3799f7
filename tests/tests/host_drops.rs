//! The drop ledger on this machine's kernel, and its size on a full node.

mod drops_anywhere;

use std::{collections::BTreeSet, net::UdpSocket, os::fd::OwnedFd, process::Command, thread, time::Duration};

use drops_anywhere::traffic::*;
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    socket::{setsockopt, sockopt::RcvBuf},
};
use pilotlight_tests::{
    Exporter, NetNamespace, PATIENCE, Process, Signal, checkout, eventually_within, http, pilotlight_binary,
    sh, wait_until, workload,
};

/// Not in the guests, where emulation can make a helper older than it asks to be.
#[test]
fn a_shared_socket_is_the_heirs_that_stays_and_never_a_passing_helpers() {
    let exporter = by_default();
    let pod = NetNamespace::create();
    let [kept, given] = [53, 54].map(|port| pod.enter(|| UdpSocket::bind(("0.0.0.0", port)).unwrap()));
    let share = |socket: &UdpSocket, seconds: &str| {
        Command::new("sleep").arg(seconds).stdin(OwnedFd::from(socket.try_clone().unwrap())).spawn().unwrap()
    };
    let mut heir = share(&given, "120");
    thread::sleep(Duration::from_secs(3));
    [53, 54].into_iter().for_each(|port| flood("udp", pod.inner_address, port, 1000));
    for _ in 0..12 {
        let mut helper = share(&kept, "0.4");
        send(pod.inner_address, 53, 10);
        helper.wait().unwrap();
    }
    let own = std::fs::read_to_string("/proc/self/comm").unwrap();
    for (port, comm) in [(53, own.trim()), (54, "sleep")] {
        let number = port.to_string();
        await_sum(
            &exporter,
            SOCKET_DROPS,
            &[("netns", &pod.name), ("port", &number), ("comm", comm)],
            || socket_drops(&pod, port),
        );
    }
    heir.kill().and_then(|()| heir.wait()).unwrap();
}

#[test]
fn counts_go_on_through_reloads_that_replace_the_programs() {
    let exporter = Exporter::start(&exact(""));
    let pod = NetNamespace::create();
    let busy = || exporter.metrics().sum("pilotlight_net_rx_busy_seconds_total", &[]);
    send(pod.inner_address, CLOSED_PORT, 2000);
    let (mut sent, busy_at_first) = (2000.0, busy());
    assert!(busy_at_first > 0.0);

    let with_stacks = exact("").replace("stacks_per_second: 0", "stacks_per_second: 1");
    let steps = [
        (exact("reasons: false, net_rx_timing: false"), "counters"),
        (exact(""), "tracepoint"),
        (with_stacks, "tracepoint"),
    ];
    for (config, source) in steps {
        exporter.reload(&config).ok();
        assert_eq!(exporter.status()["drops"]["source"], source);
        send(pod.inner_address, CLOSED_PORT, 25);
        sent += 25.0;
    }
    await_sum(&exporter, DROPS, &[("netns", &pod.name), ("reason", "NO_SOCKET")], || sent);
    assert!(busy() > busy_at_first);
}

#[test]
fn drops_whose_stacks_the_quota_held_back_are_in_the_profile_all_the_same() {
    let config = exact("").replace("stacks_per_second: 0", "stacks_per_second: 8");
    let exporter = Exporter::start(&format!("window: 1s\n{config}"));
    let pod = NetNamespace::create();
    send(pod.inner_address, CLOSED_PORT, 3000);
    await_stacks(&exporter, &format!("netns={}", pod.name), 3000.0);
}

#[test]
fn the_demo_shows_each_class_of_drop_and_slow_calls_ends_in_a_finding_and_leaves_nothing_behind() {
    let mut script = Command::new(checkout().join("scripts/demo"));
    let mut demo = Process::spawn(
        script.args(["--own-stacks", "--listen", "127.0.0.1:0"]).env("PILOTLIGHT_BIN", pilotlight_binary()),
    );
    let line = demo.wait_for_stdout("pilotlight runs at");
    let address = line.split([' ', '/']).find_map(|word| word.parse().ok()).unwrap();
    let shows = |path: &str, texts: &[&str]| {
        let answer = http::get(address, path).unwrap().ok().text();
        texts.iter().all(|text| answer.contains(text))
    };
    wait_until("the drops", || {
        shows(
            "/debug/pprof/drops?since=10m&format=folded",
            &["SOCKET_RCVBUFF", "NETFILTER_DROP", "NO_SOCKET"],
        )
    });
    wait_until("slow calls", || shows("/debug/pprof/slow?since=10m&format=folded", &["nft_do_chain"]));
    let output = demo.stop(Signal::SIGTERM).success().stdout;
    let victim = format!("cat (udp :40000, netns demo-server-{}) lost", demo.pid());
    assert!(output.contains(&victim) && output.contains("Cause: reader_stopped"), "{output}");
    assert!(!sh("ip netns list").contains(&format!("-{}", demo.pid())));
    assert!(http::get(address, "/-/healthy").is_err());
}

/// These fill the series and the budgets of every exporter on the machine.
mod alone {
    use super::*;

    #[test]
    fn in_a_flood_every_drop_is_counted_or_reported_lost() {
        let exporter = Exporter::start(&exact(""));
        let pod = NetNamespace::create();
        thread::scope(|scope| {
            let senders = [(); 2].map(|()| scope.spawn(|| send(pod.inner_address, CLOSED_PORT, 250_000)));
            wait_until("the flood to end", || {
                exporter.metrics();
                senders.iter().all(|sender| sender.is_finished())
            });
        });
        eventually_within(PATIENCE, "the counts to agree", || {
            let (metrics, truth) = (exporter.metrics(), kernel_counter(&pod, "UdpNoPorts"));
            let counted = metrics.sum(DROPS, &[("netns", &pod.name), ("reason", "NO_SOCKET")]);
            let lost = metrics.sum("pilotlight_lost_total", &[("source", "drops")]);
            let agree = truth > 400_000.0 && counted <= truth && truth <= counted + lost;
            agree.then_some(()).ok_or(format!("{counted} counted and {lost} lost of {truth}"))
        });
        exporter.get("/-/healthy").ok();
    }

    /// The budget detaches the program for most of each burst.
    #[test]
    fn in_bursts_the_totals_the_owners_and_the_stacks_are_as_the_kernel_counts() {
        let exporter = by_default();
        let [pod, shaped] = [(); 2].map(|()| NetNamespace::create());
        let _readers = [("dnsmasq", 53), ("statsd", 8125)].map(|(name, port)| deaf(&pod, name, "udp", port));
        sh(&format!("tc qdisc add dev {} root tbf rate 8kbit burst 2kb limit 2kb", shaped.outer_interface));
        // A site has no stack until it has dropped a packet while the program was attached.
        for (netns, port) in [(&pod, 53), (&pod, CLOSED_PORT), (&shaped, CLOSED_PORT)] {
            flood("udp", netns.inner_address, port, 200);
        }
        let estimated =
            || exporter.metrics().value("pilotlight_estimated_seconds_total", &[("name", "kfree_skb")]);
        let mut bursts = 0;
        while bursts < 6 || estimated() == 0.0 {
            flood("udp", pod.inner_address, 53, 300_000);
            flood("udp", pod.inner_address, 8125, 40);
            flood("udp", pod.inner_address, CLOSED_PORT, 100_000);
            flood("udp", shaped.inner_address, CLOSED_PORT, 100_000);
            bursts += 1;
            assert!(bursts < 30, "the budget never stepped in");
        }

        let qdisc = qdisc_drops(&sh(&format!("tc -s -j qdisc show dev {}", shaped.outer_interface)));
        for (netns, reason, truth) in [
            (&pod.name, "SOCKET_RCVBUFF", kernel_counter(&pod, "UdpRcvbufErrors")),
            (&pod.name, "NO_SOCKET", kernel_counter(&pod, "UdpNoPorts")),
            (&shaped.name, "QDISC_DROP", qdisc),
        ] {
            assert!(truth > 500_000.0, "{reason}: {truth}");
            await_sum(&exporter, DROPS, &[("netns", netns), ("reason", reason)], || truth);
            let stacks = await_stacks(&exporter, &format!("netns={netns}&reason={reason}"), truth);
            assert!(stacks.share(|stack| stack.leaf().ends_with("_[k]")) > 0.99, "{stacks}");
        }
        for (comm, port) in [("dnsmasq", 53), ("statsd", 8125)] {
            await_sum(&exporter, SOCKET_DROPS, &[("netns", &pod.name), ("comm", comm)], || {
                socket_drops(&pod, port)
            });
        }
    }

    /// More sites than one batch of a look-up holds, in namespaces that end before any counter is read.
    #[test]
    fn every_drop_of_600_brief_namespaces_is_counted() {
        let exporter = Exporter::start(&exact("max_series: 2000"));
        let at_loopback = [("interface", "lo"), ("reason", "NO_SOCKET")];
        let counted = || {
            let metrics = exporter.metrics();
            metrics.sum(DROPS, &at_loopback)
                - metrics.sum(DROPS, &[at_loopback[0], at_loopback[1], ("netns", "host")])
        };
        let visit = format!("ip link set lo up; exec {} udp 127.0.0.1 9 25", workload("traffic").display());
        for round in 1..=6 {
            sh(&format!("for each in $(seq 100); do unshare --net sh -c '{visit}'; done"));
            wait_until("the round's drops", || counted() == f64::from(round) * 2500.0);
        }
    }

    #[test]
    fn more_sockets_than_the_kernels_table_holds_are_all_counted() {
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
        let exporter = Exporter::start(&exact(""));
        let pod = NetNamespace::create();
        let sockets: Vec<_> =
            pod.enter(|| (1000..3500).map(|port| UdpSocket::bind(("127.0.0.1", port)).unwrap()).collect());
        for socket in &sockets {
            setsockopt(socket, RcvBuf, &1).unwrap();
        }
        pod.enter(|| {
            let sender = UdpSocket::bind("127.0.0.1:0").unwrap();
            let packets = (1000..3500).flat_map(|port| [port; 5]);
            packets.for_each(|port| drop(sender.send_to(&[0; 4000], ("127.0.0.1", port))));
        });
        let lost = kernel_counter(&pod, "UdpRcvbufErrors");
        assert!(lost >= 2500.0);
        await_sum(&exporter, DROPS, &[("netns", &pod.name)], || lost);
        let metrics = exporter.metrics();
        assert!(
            metrics.sum(SOCKET_DROPS, &[("protocol", "udp")]) >= lost
                && metrics.matching(SOCKET_DROPS, &[]).len() <= 150 + 2
        );
        assert_eq!(metrics.sum("pilotlight_lost_total", &[("reason", "table_full")]), 0.0);
    }

    /// Every pod has harmless drops and losses on both of its interfaces, more than there are series for.
    #[test]
    fn a_node_of_110_pods_and_64_cpus_stays_under_1000_series() {
        let pods: Vec<NetNamespace> = (0..110).map(|_| NetNamespace::create()).collect();
        let pauses: Vec<Process> =
            pods.iter().map(|pod| Process::spawn(pod.command("sleep").arg("600"))).collect();
        let exporter = Exporter::start_with("", &["--pid", &pauses[0].pid().to_string()]);
        let on_64_cpus = || {
            let samples = exporter.metrics().samples;
            let by_cpu: Vec<&str> =
                samples.iter().map(|one| one.label("cpu")).filter(|cpu| !cpu.is_empty()).collect();
            samples.len() - by_cpu.len() + by_cpu.len() / by_cpu.iter().collect::<BTreeSet<_>>().len() * 64
        };
        for pod in &pods {
            send(pod.inner_address, CLOSED_PORT, 1);
        }
        wait_until("a denominator for each pod", || {
            let metrics = exporter.metrics();
            pods.iter().all(|pod| metrics.matching(OFFERED, &[("netns", &pod.name)]).len() == 1)
        });
        let calm = on_64_cpus();

        let sockets: Vec<(UdpSocket, u16)> = pods.iter().map(clogged_socket).collect();
        for (pod, (_, port)) in pods.iter().zip(&sockets) {
            pod.enter(|| [*port, CLOSED_PORT].map(|port| send([127, 0, 0, 1].into(), port, 5)));
        }
        wait_until("losses to overflow", || {
            // The budget may have had the program detached while a pod dropped its packets.
            for (pod, (_, port)) in pods.iter().zip(&sockets) {
                send(pod.inner_address, *port, 1);
                pod.enter(|| send([127, 0, 0, 1].into(), *port, 1));
            }
            exporter.metrics().sum(DROPS, &[("overflow", "true"), ("class", "loss"), ("direction", "rx")])
                > 0.0
        });
        let full = on_64_cpus();
        println!("series on 64 CPUs: {calm} with one kind of drop in each pod, {full} at the limit");
        assert!(full < 1000, "{full}");
    }
}
