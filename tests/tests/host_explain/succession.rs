//! Pods that end while they lose packets, and whose namespace's inode the next one takes over at once.

mod alone {
    use std::{fs, net::UdpSocket, os::unix::fs::MetadataExt, thread::sleep, time::Duration};

    use pilotlight_tests::{Exporter, NetNamespace, eventually};

    use crate::{
        explain_anywhere::now,
        traffic::{deaf, kernel_counter, send},
    };

    fn inode_of(pod: &NetNamespace) -> u64 {
        fs::metadata(format!("/run/netns/{}", pod.name)).unwrap().ino()
    }

    /// The kernel frees an inode a moment after the namespace's end, and gives out the lowest.
    fn successor(inode: &mut Option<u64>) -> NetNamespace {
        eventually("the same inode", || {
            sleep(Duration::from_millis(100));
            Some(NetNamespace::create()).filter(|pod| inode_of(pod) <= *inode.get_or_insert(inode_of(pod)))
        })
    }

    #[test]
    fn no_pod_gets_the_qdisc_of_another_as_its_evidence() {
        let exporter = Exporter::start_with("", &["--pid", &std::process::id().to_string()]);
        let mut inode = None;
        let staged = [3000, 4000, 5000].map(|limit| {
            let pod = successor(&mut inode);
            // As in a cluster, each pod's interface has the same name.
            pod.sh(&format!("ip link set {} down name eth0 && ip link set eth0 up", pod.inner_interface));
            pod.sh(&format!("tc qdisc add dev eth0 root tbf rate 200kbit burst 2000 limit {limit}"));
            let socket = pod.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
            for _ in 0..600 {
                let _ = socket.send_to(&[0; 1000], (pod.outer_address, 9));
                sleep(Duration::from_millis(5));
            }
            (pod.name.clone(), limit)
        });
        exporter.await_windows(now() + 1.0);

        let report = exporter.get("/explain").ok().json();
        for (netns, limit) in staged {
            let mut findings = report["findings"].as_array().unwrap().iter();
            let own = findings.find(|own| own["victim"]["netns"] == *netns && own["cause"] == "qdisc_full");
            let evidence = own.map(|own| own["evidence"].to_string()).unwrap_or_default();
            assert!(evidence.contains(&format!("limit is {limit} bytes")), "{netns}: {report:#}");
        }
    }

    #[test]
    fn no_pod_gets_the_packets_the_process_or_the_evidence_of_another() {
        let exporter = Exporter::start_with("", &["--pid", &std::process::id().to_string()]);
        let (mut inode, mut staged) = (None, Vec::new());
        for (index, tenths) in [25, 25, 25, 2, 2, 2, 2, 25].into_iter().enumerate() {
            let pod = successor(&mut inode);
            let comm = format!("server{index}");
            let (server, _) = deaf(&pod, &comm, "udp", 5353);
            for _ in 0..tenths {
                send(pod.inner_address, 5353, 300);
                sleep(Duration::from_millis(100));
            }
            staged.push((
                pod.name.clone(),
                comm,
                server.pid(),
                kernel_counter(&pod, "UdpRcvbufErrors"),
                tenths > 2,
            ));
        }
        exporter.await_windows(now() + 1.0);

        let report = exporter.get("/explain").ok().json();
        let findings =
            || report["findings"].as_array().unwrap().iter().filter(|own| own["victim"]["port"] == 5353);
        let packets = |finding: &serde_json::Value| finding["packets"].as_f64().unwrap();
        for (netns, comm, pid, lost, has_lasted) in &staged {
            let own: Vec<_> = findings().filter(|own| own["victim"]["netns"] == **netns).collect();
            let found: f64 = own.iter().map(|own| packets(own)).sum();
            assert!(found == *lost || (!has_lasted && found == 0.0), "{netns} lost {lost}: {report:#}");
            for finding in &own {
                let victim = &finding["victim"];
                let is_own = (victim["comm"] == **comm || victim["comm"].is_null())
                    && (victim["pid"] == *pid || victim["pid"].is_null());
                assert!(
                    is_own && (!has_lasted || finding["cause"] == "reader_blocked"),
                    "{comm}: {report:#}"
                );
            }
        }
        assert_eq!(
            findings().map(packets).sum::<f64>(),
            staged.iter().map(|own| own.3).sum::<f64>(),
            "{report:#}"
        );
    }
}
