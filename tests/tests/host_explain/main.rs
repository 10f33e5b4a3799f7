//! `explain`, incidents and bundles on this kernel.

#[path = "../explain_anywhere/mod.rs"]
#[allow(dead_code)]
mod explain_anywhere;
#[path = "../drops_anywhere/traffic.rs"]
#[allow(dead_code)]
mod traffic;

mod incidents;
mod succession;

mod alone {
    use std::time::Duration;

    use pilotlight_tests::NetNamespace;
    use serde_json::json;

    use crate::{
        explain_anywhere::{Scene, each_is_named_first, network::*, now, readers::*},
        traffic::*,
    };

    /// Without stacks of the whole machine, the slow function cannot be named.
    const SLOW_RULES: Scene = Scene {
        name: "slow_rules_without_stacks",
        cause: "rx_path_slow",
        stage: |pod| {
            add_long_rule_list(pod);
            overload_second_cpu(pod, "udp", 100, Duration::from_millis(1)).mentioning(&["CPU 1 spent"])
        },
    };

    #[test]
    fn a_node_with_only_policy_and_benign_drops_has_no_finding_and_watches_nobody() {
        let (exporter, pod) = (by_default(), NetNamespace::create());
        add_filter(&pod, "input");
        for port in [CLOSED_PORT, FILTERED_PORT] {
            send(pod.inner_address, port, 2000);
        }
        await_sum(&exporter, DROPS, &[("netns", &pod.name)], || 4000.0);
        exporter.await_windows(now() + 2.0);
        let (report, status) = (exporter.get("/explain").ok().json(), exporter.status());
        // This machine's own traffic may lose a packet, which the metric then shows too.
        let lost = exporter.metrics().sum(DROPS, &[("class", "loss")]);
        let found: f64 =
            report["findings"].as_array().unwrap().iter().map(|own| own["packets"].as_f64().unwrap()).sum();
        assert!(found <= lost && !report.to_string().contains(&pod.name), "{report}");
        assert!(
            lost > 0.0
                || (report["notes"][0].as_str().unwrap().starts_with("No packets were lost")
                    && status["drops"]["watched"] == json!([]))
        );
    }

    #[test]
    fn each_cause_is_named_first_also_after_a_restart() {
        let scenes = [
            STOPPED,
            WORKER_STOPPED,
            THROTTLED,
            STARVED,
            ASLEEP,
            NAPPING,
            LOCKED_OUT,
            BUSY,
            GO_BUSY,
            BURSTS,
            BACKLOG,
            SLOW_RULES,
            QDISC,
            SMALL_BURST,
            MINBURST,
            BLACKHOLE,
            MTU,
            // The backlog's counter is the machine's, so a flood right after another shares its first second with it.
            ONE_CPU,
        ];
        each_is_named_first(&scenes, &["--pid", &std::process::id().to_string()]);
    }
}
