//! Servers that do not empty their socket.

use std::{fs, io::Write, net::TcpStream, process::Command, thread::sleep, time::Duration};

use pilotlight_tests::{
    Cgroup, NetNamespace, Process, Signal, children_of, eventually, private_workload, run,
};

use super::{SECONDS, Scene, Truth, listening, sender, server, steadily};
use crate::traffic::kernel_counter;

pub const STOPPED: Scene = Scene { name: "dnsmasq_stopped", cause: "reader_stopped", stage: stopped };
pub const WORKER_STOPPED: Scene =
    Scene { name: "nginx_worker_stopped", cause: "reader_stopped", stage: worker_stopped };
pub const THROTTLED: Scene = Scene { name: "dnsmasq_throttled", cause: "reader_throttled", stage: throttled };
pub const STARVED: Scene = Scene { name: "dnsmasq_starved", cause: "reader_starved", stage: starved };
pub const ASLEEP: Scene = Scene { name: "redis_asleep", cause: "reader_blocked", stage: asleep };
pub const LOCKED_OUT: Scene = Scene { name: "thread_locked_out", cause: "reader_blocked", stage: locked_out };
pub const NAPPING: Scene = Scene { name: "thread_napping", cause: "reader_blocked", stage: napping };
pub const BUSY: Scene = Scene { name: "thread_busy", cause: "reader_busy", stage: busy };
pub const GO_BUSY: Scene = Scene { name: "goroutine_busy", cause: "reader_busy", stage: go_busy };
pub const BURSTS: Scene = Scene { name: "dnsmasq_bursts", cause: "socket_buffer_small", stage: bursts };
pub const BACKLOG: Scene = Scene { name: "nginx_bursts", cause: "listen_backlog_small", stage: backlog };

pub fn dnsmasq(pod: &NetNamespace) -> Process {
    let flags = "--keep-in-foreground --conf-file=/dev/null --pid-file --no-resolv --no-hosts --address=/test/192.0.2.1";
    listening(pod, server(pod, "dnsmasq").args(flags.split(' ')), 53)
}

/// With one worker, whose PID it returns too.
fn nginx(pod: &NetNamespace) -> (Process, u32, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let config = "daemon off; pid nginx.pid; events {} http { access_log off; server { listen 80 backlog=8; return 204; } }";
    fs::write(folder.path().join("nginx.conf"), config).unwrap();
    let master = listening(
        pod,
        server(pod, "nginx").args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path()),
        80,
    );
    let worker = eventually("the worker", || children_of(master.pid()).next());
    (master, worker, folder)
}

pub fn collector(pod: &NetNamespace, arguments: &[&str]) -> Process {
    listening(pod, pod.command(private_workload("collector")).arg("514").args(arguments), 514)
}

/// The server lives on for a moment, as a real one would.
fn truth(pod: &NetNamespace, counter: &str, pid: u32) -> Truth {
    sleep(Duration::from_millis(1500));
    Truth { packets: Some(kernel_counter(pod, counter)), pid: Some(pid), ..Truth::default() }
}

pub fn at_udp(pod: &NetNamespace, server: &Process) -> Truth {
    truth(pod, "UdpRcvbufErrors", server.pid())
}

fn stopped(pod: &NetNamespace) -> Truth {
    let server = dnsmasq(pod);
    server.signal(Signal::SIGSTOP);
    steadily("udp", pod, 53, 1000);
    server.signal(Signal::SIGCONT);
    at_udp(pod, &server).mentioning(&["dnsmasq (udp :53, netns ", &format!("kill -CONT {}", server.pid())])
}

fn worker_stopped(pod: &NetNamespace) -> Truth {
    let (_master, worker, _folder) = nginx(pod);
    let signal = |name: &str| run(Command::new("kill").args([name, &worker.to_string()])).success();
    signal("-STOP");
    steadily("tcp", pod, 80, 50);
    signal("-CONT");
    truth(pod, "TcpExtListenOverflows", worker).mentioning(&["nginx (tcp :80", "accept its connections"])
}

