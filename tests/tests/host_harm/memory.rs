//! `limits.memory` at the peak, by the kernel's account.

use std::{
    fs,
    io::{ErrorKind, Write},
    net::TcpStream,
    os::unix::fs::FileExt,
    process::Command,
};

use pilotlight_tests::{Exporter, Process, Undo, http, run_pilotlight, sh, unique_name, wait_until};
use tempfile::TempDir;

use crate::{
    driver::status_of,
    path_of,
    watched::{HISTORY, Watched},
};

const MIB: f64 = 1048576.0;

/// The most that the exporter has had resident, with its maps and what its reader has of its own.
#[track_caller]
fn assert_peak_within(mebibytes: f64, exporter: &Exporter) {
    let field = |pid: u32, name: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        status.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
    };
    let maps = exporter.metrics().value("pilotlight_bpf_map_bytes", &[]) / MIB;
    let peak = field(exporter.process.pid(), "VmHWM:") + field(exporter.reader_pid(), "RssAnon:") + maps;
    assert!(peak <= mebibytes, "{peak:.1} MiB");
}

/// Makes a section of a program claim a size, and the file long enough for that without taking any disk.
fn inflate(program: &str, section: &str, size: u64) {
    let listed = sh(&format!(r"readelf -SW {program} | sed -nE 's/^ *\[ *([0-9]+)\] {section} .*/\1/p'"));
    let file = fs::File::options().read(true).write(true).open(program).unwrap();
    let mut headers = [0; 8];
    file.read_exact_at(&mut headers, 0x28).unwrap();
    let header = u64::from_le_bytes(headers) + 64 * listed.trim().parse::<u64>().unwrap();
    file.write_all_at(&size.to_le_bytes(), header + 32).unwrap();
    file.set_len(file.metadata().unwrap().len() + size).unwrap();
}

#[test]
fn files_that_lie_about_their_sizes_or_unpack_without_end_cost_only_their_own_names() {
    let folder = TempDir::new().unwrap();
    let (top, chain) = (folder.path().display(), path_of("chain_dwarf"));
    sh(&format!(
        "cd {top}; truncate -s 200M zeros; xz -0 -k zeros
         objcopy --strip-all --add-section .gnu_debugdata=zeros.xz {chain} mini
         objcopy --update-section .debug_str=zeros {chain} plain
         objcopy --compress-debug-sections=zlib plain zlib; objcopy --compress-debug-sections=zstd plain zstd
         rm plain; objcopy --compress-debug-sections=zlib {chain} packed
         for name in symtab strtab info frames; do cp {chain} $name; done"
    ));
    for (name, section, size) in [
        ("packed", ".debug_info", 1 << 30),
        ("symtab", ".symtab", 240 << 30),
        ("strtab", ".strtab", 1 << 30),
        ("info", ".debug_info", 1 << 30),
        ("frames", ".eh_frame", 1 << 30),
    ] {
        inflate(&format!("{top}/{name}"), section, size);
    }
    let names = ["mini", "zlib", "zstd", "packed", "symtab", "strtab", "info", "frames"];
    let probes =
        names.map(|name| format!("{{name: {name}, function: inner, binary: {top}/{name}}}")).join(", ");
    let mut watched = Watched::start(&format!("cpu: {{frequency: 199}}\nprobes: [{probes}]"));
    watched
        .run(&format!("for name in {}; do {top}/$name plain 400; done; {chain} plain 400", names.join(" ")));
    let profile = watched.settled();
    assert!(names.iter().all(|name| profile.count(|stack| stack.comm == *name) > 0), "{profile}");
    for name in ["zlib", "zstd", "packed", "info", "chain_dwarf"] {
        assert!(
            profile.count(|stack| stack.comm == name && stack.has_chain(&["main", "leaf"])) > 0,
            "{name}"
        );
    }
    assert!(watched.lost("symbols", "memory_limit") > 0.0);
    assert!(status_of(&watched.exporter, "symtab")["error"].as_str().unwrap().contains("longer than"));
    assert_peak_within(64.0, &watched.exporter);
}

