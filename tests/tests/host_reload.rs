//! A reload applies every key or none, and the history and the counters survive it.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, UdpSocket},
    process::Command,
    sync::mpsc,
    thread,
    time::{SystemTime, UNIX_EPOCH},
};

use pilotlight_tests::*;

const SAMPLES: &str = "pilotlight_cpu_samples_total";

/// A workload under a name that no other process has.
struct Spinner {
    name: String,
    process: Process,
    _folder: tempfile::TempDir,
}

impl Spinner {
    fn start() -> Self {
        let (name, folder) = (unique_name("spin"), tempfile::tempdir().unwrap());
        copy_program(workload("deep_spin"), folder.path().join(&name));
        Self { process: Process::spawn(&mut Command::new(folder.path().join(&name))), name, _folder: folder }
    }

    /// A config that samples it alone, with more keys for `cpu`.
    fn config(&self, cpu: &str) -> String {
        format!("targets: {{pids: [{}]}}\ncpu: {{frequency: 499, {cpu}}}\n", self.process.pid())
    }
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64()
}

/// The stacks of one kind from now on, once there are 20.
fn next_stacks(exporter: &Exporter, route: &str) -> Folded {
    eventually("20 stacks", || {
        let stacks = exporter.folded(&format!("/debug/pprof/{route}?seconds=1"));
        Some(stacks.filter(|stack| stack.has("descend"))).filter(|stacks| stacks.total() >= 20)
    })
}

fn kept_samples(exporter: &Exporter, comm: &str) -> u64 {
    exporter.folded(&format!("/debug/pprof/profile?since=1h&comm={comm}")).total()
}

#[test]
fn new_targets_take_the_place_of_the_old_whose_history_stays() {
    let (first, second) = (Spinner::start(), Spinner::start());
    let exporter = Exporter::start(&format!("window: 200ms\n{}", first.config("")));
    wait_until("samples of the first", || kept_samples(&exporter, &first.name) >= 20);
    assert_eq!(kept_samples(&exporter, &second.name), 0);

    let counted = exporter.metrics().sum(SAMPLES, &[]);
    exporter
        .reload(&format!("window: 200ms\ncpu: {{frequency: 499}}\ntargets: {{comms: [{}]}}", second.name))
        .ok();
    let reloaded = now();
    assert!(exporter.metrics().sum(SAMPLES, &[]) >= counted);
    exporter.await_windows(reloaded);
    let (of_first, of_second) = (kept_samples(&exporter, &first.name), kept_samples(&exporter, &second.name));
    wait_until("samples of the second", || kept_samples(&exporter, &second.name) >= of_second + 50);
    assert!(of_first >= 20);
    assert_eq!(kept_samples(&exporter, &first.name), of_first);
}

#[test]
fn the_cpu_keys_change_how_stacks_are_taken_and_named() {
    let spinner = Spinner::start();
    let config = |cpu| spinner.config(cpu) + "events: [{match: sys_enter_getppid, stacks: true}]";
    let exporter = Exporter::start(&config(""));
    let is_whole = |stack: &FoldedStack| stack.has_chain(&["main", "descend"]);
    let is_inlined = |stack: &FoldedStack| stack.has("inlined_work");
    let before = next_stacks(&exporter, "profile");
    assert!(before.count(is_whole) == 0 && before.count(is_inlined) > 0, "{before}");
    assert_eq!(next_stacks(&exporter, "events").count(is_whole), 0);

    exporter.reload(&config("stack_bytes: 256KiB, source_lines: false")).ok();
    let after = next_stacks(&exporter, "profile");
    assert!(after.share(is_whole) == 1.0 && after.count(is_inlined) == 0, "{after}");
    assert_eq!(next_stacks(&exporter, "events").share(is_whole), 1.0);

    let counted = exporter.metrics().sum(SAMPLES, &[]);
    exporter.reload(&config("enabled: false")).ok();
    assert_eq!(exporter.folded("/debug/pprof/profile?seconds=1").total(), 0);
    assert!(exporter.metrics().sum(SAMPLES, &[]) >= counted);
    exporter.reload(&config("")).ok();
    next_stacks(&exporter, "profile");
    assert_eq!(exporter.metrics().sum("pilotlight_lost_total", &[("reason", "source_gone")]), 0.0);
}

#[test]
fn the_kernel_gets_the_new_frequency() {
    let spinner = Spinner::start();
    let exporter = Exporter::start(&spinner.config(""));
    next_stacks(&exporter, "profile");
    exporter.reload(&spinner.config("").replace("499", "1")).ok();
    // A timer of 1 Hz ticks at most three times in two seconds, on each CPU.
    let most = 3 * thread::available_parallelism().unwrap().get() as u64;
    assert!(exporter.folded("/debug/pprof/profile?seconds=2").total() <= most);
    assert_eq!(exporter.status()["cpu"]["frequency"], 1);
}

