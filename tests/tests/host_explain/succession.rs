//! Pods that end while they lose packets, and whose namespace's inode the next one takes over at once.

mod alone {
    use std::{fs, os::unix::fs::MetadataExt, thread::sleep, time::Duration};

    use pilotlight_tests::{Exporter, NetNamespace, eventually};

    use crate::{
        explain_anywhere::{await_windows, now},
        traffic::{deaf, kernel_counter, send},
    };

    fn inode_of(pod: &NetNamespace) -> u64 {
        fs::metadata(format!("/run/netns/{}", pod.name)).unwrap().ino()
    }

    #[test]
    fn no_pod_gets_the_packets_the_process_or_the_evidence_of_another() {
        let exporter = Exporter::start_with("", &["--pid", &std::process::id().to_string()]);
        let (mut inode, mut staged) = (None, Vec::new());
        for (index, tenths) in [25, 25, 25, 2, 2, 2, 2, 25].into_iter().enumerate() {
            // The kernel frees an inode a moment after the namespace's end, and gives out the lowest.
            let pod = eventually("the same inode", || {
                sleep(Duration::from_millis(100));
                Some(NetNamespace::create())
                    .filter(|pod| inode_of(pod) <= *inode.get_or_insert(inode_of(pod)))
            });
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
        await_windows(&exporter, now() + 1.0);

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
