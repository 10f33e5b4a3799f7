//! pilotlight on a node with a real kubelet, containerd, Docker and Podman.

mod cluster;
mod docker;
mod helm_chart;
mod names;
mod plugin;

use pilotlight_tests::{Exporter, Signal};

/// The rows of `profile cpu`'s table, each as its cells and its frames.
fn rows(table: &str) -> Vec<(Vec<&str>, Vec<&str>)> {
    let mut rows: Vec<(Vec<&str>, Vec<&str>)> = Vec::new();
    for line in table.lines().skip(1) {
        match rows.last_mut() {
            Some((_, frames)) if line.starts_with(char::is_whitespace) => frames.push(line.trim()),
            _ => rows.push((line.split_whitespace().collect(), Vec::new())),
        }
    }
    rows
}

/// Holds a table to what `cat /dev/urandom` does in the kernel, in the place that `leading` names.
#[track_caller]
fn assert_reads_random_numbers(table: &str, header: &str, leading: &[&str]) {
    assert_eq!(
        table.lines().next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" "),
        header
    );
    let rows = rows(table);
    assert!(rows.iter().all(|(cells, _)| cells.starts_with(leading)), "{table}");
    let (cells, frames) = rows.last().expect("a row");
    assert_eq!(cells[cells.len() - 2], "cat", "{table}");
    assert!(frames[0].starts_with("entry_SYSCALL_64"), "{table}");
    assert!(frames.iter().any(|frame| frame.starts_with("get_random_bytes_user")), "{table}");
}

/// Call it while [`cluster::READ_RANDOM`] runs, which must not hold up the removal of the probe.
#[track_caller]
fn assert_stops_with_its_default_probe(mut exporter: Exporter) {
    assert_eq!(exporter.metrics().sum("pilotlight_probe_up", &[("probe", "net_rx_action")]), 1.0);
    exporter.stop(Signal::SIGTERM).success();
}

const POD_HEADER: &str = "K8S.NODE K8S.NAMESPACE K8S.POD K8S.CONTAINER PID COMM COUNT";
