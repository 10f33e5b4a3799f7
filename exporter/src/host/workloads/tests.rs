//! Nodes of each runtime and layout, as directory trees. Real ones are in `tests/tests/pod_*`.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;

use super::*;

const UID: &str = "0b5f3a52-7c1e-4d0a-9a57-2f6f1c9e8d41";
const ID: &str = "5d41402abc4b2a76b9719d911017c5925d41402abc4b2a76b9719d911017c592";
const OTHER_ID: &str = "7d793037a0760186574b0282f2f435e77d793037a0760186574b0282f2f435e7";

struct Node {
    root: TempDir,
    hierarchy: &'static str,
}

impl Node {
    fn with_hierarchy(hierarchy: &'static str, marker: &str) -> Self {
        let root = TempDir::new().unwrap();
        let node = Self { root, hierarchy };
        node.write(&format!("{hierarchy}/{marker}"), "");
        node
    }

    fn unified() -> Self {
        Self::with_hierarchy("sys/fs/cgroup", "cgroup.controllers")
    }

    fn v1() -> Self {
        Self::with_hierarchy("sys/fs/cgroup/pids", "tasks")
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn write(&self, path: &str, content: impl ToString) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content.to_string()).unwrap();
    }

    fn directory(&self, path: &str) -> u64 {
        fs::create_dir_all(self.path(path)).unwrap();
        fs::metadata(self.path(path)).unwrap().ino()
    }

    fn cgroup(&self, path: &str) -> u64 {
        self.directory(&format!("{}/{path}", self.hierarchy))
    }

    fn pod_container(&self, id: &str) -> u64 {
        self.cgroup(&format!("kubepods/burstable/pod{UID}/{id}"))
    }

    fn docker_container(&self, data: &str, id: &str, name: &str) {
        let config = json!({"Config": {"Env": ["KEY=x"], "Labels": null}, "Name": format!("/{name}")});
        self.write(&format!("{data}/containers/{id}/config.v2.json"), config);
    }

    fn workloads(&self) -> Workloads {
        Workloads::discover(&Host::at(self.root.path()))
    }

    fn names(&self, id: u64) -> String {
        names(&self.workloads().of_cgroup(id))
    }
}

fn names(workload: &Workload) -> String {
    format!("{}/{}/{}", workload.namespace, workload.pod, workload.container)
}

fn targets(json: serde_json::Value) -> Targets {
    serde_json::from_value(json).unwrap()
}

fn matching(workloads: &Workloads, json: serde_json::Value) -> Vec<u64> {
    let cgroups = workloads.matching(&targets(json));
    cgroups.iter().map(|cgroup| cgroup.id).collect()
}

fn after(seconds: u64) -> Instant {
    Instant::now() + Duration::from_secs(seconds)
}

#[test]
fn the_kubelets_logs_name_a_container_on_either_layout() {
    for (node, controller) in [(Node::unified(), None), (Node::v1(), Some("pids"))] {
        let id = node.pod_container(ID);
        node.write(&format!("var/log/containers/web-0_shop_side-car-{ID}.log"), "");
        assert_eq!(node.names(id), "shop/web-0/side-car");
        assert_eq!(node.workloads().controller(), controller);
    }
}

#[test]
fn containerd_names_a_container_before_the_kubelet_does() {
    let node = Node::unified();
    let id = node.pod_container(ID);
    node.write(
        &format!("run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io/{ID}/config.json"),
        json!({"process": {"env": ["KEY=x"]}, "annotations": {
            "io.kubernetes.cri.container-name": "app",
            "io.kubernetes.cri.sandbox-name": "web-0",
            "io.kubernetes.cri.sandbox-namespace": "shop",
        }}),
    );
    assert_eq!(node.names(id), "shop/web-0/app");
}

#[test]
fn cri_o_names_containers_and_leaves_the_sandbox_to_the_pod() {
    let node = Node::unified();
    let slice = format!("kubepods.slice/kubepods-pod{}.slice", UID.replace('-', "_"));
    for (id, container, expected) in [(ID, "app", "shop/web-0/app"), (OTHER_ID, "POD", "shop/web-0/")] {
        let cgroup = node.cgroup(&format!("{slice}/crio-{id}.scope/container"));
        node.write(
            &format!("run/containers/storage/overlay-containers/{id}/userdata/config.json"),
            json!({"annotations": {
                "io.kubernetes.container.name": container,
                "io.kubernetes.pod.name": "web-0",
                "io.kubernetes.pod.namespace": "shop",
            }}),
        );
        assert_eq!(node.names(cgroup), expected);
    }
}

#[test]
fn docker_is_found_under_its_configured_data_root() {
    let node = Node::unified();
    let id = node.cgroup(&format!("system.slice/docker-{ID}.scope"));
    node.write("etc/docker/daemon.json", json!({"data-root": "/srv/docker"}));
    node.docker_container("srv/docker", ID, "cache");
    assert_eq!(node.names(id), "//cache");
}

#[test]
fn rootless_podman_is_found_in_its_users_home() {
    let node = Node::unified();
    let id = node.cgroup(&format!("user.slice/user-1000.slice/user@1000.service/libpod-{ID}.scope"));
    node.write("etc/passwd", "root:x:0:0::/root:/bin/sh\ndev:x:1000:1000::/home/dev:/bin/sh\n");
    node.write(
        "home/dev/.local/share/containers/storage/overlay-containers/containers.json",
        json!([{"id": OTHER_ID, "names": ["other"]}, {"id": ID, "names": ["db"]}]),
    );
    assert_eq!(node.names(id), "//db");
}

