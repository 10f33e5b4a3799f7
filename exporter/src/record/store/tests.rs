//! The writer on a real folder, on a clock that the tests move.

use std::{fs, ops::Range, os::unix::fs::PermissionsExt, path::Path, time::UNIX_EPOCH};

use tempfile::TempDir;

use super::*;
use crate::{
    model::{Finding, Frames, Increase, Measure, Profile, ProfileKind, Sample, Victim, Window},
    record::{Cursor, Detail},
};

const KIND: ProfileKind =
    ProfileKind { route: "profile", type_id: "", counted: "", measure: Measure::SampledTime };
/// A midnight, and the samples of each window.
const START: u64 = 1_798_848_000;
const SAMPLES: u64 = 40;

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(START + second)
}

/// One run of an exporter, which keeps a minute in memory.
struct Run {
    history: Arc<History>,
    writer: Writer,
    settings: Settings,
    window: u64,
}

impl Run {
    fn start(folder: &Path, second: u64) -> Self {
        let history = History::beginning_at(Duration::from_secs(60), at(second));
        history.register(KIND);
        history.register_counters(&["drops_total"]);
        let settings = Settings {
            folder: folder.to_owned(),
            max_size: 512 << 20,
            retention: Duration::from_secs(7 * 86_400),
            whole_for: Duration::from_secs(60),
            memory: 256 << 10,
            node: "node-1".into(),
            kernel: "6.1".into(),
        };
        let mut run =
            Self { writer: Writer::new(folder.to_owned(), &history), history, settings, window: 10 };
        let _ = run.writer.open();
        run
    }

    /// Each window has stacks of its own, below a function that all share.
    fn record(&mut self, seconds: Range<u64>) {
        for second in seconds.step_by(self.window as usize) {
            let (frames, start, end) = (Frames::default(), at(second), at(second + self.window));
            let sample = |index| Sample {
                stack: [format!("leaf_{second}_{index}"), "main".into()]
                    .iter()
                    .map(|name| frames.marker(name))
                    .collect(),
                labels: Arc::new(Labels::from([("pod", format!("pod-{}", index % 2))])),
                count: 1,
                value: 7,
            };
            self.history.push(Window {
                profiles: vec![Profile {
                    kind: KIND,
                    start,
                    end,
                    period: 7,
                    samples: (0..SAMPLES).map(sample).collect(),
                }],
                increases: vec![Increase { metric: "drops_total", labels: Arc::default(), amount: 5.0 }],
                ..Window::empty(start, end)
            });
            while self.writer.pass(&self.settings, end).unwrap() {}
        }
    }

    fn samples(&self, seconds: Range<u64>, pod: &str) -> u64 {
        let keep = |labels: &Arc<Labels>| labels.get("pod").starts_with(pod);
        let profile = self.history.profile(KIND, (at(seconds.start), at(seconds.end)), 256 << 10, keep);
        profile.samples.iter().map(|sample| sample.count).sum()
    }

    fn lengths(&self, seconds: Range<u64>) -> Vec<u64> {
        let spans = self.history.spans(at(seconds.start), at(seconds.end));
        spans.into_iter().map(|(start, end)| end.duration_since(start).unwrap().as_secs()).collect()
    }

    fn add_incident(&self, seconds: Range<u64>) {
        let (id, cause, summary, headline, why, fix, reasons, evidence) = Default::default();
        let (from, until, victim) = (at(seconds.start), at(seconds.end), Victim::default());
        let finding = Finding {
            id,
            cause,
            summary,
            headline,
            why,
            packets: 99,
            from,
            until,
            victim,
            reasons,
            evidence,
            fix,
        };
        self.history.incidents(|list| list.put(Finding { id: format!("i{}", seconds.start), ..finding }));
    }
}

/// What `du` would say of the files.
fn disk_space(folder: &Path) -> u64 {
    let space = |entry: fs::DirEntry| match entry.metadata().unwrap() {
        file if file.is_dir() => disk_space(&entry.path()),
        file => file.len().next_multiple_of(4096),
    };
    fs::read_dir(folder).unwrap().flatten().map(space).sum()
}

