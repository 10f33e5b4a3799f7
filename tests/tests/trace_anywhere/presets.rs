//! The presets `crashes` and `retransmits`.

use std::process::Command;

use pilotlight_tests::{Exporter, NetNamespace, Process, eventually, unique_name, wait_until, workload};

const EVENTS: &str = "pilotlight_events_total";

#[test]
fn a_process_that_was_never_sampled_leaves_its_stack_as_it_dies() {
    let mut all =
        ["segv", "abort", "handled"].map(|how| Process::spawn(Command::new(workload("crash")).arg(how)));
    all.iter_mut().for_each(|process| drop(process.wait_for_stdout("ready")));
    let pids = all.each_ref().map(|process| process.pid().to_string()).join(",");
    let exporter = Exporter::start_with("window: 1s\npresets: [crashes]", &["--pid", &pids]);
    wait_until("a window", || exporter.status()["history"]["until"].is_number());
    for process in &mut all {
        process.send_line("go");
        process.wait();
    }
    let profile = eventually("both stacks", || {
        Some(exporter.folded("/debug/pprof/events?since=5m")).filter(|all| all.total() >= 2)
    });
    for function in ["write_to", "give_up"] {
        assert_eq!(profile.count(|stack| stack.has_chain(&["_start", "main", function])), 1, "{profile}");
    }
    let metrics = exporter.metrics();
    let deaths = ["SIGSEGV", "SIGABRT"].map(|signal| {
        metrics.sum(EVENTS, &[("name", "crashes"), ("comm", "crash"), ("field_sig_name", signal)])
    });
    assert_eq!((deaths, profile.total()), ([1.0; 2], 2));
    eventually("the snapshot", || (exporter.status()["snapshots"][0]["name"] == "crashes").then_some(()));
}

#[test]
fn retransmissions_to_a_peer_are_those_that_the_kernel_counts() {
    let exporter = Exporter::start_with(
        "presets: [retransmits]\nlimits: {cpu: off, cpu_per_core: off}",
        &["--comm", &unique_name("none")],
    );
    let (namespace, peer) = (
        NetNamespace::create(),
        format!("127.9.{}.{}", std::process::id() >> 8 & 255, std::process::id() & 127),
    );
    namespace.sh("ip link set lo up; nft 'add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; }'");
    namespace.sh(&format!("timeout 3.5 bash -c ': >/dev/tcp/{peer}/9' || true"));
    let by_kernel: f64 =
        namespace.sh("awk '/^Tcp: [0-9]/ {print $13}' /proc/net/snmp").trim().parse().unwrap();
    let labels = [("name", "retransmits"), ("field_daddr_v6", &*peer), ("field_state_name", "TCP_SYN_SENT")];
    assert!(by_kernel > 0.0);
    assert_eq!(exporter.metrics().sum(EVENTS, &labels), by_kernel);
}