#[test]
fn window_history_node_and_limits_apply_at_once() {
    let spinner = Spinner::start();
    let exporter = Exporter::start(&format!("window: 10m\n{}", spinner.config("")));
    next_stacks(&exporter, "profile");
    assert_eq!(kept_samples(&exporter, &spinner.name), 0);

    let keys = "window: 200ms\nnode: renamed\nlimits: {memory: 100MiB}\n";
    exporter.reload(&format!("{keys}{}", spinner.config(""))).ok();
    wait_until("the window that was open", || kept_samples(&exporter, &spinner.name) >= 20);
    wait_until("the new name", || exporter.folded("/debug/pprof/profile?since=1h&node=renamed").total() > 0);
    let metrics = exporter.metrics();
    assert_eq!(metrics.value("pilotlight_memory_limit_bytes", &[]), f64::from(100 << 20));
    assert_eq!(metrics.value("pilotlight_node_info", &[("nodename", "renamed")]), 1.0);
    assert!(metrics.value("pilotlight_history_seconds", &[]) > 1.0);

    exporter.reload(&format!("{keys}history: 400ms\n{}", spinner.config(""))).ok();
    wait_until("a shorter history", || exporter.metrics().value("pilotlight_history_seconds", &[]) < 0.7);
    assert!(!exporter.log().contains("restart"), "{}", exporter.log());
}

#[test]
fn the_windows_say_what_was_dropped_before_and_after_a_reload() {
    let (spinner, namespace) = (Spinner::start(), NetNamespace::create());
    let config =
        |window| format!("window: {window}\nlimits: {{cpu: off, cpu_per_core: off}}\n{}", spinner.config(""));
    let exporter = Exporter::start(&config("300ms"));
    let send = |packets| {
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        (0..packets).for_each(|_| assert_eq!(socket.send_to(b"x", (namespace.inner_address, 9)).unwrap(), 1));
    };
    let dropped = |from: f64, until: f64| -> f64 {
        let filter =
            format!("metric=pilotlight_packet_drops_total&reason=NO_SOCKET&netns={}", namespace.name);
        let answer = exporter.get(&format!("/windows?from={from}&until={until}&{filter}")).ok().json();
        let windows = answer["windows"].as_array().unwrap().iter();
        let increases = windows.flat_map(|window| window["increases"].as_array().unwrap());
        increases.map(|increase| increase["amount"].as_f64().unwrap()).sum()
    };
    let start = now();
    send(70);
    wait_until("the first burst", || dropped(start, now()) == 70.0);
    let between = now();
    exporter.reload(&config("200ms")).ok();
    exporter.await_windows(between + 0.3);
    let later = now();
    send(30);
    wait_until("the second burst", || dropped(later, now()) == 30.0);
    assert_eq!(dropped(start, between), 70.0);
    let labels = [("reason", "NO_SOCKET"), ("netns", &namespace.name)];
    assert_eq!(exporter.metrics().sum("pilotlight_packet_drops_total", &labels), 100.0);

    // The manual lists exactly the counters that windows record.
    let refusal = exporter.get("/windows?metric=pilotlight_cpu_samples_total").text();
    let manual = fs::read_to_string(checkout().join("docs/http.md")).unwrap();
    let mut listed: Vec<_> = manual.lines().filter_map(|row| row.strip_prefix("| `pilotlight_")).collect();
    for counter in refusal.split_once("one of ").unwrap().1.trim().split(", ") {
        let row = listed.iter().position(|row| format!("pilotlight_{row}").starts_with(counter));
        listed.remove(row.expect(counter));
    }
    assert_eq!(listed, [""; 0]);
}

#[test]
fn an_empty_file_cannot_turn_authentication_off_and_a_config_that_does_is_logged() {
    let exporter = Exporter::start_with("server: {bearer_token: sesame}", &["--comm", &unique_name("no")]);
    let reload = |config: &str| {
        fs::write(exporter.config_path(), config).unwrap();
        exporter.post("/-/reload", &[("authorization", "Bearer sesame")], &[])
    };
    for blank in ["", "\r\n"] {
        let refusal = reload(blank).text();
        assert!(refusal.contains("the file is empty, which would turn off authentication;"), "{refusal}");
        assert_eq!(exporter.get("/status").status, 401);
    }
    reload("{}").ok();
    exporter.get("/status").ok();
    wait_until("the warning", || exporter.log().contains("the new config turns off authentication"));
    reload("").ok();
}

#[test]
fn a_listed_process_that_has_ended_does_not_stand_in_the_way_of_a_new_one() {
    let (first, second) = (Spinner::start(), Spinner::start());
    let exporter = Exporter::start(&format!("window: 200ms\n{}", first.config("")));
    let both = format!("pids: [{}, ", first.process.pid());
    drop(first);
    exporter.reload(&format!("window: 200ms\n{}", second.config("").replace("pids: [", &both))).ok();
    wait_until("samples of the second", || kept_samples(&exporter, &second.name) >= 20);
}

