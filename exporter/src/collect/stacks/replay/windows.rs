use super::*;
use crate::{
    collect::probes,
    model::{SECOND, WindowPart},
    record::Contributor,
};

const LENGTH: u64 = 10 * MILLISECOND;
const SHORT: record::Settings = record::Settings { window: Duration::from_nanos(LENGTH), ..ROOMY };

fn counts(windows: &[Arc<Window>]) -> Vec<usize> {
    windows.chunks(1).map(count).collect()
}

fn are_adjacent(windows: &[Arc<Window>]) -> bool {
    windows.windows(2).all(|pair| pair[0].end == pair[1].start)
}

/// Plays the recording again and again, for one window each time, with thread names made by `rename`.
fn repeat(replay: &mut Replay, rounds: u64, rename: impl Fn(u64, usize) -> String) -> usize {
    let (samples, changes) = (std::mem::take(&mut replay.samples), std::mem::take(&mut replay.changes));
    for round in 0..rounds {
        let start = round * 100 * SECOND;
        replay.changes = changes.iter().map(|(time, change)| (start + time, change.clone())).collect();
        replay.samples = samples.clone();
        for (index, sample) in replay.samples.iter_mut().enumerate() {
            sample.origin.time += start;
            sample.origin.comm = format!("{:\0<16}", rename(round, index)).as_bytes().try_into().unwrap();
            sample.origin.process_comm = sample.origin.comm;
        }
        replay.play_until(start + 100 * SECOND);
    }
    samples.len()
}

const ROUNDS: record::Settings = record::Settings { window: Duration::from_secs(100), ..ROOMY };

#[test]
fn each_sample_lies_in_the_window_of_its_time_however_late_it_is_read() {
    for pace in [MILLISECOND, 37 * MILLISECOND, SECOND] {
        let mut replay = Replay::new(SHORT);
        let mut expected = vec![0; (replay.end() / LENGTH + 1) as usize];
        replay.samples.iter().for_each(|sample| expected[(sample.origin.time / LENGTH) as usize] += 1);
        while !replay.samples.is_empty() {
            replay.play_until(replay.clock.now() + pace);
        }
        let windows = replay.finish();
        assert_eq!(counts(&windows)[..expected.len()], expected, "read every {pace} ns");
        assert!(are_adjacent(&windows));
        assert!(windows[..expected.len() - 1].iter().all(|window| window.length() == SHORT.window));
    }
}

#[test]
fn a_step_of_the_wall_clock_moves_later_windows_and_stretches_or_evicts_none() {
    for step in [86_400, -86_400] {
        let mut replay = Replay::new(SHORT);
        let taken = replay.samples.len();
        replay.play_until(3 * LENGTH + LENGTH / 2);
        replay.clock.step_wall(step);
        let windows = replay.finish();
        assert_eq!(count(&windows), taken);
        assert!(windows[..windows.len() - 1].iter().all(|window| window.length() == SHORT.window));
        assert!(are_adjacent(&windows[..3]) && are_adjacent(&windows[3..]));
        let gap = windows[3].start.duration_since(windows[2].end).map_err(|back| back.duration());
        assert_eq!(gap, if step > 0 { Ok } else { Err }(Duration::from_secs(86_400)));
    }
}

#[test]
fn a_new_length_ends_the_open_window_and_loses_no_sample() {
    let mut replay = Replay::new(ROOMY);
    let (taken, middle) = (replay.samples.len(), replay.end() / 2);
    let before = replay.samples.iter().filter(|sample| sample.origin.time < middle).count();
    // The samples of the first half are still in the rings at the reload.
    replay.clock.advance(Duration::from_nanos(middle));
    replay.recorder.configure(SHORT);
    let windows = replay.finish();
    assert_eq!((count(&windows[..1]), count(&windows)), (before, taken));
    assert_eq!([windows[0].length(), windows[1].length()], [Duration::from_nanos(middle), SHORT.window]);
    assert!(are_adjacent(&windows));
}

#[test]
fn a_capture_holds_the_samples_of_its_own_time_alone() {
    let mut replay = Replay::new(SHORT);
    let span = replay.end() / 4..replay.end() / 2;
    let expected = replay.samples.iter().filter(|sample| span.contains(&sample.origin.time)).count();
    replay.clock.advance(Duration::from_nanos(span.start));
    let mut capture = replay.recorder.capture(cpu::PROFILE, Duration::from_nanos(span.end - span.start));
    replay.play_until(span.end - 1);
    assert!(capture.try_recv().is_err());
    replay.play_until(replay.end());
    let profile = capture.try_recv().unwrap();
    assert_eq!(profile.samples.iter().map(|sample| sample.count as usize).sum::<usize>(), expected);
}

#[test]
fn windows_past_the_history_are_forgotten() {
    let mut replay = Replay::new(record::Settings { history: Duration::from_secs(500), ..ROUNDS });
    let each = repeat(&mut replay, 12, |_, _| "same".into());
    assert_eq!(replay.counter("pilotlight_history_seconds", []), 500);
    assert_eq!(count(&replay.finish()), 5 * each);
    assert_eq!(replay.counter("pilotlight_history_evictions_total", []), 0);
}

#[test]
fn a_full_history_evicts_its_oldest_windows_and_keeps_the_newest_whole() {
    let mut replay = Replay::new(record::Settings { bytes: 300 << 10, label_sets: 100_000, ..ROUNDS });
    let each = repeat(&mut replay, 30, |round, index| format!("{round}-{}", index % 20));
    let (evicted, windows) = (replay.counter("pilotlight_history_evictions_total", []), replay.finish());
    let kept = &windows[..windows.len() - 1];
    assert!(evicted > 0 && kept.len() > 2, "{evicted} evicted, {} kept", kept.len());
    assert!(are_adjacent(&windows));
    assert_eq!(count(kept), each * (30 - evicted as usize));
    assert!(cpu_samples(&kept[kept.len() - 1..]).all(|sample| sample.labels.get("comm").starts_with("29-")));
    assert_eq!(
        replay.counter("pilotlight_lost_total", [("source", "stacks"), ("reason", "memory_limit")]),
        0
    );
}

