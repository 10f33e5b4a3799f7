//! Where names come from, and what a bad file costs.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::Path,
    process::Command,
    thread,
};

use pilotlight_tests::{
    Exporter, Folded, Process, Signal, checkout, eventually, pilotlight, run, sh, start_one_shot,
};
use tempfile::TempDir;

use crate::{FREQUENCY, assert_share, path_of, profile, profile_with, reaches_root};

const CHAIN: [&str; 5] = ["_start", "main", "outer", "inner", "leaf"];

/// A folder with `full`, its debug file `full.debug`, and `program` as `script` leaves it.
fn prepared(script: &str) -> (TempDir, String) {
    let directory = tempfile::tempdir().unwrap();
    let (dir, full) = (directory.path().display(), path_of("chain_dwarf"));
    sh(&format!(
        "cd {dir}; cp {full} full; objcopy --only-keep-debug full full.debug; strip -o program full; {script}"
    ));
    let program = format!("{dir}/program");
    (directory, program)
}

fn build_id(file: &str) -> String {
    sh(&format!("readelf -n {file} | sed -n 's/.*Build ID: //p'")).trim().to_owned()
}

#[track_caller]
fn assert_named(what: &str, profile: &Folded) {
    assert_share(what, profile, 0.95, |stack| stack.has_chain(&CHAIN));
}

/// Profiles a workload that waits for a line, after `meddle` has had its way.
pub fn profile_waiting(command: &mut Command, ready: &str, meddle: impl FnOnce(&Process)) -> Folded {
    let mut program = Process::spawn(command);
    program.wait_for_stdout(ready);
    meddle(&program);
    let mut profiler = start_one_shot(&[
        "profile",
        "cpu",
        "-F",
        FREQUENCY,
        "-o",
        "folded",
        "--pid",
        &program.pid().to_string(),
    ]);
    program.send_line("");
    program.wait();
    Folded::parse(&profiler.stop(Signal::SIGINT).success().stdout)
}

#[test]
fn stripped_code_gets_an_offset_and_never_a_neighbours_name() {
    let (_directory, program) = prepared("strip -K outer -o program full");
    let leaf = sh(&format!("nm {} | sed -n 's/^0*\\(.*\\) t leaf$/\\1/p'", path_of("chain_dwarf")));
    let leaf = format!("program+0x{}", leaf.trim());
    let right = |stack: &pilotlight_tests::FoldedStack| {
        stack.has_chain(&["_start", "outer", &leaf])
            && stack.frames.iter().filter(|frame| *frame == "outer").count() == 1
    };
    assert_share("stripped", &profile(&format!("{program} plain 400")), 0.95, right);
}

#[test]
fn a_debug_file_that_dwz_has_split_gives_inlined_frames() {
    // The path is relative, as Fedora's are.
    let split = "cp full.debug other.debug; dwz -m shared.debug -M shared.debug full.debug other.debug";
    let (_directory, program) = prepared(&format!("{split}; objcopy --add-gnu-debuglink=full.debug program"));
    let profile = profile(&format!("{program} plain 400"));
    assert_share("dwz", &profile, 0.8, |stack| stack.has_chain(&["leaf", "burn", "inlined_spin"]));
}

#[test]
fn a_debug_file_is_found_by_debuglink_and_gives_inlined_frames() {
    let (_directory, program) = prepared("objcopy --add-gnu-debuglink=full.debug program");
    let profile = profile(&format!("{program} plain 400"));
    assert_named("debuglink", &profile);
    assert_share("inlined", &profile, 0.8, |stack| stack.has_chain(&["leaf", "burn", "inlined_spin"]));
}

#[test]
fn a_debug_file_is_found_by_build_id() {
    let id = build_id(&path_of("chain_dwarf"));
    let (directory, program) =
        prepared(&format!("install -D full.debug debug/.build-id/{}/{}.debug", &id[..2], &id[2..]));
    let debug_dir = directory.path().join("debug");
    assert_named(
        "build ID",
        &profile_with(&format!("{program} plain 400"), &["--debug-dir", debug_dir.to_str().unwrap()]),
    );
}

#[test]
fn a_debug_file_of_another_build_is_passed_over() {
    let other = path_of("chain_fixed");
    let (_directory, program) =
        prepared(&format!("objcopy --add-gnu-debuglink=full.debug program; cp {other} full.debug"));
    assert_share("other build", &profile(&format!("{program} plain 400")), 1.0, |stack| {
        !stack.has("outer") && !stack.has("main")
    });
}

#[test]
fn mini_debug_info_gives_names() {
    let (_directory, program) = prepared(
        "strip -g full.debug; xz full.debug; objcopy --add-section .gnu_debugdata=full.debug.xz program",
    );
    assert_named("MiniDebugInfo", &profile(&format!("{program} plain 400")));
}

#[test]
fn pprof_has_the_hot_line_and_the_build_id() {
    let (directory, program) = (tempfile::tempdir().unwrap(), path_of("chain_dwarf"));
    let taken = run(&mut pilotlight(&[
        "profile",
        "cpu",
        "-F",
        FREQUENCY,
        "-o",
        "pprof",
        "-c",
        &format!("{program} plain 100"),
    ]))
    .success();
    let file = directory.path().join("cpu.pb.gz");
    fs::write(&file, taken.stdout_bytes).unwrap();
    let source = fs::read_to_string(checkout().join("tests/workloads/stacks/chain.c")).unwrap();
    let line = 1 + source.lines().position(|line| line.ends_with("the hot line")).unwrap();
    let raw = sh(&format!("go tool pprof -symbolize=none -raw {}", file.display()));
    assert!(
        raw.lines().any(|text| text.contains("inlined_spin") && text.contains(&format!("chain.c:{line}"))),
        "{raw}"
    );
    assert!(raw.contains(&format!("{program} {}", build_id(&program))), "{raw}");
}

