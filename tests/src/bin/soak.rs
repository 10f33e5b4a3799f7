//! Runs the default config under process and pod churn, and fails unless memory and descriptors stay flat.

use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

use pilotlight_tests::{Exporter, Process, assert_in_guest, workload};

/// Pods as the kubelet lays them out: a cgroup, a log link, a network namespace and a veth. Each
/// runs a new copy of a program, a few short processes and some packets to a closed port.
const CHURN: &str = r#"
mkdir -p /var/log/containers /var/log/pods
for ((n = 1; ; n++)); do
    id=$(printf %064x $n) uid=$(printf %08x-0000-0000-0000-000000000000 $n)
    pod=/sys/fs/cgroup/kubepods/besteffort/pod$uid
    mkdir -p $pod/$id /var/log/pods/soak_pod-${n}_$uid
    : >/var/log/containers/pod-${n}_soak_app-$id.log
    { cat $CHAIN; echo $n; } >/tmp/app$n
    chmod +x /tmp/app$n
    unshare --net bash -c "echo \$\$ >$pod/$id/cgroup.procs
        ip link add eth0 up type veth peer name soak$n netns $$; ip link set lo up
        /tmp/app$n libc 300
        for i in 1 2 3 4 5; do /bin/echo x >/dev/udp/127.0.0.1/9; done 2>/dev/null
        sleep 3"
    rmdir $pod/$id $pod /var/log/pods/soak_*
    rm /var/log/containers/*_soak_* /tmp/app$n
done"#;
/// Growth between the second quarter of the run and the last that still counts as flat.
const MEMORY_SLACK: f64 = 1.5 * 1024.0 * 1024.0;
const DESCRIPTOR_SLACK: f64 = 8.0;

fn main() {
    assert_in_guest();
    let minutes: u64 =
        std::env::args().nth(1).and_then(|minutes| minutes.parse().ok()).expect("usage: soak MINUTES");
    // Short enough to be full, and to expire, early in the run.
    let exporter = Exporter::start("history: 2m\ndrops: {forget_after: 1m}");
    let mut churn = Process::spawn(Command::new("bash").args(["-ec", CHURN]).env("CHAIN", workload("chain")));
    let (start, mut readings) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_secs(60 * minutes) {
        thread::sleep(Duration::from_secs(15));
        assert!(churn.is_running(), "the churn has stopped");
        let metrics = exporter.metrics();
        let named = exporter
            .folded("/debug/pprof/profile?since=1m&namespace=soak")
            .count(|stack| stack.has("library_calls"));
        let memory = metrics.value("process_resident_memory_bytes", &[])
            + metrics.value("pilotlight_bpf_map_bytes", &[]);
        let descriptors = exporter.descriptor_count();
        readings.push([memory, descriptors as f64, named as f64]);
        if readings.len() % 8 == 0 {
            let minute = start.elapsed().as_secs() / 60;
            println!(
                "minute {minute:3}: {:.1} MiB, {descriptors} descriptors, {named} named samples of pods",
                memory / 1048576.0
            );
        }
    }
    let median = |quarter: usize, column: usize| {
        let quarter = &readings[readings.len() * quarter / 4..readings.len() * (quarter + 1) / 4];
        let mut values: Vec<_> = quarter.iter().map(|reading| reading[column]).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    let [memory, descriptors] = [0, 1].map(|column| median(3, column) - median(1, column));
    println!(
        "from the second quarter to the last: {:+.2} MiB, {descriptors:+} descriptors",
        memory / 1048576.0
    );
    assert!(median(3, 2) > 0.0, "new pods are no longer named");
    assert!(memory < MEMORY_SLACK && descriptors < DESCRIPTOR_SLACK, "the exporter grew");
}
