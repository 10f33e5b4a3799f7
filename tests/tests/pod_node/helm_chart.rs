//! The chart's pod under the kubelet, scraped as its PodMonitor says.

use std::{fs, net::SocketAddr, process::Command};

use pilotlight_tests::{
    Folded, Metrics, PATIENCE, Process, Prometheus, checkout, eventually, eventually_within, http, sh,
    wait_until, workload,
};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::{
    cluster::{CHART, LONG, MONITORING, Pod, admission, get, submit},
    plugin::plugin,
};

const PORT: u16 = 9947;
const CONFIG_MAP: &str = "/api/v1/namespaces/pilotlight/configmaps/pilotlight";
const FINDING: &str = "python3 (udp :5000, pod default/shop) lost";
const DEAF_SOCKET: &str = "import socket, time
deaf = socket.socket(type=socket.SOCK_DGRAM)
deaf.bind(('', 5000))
print('bound', flush=True)
time.sleep(900)";

fn fetch(address: SocketAddr, path: &str) -> String {
    http::request(address, "GET", path, &[("authorization", "Bearer sesame")], &[]).unwrap().ok().text()
}

/// A pod that runs a known call chain, from a path that only its container has.
fn start_shop() -> Pod {
    let container = json!({"name": "main", "image": "localhost/busybox:test", "command": ["/shop", "libc", "900000"],
        "resources": {"limits": {"cpu": "300m"}}, "volumeMounts": [{"name": "program", "mountPath": "/shop"}]});
    let volume = json!({"name": "program", "hostPath": {"path": workload("chain_static")}});
    Pod::start("default", "shop", json!({"spec": {"containers": [container], "volumes": [volume]}}))
}

/// A pod whose stripped program runs generated code that a perf map names; a debuginfod with its symbols; its URL.
fn start_engine() -> (Pod, (Process, TempDir), String) {
    let (full, files, address) = (workload("chain_inside"), TempDir::new().unwrap(), http::free_address());
    let container = json!({"name": "main", "image": "localhost/busybox:test", "command": ["/engine", "jit", "900000"],
        "resources": {"limits": {"cpu": "300m"}}, "volumeMounts": [{"name": "program", "mountPath": "/engine"}]});
    let volume = json!({"name": "program", "hostPath": {"path": full.with_extension("stripped")}});
    let pod =
        Pod::start("default", "engine", json!({"spec": {"containers": [container], "volumes": [volume]}}));
    let code =
        eventually("its code", || pod.log().strip_prefix("code at ").map(|code| code.trim().to_owned()));
    let (full, top) = (full.display(), files.path().display());
    sh(&format!(
        "cd /proc/$(pgrep --exact engine)/root; mkdir -p tmp; echo '{code} 10 generated_loop' >tmp/perf-1.map
         install -D {full} {top}/buildid/$(readelf -n {full} | sed -n 's/.*Build ID: //p')/debuginfo"
    ));
    let server = Process::spawn(
        Command::new("busybox").args(["httpd", "-f", "-p", &address.to_string(), "-h"]).arg(files.path()),
    );
    (pod, (server, files), format!("http://{address}"))
}

