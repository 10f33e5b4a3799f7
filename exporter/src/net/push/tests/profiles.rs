use std::io::Read;

use flate2::read::GzDecoder;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use prost::Message;

use super::{Reaction::*, *};
use crate::{
    export::tests::{KIND, calls},
    model::{Profile, Sample, Window},
};

fn config(host: &str, more: &str) -> String {
    format!("export: {{otlp: {{endpoint: 'http://{host}', metrics: false, {more}}}}}\n")
}

impl Rig {
    /// Closes the window of 10 s with that number.
    fn close(&self, number: u64, stacks: usize) {
        self.close_with(number, (0..stacks).map(|index| calls(&[&format!("f{index}")], 1)).collect());
    }

    /// The same, with one stack in each service.
    fn close_services(&self, number: u64, services: usize) {
        let sample = |index| {
            let labels = Arc::new(Labels::from([("service_name", format!("s{index}"))]));
            Sample { labels, ..calls(&[&format!("f{index}")], 1) }
        };
        self.close_with(number, (0..services).map(sample).collect());
    }

    fn close_with(&self, number: u64, samples: Vec<Sample>) {
        let [start, end] = [number, number + 1].map(|n| SystemTime::UNIX_EPOCH + Duration::from_secs(n * 10));
        let profiles = vec![Profile { kind: KIND, start, end, period: 1, samples }];
        self.history.push(Window { profiles, ..Window::empty(start, end) });
    }

    async fn run_windows(&self, numbers: std::ops::Range<u64>) {
        for number in numbers {
            self.close(number, 1);
            pass(10).await;
        }
    }

    /// The most requests that were sent at one moment.
    fn most_at_once(&self) -> usize {
        self.seen().chunk_by(|left, right| left.at == right.at).map(<[_]>::len).max().unwrap()
    }

    /// Whether exactly the stacks of `close_services` have been taken, each once.
    fn has_each_once(&self, services: usize) -> bool {
        let mut names: Vec<_> = self.taken().iter().flat_map(|seen| seen.content().1).collect();
        names.sort_by_key(|name| name[1..].parse::<u32>().unwrap());
        names == Vec::from_iter((0..services).map(|index| format!("f{index}")))
    }

    fn windows_taken(&self) -> Vec<u64> {
        self.taken().iter().map(|seen| seen.content().0).collect()
    }
}

impl Seen {
    fn message(&self) -> ExportProfilesServiceRequest {
        let (headers, body) = (self.request.headers(), self.request.body());
        let packed = if headers["content-type"] == "application/grpc" { &body[5..] } else { body };
        let mut plain = Vec::new();
        GzDecoder::new(packed).read_to_end(&mut plain).unwrap();
        Message::decode(&*plain).unwrap()
    }

    /// The number of the window, and the names of the functions.
    fn content(&self) -> (u64, Vec<String>) {
        let message = self.message();
        let start = message.resource_profiles[0].scope_profiles[0].profiles[0].time_unix_nano;
        let dictionary = message.dictionary.unwrap();
        let functions = dictionary.function_table.iter().skip(1);
        let names =
            functions.map(|function| dictionary.string_table[function.name_strindex as usize].clone());
        (start / 10_000_000_000, names.collect())
    }

    fn has_attribute(&self, key: &str) -> bool {
        let resource = self.message().resource_profiles.remove(0).resource.unwrap();
        resource.attributes.iter().any(|attribute| attribute.key == key)
    }
}

#[tokio::test(start_paused = true)]
async fn after_an_outage_every_window_arrives_once_in_order_and_paced() {
    let rig = Rig::start(&config("a", ""));
    rig.run_windows(0..2).await;
    rig.react(&[], Unreachable);
    rig.run_windows(2..62).await;
    assert_eq!(rig.metric("pilotlight_sink_behind_windows", ""), 60.0);
    rig.react(&[], Take);
    pass(30 + 60 * 2).await;
    assert_eq!(rig.windows_taken(), Vec::from_iter(0..62));
    assert_eq!((rig.metric("pilotlight_sink_behind_windows", ""), rig.lost("evicted")), (0.0, 0.0));
    let taken = rig.taken();
    assert!(taken[61].at - taken[2].at > Duration::from_secs(30), "about a second for each of 60");
    let bytes: usize = taken.iter().map(|seen| seen.request.body().len()).sum();
    assert_eq!(rig.metric("pilotlight_sink_sent_bytes_total", ""), bytes as f64);
}

#[tokio::test(start_paused = true)]
async fn the_wait_doubles_up_to_thirty_seconds_and_the_same_bytes_go_each_time() {
    let rig = Rig::start(&config("a", ""));
    rig.react(&[Status(503); 9], Take);
    rig.close(0, 1);
    pass(200).await;
    let (gaps, seen) = (rig.gaps(), rig.seen());
    assert_eq!(gaps.len(), 9);
    for (gap, most) in gaps.iter().zip([0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0, 30.0]) {
        assert!((most / 2.0..=most + 0.002).contains(gap), "{gaps:?}");
    }
    assert!(seen.iter().all(|one| one.request.body() == seen[0].request.body()));
    assert_eq!(rig.metric("pilotlight_sink_failures_total", ""), 9.0);
}

