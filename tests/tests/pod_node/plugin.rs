//! `kubectl pilotlight`, against the guest's cluster.

use std::{env, net::UdpSocket, os::unix::process::CommandExt, process::Command, thread, time::Duration};

use nix::{sys::signal::killpg, unistd::Pid};
use pilotlight_tests::{Process, Signal, checkout, wait_until};

use crate::{
    POD_HEADER, assert_reads_random_numbers,
    cluster::{CHART, LONG, Pod, READ_RANDOM, get},
};

/// In a process group of its own, as under a shell.
pub fn plugin(words: &str) -> Process {
    *CHART;
    let path = format!("{}:{}", checkout().join("deploy").display(), env::var("PATH").unwrap());
    Process::spawn(
        Command::new("kubectl").arg("pilotlight").args(words.split(' ')).env("PATH", path).process_group(0),
    )
}

fn await_clean_up() {
    wait_until("the plugin's pod to go", || {
        !get("/api/v1/namespaces/pilotlight/pods").to_string().contains("pilotlight-run")
    });
}

#[test]
fn it_finds_the_pods_node_and_ctrl_c_gives_the_result_and_cleans_up() {
    let _random = Pod::running("random", READ_RANDOM);
    let mut run = plugin("profile cpu --podname random -K");
    run.wait_for_stderr("pilotlight: running");
    thread::sleep(Duration::from_secs(3));
    killpg(Pid::from_raw(run.pid() as i32), Signal::SIGINT).unwrap();
    let table = run.wait().success().stdout;
    assert_reads_random_numbers(&table, POD_HEADER, &["guest", "default", "random", "main"]);
    await_clean_up();

    assert!(
        plugin("profile cpu --podname absent").wait().exits_with(1).stderr.contains("no pod called absent")
    );
}

#[test]
fn it_times_the_blocks_of_net_rx_action_on_a_chosen_node() {
    let mut run = plugin("lines kernel net_rx_action --node guest --timeout 3 -o json");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    pilotlight_tests::eventually_within(LONG, "the run", || {
        socket.send_to(b"x", "127.0.0.1:9").unwrap();
        if run.is_running() { Err(run.stderr()) } else { Ok(()) }
    });
    let report = run.wait().success().json();
    assert!(
        report["calls"].as_u64().unwrap() > 0 && report["lines"].as_array().unwrap().len() > 5,
        "{report}"
    );
    await_clean_up();
}
