//! `pilotlight drops`.

use std::{net::UdpSocket, process::Command, thread, time::Duration};

use pilotlight_tests::{
    NetNamespace, Process, Signal, pilotlight_binary, run_pilotlight, start_one_shot, wait_until,
};
use serde_json::{Value, json};

use super::traffic::*;

#[test]
fn the_command_says_so_if_its_target_dropped_nothing() {
    let idle = Process::spawn(Command::new("sleep").arg("600"));
    let result = run_pilotlight(&["drops", "-t", "1", "--pid", &idle.pid().to_string()]).success();
    assert!(result.stderr.contains("no drops were counted"), "{}", result.stderr);
}

#[test]
fn a_target_that_has_ended_but_is_not_reaped_has_no_namespace_and_so_no_drops() {
    let pod = NetNamespace::create();
    let script = "import os, signal; os.fork() or (open('/proc/self/comm', 'w').write('pl-ended'), exit()); \
                  os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT); print('ready', flush=True); signal.pause()";
    let mut parent = Process::spawn(Command::new("python3").args(["-c", script]));
    parent.wait_for_stdout("ready");
    let mut command = start_one_shot(&["drops", "--comm", "pl-ended"]);
    // The packets that a closed socket held are dropped in no known namespace, after a grace period.
    drop(clogged_socket(&pod));
    thread::sleep(Duration::from_secs(1));
    let result = command.stop(Signal::SIGINT).success();
    assert!(result.stderr.contains("no drops were counted"), "{}", result.stdout);
}

#[test]
fn the_command_splits_drops_by_port_owner_and_peer() {
    let pod = NetNamespace::create();
    let _server = deaf(&pod, "dnsmasq", "udp", 53);
    flood("udp", pod.inner_address, 53, 20);
    let mut command = start_one_shot(&[
        "drops",
        "--by",
        "netns,reason,port,comm,peer",
        "--cpu-per-core",
        "off",
        "-o",
        "json",
    ]);
    flood("udp", pod.inner_address, 53, 300);
    pod.enter(|| {
        flood("udp", "::1", 53, 70);
        UdpSocket::bind("127.0.0.7:0").unwrap().send_to(b"x", "127.0.0.1:5353").unwrap();
    });
    let result = command.stop(Signal::SIGINT).success().json();
    let rows: Vec<&Value> =
        result["drops"].as_array().unwrap().iter().filter(|row| row["netns"] == *pod.name).collect();
    let lost = |peer: &str, count| json!({"netns": pod.name, "reason": "SOCKET_RCVBUFF", "port": "53", "comm": "dnsmasq", "peer": peer, "count": count});
    let refused =
        json!({"netns": pod.name, "reason": "NO_SOCKET", "port": "5353", "peer": "127.0.0.7", "count": 1});
    assert_eq!(rows, [&lost(&pod.outer_address.to_string(), 300), &lost("::1", 70), &refused]);
}

#[test]
fn with_a_target_the_command_shows_its_sockets_and_its_namespace_with_their_stacks() {
    let [pod, other] = [(); 2].map(|()| NetNamespace::create());
    let [(target, _), _neighbour] =
        [("dnsmasq", 53), ("statsd", 8125)].map(|(name, port)| deaf(&pod, name, "udp", port));
    let mut command =
        start_one_shot(&["drops", "--stacks", "--cpu-per-core", "off", "--pid", &target.pid().to_string()]);
    for (to, port, packets) in
        [(&pod, 53, 100), (&pod, 8125, 100), (&pod, CLOSED_PORT, 500), (&other, CLOSED_PORT, 9)]
    {
        flood("udp", to.inner_address, port, packets);
    }
    let text = command.stop(Signal::SIGINT).success().stdout;
    let (table, stacks) = text.split_once("\n\n").unwrap();
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    let lost = socket_drops(&pod, 53).to_string();
    assert_eq!(rows.len(), 3, "{text}");
    assert_eq!(
        [rows[1][0], rows[1][2], rows[2][0], rows[2][2]],
        [&lost, "SOCKET_RCVBUFF", "500", "NO_SOCKET"],
        "{text}"
    );
    assert!(
        rows[0].ends_with(&["PROTOCOL", "PORT", "COMM"]) && rows[1].ends_with(&["udp", "53", "dnsmasq"]),
        "{text}"
    );
    let stacks = pilotlight_tests::Folded::parse(stacks);
    assert_eq!(stacks.count(|stack| stack.has("[udp:53 dnsmasq]")).to_string(), lost, "{text}");
    assert_eq!(stacks.count(|stack| stack.comm == "[NO_SOCKET]"), 500, "{text}");
}

#[test]
fn a_target_named_by_a_thread_has_its_own_losses_on_a_port_that_it_shares() {
    let pod = NetNamespace::create();
    let servers = [("pl-target", "127.0.0.1", 100), ("pl-other", "127.0.0.2", 300)];
    let _running = servers.map(|(name, address, _)| deaf_as(&pod, ["threads", name, "udp", address], 53));
    let mut command = start_one_shot(&["drops", "--comm", "pl-target-io", "--by", "comm", "-o", "json"]);
    pod.enter(|| servers.map(|(_, address, packets)| flood("udp", address, 53, packets)));
    let result = command.stop(Signal::SIGINT).success().json();
    let owned: Vec<&Value> =
        result["drops"].as_array().unwrap().iter().filter(|row| row["comm"].is_string()).collect();
    assert_eq!(owned, [&json!({"comm": "pl-target", "count": drops_at(&pod, "udp", "127.0.0.1") as u64})]);
}

#[test]
fn on_a_terminal_the_command_shows_a_table_while_it_runs() {
    let pod = NetNamespace::create();
    let (server, _) = deaf(&pod, "dnsmasq", "udp", 53);
    let line = format!("exec {} drops --by port,comm --pid {}", pilotlight_binary().display(), server.pid());
    let mut terminal = Process::spawn(
        Command::new("script")
            .args(["--quiet", "--return", "--command", &line, "/dev/null"])
            .env_remove("TERM"),
    );
    terminal.wait_for_stdout("pilotlight: running");
    flood("udp", pod.inner_address, 53, 100);
    let lost = socket_drops(&pod, 53).to_string();
    wait_until("the live table", || {
        let screen = terminal.stdout();
        let words: Vec<_> = screen.split_whitespace().collect();
        words.windows(4).any(|row| [row[0], row[2], row[3]] == [&lost, "53", "dnsmasq"])
    });
    terminal.send_line("\x03");
    terminal.wait().success();
}
