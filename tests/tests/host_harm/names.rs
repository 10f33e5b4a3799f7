//! Odd names of threads and symbols, in every format, judged by other people's parsers.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, process::Command};

use pilotlight_tests::{Exporter, Folded, Process, run, run_pilotlight, sh, wait_until, workload};
use tempfile::TempDir;

use crate::watched::HISTORY;

/// Each fits in a thread's name.
const NAMES: [&[u8]; 8] = [
    b"# comment",
    b" ",
    b"a;b 12",
    b"<x>&\"'\\]]>",
    b"line\nbreak\r",
    b"\x1b[2J\xff\xc3",
    "\u{ffff}\u{fffe}".as_bytes(),
    "\u{2028}\u{85}é".as_bytes(),
];

#[test]
fn any_name_of_a_thread_or_a_symbol_gives_valid_output_in_every_format() {
    let folder = TempDir::new().unwrap();
    let start = |name: &[u8]| {
        let (program, mut rename) =
            (folder.path().join(OsStr::from_bytes(name)), OsStr::new("leaf=").to_owned());
        rename.push(OsStr::from_bytes(name));
        run(Command::new("objcopy").arg("--redefine-sym").arg(rename).arg(workload("chain")).arg(&program))
            .success();
        let mut process = Process::spawn(Command::new(program).args(["wait", "120000"]));
        process.wait_for_stdout("ready");
        process
    };
    let mut programs = NAMES.map(start);
    let pids = programs.each_ref().map(|program| program.pid().to_string()).join(",");
    let config = "window: 500ms\ncpu: {frequency: 199}\nevents: [{match: sched_switch, by: [comm]}]";
    let exporter = Exporter::start_with(config, &["--pid", &pids]);
    programs.iter_mut().for_each(|program| program.send_line(""));
    wait_until("each name", || {
        let busy = exporter.folded(HISTORY).filter(|stack| stack.has("inner") && stack.count >= 10);
        busy.stacks.iter().map(|stack| &stack.comm).collect::<std::collections::BTreeSet<_>>().len()
            == NAMES.len()
    });
    drop(programs);

    let until = exporter.status()["history"]["until"].as_f64().unwrap() - 0.1;
    let profile = format!("/debug/pprof/profile?from=1&until={until}");
    let save = |path: &str, name: &str| {
        let body = exporter.get(path).ok().body;
        fs::write(folder.path().join(name), &body).unwrap();
        body
    };
    let [folded, svg, ..] = [
        save(&format!("{profile}&format=folded"), "folded"),
        save(&format!("{profile}&format=svg"), "svg"),
        save("/metrics", "metrics"),
        save("/page/api/flame", "flame"),
        save("/windows", "windows"),
    ]
    .map(|body| String::from_utf8(body).unwrap())
    .map(|text| {
        assert!(!text.contains(|c: char| c.is_control() && !"\n\t".contains(c) || c == '\u{2028}'), "{text}");
        text
    });
    save(&profile, "pprof");
    let top = sh(&format!(
        "cd {}; promtool check metrics <metrics >&2
         python3 -c 'import json, xml.dom.minidom as xml; xml.parse(\"svg\"); json.load(open(\"flame\")); json.load(open(\"windows\"))'
         go tool pprof -symbolize=none -sample_index=0 -top pprof",
        folder.path().display()
    ));
    let total = Folded::parse(&folded).total();
    assert!(top.contains(&format!(" of {total} total")), "{total}: {top}");
    assert!(svg.replace(',', "").contains(&format!("all ({total} samples")), "{total}");
}

#[test]
fn a_thread_without_a_name_is_not_taken_for_an_interrupt() {
    let command = "python3 -c 'import ctypes, os; ctypes.CDLL(None).prctl(15, b\"\"); os.getpgrp()'";
    let counted =
        run_pilotlight(&["events", "sys_enter_getpgrp", "--by", "comm", "-o", "json", "-c", command]);
    let rows = counted.success().json()["events"].take();
    assert!(rows.as_array().unwrap().iter().any(|row| row["comm"] == "[unnamed]"), "{rows}");
}
