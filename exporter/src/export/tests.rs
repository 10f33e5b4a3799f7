//! The encoders on stacks and values that a live run does not produce on demand.

use std::{io::Read, sync::Arc, time::SystemTime};

use ::pprof::protos::{self, Message};

use super::{exposition::Format, *};
use crate::model::*;

pub const KIND: ProfileKind = ProfileKind {
    route: "things",
    type_id: "things:things:count:things:count",
    counted: "things",
    measure: Measure::Count,
};

fn frame(functions: &[&str], named: bool) -> Arc<Frame> {
    let module = Module { path: "/bin/app".into(), build_id: "ab12".into(), kind: ModuleKind::Native };
    let lines = functions.iter().map(|&name| Line::of(name)).collect();
    Arc::new(Frame { module: Arc::new(module), address: 0x41a0, named, lines })
}

fn sample(frames: impl IntoIterator<Item = Arc<Frame>>, value: u64) -> Sample {
    let labels = Labels::from([("comm", "app"), ("service_name", &*format!("service {}", value % 3))]);
    Sample { stack: frames.into_iter().collect(), labels: Arc::new(labels), count: value, value }
}

/// A sample whose functions are given from the root.
pub fn calls(functions: &[&str], value: u64) -> Sample {
    sample(functions.iter().rev().map(|&name| frame(&[name], true)), value)
}

fn profile(samples: impl IntoIterator<Item = Sample>) -> Profile {
    let (start, end) = (SystemTime::UNIX_EPOCH, SystemTime::now());
    Profile { kind: KIND, start, end, period: 1, samples: samples.into_iter().collect() }
}

#[test]
fn folded_stacks_merge_equal_names_and_keep_names_from_becoming_syntax() {
    let odd = ["<[u8; 4]>::hash", "line\nbreak", "worker 12"];
    let inlined = sample([frame(&["inner", "outer"], true), frame(&["main"], true)], 1);
    let profile = profile([calls(&odd, 2), inlined, calls(&odd, 3)]);
    let expected = "app;<[u8: 4]>::hash;line\u{fffd}break;worker_12 5\napp;main;outer;inner 1\n";
    assert_eq!(folded::encode(&profile), expected);
}

#[test]
fn markup_in_a_name_stays_text_in_the_svg() {
    let svg =
        flamegraph::svg(&profile([calls(&["<img src=x>"], 1)]), "<img>", "<img>", "", usize::MAX).unwrap();
    let svg = String::from_utf8(svg).unwrap();
    assert!(svg.contains("&lt;img src=x&gt;") && !svg.contains("<img"));
}

#[test]
fn only_unnamed_frames_are_left_for_pprof_to_name() {
    let gzipped =
        pprof::encode(&profile([sample([frame(&["app+0x41a0"], false), frame(&["main"], true)], 1)]));
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(&*gzipped).read_to_end(&mut bytes).unwrap();
    let decoded = protos::Profile::decode(&*bytes).unwrap();
    let text = |index: i64| decoded.string_table[index as usize].as_str();
    let frames = decoded.location.iter().map(|location| {
        let mapping = &decoded.mapping[location.mapping_id as usize - 1];
        let function = &decoded.function[location.line[0].function_id as usize - 1];
        (text(function.name), location.address, text(mapping.build_id), mapping.has_functions)
    });
    assert_eq!(
        frames.collect::<Vec<_>>(),
        [("app+0x41a0", 0x41a0, "ab12", false), ("main", 0x41a0, "ab12", true)]
    );
}

#[test]
fn pruning_keeps_the_heaviest_calls_and_folds_the_rest() {
    let profile =
        [profile([calls(&["a"], 2), calls(&["a", "b"], 7), calls(&["a", "c"], 1), calls(&["d", "e"], 3)])];
    let nodes = tree::call_tree(&profile, 3, false);
    let boxes: Vec<_> = nodes.iter().map(|node| (node.depth, node.name, node.total, node.own)).collect();
    assert_eq!(
        boxes,
        [(0, "total", 13, 0), (1, "a", 10, 2), (2, "b", 7, 7), (2, "other", 1, 1), (1, "other", 3, 3)]
    );
}

#[test]
fn a_large_window_is_split_within_pyroscopes_limits_and_loses_nothing() {
    let (short, long) = (frame(&["f"], true), |value: u64| frame(&[&format!("{value:0>2000}")], true));
    let many = (1..=50_000).map(|value| sample([short.clone()], value));
    let profile = profile(many.chain((1..=3000).map(|value| sample([long(value)], value))));
    let expected: u64 = profile.samples.iter().map(|sample| sample.value).sum();
    let window = Window {
        observations: Vec::new(),
        start: profile.start,
        end: profile.end,
        profiles: vec![profile],
        latencies: Vec::new(),
        increases: Vec::new(),
    };
    let mut total = 0;
    batch::split(&window, &Labels::new(), &pprof::encode_values, &mut |request| {
        let samples = protos::Profile::decode(&*request).unwrap().sample;
        assert!(request.len() < 2 << 20 && samples.len() < 16_000, "{} bytes", request.len());
        total += samples.iter().map(|sample| sample.value[0] as u64).sum::<u64>();
    });
    assert_eq!(total, expected);
}

#[test]
fn label_values_are_escaped_and_extreme_calls_are_in_the_outer_buckets() {
    let mut histogram = Histogram::default();
    histogram.add(Histogram::ZERO_BUCKET, 2);
    histogram.add(Histogram::INFINITE_BUCKET, 3);
    let mut metrics = Metrics::default();
    metrics.histogram("wait_seconds", "Help.", Labels::from([("comm", "a\"\\\n")]), histogram);
    for format in [Format::Text, Format::OpenMetrics] {
        let text = String::from_utf8(format.encode(&metrics)).unwrap();
        for (bound, count) in [("0.0000002384185791015625", 2), ("16", 2), ("+Inf", 5)] {
            let line = format!(r#"wait_seconds_bucket{{comm="a\"\\\n",le="{bound}"}} {count}"#);
            assert!(text.lines().any(|own| own == line), "{line} in {text}");
        }
    }
}
