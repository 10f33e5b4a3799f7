//! The files of `deploy/`, judged by the tools that read them. `pod_node` runs them.

use std::fs;
use std::process::Command;

use pilotlight_tests::{Finished, checkout, run, run_pilotlight};
use serde_json::{Value, json};

const CHART: &str = "deploy/helm/pilotlight";

fn in_checkout(program: &str, arguments: &[&str]) -> Finished {
    run(Command::new(checkout().join(program)).current_dir(checkout()).args(arguments))
}

fn conda_tool(package: &str, program: &str, arguments: &[&str]) -> Finished {
    let directory = in_checkout("scripts/conda-tool", &[package]).success().stdout;
    in_checkout(&format!("{}/{program}", directory.trim()), arguments)
}

fn read(path: &str) -> String {
    fs::read_to_string(checkout().join(path)).unwrap()
}

fn yaml(text: &str) -> Value {
    serde_yaml::from_str(text).unwrap()
}

fn render(settings: &str, kind: &str) -> Vec<Value> {
    let manifests = in_checkout("scripts/render-manifests", &["--set", settings]).success().stdout;
    let objects = manifests.split("\n---\n").map(yaml);
    objects.filter(|object| object["kind"] == kind).collect()
}

fn check_config(path: &str) {
    run_pilotlight(&["check", "--offline", "--config", path]).success();
}

#[test]
fn helm_lint_passes_with_everything_off_and_on() {
    for values in [&format!("{CHART}/values.yaml"), "tests/tests/pod_node/values.yaml"] {
        conda_tool("kubernetes-helm=4", "helm", &["lint", "--strict", CHART, "--values", values]).success();
    }
}

#[test]
fn the_plain_manifests_are_what_the_chart_renders() {
    let rendered = in_checkout("scripts/render-manifests", &[]).success().stdout;
    assert!(
        rendered == read("deploy/kubernetes/pilotlight.yaml"),
        "run scripts/render-manifests >deploy/kubernetes/pilotlight.yaml"
    );
}

#[test]
fn the_chart_and_compose_name_this_version() {
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(yaml(&read(&format!("{CHART}/Chart.yaml")))["appVersion"], version);
    let compose = yaml(&read("deploy/compose/compose.yaml"));
    assert_eq!(compose["services"]["pilotlight"]["image"], format!("localhost/pilotlight:{version}"));
}

#[test]
fn the_containers_memory_follows_the_configs_limit() {
    let daemon_set = &render("config.limits.memory=1GiB", "DaemonSet")[0];
    assert_eq!(
        daemon_set["spec"]["template"]["spec"]["containers"][0]["resources"],
        json!({"requests": {"cpu": "100m", "memory": "1024Mi"}, "limits": {"memory": "1536Mi"}})
    );
    let refused = in_checkout("scripts/render-manifests", &["--set", "config.limits.memory=lots"]);
    assert!(refused.exits_with(1).stderr.contains("such as 128MiB"));
}

#[test]
fn a_cache_of_the_users_own_replaces_the_charts() {
    let settings = "extraEnv[0].name=XDG_CACHE_HOME,extraEnv[0].value=/var/cache/pilotlight,\
                    extraVolumeMounts[0].name=own,extraVolumeMounts[0].mountPath=/var/cache/pilotlight";
    let container = render(settings, "DaemonSet")[0]["spec"]["template"]["spec"]["containers"][0].to_string();
    assert!(container.contains("XDG_CACHE_HOME") && container.contains(r#""name":"own""#), "{container}");
    assert!(!container.contains("CACHE_DIRECTORY") && !container.contains("pilotlight-cache"), "{container}");
}

#[test]
fn the_chart_carries_the_rules_and_dashboards_unchanged() {
    let rule = &render("prometheusRule.enabled=true", "PrometheusRule")[0];
    assert_eq!(rule["spec"], yaml(&read("config/alerts.yml")));

    let config_maps = render("dashboards.enabled=true", "ConfigMap");
    let carried: Vec<Value> = (config_maps.iter())
        .filter(|map| map["metadata"]["labels"]["grafana_dashboard"] == "1")
        .flat_map(|map| map["data"].as_object().unwrap().values())
        .map(|text| serde_json::from_str(text.as_str().unwrap()).unwrap())
        .collect();
    assert!(!carried.is_empty());
    for file in fs::read_dir(checkout().join("dashboards")).unwrap() {
        let path = file.unwrap().path();
        if path.extension() == Some("json".as_ref()) {
            let dashboard = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
            assert!(carried.contains(&dashboard), "{path:?}");
        }
    }
}

#[test]
fn the_charts_default_config_is_valid() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let config_map = &render("listen.port=9947", "ConfigMap")[0];
    fs::write(&file, config_map["data"]["pilotlight.yml"].as_str().unwrap()).unwrap();
    check_config(file.path().to_str().unwrap());
}

#[test]
fn compose_accepts_its_file_and_the_files_it_mounts_are_valid() {
    let arguments = [
        "--file=deploy/compose/compose.yaml",
        "--env-file=deploy/compose/pyroscope.env",
        "config",
        "--format=json",
    ];
    let project = conda_tool("docker-compose=5", "docker-compose", &arguments).success().json();
    let services = project["services"].as_object().unwrap();
    assert_eq!(services.len(), 4);
    for volume in services.values().flat_map(|service| service["volumes"].as_array().unwrap()) {
        let source = volume["source"].as_str().unwrap();
        assert!(volume["type"] != "bind" || fs::exists(source).unwrap(), "{source}");
    }

    for config in fs::read_dir(checkout().join("deploy/compose/pilotlight")).unwrap() {
        check_config(config.unwrap().path().to_str().unwrap());
    }
    let mounted = tempfile::tempdir().unwrap();
    for (source, name) in
        [("deploy/compose/prometheus.yml", "prometheus.yml"), ("config/alerts.yml", "alerts.yml")]
    {
        fs::copy(checkout().join(source), mounted.path().join(name)).unwrap();
    }
    run(Command::new("promtool").current_dir(&mounted).args(["check", "config", "prometheus.yml"])).success();
}

#[test]
fn the_unit_and_compose_grant_the_capabilities_of_the_chart() {
    let chart =
        render("listen.port=9947", "DaemonSet")[0]["spec"]["template"]["spec"]["containers"][0]["securityContext"]
            ["capabilities"]["add"]
            .take();
    let compose = yaml(&read("deploy/compose/compose.yaml"));
    assert_eq!(compose["services"]["pilotlight"]["cap_add"], chart);

    let names = chart.as_array().unwrap().iter();
    let names: Vec<_> = names.map(|name| format!("CAP_{}", name.as_str().unwrap())).collect();
    let unit = read("deploy/systemd/pilotlight.service");
    for key in ["AmbientCapabilities", "CapabilityBoundingSet"] {
        assert!(unit.contains(&format!("\n{key}={}\n", names.join(" "))), "{key}");
    }
}

#[test]
fn the_plugin_explains_bad_usage_without_a_cluster() {
    let complaint = |arguments| in_checkout("deploy/kubectl-pilotlight", arguments).exits_with(2).stderr;
    assert!(complaint(&["serve"]).contains("Usage: kubectl pilotlight"));
    assert!(complaint(&["profile", "cpu"]).contains("--node NAME or --podname NAME"));
    assert!(complaint(&["profile", "cpu", "--node"]).contains("--node needs a value"));
}
