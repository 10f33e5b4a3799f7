//! A full data folder: how long it takes to open and to query, and how much memory.

use std::{
    fs,
    io::Write,
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant, SystemTime},
};

use flate2::{Compression, bufread::GzDecoder, write::GzEncoder};
use pilotlight_tests::{Exporter, Process, Signal, workload};
use serde_json::Value;

use crate::usage::Usage;

/// The default `storage.max_size`, less what pilotlight keeps free, and the most files that it keeps.
const ROOM: u64 = 500 << 20;
const FILES: u64 = 16_000;
const WEEK: Duration = Duration::from_secs(7 * 86_400 - 3600);

/// Fills the folder with copies of its largest window, spread over the last week. Returns their number and size.
fn fill(folder: &Path) -> (u64, usize) {
    let paths: Vec<_> =
        fs::read_dir(folder).expect("the windows").flatten().map(|entry| entry.path()).collect();
    let window = paths.iter().flat_map(fs::read).max_by_key(Vec::len).expect("a window");
    paths.iter().for_each(|path| fs::remove_file(path).expect("our file"));
    let mut stacks = &window[..];
    let mut head: Value = serde_json::from_reader(GzDecoder::new(&mut stacks)).expect("its first line");
    let count = FILES.min(ROOM / (window.len() as u64 + 512).next_multiple_of(4096));
    let first = (SystemTime::UNIX_EPOCH.elapsed().expect("the time") - WEEK).as_nanos() as u64;
    let step = WEEK.as_nanos() as u64 / count;
    for start in (0..count).map(|index| first + index * step) {
        (head["start"], head["end"]) = (start.into(), (start + step).into());
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        let line = writeln!(gzip, "{head}").and_then(|()| gzip.finish()).expect("a Vec takes any write");
        let name = format!("{start}-{}-1.json.gz", start + step);
        fs::write(folder.join(name), [&line, stacks].concat()).expect("room on the disk");
    }
    (count, window.len())
}

/// Nearly every sample of this workload is a new stack, which is the worst case for the files' size.
pub fn run() {
    let trees = [(); 2].map(|()| Process::spawn(Command::new(workload("bench_tree")).arg("8")));
    let (folder, own) = (tempfile::tempdir().expect("a folder"), std::process::id().to_string());
    let serve = |config: &str| {
        let (began, path) = (Instant::now(), folder.path().to_string_lossy());
        let exporter =
            Exporter::start_with(config, &["--comm", "bench_tree", "--pid", &own, "--data-dir", &path]);
        (exporter, began.elapsed().as_secs_f64())
    };
    let (mut exporter, empty) = serve("{}");
    thread::sleep(Duration::from_secs(31));
    let written = exporter.metrics().value("pilotlight_storage_written_bytes_total", &[]);
    println!("written     {:.2} KiB/s, with a new stack in nearly every sample", written / 30.0 / 1024.0);
    exporter.stop(Signal::SIGTERM).success();
    let (mut exporter, _) = serve("cpu: {frequency: 97}");
    thread::sleep(Duration::from_secs(21));
    exporter.stop(Signal::SIGTERM).success();
    drop(trees);

    let (count, bytes) = fill(&folder.path().join("windows"));
    let (exporter, full) = serve("{}");
    let kept = ["until", "from"].map(|end| exporter.status()["history"][end].as_f64().unwrap_or(0.0));
    let kept = kept[0] - kept[1];
    assert!(kept >= WEEK.as_secs_f64() - 3600.0, "only {kept} s of the folder were opened");
    println!("ready       {full:.2} s with {count} windows of {} KiB; {empty:.2} s with none", bytes / 1024);
    for route in [
        "explain?since=1h",
        "explain?since=7d",
        "debug/pprof/profile?since=1h",
        "debug/pprof/profile?since=1d",
    ] {
        let began = Instant::now();
        exporter.get(&format!("/{route}")).ok();
        let usage = Usage::of(exporter.process.pid());
        println!(
            "/{route:30} {:.2} s, {:.1} MiB peak RSS and maps",
            began.elapsed().as_secs_f64(),
            usage.peak + usage.maps
        );
    }
}
