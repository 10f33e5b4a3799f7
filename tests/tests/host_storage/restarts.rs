//! What the next exporter finds.

use std::{
    collections::BTreeSet,
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use pilotlight_tests::{Exporter, Signal, pilotlight, run, sh, wait_until};
use tempfile::TempDir;

use crate::{CONFIG, await_windows, serve, spinner, windows};

#[test]
fn every_route_gives_the_same_answer_after_a_restart_and_from_a_viewer_without_privileges() {
    let (folder, target) = (TempDir::new().unwrap(), spinner());
    let mut first = serve(folder.path(), &target, "");
    await_windows(&first, 8);
    let all = windows(&first);
    let (from, until) = (all[1].0 + 0.01, all[6].1 - 0.01);
    let (range, [start, end]) =
        (format!("from={from}&until={until}"), [from, until].map(|time| (time * 1e3) as u64));
    let cpu = "process_cpu:cpu:nanoseconds:cpu:nanoseconds";
    let call = format!(
        r#"{{"profileTypeID": "{cpu}", "start": {start}, "end": {end}, "step": 0.25, "groupBy": ["comm"], "name": "comm"}}"#
    );
    let answers = |exporter: &Exporter| {
        let routes = [
            "debug/pprof/profile?format=folded&",
            "debug/pprof/profile?format=svg&",
            "windows?",
            "page/api/flame?",
            "page/api/timeline?",
        ];
        let gets = routes.map(|route| exporter.get(&format!("/{route}{range}")));
        let calls = ["SelectMergeStacktraces", "SelectSeries", "LabelValues", "Series"].map(|method| {
            exporter.post(
                &format!("/querier.v1.QuerierService/{method}"),
                &[("content-type", "application/json")],
                call.as_bytes(),
            )
        });
        gets.into_iter().chain(calls).map(|answer| answer.ok().text()).collect::<Vec<_>>()
    };
    let before = answers(&first);
    assert!(
        before[0].contains("main;") && before[1].contains(" UTC<") && before[7].contains("chain"),
        "{before:?}"
    );
    first.stop(Signal::SIGTERM).success();

    let second = serve(folder.path(), &target, "");
    let assert_same = |exporter: &Exporter| {
        answers(exporter).iter().zip(&before).for_each(|(now, then)| assert_eq!(now, then))
    };
    assert_same(&second);
    let mut viewer = Command::new("setpriv");
    viewer
        .args(["--bounding-set=-all", "--inh-caps=-all"])
        .arg(pilotlight(&[]).get_program())
        .arg("view")
        .arg(folder.path());
    assert_same(&Exporter::launch(&mut viewer, None));

    // Other tools read the files, and no other user does.
    let path = folder.path().display();
    assert_eq!(sh(&format!("find {path} -mindepth 1 -perm /077")), "");
    sh(&format!("zcat $(ls {path}/windows/*.gz | head -n 3) | python3 -m json.tool --json-lines"));
}

#[test]
fn sigkill_at_any_moment_loses_at_most_the_open_window() {
    let (folder, target, mut seen) = (TempDir::new().unwrap(), spinner(), BTreeSet::new());
    for round in 0..6 {
        let mut exporter = serve(folder.path(), &target, "");
        let starts = |exporter| {
            windows(exporter).into_iter().map(|(start, _)| (start * 1e3) as u64).collect::<BTreeSet<_>>()
        };
        assert!(starts(&exporter).is_superset(&seen), "round {round}");
        await_windows(&exporter, 2);
        // The newest may have closed a moment ago, and be on its way to the disk.
        seen = starts(&exporter);
        seen.pop_last();
        wait_until("the disk to keep up", || {
            fs::read_dir(folder.path().join("windows")).unwrap().count() > seen.len()
        });
        let metrics = exporter.metrics();
        assert_eq!(metrics.sum("pilotlight_lost_total", &[("source", "storage")]), 0.0);
        assert_eq!(metrics.value("pilotlight_storage_up", &[]), 1.0);
        thread::sleep(Duration::from_millis(round * 47));
        exporter.stop(Signal::SIGKILL);
    }
}

/// A back end that refuses everything until it `is_up`, and then keeps the body of each push.
fn back_end(is_up: Arc<AtomicBool>) -> (String, Arc<Mutex<Vec<Vec<u8>>>>) {
    let (listener, taken) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<_>>>::default());
    let (url, kept) = (format!("http://{}", listener.local_addr().unwrap()), taken.clone());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            let head: Vec<_> =
                reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = vec![0; length.unwrap_or(0)];
            let is_taken = reader.read_exact(&mut body).is_ok() && is_up.load(Relaxed);
            kept.lock().unwrap().extend(is_taken.then_some(body));
            let _ = write!(
                stream,
                "HTTP/1.1 {} X\r\ncontent-length: 0\r\nconnection: close\r\n\r\n",
                if is_taken { 200 } else { 503 }
            );
        }
    });
    (url, taken)
}

#[test]
fn a_sink_that_was_down_gets_each_window_of_the_last_run_once() {
    let (folder, target, is_up) = (TempDir::new().unwrap(), spinner(), Arc::new(AtomicBool::new(false)));
    let (url, taken) = back_end(is_up.clone());
    let sink = format!("export: {{pyroscope: {{url: '{url}'}}, flush_timeout: 5s}}");
    let mut first = serve(folder.path(), &target, &sink);
    await_windows(&first, 6);
    first.stop(Signal::SIGKILL);
    is_up.store(true, Relaxed);
    for _ in 0..2 {
        let mut next = serve(folder.path(), &target, &sink);
        await_windows(&next, 3);
        next.stop(Signal::SIGTERM).success();
    }
    // A request holds one kind of profile of one service, from one window.
    let mut requests = 0;
    for line in sh(&format!("zcat {}/windows/*.gz", folder.path().display())).lines() {
        let head: serde_json::Value = serde_json::from_str(line).unwrap();
        for profile in head["profiles"].as_array().into_iter().flatten() {
            let service = |row: &serde_json::Value| {
                head["labels"][row[0].as_u64().unwrap() as usize]["service_name"].to_string()
            };
            requests +=
                profile["totals"].as_array().unwrap().iter().map(service).collect::<BTreeSet<_>>().len();
        }
    }
    let taken = taken.lock().unwrap();
    assert_eq!((taken.len(), taken.iter().collect::<BTreeSet<_>>().len()), (requests, requests));
}

#[test]
fn the_folder_comes_from_the_flag_the_config_or_systemd_and_a_reload_moves_it() {
    let (folder, target) = (TempDir::new().unwrap(), spinner());
    let [state, configured] = ["state", "configured"].map(|name| folder.path().join(name));
    let mut command = pilotlight(&["serve", "--pid", &target.pid().to_string()]);
    let exporter = Exporter::launch(
        command.env("STATE_DIRECTORY", format!("{}:/nowhere", state.display())),
        Some(CONFIG),
    );
    assert_eq!(exporter.status()["storage"]["dir"], state.to_str().unwrap());
    await_windows(&exporter, 3);
    let before = windows(&exporter);
    exporter.reload(&format!("{CONFIG}storage: {{dir: {}}}", configured.display())).ok();
    assert_eq!(exporter.status()["storage"]["dir"], configured.to_str().unwrap());
    wait_until("the history to be copied", || {
        fs::read_dir(configured.join("windows")).unwrap().count() > before.len()
    });
    assert!(windows(&exporter).starts_with(&before));

    let empty = run(pilotlight(&["explain", "--data-dir"]).arg(folder.path())).exits_with(1);
    assert!(empty.stderr.contains("neither a data folder nor a bundle"), "{}", empty.stderr);
}