fn throttled(pod: &NetNamespace) -> Truth {
    let (cgroup, server) = (Cgroup::create(), dnsmasq(pod));
    cgroup.add(server.pid());
    cgroup.limit(5);
    steadily("udp", pod, 53, 20_000);
    assert!(cgroup.throttled_seconds() > SECONDS as f64 / 2.0);
    at_udp(pod, &server).mentioning(&["CPU quota of 0.05 cores ran out in"])
}

fn starved(pod: &NetNamespace) -> Truth {
    let victim = dnsmasq(pod);
    run(Command::new("renice").args(["19", &victim.pid().to_string()])).success();
    let hog = Process::spawn(Command::new("taskset").args(["-c", "1", "sha256sum", "/dev/zero"]));
    steadily("udp", pod, 53, 10_000);
    let rival = format!("sha256sum (pid {}", hog.pid());
    drop(hog);
    at_udp(pod, &victim).mentioning(&[&rival])
}

fn asleep(pod: &NetNamespace) -> Truth {
    let flags =
        ["--tcp-backlog", "8", "--save", "", "--protected-mode", "no", "--enable-debug-command", "yes"];
    let redis = listening(pod, server(pod, "redis-server").args(flags), 6379);
    let mut client = TcpStream::connect((pod.inner_address, 6379)).unwrap();
    write!(client, "DEBUG SLEEP {SECONDS}\r\n").unwrap();
    steadily("tcp", pod, 6379, 50);
    truth(pod, "TcpExtListenOverflows", redis.pid()).mentioning(&["slept in debugCommand", "nanosleep"])
}

/// Another thread of the program computes all the while, and is not to blame.
fn locked_out(pod: &NetNamespace) -> Truth {
    let mut server = collector(pod, &["0", "spin"]);
    server.send_line("lock");
    steadily("udp", pod, 514, 1000);
    server.send_line("unlock");
    at_udp(pod, &server).mentioning(&["slept in append_to_journal", "futex"])
}

/// Its sleeps are too short to be profiled, unlike its wait for packets afterwards.
fn napping(pod: &NetNamespace) -> Truth {
    let server = collector(pod, &["-400"]);
    steadily("udp", pod, 514, 4000);
    at_udp(pod, &server)
}

fn busy(pod: &NetNamespace) -> Truth {
    let server = collector(pod, &["2000"]);
    steadily("udp", pod, 514, 2000);
    at_udp(pod, &server).mentioning(&["mostly in parse_record", "read_packets"])
}

fn go_busy(pod: &NetNamespace) -> Truth {
    let server = listening(pod, &mut pod.command(private_workload("collector_go")), 514);
    steadily("udp", pod, 514, 4000);
    at_udp(pod, &server).mentioning(&["main.parseRecord"])
}

fn bursts(pod: &NetNamespace) -> Truth {
    let server = dnsmasq(pod);
    let size =
        pod.sh("ss -Hlnum src 0.0.0.0:53").split_once(",rb").unwrap().1.split(',').next().unwrap().to_owned();
    run(&mut sender(0, "joined", (pod.inner_address, 53), 1000, Duration::from_millis(700))).success();
    at_udp(pod, &server).mentioning(&[&format!("{size} bytes"), "net.core.rmem_default"])
}

/// The client has the server's CPU for the moment of each burst.
fn backlog(pod: &NetNamespace) -> Truth {
    let (_master, worker, _folder) = nginx(pod);
    let client = sender(1, "tcp", (pod.inner_address, 80), 40, Duration::from_millis(400));
    run(Command::new("nice").args(["-n", "-20"]).arg(client.get_program()).args(client.get_args())).success();
    truth(pod, "TcpExtListenOverflows", worker).mentioning(&["backlog of 8 connections", "somaxconn"])
}