/// A Prometheus with the job that the Operator makes of the PodMonitor, and the PrometheusRule's
/// rules, which here wait seconds instead of minutes.
fn prometheus_of_the_operator(address: SocketAddr) -> (Prometheus, NamedTempFile) {
    let endpoint = &get(&format!("{MONITORING}/podmonitors/pilotlight"))["spec"]["podMetricsEndpoints"][0];
    let relabelings = endpoint["relabelings"].to_string();
    let relabelings =
        relabelings.replace("sourceLabels", "source_labels").replace("targetLabel", "target_label");
    let discovered = json!({"__meta_kubernetes_pod_node_name": "guest",
        "namespace": "pilotlight", "pod": "pilotlight-abcde", "container": "pilotlight"});
    let rules = NamedTempFile::new().unwrap();
    let groups = get(&format!("{MONITORING}/prometheusrules/pilotlight"))["spec"].to_string();
    fs::write(&rules, groups.replace(r#""for":"5m""#, r#""for":"5s""#)).unwrap();
    let prometheus = Prometheus::scraping(address)
        .interval(5)
        .job_setting("static_configs", json!([{"targets": [address], "labels": discovered}]))
        .job_setting("relabel_configs", serde_json::from_str(&relabelings).unwrap())
        .job_setting("honor_labels", endpoint["honorLabels"].clone())
        .job_setting("authorization", json!({"credentials": "sesame"}))
        .rules(&rules);
    (prometheus.start(), rules)
}

/// The PromQL of the receive dashboard's panels.
fn panel_queries() -> Vec<String> {
    let board: Value =
        serde_json::from_slice(&fs::read(checkout().join("dashboards/receive.json")).unwrap()).unwrap();
    let targets = board["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array());
    let queries = targets.flatten().filter_map(|target| target["expr"].as_str());
    queries.map(|query| query.replace("$instance", ".*").replace("$__rate_interval", "2m")).collect()
}

#[test]
fn the_charts_pod_names_another_pods_stacks_and_drops_and_follows_its_config_map() {
    *CHART;
    let template =
        get("/apis/apps/v1/namespaces/pilotlight/daemonsets/pilotlight")["spec"]["template"].take();
    assert!(
        admission("default", &template).unwrap_err().contains("insufficient quota to match these scopes")
    );
    eventually_within(LONG, "the chart's quota", || admission("pilotlight", &template));
    let exporter = Pod::start("pilotlight", "pilotlight-abcde", template.clone());
    let address = SocketAddr::new(exporter.address.parse().unwrap(), PORT);
    assert_eq!(http::get(address, "/metrics").unwrap().status, 401);
    assert!(!exporter.log().contains("warning:"), "{}", exporter.log());

    let victim = start_shop();
    let stacks = eventually_within(PATIENCE, "the pod's stacks", || {
        let labels = "node=guest&namespace=default&pod=shop&container=main&comm=shop";
        let stacks =
            Folded::parse(&fetch(address, &format!("/debug/pprof/profile?since=5m&format=folded&{labels}")));
        match stacks.total() {
            20.. => Ok(stacks),
            few => Err(format!("{few} samples\n{}\n{}", fetch(address, "/status"), exporter.log())),
        }
    });
    assert!(stacks.share(|stack| stack.has_chain(&["_start", "main", "outer"])) > 0.5, "{stacks}");

    sh("modprobe nf_conntrack");
    let (prometheus, _rules) = prometheus_of_the_operator(address);
    let network = format!("--net=/proc/{}/ns/net", sh("pgrep --exact shop").trim());
    let mut listener = Process::spawn(Command::new("nsenter").args([&network, "python3", "-c", DEAF_SOCKET]));
    listener.wait_for_stdout("bound");
    let sender = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
    let flood = || (0..300).for_each(|_| drop(sender.send_to(&[0; 1000], (victim.address.as_str(), 5000))));
    let alert = eventually("the pod's alert", || {
        flood();
        let alerts = prometheus.api("/api/v1/alerts")["alerts"].take();
        let is_it =
            |one: &&Value| one["labels"]["alertname"] == "PilotlightPodRxDrops" && one["state"] == "firing";
        alerts.as_array().unwrap().iter().find(is_it).cloned()
    });
    let summary = alert["annotations"]["summary"].as_str().unwrap();
    assert!(
        summary.starts_with("Pod default/shop loses") && summary.ends_with("SOCKET_RCVBUFF"),
        "{summary}"
    );
    assert_eq!(alert["labels"]["node"], "guest");
    prometheus.wait_for("pilotlight_socket_drops_total{pod='shop', port='5000', comm='python3'} > 0");
    prometheus.wait_for("pilotlight_rx_offered_packets_total{pod='shop', interface='eth0'} > 300");
    let groups = prometheus.api("/api/v1/rules")["groups"].take();
    let mut rules = groups.as_array().unwrap().iter().flat_map(|group| group["rules"].as_array().unwrap());
    assert!(rules.all(|rule| rule["health"] == "ok"), "{groups:#}");
    for query in panel_queries() {
        wait_until(&query, || {
            flood();
            !prometheus.query(&query).is_empty()
        });
    }
    let link =
        alert["annotations"]["explain"].as_str().unwrap().trim_start_matches(&format!("http://{address}"));
    wait_until("the alert's link", || fetch(address, link).contains(FINDING));

    // The next pod of the DaemonSet has what this one recorded.
    drop((prometheus, listener, exporter));
    let exporter = Pod::start("pilotlight", "pilotlight-fghij", template);
    let report = plugin("explain --podname shop").wait().success().stdout;
    assert!(report.contains(FINDING) && report.contains("Cause: reader_blocked"), "{report}");
    drop(victim);

    let (_engine, _server, debuginfod) = start_engine();
    let mut config_map = get(CONFIG_MAP);
    let file = &mut config_map["data"]["pilotlight.yml"];
    let probes = "probes: [vfs_open, {function: outer, binary: /engine}]\nevents: [{match: sched_switch}]";
    *file = format!("{}{probes}\ncpu: {{debuginfod: ['{debuginfod}']}}\n", file.as_str().unwrap()).into();
    submit("PUT", CONFIG_MAP, &config_map);
    eventually_within(LONG, "the new probe and event", || {
        let metrics = Metrics::parse(&fetch(address, "/metrics"));
        let calls = metrics.sum("pilotlight_probe_calls_total", &[("probe", "vfs_open")]);
        (calls > 0.0 && metrics.sum("pilotlight_events_total", &[]) > 0.0)
            .then_some(())
            .ok_or("they are not there")
    });
    eventually_within(LONG, "names from debuginfod and from the perf map", || {
        let stacks =
            Folded::parse(&fetch(address, "/debug/pprof/profile?seconds=2&format=folded&pod=engine"));
        (stacks.count(|stack| stack.has_chain(&["outer", "generated_loop"])) > 0).then_some(()).ok_or(stacks)
    });
    // The probe takes its names from the download too, once a reload tries it anew.
    config_map = get(CONFIG_MAP);
    let file = &mut config_map["data"]["pilotlight.yml"];
    *file = file.as_str().unwrap().replace("{function: outer", "{name: inside, function: outer").into();
    submit("PUT", CONFIG_MAP, &config_map);
    eventually_within(LONG, "the probe in the container", || {
        let up =
            Metrics::parse(&fetch(address, "/metrics")).sum("pilotlight_probe_up", &[("probe", "inside")]);
        (up == 1.0).then_some(()).ok_or_else(|| exporter.log())
    });
    assert!(sh("cat /proc/locks").contains("LEASE"));
    assert_eq!(sh("ps -eLo comm=,policy= | awk '$1 == \"drain\" { print $2 }'"), "RR\n");
}
