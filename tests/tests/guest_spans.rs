//! Results, spans and presets in the guests, whose kernels have fentry and kprobes.

mod spans_anywhere;

use std::fs;

use pilotlight_tests::{Exporter, Undo, assert_in_guest, private_workload, run_pilotlight, sh};
use serde_json::Value;
use spans_anywhere::{series, timed};

const MECHANISMS: [&str; 2] = ["fentry", "kprobe"];

fn in_kernel(flags: &[&str]) -> Value {
    assert_in_guest();
    let command = format!("{} opens", private_workload("shop_probes").display());
    run_pilotlight(&[&["latency", "-o", "json", "--cpu-per-core", "off", "-c", &command], flags].concat())
        .success()
        .json()
}

#[test]
fn a_kernel_functions_errors_go_by_their_names_whether_it_returns_a_number_or_a_pointer() {
    let binary = private_workload("shop_probes").display().to_string();
    let by_strace = sh(&format!("strace -e trace=openat {binary} opens 2>&1"));
    let (all, missing) = (by_strace.matches("openat(").count(), by_strace.matches("ENOENT").count());
    for mechanism in MECHANISMS {
        let numbers =
            series(&in_kernel(&["do_sys_openat2", "--by", "retval,arg0", "--mechanism", mechanism]));
        for expected in [format!("arg0=-100 retval=ENOENT: {missing}"), "arg0=-100 retval=ENOTDIR: 3".into()]
        {
            assert!(numbers.contains(&expected), "{mechanism}: {numbers:?}");
        }
        let pointers = series(&in_kernel(&["do_filp_open", "--by", "retval", "--mechanism", mechanism]));
        // execve opens the program and its loader too.
        let opened = all - missing - 3 + 2;
        assert_eq!(
            pointers,
            [
                format!("retval=ENOENT: {missing}"),
                "retval=ENOTDIR: 3".into(),
                format!("retval=pointer: {opened}")
            ]
        );
    }
}

#[test]
fn a_span_begins_or_ends_at_a_kernel_function_on_either_mechanism() {
    for mechanism in MECHANISMS {
        let flags = [
            "--from",
            "enqueue",
            "--to",
            "kernel:do_sys_openat2",
            "--by",
            "filename",
            "--mechanism",
            mechanism,
        ];
        let counts = timed("opens", &flags);
        assert!(counts["count"] == 20 && counts["mechanism"] == mechanism, "{counts}");
        let both = in_kernel(&[
            "--from",
            "do_sys_openat2",
            "--to",
            "do_filp_open",
            "--key",
            "dfd",
            "--by",
            "arg0",
            "--mechanism",
            mechanism,
        ]);
        assert!(both["count"].as_u64().unwrap() > 20 && both["count"] == both["calls"], "{both}");
    }
}

#[test]
fn a_glob_stands_for_several_kernel_functions() {
    let calls = |function| in_kernel(&[function])["count"].as_u64().unwrap();
    assert_eq!(calls("__x64_sys_?los?"), calls("__x64_sys_close"));
    assert_eq!(calls("__x64_sys_m*rotect"), calls("__x64_sys_mprotect"));
    assert!(
        run_pilotlight(&["latency", "tcp_*", "-t", "1"]).exits_with(1).stderr.contains("a probe takes 64")
    );
}

#[test]
fn the_disk_preset_counts_the_requests_that_the_device_does() {
    assert_in_guest();
    let device =
        sh("modprobe loop; truncate -s 16M /tmp/disk; losetup --find --show /tmp/disk").trim().to_owned();
    let _undo = Undo::shell(format!("losetup -d {device}"));
    let read = |file| fs::read_to_string(format!("/sys/block/{}/{file}", &device["/dev/".len()..])).unwrap();
    let completed = |field| read("stat").split_whitespace().nth(field).unwrap().parse::<f64>().unwrap();
    let exporter = Exporter::start("presets: [disk]\nlimits: {cpu: off, cpu_per_core: off}");
    let (reads, flushes) = (completed(0), completed(15));
    sh(&format!(
        "dd if={device} of=/dev/null bs=64k count=50 iflag=direct; dd if=/dev/zero of={device} bs=4k count=30 oflag=direct,dsync"
    ));
    let (metrics, number) = (exporter.metrics(), read("dev"));
    let counted = |kinds: &[&str]| -> f64 {
        let of = |kind| {
            metrics.sum(
                "pilotlight_probe_duration_seconds_count",
                &[("field_dev", number.trim()), ("field_rwbs", kind)],
            )
        };
        kinds.iter().map(|kind| of(kind)).sum()
    };
    assert_eq!(
        [counted(&["R", "RS"]), counted(&["WS", "WSF"]), counted(&["FF"])],
        [completed(0) - reads, 30.0, completed(15) - flushes]
    );
    assert_eq!(metrics.sum("pilotlight_lost_total", &[("source", "probes")]), 0.0);
}
