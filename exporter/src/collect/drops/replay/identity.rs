//! Whose a dropped packet is.

use super::*;
use crate::collect::drops::{classify::Cause, read::namespaces::VictimIds, stacks};

/// The `pod` of the metric, and the `service_name` of the stack.
fn victim(node: &Node, netns_inode: u64, socket_cgroup: u64) -> [String; 2] {
    let ids =
        VictimIds { netns_inode, netns_cookie: netns_inode as u32, netns_has_ended: false, socket_cgroup };
    let victim = node.reader.namespaces.victim(ids, node.clock.now());
    let site = Arc::new(Site::counted("SOCKET_RCVBUFF", &victim));
    let cause = Cause::new(&site.reason, "", site.direction, &BTreeMap::new());
    let dropped =
        Dropped { packets: 1, cause, victim: site.victim.clone(), socket: None, site, is_overflow: false };
    let labels = stacks::counted(&dropped, "").labels;
    assert_eq!(labels.get("pod"), victim.location.pod);
    [victim.location.pod, labels.get("service_name").to_owned()]
}

fn unit(name: &str) -> Workload {
    Workload { unit: name.to_owned(), ..Workload::default() }
}

#[test]
fn in_a_pod_the_victim_is_the_sockets_container_else_one_that_is_not_the_sandbox() {
    for sandbox in ["", "0123456789ab"] {
        let node = Node::new();
        let inode = node.start_process(100, "a", Workload::in_pod("shop", "web", sandbox));
        node.start_process(101, "a", Workload::in_pod("kube-system", "cni", "plugin"));
        node.start_process(102, "a", Workload::in_pod("shop", "web", "nginx"));
        node.start_process(103, "a", Workload::in_pod("shop", "web", "redis"));
        assert_eq!(victim(&node, inode, 103), ["web", "shop/redis"]);
        assert_eq!(victim(&node, inode, 0), ["web", "shop/nginx"]);
        assert_eq!(victim(&node, inode, 101), ["web", "shop/nginx"], "a visitor's socket");
    }
}

#[test]
fn a_pod_goes_by_its_own_name_until_its_first_container_starts() {
    let mut node = Node::new();
    let inode = node.start_process(100, "a", Workload::in_pod("shop", "web", ""));
    node.read();
    assert_eq!(victim(&node, inode, 0), ["web", "web"]);
    node.start_process(101, "a", Workload::in_pod("shop", "web", "nginx"));
    node.window();
    assert_eq!(victim(&node, inode, 0), ["web", "shop/nginx"]);
}

#[test]
fn on_the_host_the_victim_is_the_sockets_unit_or_pod_else_the_kernel() {
    let node = Node::new();
    let host = node.reader.namespaces.node.inode;
    let owners =
        [unit("dnsmasq.service"), Workload::in_pod("kube-system", "proxy-x", "proxy"), unit("a.scope")];
    node.cgroups.0.lock().extend((1..).zip(owners.map(Arc::new)));
    assert_eq!(victim(&node, host, 1), ["", "dnsmasq"]);
    assert_eq!(victim(&node, host, 2), ["proxy-x", "kube-system/proxy"]);
    assert_eq!(victim(&node, host, 3), ["", "kernel"]);
    assert_eq!(victim(&node, host, 0), ["", "kernel"]);
}

#[test]
fn a_drop_in_a_namespace_that_no_reading_has_seen_finds_its_name_and_its_container() {
    let mut node = Node::new();
    node.read();
    node.wait(1);
    let inode = node.start_process(100, "a", Workload::in_container("redis"));
    fs::create_dir_all(node.path("run/netns")).unwrap();
    fs::hard_link(node.path("a"), node.path("run/netns/blue")).unwrap();
    assert_eq!(victim(&node, inode, 0), ["", "redis"]);
    node.set_received(100, 4);
    node.read();
    assert_eq!(node.sum(OFFERED, &[("netns", "blue")]), 4.0);
}