#[test]
fn with_no_memory_for_a_stack_its_weight_stays_and_the_loss_is_counted() {
    let mut replay = Replay::new(record::Settings { bytes: 0, ..ROOMY });
    let taken = replay.samples.len();
    let windows = replay.finish();
    assert_eq!(count(&windows), taken);
    assert!(cpu_samples(&windows).all(|sample| folded(sample)[0] == "[over the memory limit]"));
    let lost = replay.counter("pilotlight_lost_total", [("source", "stacks"), ("reason", "memory_limit")]);
    assert_eq!(lost as usize, taken);
}

#[test]
fn label_sets_past_the_limit_fold_and_get_room_again_when_their_windows_go() {
    let mut replay = Replay::new(record::Settings { label_sets: 10, history: ROUNDS.window, ..ROUNDS });
    let each =
        repeat(&mut replay, 3, |round, index| if round == 0 { index.to_string() } else { "late".into() });
    let folded = replay.counter("pilotlight_lost_total", [("source", "stacks"), ("reason", "label_limit")]);
    // The first window's ten sets hold their room until the second has taken its place.
    assert_eq!(folded as usize, each - 10 + each);
    let windows = replay.finish();
    assert_eq!(count(&windows), each);
    assert!(cpu_samples(&windows).all(|sample| sample.labels.get("comm") == "late"));
}

#[test]
fn stacks_that_a_removed_source_had_sent_are_kept() {
    let mut replay = Replay::new(ROOMY);
    let (taken, mut stray) = (replay.samples.len(), replay.samples[0].clone());
    replay.clock.advance(Duration::from_nanos(replay.end()));
    replay.source = None;
    replay.state.sources.sweep(0, replay.clock.now());
    replay.play_until(replay.end() + 2 * SECOND);
    stray.origin.time = replay.clock.now() + 1;
    replay.samples.push(stray);
    assert_eq!(count(&replay.finish()), taken);
    assert_eq!(replay.counter("pilotlight_lost_total", [("source", "stacks"), ("reason", "source_gone")]), 1);
}

#[test]
fn a_slow_calls_time_is_shared_out_to_the_samples_within_it() {
    let mut replay = Replay::new(ROOMY);
    let source = replay.state.sources.register(Trigger::Return, Route::Profile(probes::PROFILE, None));
    let scene = replay.scene("chain");
    let (began, inside) = (scene[0].origin.time, scene.len() as u64);
    let mut call = scene[scene.len() - 1].clone();
    let ended = call.origin.time + 1;
    // A call that spanned the scene, after 50 ms asleep, and whose caller is the scene "bare".
    call.user = replay.scene("bare")[0].user.clone();
    (call.origin.source, call.origin.time) = (source.id(), ended);
    call.origin.duration = ended - began + 50 * MILLISECOND;
    let (duration, place) =
        (call.origin.duration, replay.samples.partition_point(|other| other.origin.time < ended));
    replay.samples.insert(place, call);
    replay.samples.retain(|sample| sample.origin.time >= began);

    let windows = replay.finish();
    let time_in = |function: &str| -> u64 {
        let samples = windows[0].profile(probes::PROFILE).unwrap().samples.iter();
        samples.filter(|sample| folded(sample)[0].contains(function)).map(|sample| sample.value).sum()
    };
    assert_eq!((time_in("outer"), time_in("_start")), (inside * MILLISECOND, duration));
}

#[test]
fn each_window_holds_what_the_collectors_counted_in_it_however_late_its_stacks_are() {
    /// Has dropped one packet for each millisecond of the window's end.
    struct Dropping;

    impl Contributor for Dropping {
        fn announce_end(&self) {}

        fn contribute(&self, end: u64) -> WindowPart {
            let mut part = WindowPart::default();
            part.add_increase("drops_total", Labels::from([("reason", "A")]), (end / MILLISECOND) as f64);
            part.add_increase("drops_total", Labels::from([("reason", "B")]), 0.0);
            part
        }
    }

    let mut replay = Replay::new(SHORT);
    (0..2).for_each(|_| replay.recorder.add_contributor(Arc::new(Dropping)));
    for _ in 0..3 {
        replay.clock.advance(SHORT.window);
        replay.recorder.advance(replay.clock.now());
    }
    assert_eq!(replay.recorder.history.reach(), None);
    let windows = replay.finish();
    let increases: Vec<_> = windows[..3].iter().flat_map(|window| &window.increases).collect();
    assert_eq!(increases.iter().map(|increase| increase.amount).collect::<Vec<_>>(), [20.0, 40.0, 60.0]);
    assert!(Arc::ptr_eq(&increases[0].labels, &increases[2].labels), "windows share their labels");
}

#[test]
fn windows_close_without_stacks_that_are_stuck_and_get_them_later() {
    let mut replay = Replay::new(record::Settings { window: Duration::from_secs(1), ..ROOMY });
    let taken = replay.samples.len();
    for _ in 0..30 {
        replay.clock.advance(Duration::from_secs(1));
        replay.recorder.advance(replay.clock.now());
    }
    assert_eq!(replay.counter("pilotlight_history_seconds", []), 20);
    replay.play_until(replay.clock.now());
    let windows = replay.finish();
    assert_eq!((count(&windows[..20]), count(&windows[20..=20])), (0, taken));
}