/// A Pyroscope that takes everything, and passes on the bodies.
fn back_end() -> (String, mpsc::Receiver<Vec<u8>>) {
    let (listener, (bodies, received)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let mut request = BufReader::new(&client);
            let head = (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let length =
                head.filter_map(|line| line.strip_prefix("content-length: ")?.parse::<usize>().ok()).sum();
            let mut body = vec![0; length];
            let _ = request.read_exact(&mut body).map(|()| bodies.send(body));
            let _ = (&client).write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
        }
    });
    (format!("export: {{pyroscope: {{url: 'http://{address}', compression: none}}}}\n"), received)
}

#[test]
fn pushes_follow_the_new_back_end_and_labels_and_keep_their_counts() {
    let (spinner, (first, to_first), (second, to_second)) = (Spinner::start(), back_end(), back_end());
    let config = |export: &str, team| {
        format!("window: 200ms\nlabels: {{team: {team}}}\n{export}{}", spinner.config(""))
    };
    let next_push = |bodies: &mpsc::Receiver<Vec<u8>>| {
        String::from_utf8_lossy(&bodies.recv_timeout(PATIENCE).unwrap()).into_owned()
    };
    let exporter = Exporter::start(&config("", "none"));
    let requests = || exporter.metrics().sum("pilotlight_sink_requests_total", &[("sink", "pyroscope")]);

    exporter.reload(&config(&first, "crimson")).ok();
    (0..5).for_each(|_| assert!(next_push(&to_first).contains("crimson")));
    let before = requests();
    exporter.reload(&config(&second, "indigo")).ok();
    assert!(before >= 4.0 && requests() >= before);
    let push = next_push(&to_second);
    assert!(push.contains("indigo") && !push.contains("crimson"));

    exporter.reload(&config("", "none")).ok();
    wait_until("no sinks", || exporter.status()["sinks"] == serde_json::json!([]));
}

#[test]
fn the_server_moves_and_takes_new_credentials_and_a_refused_reload_changes_nothing() {
    let (spinner, other, folder) = (Spinner::start(), Spinner::start(), tempfile::tempdir().unwrap());
    let (old, new, file) = (http::free_address(), http::free_address(), folder.path().join("pilotlight.yml"));
    fs::write(&file, format!("listen: '{old}'\n{}", spinner.config(""))).unwrap();
    let _exporter = Process::spawn(pilotlight(&["serve", "--config"]).arg(&file));
    wait_until("/-/ready", || http::get(old, "/-/ready").is_ok_and(|answer| answer.status == 200));
    let reload = |config: String| {
        fs::write(&file, format!("window: 1s\nnode: renamed\nlimits: {{memory: 100MiB}}\n{config}")).unwrap();
        http::request(old, "POST", "/-/reload", &[], &[]).unwrap()
    };
    let settings = |status: serde_json::Value| {
        [&status["node"], &status["history"]["window_seconds"], &status["cpu"]["frequency"]].map(Clone::clone)
    };
    let at_start = settings(http::get(old, "/status").unwrap().ok().json());

    let (taken, changed) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), other.config("").replace("499", "251"));
    let (port, guarded) = (taken.local_addr().unwrap(), "server: {bearer_token: open-sesame}\n");
    for (config, cause) in [
        (format!("listen: '{port}'\n{guarded}{changed}"), "is in use"),
        (format!("listen: '{new}'\n{guarded}targets: {{pids: [4194304]}}"), "no process has the PID 4194304"),
        (
            format!("listen: '{new}'\n{changed}server: {{bearer_token_file: /no/such/token}}"),
            "/no/such/token",
        ),
        (
            format!(
                "listen: '{new}'\n{changed}export: {{pyroscope: {{url: 'https://127.0.0.1:1', tls: {{ca_file: /no/ca}}}}}}"
            ),
            "/no/ca",
        ),
    ] {
        let refusal = reload(config);
        assert!(refusal.status >= 400 && refusal.text().contains(cause), "{}", refusal.text());
        assert_eq!(settings(http::get(old, "/status").unwrap().ok().json()), at_start);
        wait_until("the new port to be closed", || http::get(new, "/-/ready").is_err());
    }
    eventually("the old target's stacks alone", || {
        let stacks = http::get(old, "/debug/pprof/profile?seconds=1&format=folded").unwrap().ok().text();
        assert!(!stacks.contains(&other.name), "{stacks}");
        stacks.contains(&spinner.name).then_some(())
    });

    reload(format!("listen: '{new}'\n{guarded}{changed}")).ok();
    wait_until("the old port to be closed", || http::get(old, "/-/ready").is_err());
    assert_eq!(http::get(new, "/status").unwrap().status, 401);
    let status =
        http::request(new, "GET", "/status", &[("authorization", "Bearer open-sesame")], &[]).unwrap();
    assert_eq!(settings(status.ok().json()), [serde_json::json!("renamed"), 1.0.into(), 251.into()]);
}
