//! The default probe, and a softirq's handler by whichever attach method this kernel has.

use std::process::Command;

use pilotlight_tests::{Exporter, Process, Prometheus, run_pilotlight};

use crate::driver::*;

#[test]
fn net_rx_action_is_counted_as_the_kernel_counts_it() {
    let probes = "probes: [net_rx_action, {function: net_rx_action, name: pair, mechanism: tracepoint}]";
    let exporter = Exporter::start(&format!("{EXACT}{probes}"));
    let softirqs = || receive_softirqs().iter().sum::<f64>();
    // The scrapes and the rest of the machine receive too, so the kernel's count is taken around
    // and between them. One softirq on each CPU may be in progress at any of these moments.
    let (outer_start, first, inner_start) = (softirqs(), exporter.metrics(), softirqs());
    loop_packets(1000);
    let (inner_end, last, outer_end) = (softirqs(), exporter.metrics(), softirqs());
    let slack = receive_softirqs().len() as f64;
    let truth = inner_end - inner_start - slack..=outer_end - outer_start + slack;
    for probe in ["net_rx_action", "pair"] {
        let calls = calls_of(&last, probe) - calls_of(&first, probe);
        let timed = durations_of(&last, probe).count - durations_of(&first, probe).count;
        assert!(
            truth.contains(&calls) && truth.contains(&timed),
            "{probe}: {calls} and {timed} in {truth:?}"
        );
    }
    assert_eq!(status_of(&exporter, "pair")["mechanism"], "tracepoint");
}

#[test]
fn a_misspelt_function_is_down_with_the_near_name_and_the_rest_runs() {
    let exporter = Exporter::start("cpu: {enabled: false}\nprobes: [net_rx_acton]");
    let metrics = exporter.metrics();
    let up = |probe| metrics.value("pilotlight_probe_up", &[("probe", probe)]);
    assert_eq!((up("net_rx_acton"), up("net_rx_action")), (0.0, 1.0));
    let default = status_of(&exporter, "net_rx_action");
    assert!(default["mechanism"] == "tracepoint" && default["refused"] == serde_json::json!([]), "{default}");
    let cause = "no such kernel function; did you mean net_rx_action";
    assert!(status_of(&exporter, "net_rx_acton")["error"].as_str().unwrap().starts_with(cause));
    assert!(exporter.log().contains(cause));

    let checked =
        run_pilotlight(&["check", "--config", exporter.config_path().to_str().unwrap()]).exits_with(1);
    assert!(checked.stdout.contains(cause) && checked.stdout.contains("attached by"), "{}", checked.stdout);
}

#[test]
fn prometheus_answers_quantiles_of_net_rx_action_and_promtool_finds_no_fault() {
    let exporter = Exporter::start("cpu: {enabled: false}");
    let prometheus = Prometheus::scraping(exporter.address).start();
    loop_packets(1000);
    let rate = format!(r#"rate({DURATIONS}_bucket{{probe="net_rx_action"}}[1m])"#);
    let median = prometheus.wait_for(&format!("histogram_quantile(0.5, {rate})"))[0].value;
    assert!(median > 0.0 && median < 1.0, "{median}");

    let mut promtool = Process::spawn(Command::new("promtool").args(["check", "metrics"]));
    promtool.send_line(exporter.metrics().text.trim_end());
    let checked = promtool.wait().success();
    assert_eq!(checked.stdout + &checked.stderr, "");
}