#[tokio::test(start_paused = true)]
async fn retry_after_holds_through_a_reload_that_keeps_the_server() {
    let mut rig = Rig::start(&config("a", ""));
    rig.react(&[Throttle(100)], Take);
    rig.close(0, 1);
    pass(10).await;
    rig.reload(&(config("a", "") + "labels: {cluster: new}"));
    pass(200).await;
    assert!(matches!(rig.gaps()[..], [100.0..=150.1]), "{:?}", rig.gaps());
    assert!(rig.taken()[0].has_attribute("cluster"));
}

#[tokio::test(start_paused = true)]
async fn a_refused_window_is_counted_and_does_not_hold_up_the_next() {
    let rig = Rig::start(&config("a", ""));
    rig.react(&[Status(400), TakePart], Take);
    rig.run_windows(0..3).await;
    assert_eq!((rig.seen().len(), rig.windows_taken(), rig.lost("rejected")), (3, vec![2], 2.0));
}

#[tokio::test(start_paused = true)]
async fn pyroscope_gets_five_tries_at_an_internal_error() {
    let rig = Rig::start("export: {pyroscope: {url: 'http://a'}}");
    rig.react(&[], Status(500));
    rig.close(0, 1);
    pass(600).await;
    assert_eq!((rig.seen().len(), rig.lost("rejected")), (5, 1.0));
}

