//! The guest's Kubernetes, which starts with the first test that needs it and ends with the guest.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Command,
    sync::LazyLock,
    thread,
    time::Duration,
};

use pilotlight_tests::{
    Process, assert_in_guest, checkout, eventually_within,
    http::{self, Response},
    run, target_dir, wait_until,
};
use serde_json::{Value, json};

/// Kubernetes is slow under emulation.
pub const LONG: Duration = Duration::from_secs(600);
/// Busybox's `cat` hardly ever leaves `sendfile`. Removing an fentry probe waits until each task has slept or
/// been seen in user code, so an exporter that used one beside it would not stop.
pub const READ_RANDOM: &str = "cat /dev/urandom >/dev/null";
/// Where the API has the chart's objects for the Prometheus Operator.
pub const MONITORING: &str = "/apis/monitoring.coreos.com/v1/namespaces/pilotlight";
/// The `kubectl proxy` of `start.sh`.
const API: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8001);

/// A file that `tests/prepare/pod_node` made.
pub fn kit(name: &str) -> PathBuf {
    target_dir().join("pod_node").join(name)
}

/// Runs `start.sh` for `docker` or `cluster`.
pub fn start(what: &str) {
    assert_in_guest();
    let mut script = Command::new(checkout().join("tests/tests/pod_node/start.sh"));
    Process::spawn(script.arg(kit("")).arg(what)).wait_within(LONG).success();
}

static STARTED: LazyLock<()> = LazyLock::new(|| start("cluster"));

/// The API server's answer to a GET, whatever its status.
#[track_caller]
fn ask(path: &str) -> Response {
    *STARTED;
    http::get(API, path).unwrap()
}

/// The object at a path of the API.
#[track_caller]
pub fn get(path: &str) -> Value {
    ask(path).ok().json()
}

/// Creates an object with a POST, or replaces one with a PUT.
#[track_caller]
pub fn submit(method: &str, path: &str, object: &Value) {
    *STARTED;
    let headers = [("content-type", "application/json")];
    let response = http::request(API, method, path, &headers, object.to_string().as_bytes()).unwrap();
    assert!((200..300).contains(&response.status), "{}", response.text());
}

/// Whether the API server would take a pod into a namespace, or else its answer.
pub fn admission(namespace: &str, template: &Value) -> Result<(), String> {
    let pod = json!({"metadata": {"name": "trial"}, "spec": template["spec"]}).to_string();
    let (path, headers) =
        (format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), [("content-type", "application/json")]);
    let response = http::request(API, "POST", &path, &headers, pod.as_bytes()).unwrap();
    if response.status == 201 { Ok(()) } else { Err(response.text()) }
}

/// A running pod, deleted on drop.
pub struct Pod {
    path: String,
    pub address: String,
}

impl Pod {
    /// There is no scheduler, so this puts the pod on the node.
    pub fn start(namespace: &str, name: &str, mut template: Value) -> Self {
        (template["apiVersion"], template["kind"]) = ("v1".into(), "Pod".into());
        (template["metadata"]["name"], template["metadata"]["namespace"]) = (name.into(), namespace.into());
        template["spec"]["nodeName"] = "guest".into();
        template["spec"]["terminationGracePeriodSeconds"] = 1.into();
        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        submit("POST", &pods, &template);
        let mut pod = Self { path: format!("{pods}/{name}"), address: String::new() };
        pod.address = eventually_within(LONG, name, || {
            let status = get(&pod.path)["status"].take();
            let container = &status["containerStatuses"][0];
            assert!(container["restartCount"].as_u64().unwrap_or(0) == 0, "{status:#}\n{}", pod.log());
            let address = status["podIP"].as_str().filter(|_| container["ready"] == true);
            address.map(str::to_owned).ok_or(status)
        });
        pod
    }

    /// A pod whose container `main` runs a shell script, on a third of a CPU.
    pub fn running(name: &str, script: &str) -> Self {
        let container = json!({"name": "main", "image": "localhost/busybox:test", "command": ["sh", "-c", script],
            "resources": {"limits": {"cpu": "300m"}}});
        Self::start("default", name, json!({"spec": {"containers": [container]}}))
    }

    pub fn log(&self) -> String {
        ask(&format!("{}/log", self.path)).ok().text()
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        let _ = http::request(API, "DELETE", &self.path, &[], &[]);
        let is_gone = || http::get(API, &self.path).is_ok_and(|response| response.status == 404);
        if !thread::panicking() {
            wait_until("the pod to go", is_gone);
        }
    }
}

/// The chart with everything switched on, beside the Operator's own definitions and the Secret.
pub static CHART: LazyLock<()> = LazyLock::new(|| {
    let definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
    for file in fs::read_dir(kit("definitions")).unwrap() {
        let text = fs::read_to_string(file.unwrap().path()).unwrap();
        let definition: Value = serde_yaml::from_str(&text).unwrap();
        submit("POST", definitions, &definition);
        let plural = definition["spec"]["names"]["plural"].as_str().unwrap();
        wait_until(plural, || ask(&format!("{MONITORING}/{plural}")).status == 200);
    }
    run(Command::new("kubectl").args(["create", "--validate=strict", "--filename"]).arg(kit("chart.yaml")))
        .success();
    let secret = json!({"metadata": {"name": "scrape"}, "stringData": {"token": "sesame"}});
    submit("POST", "/api/v1/namespaces/pilotlight/secrets", &secret);
    // There is no controller to take up the quota.
    let path = "/api/v1/namespaces/pilotlight/resourcequotas/pilotlight";
    let mut quota = get(path);
    quota["status"] = json!({"hard": quota["spec"]["hard"], "used": {"pods": "0"}});
    submit("PUT", &format!("{path}/status"), &quota);
});
