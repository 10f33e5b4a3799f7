//! Histograms split by arguments and pods, and modules that load late.

use std::fs;

use pilotlight_tests::{Metrics, Undo, assert_in_guest, sh, wait_until, workload};

use crate::{MECHANISMS, driver::*, exporter_with, on_each_mechanism, start_calls};

fn count(metrics: &Metrics, labels: &[(&str, &str)]) -> f64 {
    metrics.histogram(DURATIONS, labels).count
}

#[test]
fn arguments_and_the_fields_they_lead_to_split_a_histogram() {
    let mut calls = start_calls();
    let mut entries =
        on_each_mechanism("vfs_read", "by: [count, file->f_mode, file->f_path.dentry->d_name.name]");
    entries.push("name: misspelt, function: vfs_read, by: file->f_mod".into());
    let exporter = exporter_with(&entries, Some(&calls));
    calls.run("read", 30, 3);
    calls.run("read", 50, 5);
    let metrics = exporter.metrics();
    for mechanism in MECHANISMS {
        let probe = format!("{mechanism}_vfs_read");
        let of_zero = |bytes| {
            [("probe", &*probe), ("arg_count", bytes), ("arg_file_f_path_dentry_d_name_name", "zero")]
        };
        assert_eq!(
            (count(&metrics, &of_zero("3")), count(&metrics, &of_zero("5"))),
            (30.0, 50.0),
            "{}",
            metrics.text
        );
        let series = metrics.matching(&format!("{DURATIONS}_count"), &of_zero("3"));
        let mode: u32 = series[0].label("arg_file_f_mode").parse().unwrap();
        assert_eq!(mode & 3, 1, "FMODE_READ without FMODE_WRITE");
    }
    assert!(status_of(&exporter, "misspelt")["error"].as_str().unwrap().contains("did you mean f_mode"));
}

#[test]
fn the_containers_of_a_pod_share_one_series() {
    assert_in_guest();
    let pod = "/sys/fs/cgroup/kubepods/besteffort/pod0b1c2d3e-1111-2222-3333-444455556666";
    let _remove =
        Undo::shell("find /sys/fs/cgroup/kubepods -depth -type d -delete; rm -r /var/log/containers");
    let entry = format!("function: tick, binary: {:?}, by: pod, max_series: 2", workload("calls"));
    let mut containers = ["a", "b", "c"].map(|letter| {
        let (id, calls) = (letter.repeat(64), start_calls());
        sh(&format!("mkdir -p {pod}/{id} /var/log/containers; ln -s none /var/log/containers/web_shop_{letter}-{id}.log"));
        fs::write(format!("{pod}/{id}/cgroup.procs"), calls.process.pid().to_string()).unwrap();
        calls
    });
    let exporter = exporter_with(&[entry], None);
    let in_pod = || count(&exporter.metrics(), &[("namespace", "shop"), ("pod", "web")]);
    containers[..2].iter_mut().for_each(|calls| _ = calls.run("tick", 10, 0));
    assert_eq!(in_pod(), 20.0);
    // The two had a series each. Once those are merged, there is room for the third.
    wait_until("the third container to join", || {
        containers[2].run("tick", 1, 0);
        in_pod() > 20.0
    });
    let before = in_pod();
    containers.iter_mut().for_each(|calls| _ = calls.run("tick", 10, 0));
    assert_eq!(in_pod(), before + 30.0);
}

#[test]
fn a_probe_attaches_when_its_module_loads_and_again_when_it_is_reloaded() {
    assert_in_guest();
    let _unload = Undo::shell("modprobe -r dummy");
    let entry = "function: dummy_change_carrier, module: dummy, by: [dev->name, new_carrier]";
    let exporter = exporter_with(&[format!("{entry}, mechanism: kprobe")], None);
    let status = || status_of(&exporter, "dummy_change_carrier");
    for round in [1.0, 2.0] {
        wait_until("the probe to wait", || {
            status()["error"].as_str().is_some_and(|error| error.contains("not loaded"))
        });
        sh("modprobe dummy numdummies=0; ip link add late0 up type dummy");
        wait_until("the probe to attach", || status()["symbol"] == "dummy:dummy_change_carrier");
        sh("ip link set late0 carrier off; ip link set late0 carrier on; ip link set late0 carrier off");
        let labels = [("arg_dev_name", "late0"), ("arg_new_carrier", "0")];
        assert_eq!(count(&exporter.metrics(), &labels), 2.0 * round);
        sh("modprobe -r dummy");
    }
    drop(exporter);

    sh("modprobe dummy numdummies=0; ip link add late0 up type dummy");
    let exporter = exporter_with(&[entry.into()], None);
    sh("ip link set late0 carrier off");
    assert_eq!(status_of(&exporter, "dummy_change_carrier")["mechanism"], "fentry");
    assert_eq!(count(&exporter.metrics(), &[("arg_dev_name", "late0")]), 1.0);
}