fn window_files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> =
        fs::read_dir(folder.join("windows")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn deliver(cursor: &Cursor, most: usize) -> Vec<SystemTime> {
    std::iter::from_fn(|| cursor.peek().map(|window| window.start).inspect(|_| cursor.advance()))
        .take(most)
        .collect()
}

#[test]
fn each_window_is_seen_once_whether_it_is_in_memory_stored_or_of_an_earlier_run() {
    let folder = TempDir::new().unwrap();
    Run::start(folder.path(), 0).record(0..200);
    let mut run = Run::start(folder.path(), 300);
    run.record(300..500);
    assert_eq!((run.samples(0..500, ""), run.samples(195..305, "pod-1")), (40 * SAMPLES, SAMPLES));
    assert_eq!(run.history.reach(), Some((at(0), at(500))));
    let private = |path: &PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o077 == 0;
    assert!(
        window_files(folder.path())
            .iter()
            .chain(&["windows", "state.json", "lock"].map(|name| folder.path().join(name)))
            .all(private)
    );
}

#[test]
fn old_windows_are_thinned_with_their_totals_but_not_an_incidents_and_all_go_in_the_end() {
    let (folder, hour) = (TempDir::new().unwrap(), 3600);
    let mut run = Run { window: 100, ..Run::start(folder.path(), 0) };
    run.settings.retention = Duration::from_secs(30 * hour);
    run.add_incident(hour + 420..hour + 430);
    run.record(0..28 * hour);
    assert_eq!(run.lengths(0..hour), [hour]);
    assert_eq!(run.lengths(hour..2 * hour), [300, 100, 100, 3100]);
    assert_eq!(run.lengths(10 * hour..10 * hour + 600), [300, 300]);
    assert_eq!(run.lengths(27 * hour..27 * hour + 200), [100, 100]);
    assert_eq!(run.samples(0..28 * hour, "pod-0"), 28 * 36 * SAMPLES / 2);
    let counted =
        run.history.scan(at(0), at(28 * hour), Detail::Totals).map(|window| window.increases[0].amount);
    assert_eq!(counted.sum::<f64>(), 28.0 * 36.0 * 5.0);

    run.record(40 * hour..40 * hour + 100);
    assert_eq!(run.history.reach().unwrap().0, at(10 * hour));
    assert!(run.history.incidents(|list| list.all()).is_empty());
    assert_eq!(fs::read_dir(folder.path().join("incidents")).unwrap().count(), 0);
}

#[test]
fn a_small_folder_stays_within_its_size_and_gives_up_an_incident_last() {
    let folder = TempDir::new().unwrap();
    let mut run = Run::start(folder.path(), 0);
    run.settings.max_size = 256 << 10;
    run.record(0..100);
    run.add_incident(42..47);
    for second in (100..9000).step_by(10) {
        run.record(second..second + 10);
        assert!(disk_space(folder.path()) <= 256 << 10, "at {second}");
    }
    drop(run);
    let run = Run::start(folder.path(), 9000);
    assert_eq!(
        (run.lengths(40..50), run.lengths(500..1000), run.lengths(8980..9000)),
        (vec![10], vec![], vec![10, 10])
    );
    assert_eq!(run.history.incidents(|list| list.all()).len(), 1);
}

#[test]
fn a_writer_that_ended_while_it_thinned_leaves_nothing_counted_twice() {
    let (folder, copy) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let mut run = Run::start(folder.path(), 0);
    run.record(0..300);
    let sources = window_files(folder.path());
    sources.iter().for_each(|path| fs::hard_link(path, copy.path().join(path.file_name().unwrap())).unwrap());
    run.record(9000..9030);
    assert_eq!((run.lengths(0..300), window_files(folder.path()).len()), (vec![300], 4));
    drop(run);
    sources.iter().for_each(|path| fs::hard_link(copy.path().join(path.file_name().unwrap()), path).unwrap());
    let mut run = Run::start(folder.path(), 9030);
    assert_eq!(run.samples(0..300, ""), 30 * SAMPLES);
    run.record(9030..9040);
    assert_eq!(window_files(folder.path()).len(), 5);
}

#[test]
fn a_file_that_is_cut_short_or_changed_anywhere_costs_at_most_its_own_window() {
    let folder = TempDir::new().unwrap();
    Run::start(folder.path(), 0).record(0..30);
    let path = &window_files(folder.path())[1];
    let whole = fs::read(path).unwrap();
    for place in (0..whole.len()).step_by(7) {
        let mut changed = whole.clone();
        changed[place] ^= 0x10;
        for bytes in [&whole[..place], &changed] {
            fs::write(path, bytes).unwrap();
            let run = Run::start(folder.path(), 100);
            let (samples, trouble) = (run.samples(0..30, ""), run.history.trouble(at(0), at(30)));
            // A gzip header has bytes that mean nothing.
            assert_eq!(samples, if trouble.is_some() { 2 } else { 3 } * SAMPLES, "at {place}");
            assert_eq!(run.writer.archive.damaged(), u64::from(trouble.is_some()));
        }
    }
}

#[test]
fn a_sink_goes_on_where_it_stopped_and_reads_from_the_disk_what_memory_has_let_go() {
    let folder = TempDir::new().unwrap();
    let mut run = Run::start(folder.path(), 0);
    let sink = run.history.cursor_of("sink");
    run.record(0..200);
    assert_eq!(deliver(&sink, 2), [at(0), at(10)]);
    run.writer.pass(&run.settings, at(200)).unwrap();
    drop((sink, run));

    let mut run = Run::start(folder.path(), 300);
    let (sink, new) = (run.history.cursor_of("sink"), run.history.cursor_of("new"));
    run.record(300..400);
    assert_eq!((sink.behind(), new.behind()), (28, 10));
    assert_eq!(deliver(&sink, 99), Vec::from_iter((20..200).chain(300..400).step_by(10).map(at)));
    assert_eq!((deliver(&new, 99).len(), sink.behind(), sink.missed()), (10, 0, 0));

    run.record(9000..9020);
    run.record(19_000..19_200);
    assert_eq!((deliver(&sink, 99).len(), sink.missed()), (20, 2));
}

#[test]
fn a_second_writer_waits_for_the_first_and_repeats_none_of_its_time() {
    let folder = TempDir::new().unwrap();
    let (mut first, mut second) = (Run::start(folder.path(), 0), Run::start(folder.path(), 5));
    first.record(0..20);
    second.history.push(Window::empty(at(5), at(15)));
    assert_eq!(reason_of(&second.writer.pass(&second.settings, at(15)).unwrap_err()), "in_use");
    drop(first);
    second.record(25..35);
    drop(second);
    assert_eq!(
        Run::start(folder.path(), 40).history.spans(at(0), at(40)),
        [(at(0), at(10)), (at(10), at(20)), (at(25), at(35))]
    );
}

#[test]
fn a_folder_of_a_later_release_is_left_alone() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("state.json"), r#"{"format": 2}"#).unwrap();
    let mut run = Run::start(folder.path(), 0);
    run.history.push(Window::empty(at(0), at(10)));
    assert_eq!(reason_of(&run.writer.pass(&run.settings, at(10)).unwrap_err()), "newer_format");
    assert_eq!(
        (
            fs::read_to_string(folder.path().join("state.json")).unwrap().len(),
            window_files(folder.path()).len()
        ),
        (13, 0)
    );
}

