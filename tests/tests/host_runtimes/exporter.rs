//! What the exporter does for all runtimes, tried on one or two.

use std::{fs, io::Write, net::TcpStream, process::Command, thread, time::Duration};

use pilotlight_tests::{
    Exporter, Folded, FoldedStack, PATIENCE, Process, Signal, Undo, eventually, eventually_within, http,
    run_pilotlight, sh, start_one_shot, unique_name, wait_until, workload,
};

use crate::books::{PYTHON, assert_share};

const INTERPRETER: &str = "_PyEval_EvalFrameDefault";
/// Other tests flood the machine, and the budget would answer that.
const UNLIMITED: &str = "window: 500ms\nlimits: {cpu: off, cpu_per_core: off}\n";

fn watching(process: &Process, config: &str) -> Exporter {
    Exporter::start_with(&format!("{UNLIMITED}{config}"), &["--pid", &process.pid().to_string()])
}

fn next_second(exporter: &Exporter) -> Folded {
    exporter.folded("/debug/pprof/profile?seconds=1")
}

/// All CPU samples so far.
fn history(exporter: &Exporter) -> Folded {
    next_second(exporter);
    exporter.folded("/debug/pprof/profile?since=10m")
}

fn is_in_post(stack: &FoldedStack) -> bool {
    stack.has_chain(&["serve", "Books.post"])
}

