//! Source lines of kernel code, from the debug files of the 6.1 guest's kernel.

use pilotlight_tests::{cache_dir, guest_kernel, sh};

use crate::{time_opens, time_sleeps};

#[track_caller]
fn debug_file(name: &str) -> String {
    let kernel = guest_kernel();
    let file = cache_dir().join(format!("kernel-debug/{}_{}/{name}", kernel.package, kernel.version));
    assert!(file.is_file(), "{} is missing; tests/prepare/guest_lines fetches it", file.display());
    file.display().to_string()
}

#[test]
fn twelve_nfs_opens_are_followed_by_line() {
    let module = debug_file("nfsd.ko");
    let report = time_opens(&["--debuginfo", &module]);
    // binutils reads the same debug file: each line is one that it finds in the function.
    let known = sh(&format!(
        "objdump --disassemble=nfsd4_open --line-numbers --inlines {module} | grep -o 'nfs4proc.c:[0-9]*'"
    ));
    for line in report.lines() {
        assert!(line["file"].as_str().unwrap().ends_with("fs/nfsd/nfs4proc.c"), "{line}");
        assert!(known.lines().any(|known| known == format!("nfs4proc.c:{}", line["line"])), "{line}");
    }
}

#[test]
fn a_core_function_that_sleeps_is_timed_by_line() {
    let sleep = time_sleeps(&["--debuginfo", &debug_file("vmlinux")]);
    assert!(sleep["file"].as_str().is_some_and(|file| file.ends_with("kernel/time/hrtimer.c")), "{sleep}");
}
