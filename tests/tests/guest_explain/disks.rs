//! A data folder on a real file system that freezes, and that loses its power.

use pilotlight_tests::{Exporter, Signal, Undo, assert_in_guest, sh, wait_until};

#[test]
fn a_frozen_disk_stops_only_the_storing_and_a_power_cut_loses_nothing_that_was_stored() {
    assert_in_guest();
    sh(
        "modprobe loop; mkdir -p /run/disk /run/after; truncate -s 32M /run/disk.img; mkfs.ext4 -q /run/disk.img; mount /run/disk.img /run/disk",
    );
    let _undo = Undo::shell(
        "fsfreeze -u /run/disk 2>/dev/null; umount -l /run/disk /run/after; rm /run/disk.img /run/after.img",
    );
    let serve = |folder: &str| {
        Exporter::start_with("window: 1s", &["--comm", "no-such-program", "--data-dir", folder])
    };
    let windows =
        |exporter: &Exporter| exporter.get("/windows").ok().json()["windows"].as_array().unwrap().clone();
    let is_up = |exporter: &Exporter| exporter.metrics().value("pilotlight_storage_up", &[]) == 1.0;
    let mut first = serve("/run/disk/data");
    wait_until("some windows", || windows(&first).len() >= 2);

    sh("fsfreeze -f /run/disk");
    wait_until("the disk to be missed", || !is_up(&first));
    let measured = windows(&first);
    assert!(measured.len() >= 10 && first.log().contains("the disk has not answered"), "{}", first.log());
    sh("fsfreeze -u /run/disk");
    let stored = || std::fs::read_dir("/run/disk/data/windows").unwrap().count();
    wait_until("the missed windows", || is_up(&first) && stored() > measured.len() + 1);

    // The copy has what has reached the disk, and nothing of the file system's cache.
    first.stop(Signal::SIGKILL);
    sh("cp /run/disk.img /run/after.img; mount /run/after.img /run/after");
    assert!(windows(&serve("/run/after/data")).starts_with(&measured));
}