#[test]
fn a_pod_inside_a_kind_node_is_billed_to_that_container() {
    let node = Node::unified();
    let id = node.cgroup(&format!("docker/{OTHER_ID}/kubepods/pod{UID}/{ID}"));
    node.docker_container("var/lib/docker", OTHER_ID, "kind-worker");
    assert_eq!(node.names(id), "//kind-worker");
}

#[test]
fn a_broken_file_leaves_the_short_id_until_the_name_appears() {
    let node = Node::unified();
    let id = node.cgroup(&format!("docker/{ID}"));
    node.write(&format!("var/lib/docker/containers/{ID}/config.v2.json"), "{\"Name\": \"/ca");
    let workloads = node.workloads();
    assert_eq!(workloads.of_cgroup(id).container, "5d41402abc4b");
    node.docker_container("var/lib/docker", ID, "cache");
    assert_eq!(workloads.index.lock().workload(id, after(61)).unwrap().container, "cache");
}

#[test]
fn a_later_cgroup_is_picked_up_and_forgotten_some_time_after_its_end() {
    let node = Node::unified();
    let workloads = node.workloads();
    let id = node.cgroup("system.slice/backup.service");
    let mut index = workloads.index.lock();
    assert_eq!(index.workload(id, after(10)).unwrap().unit, "backup.service");

    fs::remove_dir(node.path("sys/fs/cgroup/system.slice/backup.service")).unwrap();
    assert!(!index.select(after(20), |_, _| true).contains(&id));
    assert_eq!(index.workload(id, after(21)).unwrap().unit, "backup.service");
    index.select(after(100), |_, _| true);
    assert_eq!(index.workload(id, after(101)), None);
}

#[test]
fn targets_of_different_kinds_must_all_hold() {
    let node = Node::unified();
    let pod = node.cgroup(&format!("kubepods/burstable/pod{UID}"));
    let (app, proxy) = (node.pod_container(ID), node.pod_container(OTHER_ID));
    node.cgroup("system.slice/web-0.service");
    node.directory(&format!("var/log/pods/shop_web-0_{UID}"));
    node.write(&format!("var/log/containers/web-0_shop_app-{ID}.log"), "");
    node.write(&format!("var/log/containers/web-0_shop_proxy-{OTHER_ID}.log"), "");
    let workloads = node.workloads();
    let mut whole_pod = [pod, app, proxy];
    whole_pod.sort_unstable();

    assert_eq!(matching(&workloads, json!({"pods": ["web-0", "absent"]})), whole_pod);
    assert_eq!(matching(&workloads, json!({"pods": ["web-*"]})), whole_pod);
    assert_eq!(matching(&workloads, json!({"namespaces": ["*"]})), whole_pod);
    assert_eq!(matching(&workloads, json!({"namespaces": ["shop"], "containers": ["app"]})), [app]);
    assert_eq!(matching(&workloads, json!({"containers": [&OTHER_ID[..16]]})), [proxy]);
    assert!(matching(&workloads, json!({"pods": ["web"]})).is_empty());
    assert!(matching(&workloads, json!({"namespaces": ["bank"], "pods": ["web-0"]})).is_empty());
}

#[test]
fn runtimes_narrow_the_search() {
    let node = Node::unified();
    let in_docker = node.cgroup(&format!("docker/{ID}"));
    node.docker_container("var/lib/docker", ID, "app");
    node.pod_container(OTHER_ID);
    node.write(&format!("var/log/containers/web-0_shop_app-{OTHER_ID}.log"), "");
    let only_docker = node.workloads();
    only_docker.set_runtimes(&["docker".to_owned()]);
    assert_eq!(matching(&node.workloads(), json!({"containers": ["app"]})).len(), 2);
    assert_eq!(matching(&only_docker, json!({"containers": ["app"]})), [in_docker]);
}

#[test]
fn on_a_hybrid_node_a_path_is_sought_in_both_hierarchies() {
    let node = Node::v1();
    let v1 = Cgroup { id: node.cgroup("batch"), v1: true };
    let unified = Cgroup { id: node.directory("sys/fs/cgroup/unified/batch"), v1: false };
    let workloads = node.workloads();
    assert_eq!(workloads.resolve("/batch"), [v1, unified]);
    assert_eq!(workloads.resolve("/sys/fs/cgroup/pids/batch"), [v1]);
    assert_eq!(workloads.resolve("/sys/fs/cgroup/unified/batch/"), [unified]);
    assert_eq!(workloads.resolve("/sys/fs/cgroup/memory/batch"), [v1, unified]);
    assert_eq!(workloads.resolve("/absent"), []);
    let memberships = "3:cpu,cpuacct:/a\n2:pids:/b:c\n0::/d\n";
    assert_eq!(workloads.hierarchy.path_in(memberships), Some("/b:c"));
}

#[test]
fn a_private_cgroup_namespace_still_gives_each_process_its_cgroup() {
    let (node, container) = (Node::unified(), Node::unified());
    let (own, neighbour) = (node.pod_container(ID), node.pod_container(OTHER_ID));
    node.write(&format!("sys/fs/cgroup/kubepods/burstable/pod{UID}/{ID}/cgroup.procs"), "7\n");
    for (link, to) in
        [("1/root", node.root.path()), ("1/ns/mnt", "mnt:[1]".as_ref()), ("self/ns/mnt", "mnt:[2]".as_ref())]
    {
        let link = container.path("proc").join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(to, link).unwrap();
    }
    let workloads = container.workloads();
    let mut index = workloads.index.lock();
    assert_eq!(index.find_process(7, "/", after(0)), Some(own));
    assert_eq!(index.find_process(8, &format!("/../{OTHER_ID}"), after(0)), Some(neighbour));
    assert_eq!(index.find_process(9, "/../../gone", after(0)), None);
}
