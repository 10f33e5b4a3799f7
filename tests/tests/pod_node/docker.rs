//! Containers outside Kubernetes. These tests come first by name, so the cluster is not yet up.

use pilotlight_tests::{Exporter, Undo, run_pilotlight, sh, wait_until};

use crate::{
    assert_reads_random_numbers, assert_stops_with_its_default_probe,
    cluster::{READ_RANDOM, kit, start},
};

const HEADER: &str = "RUNTIME.CONTAINERNAME PID COMM COUNT";

#[test]
fn docker_and_podman_containers_go_by_their_names() {
    start("docker");
    let _stop = Undo::shell(
        "exec >/dev/null; docker rm -f random other; podman rm -f -t 0 third; kill $(cat /run/docker.pid)",
    );
    let image = format!("--network=none localhost/busybox:test sh -c '{READ_RANDOM}'");
    sh(&format!("for name in random other; do docker run --detach --cpus=0.3 --name=$name {image}; done"));
    sh(&format!("podman load --quiet --input {}", kit("busybox.tar").display()));
    sh(&format!("podman run --detach --cpus=0.3 --ulimit=host --name=third {image}"));

    let profile = |name, runtime| {
        let flags = ["--containername", name, "--runtimes", runtime];
        run_pilotlight(&[&["profile", "cpu", "-K", "--timeout", "3"], &flags[..]].concat()).success()
    };
    assert_reads_random_numbers(&profile("random", "docker").stdout, HEADER, &["random"]);
    assert_reads_random_numbers(&profile("third", "podman").stdout, HEADER, &["third"]);
    assert!(profile("third", "docker").stderr.contains("nothing on this node matched"));

    let exporter = Exporter::start("");
    wait_until("each container's samples", || {
        ["random", "other", "third"].iter().all(|name| {
            exporter.folded(&format!("/debug/pprof/profile?since=5m&comm=cat&container={name}")).total() > 0
        })
    });
    assert_stops_with_its_default_probe(exporter);
}
