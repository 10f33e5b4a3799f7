use std::time::UNIX_EPOCH;

use super::*;
use crate::model::{Increase, Latency, Measure, Profile, Sample, Stack};

const KIND: ProfileKind = ProfileKind { route: "", type_id: "", counted: "", measure: Measure::SampledTime };

fn at(second: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(second)
}

/// Ten seconds from `start`, with one sample of each of 50 label sets.
fn window(start: u64) -> Window {
    let sample = |index: u64| {
        let labels = Arc::new(Labels::from([("comm", index.to_string())]));
        Sample { stack: Stack([].into()), labels, count: 1, value: 7 }
    };
    let (start, end) = (at(start), at(start + 10));
    let profile = Profile { kind: KIND, start, end, period: 7, samples: (0..50).map(sample).collect() };
    Window {
        observations: Vec::new(),
        start,
        end,
        profiles: vec![profile],
        latencies: vec![Latency { probe: "p".into(), buckets: vec![(-10, 3)] }],
        increases: vec![Increase { metric: "m_total", labels: Arc::default(), amount: 5.0 }],
    }
}

fn fill(history: &History, windows: std::ops::Range<u64>) {
    windows.for_each(|index| history.push(window(10 * index)));
}

fn samples(history: &History, from: u64, until: u64) -> u64 {
    history
        .profile(KIND, (at(from), at(until)), usize::MAX, |_| true)
        .samples
        .iter()
        .map(|sample| sample.count)
        .sum()
}

#[test]
fn a_cursor_gets_each_window_once_and_counts_those_it_missed() {
    let history = History::new(Duration::from_secs(30));
    let cursor = history.cursor();
    fill(&history, 0..5);
    let starts =
        std::iter::from_fn(|| cursor.peek().map(|window| window.start).inspect(|_| cursor.advance()));
    assert_eq!(starts.collect::<Vec<_>>(), [at(20), at(30), at(40)]);
    assert_eq!((cursor.missed(), cursor.behind()), (2, 0));
}

#[test]
fn merging_keeps_totals_and_leaves_unread_windows_alone() {
    let history = History::new(Duration::from_secs(3600));
    let cursor = history.cursor();
    fill(&history, 0..20);
    (0..4).for_each(|_| cursor.advance());
    (0..3).for_each(|_| assert!(history.shrink(true)));
    let windows = history.windows(at(0), at(200));
    assert_eq!((windows.len(), windows[0].end, windows[0].latencies[0].buckets[0]), (17, at(40), (-10, 12)));
    assert_eq!(samples(&history, 0, 200), 20 * 50);
    assert_eq!(windows[0].increases.iter().map(|increase| increase.amount).collect::<Vec<_>>(), [20.0]);
    assert_eq!((cursor.peek().unwrap().start, cursor.missed()), (at(40), 0));

    history.shrink(true);
    assert_eq!(history.reach(), Some((at(40), at(200))));
}

#[test]
fn a_snapshot_holds_its_windows_until_a_newer_one_takes_its_place() {
    let history = History::new(Duration::from_secs(30));
    let snapshot =
        |second| Snapshot { name: "s".into(), at: at(second), from: at(second - 5), until: at(second + 5) };
    history.keep(snapshot(10), 1);
    fill(&history, 0..10);
    assert_eq!((samples(&history, 0, 20), samples(&history, 20, 70)), (100, 0));
    history.keep(snapshot(90), 1);
    assert_eq!(samples(&history, 0, 20), 0);
}
