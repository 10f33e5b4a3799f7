//! Where line tables come from, and what is left without any.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    path::PathBuf,
    thread,
};

use pilotlight_tests::{run, sh, workload};

use super::{
    count, lines,
    report::{Report, number},
    timed,
};

fn debug_file() -> PathBuf {
    workload("lines_split").with_extension("debug")
}

fn build_id() -> String {
    let notes = sh(&format!("readelf -n {}", workload("lines_split").display()));
    notes.split_once("Build ID: ").unwrap().1.split_whitespace().next().unwrap().to_owned()
}

fn assert_has_lines(flags: &[&str]) {
    let cache = tempfile::tempdir().unwrap();
    let mut command = lines("lines_split", "work", "work", flags);
    let report =
        Report(run(command.args(["-o", "json"]).env("XDG_CACHE_HOME", cache.path())).success().json());
    assert_eq!(count(&report, "@often"), 8);
}

#[test]
fn without_line_tables_blocks_are_named_by_offset_and_callee() {
    let (report, finished) = timed("lines_split", "work", "work");
    report.assert_balanced();
    assert!(finished.stderr.contains("by basic block"), "{}", finished.stderr);
    assert!(report.lines().iter().all(|block| block["file"].is_null() && block["line"].is_null()));
    assert_eq!(report.lines()[0]["offset"], 0);
    assert_eq!(report.costliest(), report.calling("usleep"));
    let counts = ["note_often", "note_seldom", "getuid", "complain"]
        .map(|callee| number(report.calling(callee), "count"));
    assert_eq!(counts, [8, 4, 36, 1], "{report}");
}

#[test]
fn a_debug_file_is_taken_by_name_or_found_by_build_id() {
    assert_has_lines(&["--debuginfo", debug_file().to_str().unwrap()]);

    let (folder, id) = (tempfile::tempdir().unwrap(), build_id());
    let by_id = folder.path().join(".build-id").join(&id[..2]);
    fs::create_dir_all(&by_id).unwrap();
    fs::copy(debug_file(), by_id.join(format!("{}.debug", &id[2..]))).unwrap();
    assert_has_lines(&["--debuginfo", folder.path().to_str().unwrap()]);
}

#[test]
fn a_debug_file_comes_from_debuginfod() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let server = thread::spawn(move || {
        let (mut client, _) = listener.accept().unwrap();
        let request: Vec<_> =
            BufReader::new(&client).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let body = fs::read(debug_file()).unwrap();
        write!(client, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
        client.write_all(&body).unwrap();
        request[0].clone()
    });
    assert_has_lines(&["--debuginfod", &url]);
    assert_eq!(server.join().unwrap(), format!("GET /buildid/{}/debuginfo HTTP/1.1", build_id()));
}

#[test]
fn a_debug_file_of_another_build_is_refused() {
    let other = workload("lines_O0");
    let error = run(&mut lines("lines_split", "work", "work", &["--debuginfo", other.to_str().unwrap()]))
        .exits_with(1);
    assert!(
        error.stderr.contains("from another build") && error.stderr.contains(&build_id()),
        "{}",
        error.stderr
    );
}
