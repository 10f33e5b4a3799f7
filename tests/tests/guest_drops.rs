//! The drop ledger on the guest kernels, where a backlog may be made to overflow, and its alerts.

mod drops_anywhere;
mod drops_in_guest;

use std::fs;

use drops_anywhere::traffic::*;
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use pilotlight_tests::{
    Exporter, NetNamespace, Prometheus, Undo, assert_in_guest, checkout, eventually, sh, wait_until,
};
use serde_json::Value;
use tempfile::NamedTempFile;

/// A link into the node whose packets are steered to the second CPU, which can queue only two.
struct Bottleneck {
    outside: NetNamespace,
    _restore: Undo,
}

impl Bottleneck {
    fn create() -> Self {
        assert_in_guest();
        let outside = NetNamespace::create();
        let sender = outside.inner_address;
        let restore = Undo::shell(format!(
            "sysctl -qw net.core.netdev_max_backlog=1000; ip route delete blackhole {sender}"
        ));
        // The black hole keeps ICMP's answers out of the backlog.
        sh(&format!(
            "echo 2 >/sys/class/net/{}/queues/rx-0/rps_cpus; sysctl -qw net.core.netdev_max_backlog=2
             ip route add default via {sender}; ip route add blackhole {sender}",
            outside.outer_interface
        ));
        Self { outside, _restore: restore }
    }

    fn flood(&self, packets: u32) {
        self.outside.enter(|| {
            let mut first = CpuSet::new();
            first.set(0).unwrap();
            sched_setaffinity(Pid::from_raw(0), &first).unwrap();
            send(self.outside.outer_address, CLOSED_PORT, packets);
        });
    }
}

fn softnet_dropped() -> f64 {
    let table = fs::read_to_string("/proc/net/softnet_stat").unwrap();
    table.lines().map(|cpu| f64::from(u32::from_str_radix(cpu.split(' ').nth(1).unwrap(), 16).unwrap())).sum()
}

/// A Prometheus with the shipped rules, which here wait seconds instead of minutes.
fn alerting(exporter: &Exporter) -> (Prometheus, NamedTempFile) {
    let rules = NamedTempFile::new().unwrap();
    let shipped = fs::read_to_string(checkout().join("config/alerts.yml")).unwrap();
    fs::write(&rules, shipped.replace("for: 5m", "for: 5s")).unwrap();
    (Prometheus::scraping(exporter.address).interval(3).rules(&rules).start(), rules)
}

fn alerts(prometheus: &Prometheus) -> Vec<Value> {
    prometheus.api("/api/v1/alerts")["alerts"].as_array().unwrap().clone()
}

#[test]
fn backlog_drops_match_softnet_stat_and_every_packet_is_offered_once() {
    for settings in ["", "reasons: false"] {
        let link = Bottleneck::create();
        let (exporter, before) = (Exporter::start(&exact(settings)), softnet_dropped());
        let mut sent = 0.0;
        wait_until("the backlog to overflow", || {
            link.flood(5000);
            sent += 5000.0;
            softnet_dropped() - before > 100.0
        });
        let backlog =
            [("reason", "CPU_BACKLOG"), ("direction", "rx"), ("stage", "backlog"), ("class", "loss")];
        await_sum(&exporter, DROPS, &backlog, || softnet_dropped() - before);
        await_sum(&exporter, DROPS, &[("class", "loss")], || softnet_dropped() - before);
        // What passed the backlog met a closed port.
        let passed = || sent - (softnet_dropped() - before);
        await_sum(&exporter, DROPS, &[("netns", "host"), ("reason", "NO_SOCKET")], passed);
        await_sum(&exporter, OFFERED, &[("uplink", "true")], || sent);
    }
}

#[test]
fn the_wait_for_net_rx_is_timed_and_the_time_in_it_goes_to_the_cpu_that_ran_it() {
    let link = Bottleneck::create();
    let exporter = Exporter::start(&exact(""));
    let softirqs =
        || -> f64 { sh("awk '/NET_RX/ { print $2 + $3 }' /proc/softirqs").trim().parse().unwrap() };
    let waits = || exporter.metrics().histogram("pilotlight_net_rx_wait_seconds", &[]).count;
    let (start, before) = (std::time::Instant::now(), (softirqs(), waits()));
    link.flood(5000);
    let (ran, timed) = (softirqs() - before.0, waits() - before.1);
    assert!(timed > 0.9 * ran && timed < ran + 50.0, "{timed} waits for {ran} runs");
    let busy = exporter.metrics().value("pilotlight_net_rx_busy_seconds_total", &[("cpu", "1")]);
    assert!(busy > 0.001 && busy < start.elapsed().as_secs_f64(), "{busy}");
}

#[test]
fn with_the_default_budget_a_flood_fires_the_alert_which_names_the_backlog() {
    let link = Bottleneck::create();
    let exporter = Exporter::start("window: 1s\ncpu: {enabled: false}");
    let (prometheus, _rules) = alerting(&exporter);
    let firing = eventually("both alerts", || {
        link.flood(3000);
        let all = alerts(&prometheus);
        let firing =
            |name| all.iter().find(|one| one["labels"]["alertname"] == name && one["state"] == "firing");
        firing("PilotlightBacklogOverflow").and(firing("PilotlightNodeRxDrops")).cloned()
    });
    let summary = firing["annotations"]["summary"].as_str().unwrap();
    assert!(
        summary.ends_with(&format!("most to CPU_BACKLOG on {}", link.outside.outer_interface)),
        "{summary}"
    );

    let profile = exporter.folded("/debug/pprof/drops?since=10m&class=loss");
    assert!(profile.share(|stack| stack.has("enqueue_to_backlog_[k]")) > 0.99, "{profile}");
}

#[test]
fn benign_and_policy_drops_fire_nothing() {
    assert_in_guest();
    let pod = NetNamespace::create();
    add_filter(&pod, "input");
    let exporter = Exporter::start("cpu: {enabled: false}");
    let (prometheus, _rules) = alerting(&exporter);
    // The offset gives the rules time to be evaluated.
    let heavy = format!("count(sum by (class) (rate({DROPS}{{class!='loss'}}[2m] offset 3s)) > 20) == 2");
    wait_until("both classes to pass the alert's floor", || {
        send(pod.inner_address, CLOSED_PORT, 1000);
        send(pod.inner_address, FILTERED_PORT, 1000);
        !prometheus.query(&heavy).is_empty()
    });
    let raised = alerts(&prometheus);
    assert!(
        !raised.iter().any(|one| one["labels"]["alertname"].as_str().unwrap().contains("Drops")),
        "{raised:?}"
    );
}