#[test]
fn twenty_ordinary_perf_maps_fit_and_name_their_code() {
    let mut jits = [(); 20].map(|()| Process::spawn(Command::new(path_of("chain")).args(["jit", "400"])));
    let pids = jits.each_ref().map(|jit| jit.pid().to_string());
    let _remove = Undo::shell(
        pids.iter().fold("rm -f".into(), |command, pid| format!("{command} /tmp/perf-{pid}.map")),
    );
    let name = |index| {
        format!(
            "{:x} 100 JS:*handle{index} /srv/app/node_modules/package/lib/file.js:{index}:7\n",
            index << 8
        )
    };
    let others: String = (1..30_000).map(name).collect();
    let exporter = Exporter::start_with("window: 500ms\ncpu: {frequency: 99}", &["--pid", &pids.join(",")]);
    for jit in &mut jits {
        let address = jit.wait_for_stdout("code at ").replace("code at ", "");
        fs::write(format!("/tmp/perf-{}.map", jit.pid()), format!("{others}{address} 10 generated_loop\n"))
            .unwrap();
    }
    jits.iter_mut().for_each(|jit| jit.send_line(""));
    jits.iter_mut().for_each(|jit| drop(jit.wait().success()));
    let [shell, ..] = jits;
    let watched = Watched { shell, exporter };
    let profile = watched.settled();
    assert!(profile.share(|stack| stack.leaf() == "generated_loop") > 0.8, "{profile}");
    assert_peak_within(64.0, &watched.exporter);
}

#[test]
fn each_answer_about_deep_stacks_with_long_names_is_given_or_refused_within_the_limit() {
    // With this frequency's rings, the tests' larger build cannot keep 64 MiB, and has next to no history.
    let mut watched = Watched::start("cpu: {frequency: 499}\nlimits: {memory: 72MiB}");
    watched.run(&format!("{} 5", path_of("long_names")));
    watched.wait_for_the_window_to_close();
    let exporter = &watched.exporter;
    assert!(exporter.get(&format!("{HISTORY}&format=svg")).ok().text().contains("left_of_a_template"));
    assert!(exporter.get("/page/api/flame").ok().json()["nodes"].as_array().unwrap().len() > 300);
    assert!(exporter.get(HISTORY).ok().gunzip().len() > 100_000);
    let folded = exporter.get(&format!("{HISTORY}&format=folded"));
    assert!(folded.status == 400 && folded.text().contains("limits.memory"), "{}", folded.status);

    let selector = |groups| {
        http::query_string(&[("selector", &format!("{{comm=~\"{}\"}}", vec!["(a)"; groups].join("|")))])
    };
    let statuses =
        [20, 300, 2000].map(|groups| exporter.get(&format!("{HISTORY}&{}", selector(groups))).status);
    assert_eq!(statuses, [200, 400, 400]);
    assert_peak_within(72.0, exporter);
}

#[test]
fn check_warns_of_a_limit_too_small_to_keep_and_of_unsafe_functions_even_offline() {
    let check = |config: &str, flags: &[&str]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, config).unwrap();
        run_pilotlight(&[&["check", "--config", file.path().to_str().unwrap()], flags].concat())
            .success()
            .stdout
    };
    let warns = |report: String, of| report.lines().any(|line| line.starts_with("warn") && line.contains(of));
    assert!(warns(check("limits: {memory: 40MiB}\ncpu: {frequency: 999}", &[]), "will really be"));
    assert!(!warns(check("{}", &[]), "will really be"));
    assert!(warns(check("probes: [_raw_spin_lock]", &["--offline"]), "deadlock"));
}

#[test]
fn connections_that_stall_in_long_headers_stay_within_the_limit() {
    let exporter = Exporter::start_with("server: {max_requests: 2000}", &["--comm", &unique_name("no")]);
    let head = format!("GET /metrics HTTP/1.1\r\nx: {}", "a".repeat(30_000));
    let mut clients = Vec::from_iter((0..900).map(|_| TcpStream::connect(exporter.address).unwrap()));
    for client in &mut clients {
        // It may have been closed by now.
        let _ = client.write_all(head.as_bytes());
    }
    let is_closed = |client: &&TcpStream| {
        client.set_nonblocking(true).unwrap();
        !client.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    };
    wait_until("all but 32 to be closed", || clients.iter().filter(is_closed).count() >= 900 - 32);
    assert_peak_within(48.0, &exporter);
}

#[test]
fn a_limit_too_small_to_keep_loads_and_the_one_that_the_log_names_is_kept() {
    let mut exporter = Exporter::start_with("limits: {memory: 16MiB}", &["--comm", &unique_name("no")]);
    let line = exporter.process.wait_for_stderr("limits.memory of 16MiB is too small");
    let real = line.split_once("will really be ").unwrap().1.split_once("MiB").unwrap().0.parse().unwrap();
    wait_until("a scrape", || exporter.get("/metrics").status == 200);
    assert_peak_within(real, &exporter);
}