#[test]
fn at_the_default_rate_a_script_that_lives_200_ms_is_named_once_its_interpreter_has_been_seen() {
    let mut shell =
        Process::spawn(Command::new("sh").args(["-c", r#"while read -r line; do eval "$line"; done"#]));
    let (exporter, books) = (watching(&shell, ""), PYTHON.command(""));
    shell.send_line(&format!("{books} callback 1 </dev/null >/dev/null; echo seen"));
    shell.wait_for_stdout("seen");
    shell.send_line(&format!(
        "for i in $(seq 30); do {books} chain 0.2 </dev/null >/dev/null; done; echo over"
    ));
    shell.wait_for_stdout("over");
    // Their time outside `serve` is spent on starting and ending.
    let samples = history(&exporter).filter(|stack| stack.comm == "python3" && !stack.has("callback"));
    let (named, unnamed) =
        (samples.count(is_in_post), samples.count(|stack| stack.has("[python]") || stack.has(INTERPRETER)));
    println!("brief scripts: {named} samples in the chain, and {unnamed} with an unnamed function");
    assert!(named >= 70 && unnamed <= named / 10, "{named} and {unnamed}\n{samples}");
}

#[test]
fn a_process_that_is_first_sampled_while_descriptors_run_out_is_named_afterwards() {
    is_named_after_a_shortage(&[1, 2, 2, 2]);
}

#[test]
fn a_process_whose_mappings_could_not_be_read_is_counted_and_named_afterwards() {
    is_named_after_a_shortage(&[]);
}

fn is_named_after_a_shortage(steps: &[usize]) {
    let mut books = PYTHON.start("", "chain 600");
    let exporter = watching(&books, "");
    exporter.forbid_descriptors();
    books.send_line("");
    wait_until("the warning", || exporter.log().contains("files cannot be opened: Too many open files"));
    // Each step lets it get further before it fails. It cannot be asked anything meanwhile.
    for spare in steps {
        exporter.limit_descriptors(*spare);
        thread::sleep(Duration::from_millis(1100));
    }
    exporter.limit_descriptors(100);
    eventually_within(PATIENCE, "named stacks", || {
        let profile = next_second(&exporter);
        let is_right = |stack: &FoldedStack| stack.has_chain(&["_start", "serve", "Books.post"]);
        if profile.total() >= 3 && profile.share(is_right) == 1.0 { Ok(()) } else { Err(profile) }
    });
    assert!(exporter.metrics().sum("pilotlight_lost_total", &[("reason", "unreadable")]) > 0.0);
}

#[test]
fn a_reload_switches_a_runtime_off_and_on_and_shows_its_dispatch() {
    let mut books = PYTHON.start("", "chain 600");
    books.send_line("");
    let exporter = watching(&books, "");
    let await_only = |config: &str, expected: &dyn Fn(&FoldedStack) -> bool| {
        exporter.reload(&format!("{UNLIMITED}{config}")).ok();
        eventually_within(PATIENCE, config, || {
            let profile = next_second(&exporter);
            if profile.total() >= 3 && profile.share(expected) == 1.0 { Ok(()) } else { Err(profile) }
        });
    };
    await_only("", &|stack| is_in_post(stack) && !stack.has(INTERPRETER));
    let found = &exporter.status()["runtimes"][0];
    assert_eq!((&found["runtime"], &found["supported"]), (&"python".into(), &true.into()), "{found}");
    assert_eq!(found["version"], sh("/usr/bin/python3 -V | cut -c8-11").trim());
    await_only("cpu: {runtimes: [jvm]}", &|stack| !is_in_post(stack) && stack.has(INTERPRETER));
    await_only("cpu: {dispatch_frames: true}", &|stack| {
        stack.has_chain(&["PyEval_EvalCode", INTERPRETER, "<module>", "Books.post"])
    });
    let refusal = exporter.reload("cpu: {runtimes: [pyton]}").text();
    assert!(refusal.contains("cpu.runtimes") && refusal.contains("python"), "{refusal}");
}

#[test]
fn events_and_slow_calls_have_the_functions_that_caused_them() {
    let mut books = PYTHON.start("", "naps 600");
    books.send_line("");
    let span = r#"{name: nap, from: "syscalls:sys_enter_clock_nanosleep", to: "syscalls:sys_exit_clock_nanosleep", slow: 5ms}"#;
    let exporter = watching(
        &books,
        &format!("events: [{{match: sys_enter_clock_nanosleep, stacks: true}}]\nprobes: [{span}]"),
    );
    for route in ["events", "slow"] {
        eventually_within(PATIENCE, route, || {
            let profile = exporter.folded(&format!("/debug/pprof/{route}?seconds=1"));
            let is_named = profile.total() > 0
                && profile.share(|stack| stack.has_chain(&["_start", "waits", "Books.rest"])) == 1.0;
            if is_named { Ok(()) } else { Err(profile) }
        });
    }
}

#[test]
fn a_targets_only_event_has_the_functions_that_caused_it() {
    let output = stacks_of_naps(PYTHON.start("", "sleep 0.01"));
    assert!(output.contains(";waits;Books.rest;"), "{output}");
}

#[test]
fn the_only_event_of_a_process_whose_main_thread_has_ended_has_its_functions() {
    let script = "import ctypes, sys, threading, time
def rest():
    while open('/proc/self/stat').read().split()[2] != 'Z': pass
    print('ready', flush=True), sys.stdin.readline(), time.sleep(0.01), print('done', flush=True), sys.stdin.readline()
threading.Thread(target=rest).start()
ctypes.CDLL(None).pthread_exit(0)";
    let mut process = Process::spawn(Command::new("/usr/bin/python3").args(["-c", script]));
    process.wait_for_stdout("ready");
    let output = stacks_of_naps(process);
    assert!(output.contains(";Thread.run;rest;"), "{output}");
}

fn stacks_of_naps(mut process: Process) -> String {
    let pid = process.pid().to_string();
    let mut counter = start_one_shot(&["events", "sys_enter_clock_nanosleep", "--stacks", "--pid", &pid]);
    process.send_line("");
    process.wait_for_stdout("done");
    counter.stop(Signal::SIGINT).success().stdout
}

#[test]
fn an_unknown_version_keeps_its_native_frames_and_is_reported() {
    let program = workload("python_of_the_future");
    let process = Process::spawn(&mut Command::new(&program));
    let exporter = watching(&process, "cpu: {frequency: 199}");
    let profile = eventually("100 samples", || Some(history(&exporter)).filter(|own| own.total() >= 100));
    assert_share("unknown version", &profile, 0.95, |stack| {
        stack.has_chain(&["_start", "main", INTERPRETER])
    });
    let expected =
        serde_json::json!([{"runtime": "python", "version": "3.99", "path": program, "supported": false}]);
    assert_eq!(exporter.status()["runtimes"], expected);
    let report = run_pilotlight(&["check"]).success().stdout;
    let line =
        report.lines().find(|line| line.contains("CPython 3.99")).unwrap_or_else(|| panic!("{report}"));
    assert!(line.starts_with("warn") && line.contains("only native frames"), "{line}");
}

#[test]
fn frames_that_go_round_in_a_circle_are_cut_and_counted() {
    let script = "import ctypes, sys, time
def spin():
    frame = ctypes.c_void_p.from_address(id(sys._getframe()) + 24).value
    ctypes.c_void_p.from_address(frame + 48).value = frame
    while True: pass
spin()";
    let process = Process::spawn(Command::new("/usr/bin/python3").args(["-c", script]));
    let exporter = watching(&process, "");
    eventually("a cut stack", || {
        let cut = exporter.metrics().value("pilotlight_truncated_stacks_total", &[("reason", "user_depth")]);
        (cut > 0.0
            && next_second(&exporter).count(|stack| stack.has_chain(&["[truncated]", "spin", "spin"])) > 0)
            .then_some(())
    });
    exporter.get("/-/healthy").ok();
}

/// Each request compiles its script anew, and frees it at its end.
#[test]
fn the_workers_of_php_fpm_are_named_without_opcache() {
    let (folder, address) = (tempfile::tempdir().unwrap(), http::free_address());
    let (script, config) = (folder.path().join("index.php"), folder.path().join("fpm.conf"));
    let source =
        "<?php class Books { function tally() { for ($n = 0; $n < 2000000; $n++); } } (new Books)->tally();";
    fs::write(&script, source).unwrap();
    let pool = format!(
        "[global]\nerror_log = /dev/stderr\n[{}]\nlisten = {address}\npm = static\npm.max_children = 2\npm.max_requests = 20",
        unique_name("pool")
    );
    fs::write(&config, pool).unwrap();
    let mut shell = Process::spawn(
        Command::new("sh")
            .args(["-c", r#"read -r go; exec /usr/sbin/php-fpm* -n -F -R -y "$0""#])
            .arg(&config),
    );
    let _workers = Undo::shell(format!("kill -STOP {0}; kill $(pgrep -P {0})", shell.pid()));
    let exporter = watching(&shell, "cpu: {frequency: 499}");
    shell.send_line("");
    let profile = eventually("500 samples", || {
        (0..50).try_for_each(|_| request(TcpStream::connect(address).ok()?, script.to_str()?))?;
        Some(history(&exporter).filter(|stack| stack.has("php_execute_script")))
            .filter(|own| own.total() >= 500)
    });
    assert_share("php-fpm", &profile, 0.95, |stack| stack.has_chain(&["{main}", "Books::tally"]));
}

/// One FastCGI request: its start, its parameters, their end, and the end of its input.
fn request(mut server: TcpStream, script: &str) -> Option<()> {
    let pair = |(name, value): (&str, &str)| {
        [&[name.len() as u8, value.len() as u8], name.as_bytes(), value.as_bytes()].concat()
    };
    let parameters = [("SCRIPT_FILENAME", script), ("REQUEST_METHOD", "GET")].map(pair).concat();
    for (kind, content) in [(1, &[0, 1, 0, 0, 0, 0, 0, 0][..]), (4, &parameters), (4, &[]), (5, &[])] {
        server.write_all(&[&[1, kind, 0, 1, 0, content.len() as u8, 0, 0], content].concat()).ok()?;
    }
    std::io::copy(&mut server, &mut std::io::sink()).ok().map(drop)
}
