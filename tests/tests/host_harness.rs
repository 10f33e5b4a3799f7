//! The harness's own promises, on which every other suite leans.

use std::net::UdpSocket;
use std::path::Path;
use std::process::Command;

use pilotlight_tests::{NetNamespace, Process, checkout, run, wait_until};

#[test]
fn a_dropped_process_takes_its_descendants_with_it() {
    let mut shell = Process::spawn(Command::new("sh").args(["-c", "sleep 600 & echo pid $!; wait"]));
    let line = shell.wait_for_stdout("pid ");
    let program = format!("/proc/{}/exe", &line[4..]);
    assert!(Path::new(&program).exists());
    drop(shell);
    wait_until("the grandchild to die", || !Path::new(&program).exists());
}

#[test]
fn a_namespace_is_reachable_over_its_link_and_leaves_nothing_behind() {
    let namespace = NetNamespace::create();
    let receiver = namespace.enter(|| UdpSocket::bind((namespace.inner_address, 0)).unwrap());
    receiver.set_read_timeout(Some(pilotlight_tests::PATIENCE)).unwrap();
    let sender = UdpSocket::bind((namespace.outer_address, 0)).unwrap();
    sender.send_to(b"hello", receiver.local_addr().unwrap()).unwrap();
    assert_eq!(receiver.recv(&mut [0; 16]).unwrap(), 5);

    let interface = Path::new("/sys/class/net").join(&namespace.outer_interface);
    drop(namespace);
    assert!(!interface.exists());
}

#[test]
fn a_guest_passes_on_output_and_exit_code_and_cannot_change_this_machine() {
    let directory = tempfile::tempdir().unwrap();
    let script = "touch written; uname -r; echo complaint >&2; exit 7";
    let mut runner = Command::new(checkout().join("tests/guest/run"));
    runner.current_dir(&directory).args(["6.12", "sh", "-ec", script]);
    let finished = run(&mut runner).exits_with(7);
    assert!(finished.stdout.starts_with("6.12."), "{finished:?}");
    assert!(finished.stderr.ends_with("complaint\n"), "{finished:?}");
    assert!(!directory.path().join("written").exists());
}