#[tokio::test(start_paused = true)]
async fn pyroscopes_words_decide_where_its_status_misleads() {
    for (status, words, requests, lost) in [
        (500, "unknown: rpc error: code = Unavailable desc = service is unavailable", 11, 0.0),
        (500, "at least 1 live replicas required, could only find 0", 11, 0.0),
        (500, r#"{"code":"internal","message":"push rate limit (4.0 MiB) exceeded"}"#, 11, 0.0),
        (429, "Maximum active series limit exceeded (5000/5000), reduce the number", 1, 1.0),
        (429, "limit of 1 GiB/day reached for usage group web, next reset at 2027-01-01T00:00:00Z", 1, 1.0),
    ] {
        for config in [config("a", ""), "export: {pyroscope: {url: 'http://a'}}".into()] {
            let rig = Rig::start(&config);
            rig.react(&[Explain(status, words); 10], Take);
            rig.close(0, 1);
            pass(600).await;
            assert_eq!((rig.seen().len(), rig.lost("rejected")), (requests, lost), "{words}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_back_end_gets_many_services_at_once_and_only_the_refused_ones_again() {
    let rig = Rig::start(&config("a", ""));
    rig.react(&[TakeAfter(1), TakeAfter(1), Throttle(0), TakeAfter(1), Status(503)], TakeAfter(1));
    rig.close_services(0, 200);
    pass(10).await;
    assert!(rig.has_each_once(200));
    assert_eq!((rig.seen().len(), rig.most_at_once()), (202, 64));
    assert_eq!((rig.metric("pilotlight_sink_behind_windows", ""), rig.lost("rejected")), (0.0, 0.0));
}

#[tokio::test(start_paused = true)]
async fn the_requests_of_one_moment_are_together_within_pyroscopes_burst() {
    let rig = Rig::start(&config("a", "compression: none"));
    rig.react(&[], TakeAfter(1));
    rig.close_with(0, (0..40_000).map(|index| calls(&[&format!("{index:0>60}")], 1)).collect());
    pass(60).await;
    let seen = rig.seen();
    for round in seen.chunk_by(|left, right| left.at == right.at) {
        assert!(round.iter().map(|one| one.request.body().len()).sum::<usize>() <= 1 << 20);
    }
    assert_eq!((seen.len(), rig.most_at_once()), (10, 2));
}

#[tokio::test(start_paused = true)]
async fn a_back_end_that_fails_gets_one_request_at_a_time() {
    let rig = Rig::start(&config("a", ""));
    rig.react(&[], Status(503));
    rig.close_services(0, 200);
    pass(100).await;
    assert_eq!(rig.most_at_once(), 1);
}

#[tokio::test(start_paused = true)]
async fn one_refused_service_costs_no_other_and_its_cause_stays_in_the_status() {
    let rig = Rig::start(&config("a", ""));
    rig.react(&[Take, Explain(400, "label too long")], Take);
    rig.close_services(0, 5);
    pass(10).await;
    let status = || rig.sinks.list()[0].status();
    assert_eq!((rig.taken().len(), rig.lost("rejected")), (4, 1.0));
    assert_eq!(status()["error"], "400 Bad Request label too long");
    rig.run_windows(1..2).await;
    assert!(status()["error"].is_null());
    assert_eq!(status()["last_loss"]["error"], "400 Bad Request label too long");
}

#[tokio::test(start_paused = true)]
async fn the_stop_waits_out_a_rate_limit() {
    let mut rig = Rig::start(&config("a", ""));
    rig.react(&[], Status(429));
    rig.close_services(0, 5);
    pass(100).await;
    rig.react(&[Status(429), Take, Status(429)], Take);
    rig.sinks.flush(Duration::from_secs(5)).await;
    assert!(rig.has_each_once(5));
}

#[tokio::test(start_paused = true)]
async fn windows_evicted_while_retrying_are_counted_and_the_rest_arrive() {
    let rig = Rig::start(&config("a", ""));
    rig.history.set_span(Duration::from_secs(30));
    rig.react(&[], Unreachable);
    rig.run_windows(0..10).await;
    rig.react(&[], Take);
    pass(60).await;
    assert_eq!((rig.windows_taken(), rig.lost("evicted"), rig.lost("rejected")), (vec![7, 8, 9], 7.0, 0.0));
    assert!(
        rig.sinks.list()[0].status()["last_loss"]["error"].as_str().unwrap().contains("left the history")
    );
}

#[tokio::test(start_paused = true)]
async fn the_stop_cuts_a_wait_short_and_flushes_the_backlog() {
    let mut rig = Rig::start(&config("a", ""));
    rig.react(&[Throttle(500)], Take);
    rig.run_windows(0..4).await;
    let stopped = Instant::now();
    rig.sinks.flush(Duration::from_secs(5)).await;
    assert_eq!((rig.windows_taken(), stopped.elapsed()), (vec![0, 1, 2, 3], Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn the_stop_gives_a_failing_back_end_one_try_and_a_hanging_one_the_flush_timeout() {
    for (reaction, seconds) in [(Unreachable, 0), (TakeAfter(1000), 5)] {
        let mut rig = Rig::start(&config("a", ""));
        rig.react(&[], reaction);
        (0..3).for_each(|number| rig.close(number, 1));
        let stopped = Instant::now();
        rig.sinks.flush(Duration::from_secs(5)).await;
        assert_eq!((rig.seen().len(), stopped.elapsed().as_secs()), (1, seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_in_mid_retry_sends_the_rest_of_the_window_to_the_new_server_at_once() {
    let mut rig = Rig::start(&config("old", ""));
    rig.react(&[Take, Throttle(500)], Take);
    rig.close(0, 9000);
    pass(10).await;
    rig.close(1, 1);
    rig.reload(&(config("new", "protocol: grpc") + "labels: {cluster: new}"));
    pass(3).await;

    let taken = rig.taken();
    assert_eq!(Vec::from_iter(taken.iter().map(|seen| &*seen.host)), ["old", "new", "new", "new"]);
    assert_eq!(rig.windows_taken(), [0, 0, 0, 1]);
    let mut names: Vec<_> = taken[..3].iter().flat_map(|seen| seen.content().1).collect();
    names.sort_by_key(|name| name[1..].parse::<u32>().unwrap());
    assert!(names == Vec::from_iter((0..9000).map(|index| format!("f{index}"))), "each stack once");
    assert!(taken[3].has_attribute("cluster"));
    let counted =
        ["requests", "failures"].map(|name| rig.metric(&format!("pilotlight_sink_{name}_total"), ""));
    assert_eq!(counted, [5.0, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn a_request_under_way_at_a_reload_is_not_sent_again() {
    let mut rig = Rig::start(&config("old", ""));
    rig.react(&[TakeAfter(8)], Take);
    rig.close(0, 1);
    pass(3).await;
    rig.reload(&config("new", ""));
    rig.run_windows(1..3).await;
    assert_eq!(rig.windows_taken(), [0, 1, 2]);
    assert_eq!(Vec::from_iter(rig.seen().into_iter().map(|seen| seen.host)), ["old", "new", "new"]);
}

#[tokio::test(start_paused = true)]
async fn a_shorter_timeout_frees_a_sink_from_a_hanging_server() {
    let mut rig = Rig::start(&config("old", "timeout: 1h"));
    rig.react(&[TakeAfter(3000)], Take);
    rig.close(0, 1);
    pass(60).await;
    rig.reload(&config("new", "timeout: 5s"));
    pass(6).await;
    assert_eq!(Vec::from_iter(rig.seen().into_iter().map(|seen| seen.host)), ["old", "new"]);
}

#[tokio::test(start_paused = true)]
async fn a_sink_gets_the_windows_between_the_reloads_that_add_and_remove_it() {
    let mut rig = Rig::start("{}");
    rig.run_windows(0..2).await;
    rig.reload(&config("a", ""));
    rig.run_windows(2..4).await;
    rig.reload("{}");
    rig.run_windows(4..6).await;
    assert_eq!((rig.windows_taken(), rig.sinks.list().len()), (vec![2, 3], 0));
}
