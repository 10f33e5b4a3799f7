//! Pods' names on the stacks that pilotlight takes when it runs on the node itself.

use pilotlight_tests::{Exporter, eventually, run_pilotlight};

use crate::{
    POD_HEADER, assert_reads_random_numbers, assert_stops_with_its_default_probe,
    cluster::{Pod, READ_RANDOM},
};

#[test]
fn a_pod_is_profiled_alone_by_the_command_and_by_an_exporter_that_was_waiting_for_it() {
    let _other = Pod::running("other", READ_RANDOM);
    let exporter = Exporter::start("targets: {namespaces: [default], pods: [random]}");
    let _random = Pod::running("random", READ_RANDOM);

    let table = run_pilotlight(&["profile", "cpu", "--podname", "random", "-K", "--timeout", "5"]).success();
    assert_reads_random_numbers(&table.stdout, POD_HEADER, &["guest", "default", "random", "main"]);

    let profile = |labels: &str| exporter.folded(&format!("/debug/pprof/profile?since=10m&{labels}"));
    let labelled = eventually("the pod's samples", || {
        let labelled = profile("node=guest&namespace=default&pod=random&container=main&comm=cat");
        (labelled.total() >= 20).then_some(labelled)
    });
    assert!(labelled.share(|stack| stack.has("get_random_bytes_user_[k]")) > 0.5, "{labelled}");
    assert_eq!(profile("pod=other").total() + profile("comm=kubelet").total(), 0);
    assert_stops_with_its_default_probe(exporter);
}