#[test]
fn another_programs_files_are_left_alone() {
    for state in
        [Some(r#"{"mine":1}"#), Some(r#"{"format":1}"#), Some(r#"{"format":"v2"}"#), Some("no JSON"), None]
    {
        let folder = TempDir::new().unwrap();
        let [state_file, incident] =
            ["state.json", "incidents/mine.json"].map(|name| folder.path().join(name));
        fs::create_dir(incident.parent().unwrap()).unwrap();
        fs::write(&incident, "keep").unwrap();
        state.inspect(|state| fs::write(&state_file, state).unwrap());
        let mut run = Run::start(folder.path(), 0);
        let passed = run.writer.pass(&run.settings, at(0));
        assert_eq!(
            passed.is_err_and(|error| error.to_string().contains("not pilotlight's")),
            state.is_some()
        );
        assert_eq!(fs::read_to_string(incident).unwrap(), "keep");
        assert!(state.is_none_or(|state| fs::read_to_string(state_file).unwrap() == state));
    }
}

#[test]
fn another_programs_state_is_left_alone_beside_our_windows() {
    let folder = TempDir::new().unwrap();
    Run::start(folder.path(), 0).record(0..30);
    let state_file = folder.path().join("state.json");
    for state in [r#"{"mine":1}"#, r#"{"format":"v2"}"#, "[1]"] {
        fs::write(&state_file, state).unwrap();
        let mut run = Run::start(folder.path(), 30);
        let error = run.writer.pass(&run.settings, at(30)).unwrap_err();
        assert!(error.to_string().contains("not pilotlight's"), "{error}");
        assert_eq!(fs::read_to_string(&state_file).unwrap(), state);
        assert_eq!(window_files(folder.path()).len(), 3);
    }
}