#[test]
fn a_program_that_was_replaced_on_disk_keeps_its_own_names() {
    let (_directory, program) = prepared("cp full program");
    let replace = |_: &Process| drop(sh(&format!("rm {program}; cp {} {program}", path_of("chain_cpp"))));
    assert_named(
        "replaced",
        &profile_waiting(Command::new(&program).args(["wait", "600"]), "ready", replace),
    );
}

#[test]
fn exec_gives_the_new_programs_names() {
    let profile = profile(&format!("{} exec 400 {}", path_of("chain_fixed"), path_of("chain_static")));
    assert_named("before exec", &profile.filter(|stack| stack.comm == "chain_fixed"));
    let after = profile.filter(|stack| stack.comm == "chain_static");
    assert_share("after exec", &after, 0.95, |stack| stack.has_chain(&["_start", "main", "split"]));
}

#[test]
fn a_damaged_file_costs_only_its_own_names() {
    // The loader needs no section headers, so the program runs with them cut off or filled with noise.
    let offset = "$(readelf -h full | sed -n 's/.*Start of section headers: *\\([0-9]*\\).*/\\1/p')";
    let symbols =
        "$((0x$(readelf -SW full | sed -n 's/.*\\.symtab *SYMTAB *[0-9a-f]* \\([0-9a-f]*\\).*/\\1/p')))";
    let noise = |at: &str| {
        format!("cp full program; yes ÿ | dd of=program bs=1 count=1500 seek={at} conv=notrunc status=none")
    };
    for damage in [format!("head -c {offset} full >program"), noise(offset), noise(symbols)] {
        let (_directory, program) = prepared(&damage);
        let profile = profile(&format!("{program} plain 100; {} plain 400", path_of("chain")));
        assert_share("damaged", &profile.filter(|stack| stack.comm == "program"), 0.95, reaches_root);
        assert_named("beside it", &profile.filter(|stack| stack.comm == "chain"));
    }
}

fn profile_generated_code(write_map: impl FnOnce(&Path, &str)) -> Folded {
    let mut map = None;
    let profile =
        profile_waiting(Command::new(path_of("chain_fp")).args(["jit", "600"]), "code at", |program| {
            let path = map.insert(format!("/tmp/perf-{}.map", program.pid()));
            write_map(Path::new(path), program.stdout().trim().trim_start_matches("code at "));
        });
    fs::remove_file(map.unwrap()).unwrap();
    profile
}

#[test]
fn a_perf_map_names_generated_code_as_text_whatever_else_it_holds() {
    let profile = profile_generated_code(|map, address| {
        let junk =
            [b"\xff\xfe no address\nffffffffffffffff 10 overflow\n", &[b'x'; 200_000][..], b"\n"].concat();
        fs::write(map, [junk, format!("{address} 0x20 hot\x1b[2J<b>\n").into_bytes()].concat()).unwrap();
    });
    assert_share("perf map", &profile, 0.9, |stack| {
        stack.has_chain(&["_start", "generated", "hot\u{fffd}[2J<b>"])
    });
}

#[test]
fn a_perf_map_that_is_no_regular_file_is_not_opened() {
    let profile = profile_generated_code(|map, _| drop(sh(&format!("mkfifo {}", map.display()))));
    assert_share("FIFO", &profile, 0.9, |stack| stack.has_chain(&["_start", "generated", "[jit]"]));
}

#[test]
fn debuginfod_is_asked_only_when_configured_and_never_holds_up_sampling() {
    let (directory, program) = prepared("");
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    let running = Process::spawn(Command::new(&program).args(["plain", "120000"]));
    let serve = |config: &str| {
        let mut command = pilotlight(&["serve", "--pid", &running.pid().to_string()]);
        command.env("XDG_CACHE_HOME", directory.path()).env("DEBUGINFOD_URLS", &url);
        Exporter::launch(&mut command, Some(&format!("window: 500ms\ncpu: {{frequency: 499{config}}}")))
    };
    let sampled = |exporter: &Exporter| {
        let next = || exporter.folded("/debug/pprof/profile?seconds=0.5");
        eventually("20 new samples", || Some(next()).filter(|profile| profile.total() >= 20))
    };

    sampled(&serve(""));
    server.set_nonblocking(true).unwrap();
    assert!(server.accept().is_err(), "debuginfod was asked without being configured");

    let exporter = serve(&format!(", debuginfod: ['{url}']"));
    let (wanted, body) = (
        format!("/buildid/{}/debuginfo", build_id(&program)),
        fs::read(directory.path().join("full.debug")).unwrap(),
    );
    let mut asked = eventually("a request for the program's debug file", || {
        let (mut client, _) = server.accept().ok()?;
        let head: Vec<_> =
            BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        if !head[0].contains(&wanted) {
            client
                .write_all(b"HTTP/1.1 404 Not Found\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
                .unwrap();
            return None;
        }
        Some(client)
    });
    let while_hanging = sampled(&exporter);
    assert!(while_hanging.share(|stack| stack.has("_start") && !stack.has("leaf")) > 0.8, "{while_hanging}");
    thread::spawn(move || {
        write!(asked, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
        asked.write_all(&body).unwrap();
    });
    eventually("names from the download", || {
        (sampled(&exporter).count(|stack| stack.has_chain(&CHAIN)) > 0).then_some(())
    });
}
