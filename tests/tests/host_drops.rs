//! The drop ledger on this machine's kernel, and its size on a full node.

mod drops_anywhere;

use std::{collections::BTreeSet, net::UdpSocket, process::Command, thread};

use drops_anywhere::traffic::*;
use pilotlight_tests::{
    Exporter, NetNamespace, PATIENCE, Process, Signal, checkout, eventually_within, http, pilotlight_binary,
    sh, wait_until,
};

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
        exporter.metrics().sum(DROPS, &[("overflow", "true"), ("class", "loss"), ("direction", "rx")]) > 0.0
    });
    let full = on_64_cpus();
    println!("series on 64 CPUs: {calm} with one kind of drop in each pod, {full} at the limit");
    assert!(full < 1000, "{full}");
}

#[test]
fn the_demo_shows_each_class_of_drop_and_slow_calls_and_leaves_nothing_behind() {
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
    demo.stop(Signal::SIGTERM).success();
    assert!(!sh("ip netns list").contains(&format!("-{}", demo.pid())));
    assert!(http::get(address, "/-/healthy").is_err());
}
