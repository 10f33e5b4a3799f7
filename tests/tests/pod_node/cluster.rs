//! The guest's Kubernetes, which starts with the first test that needs it and ends with the guest.

use std::{fs, path::PathBuf, process::Command, sync::LazyLock, time::Duration};

use pilotlight_tests::{Process, assert_in_guest, checkout, eventually_within, run, target_dir};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// Kubernetes is slow under emulation.
pub const LONG: Duration = Duration::from_secs(600);
pub const READ_RANDOM: &str = "cat /dev/urandom >/dev/null";
/// For an exporter beside that `cat`. Removing an fentry probe waits until each task has slept or been
/// seen in user code, and busybox's hardly leaves `sendfile`.
pub const NO_PROBES: &str = "window: 1s\ndefault_probes: false\n";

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

/// Runs kubectl with these words, and returns its output.
#[track_caller]
pub fn kubectl(words: &str) -> String {
    *STARTED;
    run(Command::new("kubectl").args(words.split(' '))).success().stdout
}

/// An object, as the API server has it.
#[track_caller]
pub fn get(words: &str) -> Value {
    serde_json::from_str(&kubectl(&format!("get --output=json {words}"))).unwrap()
}

/// Has kubectl `create` or `replace` an object.
#[track_caller]
pub fn submit(verb: &str, object: &Value) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, object.to_string()).unwrap();
    kubectl(&format!("{verb} --validate=false --filename={}", file.path().display()));
}

/// A running pod, deleted on drop.
pub struct Pod {
    /// Its name and namespace, for kubectl.
    pub words: String,
    pub address: String,
}

impl Pod {
    /// There is no scheduler, so this puts the pod on the node.
    pub fn start(namespace: &str, name: &str, mut template: Value) -> Self {
        (template["apiVersion"], template["kind"]) = ("v1".into(), "Pod".into());
        (template["metadata"]["name"], template["metadata"]["namespace"]) = (name.into(), namespace.into());
        template["spec"]["nodeName"] = "guest".into();
        template["spec"]["terminationGracePeriodSeconds"] = 1.into();
        submit("create", &template);
        let mut pod = Self { words: format!("--namespace={namespace} {name}"), address: String::new() };
        pod.address = eventually_within(LONG, name, || {
            let status = get(&format!("pod {}", pod.words))["status"].take();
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
        kubectl(&format!("logs {}", self.words))
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        let _ = Command::new("kubectl").args(["delete", "pod"]).args(self.words.split(' ')).output();
    }
}

/// The chart with everything switched on, beside the Operator's own definitions and the Secret.
pub static CHART: LazyLock<()> = LazyLock::new(|| {
    kubectl(&format!("create --filename={}", kit("definitions").display()));
    kubectl("wait --for=condition=Established --timeout=100s customresourcedefinitions --all");
    kubectl(&format!("create --validate=strict --filename={}", kit("chart.yaml").display()));
    kubectl("create secret generic scrape --namespace=pilotlight --from-literal=token=sesame");
});
