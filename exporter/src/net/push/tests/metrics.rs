use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    metrics::v1::{NumberDataPoint, metric::Data, number_data_point},
};
use prost::Message;

use super::{Reaction::*, *};
use crate::model::Histogram;

fn config(host: &str, protocol: &str) -> String {
    let rest = "profiles: false, compression: none, bearer_token: sesame";
    format!("export: {{otlp: {{endpoint: 'http://{host}', protocol: {protocol}, {rest}}}}}\n")
}

impl Rig {
    /// Adds `value` to that many series of a counter.
    fn count(&self, series: usize, value: f64) {
        let labels = (0..series).map(|index| Labels::from([("index", index.to_string())]));
        labels.for_each(|labels| self.metrics.lock().counter("things_total", "Things.", labels, value));
    }

    async fn next_request(&self) -> Seen {
        let before = self.seen().len();
        for _ in 0..6000 {
            time::sleep(Duration::from_millis(100)).await;
            if let Some(seen) = self.seen().get(before) {
                return seen.clone();
            }
        }
        panic!("no request in ten minutes")
    }
}

impl Seen {
    fn export(&self) -> ExportMetricsServiceRequest {
        let (headers, body) = (self.request.headers(), self.request.body());
        Message::decode(if headers["content-type"] == "application/grpc" { &body[5..] } else { body })
            .unwrap()
    }

    fn data(&self, name: &str) -> Data {
        let metrics = self.export().resource_metrics.remove(0).scope_metrics.remove(0).metrics;
        metrics.into_iter().find(|metric| metric.name == name).unwrap().data.unwrap()
    }

    fn things(&self) -> Vec<NumberDataPoint> {
        let Data::Sum(sum) = self.data("things_total") else { panic!("a counter is a sum") };
        sum.data_points
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_push_is_retried_with_fresh_values_and_a_refused_one_is_counted() {
    let rig = Rig::start(&config("a", "http/protobuf"));
    rig.react(&[Throttle(7), Take, Status(400), TakePart], Take);
    rig.count(1, 1.0);
    let first = rig.next_request().await;
    assert_eq!(first.request.uri(), "http://a/v1/metrics");
    assert_eq!(first.request.headers()["authorization"], "Bearer sesame");
    rig.count(1, 1.0);
    assert_eq!(rig.next_request().await.things()[0].value, Some(number_data_point::Value::AsDouble(2.0)));
    pass(185).await;
    let gaps = rig.gaps();
    assert!(matches!(gaps[..], [7.0..=10.6, 60.0..60.1, 60.0..60.1, 60.0..60.1]), "{gaps:?}");
    assert_eq!((rig.lost("rejected"), rig.metric("pilotlight_sink_failures_total", "")), (2.0, 3.0));
}

#[tokio::test(start_paused = true)]
async fn a_missing_route_pauses_metrics_until_it_appears_and_is_a_failure_after_that() {
    let rig = Rig::start("export: {otlp: {endpoint: 'http://a'}}");
    let is_paused = || rig.sinks.list()[1].status()["paused"] == true;
    rig.react(&[Status(404), Take], Status(404));
    rig.count(1, 1.0);
    pass(600).await;
    assert_eq!((rig.seen().len(), is_paused(), rig.lost("rejected")), (1, true, 0.0));
    rig.next_request().await;
    assert!(!is_paused());
    rig.next_request().await;
    assert_eq!((is_paused(), rig.lost("rejected")), (false, 1.0));
}

#[tokio::test(start_paused = true)]
async fn the_start_time_survives_a_new_server_protocol_and_resource() {
    let mut rig = Rig::start(&config("old", "http/protobuf"));
    rig.count(1, 1.0);
    rig.metrics.lock().histogram("calls_seconds", "Calls.", Labels::new(), Histogram::default());
    let before = rig.next_request().await;
    rig.reload(&(config("new", "grpc") + "labels: {cluster: new}"));
    let after = rig.next_request().await;
    for (seen, host, has_label) in [(before, "old", false), (after, "new", true)] {
        let Data::ExponentialHistogram(calls) = seen.data("calls_seconds") else { panic!("no histogram") };
        let starts = [seen.things()[0].start_time_unix_nano, calls.data_points[0].start_time_unix_nano];
        assert_eq!((&*seen.host, starts), (host, [77_000_000_000; 2]));
        let resource = seen.export().resource_metrics.remove(0).resource.unwrap();
        assert_eq!(resource.attributes.iter().any(|attribute| attribute.key == "cluster"), has_label);
    }
    assert_eq!(rig.metric("pilotlight_sink_requests_total", ""), 2.0);
}

#[tokio::test(start_paused = true)]
async fn every_series_is_sent_however_far_the_limits_are_raised() {
    let mut rig = Rig::start(&(config("a", "http/protobuf") + "limits: {series: 100}"));
    rig.count(100, 1.0);
    assert_eq!(rig.next_request().await.things().len(), 100);
    rig.reload(&(config("a", "http/protobuf") + "limits: {series: 20000}"));
    rig.count(20_000, 1.0);
    let points = rig.next_request().await.things();
    assert_eq!(points.iter().filter(|point| point.attributes[0].key == "index").count(), 20_000);
}

#[tokio::test(start_paused = true)]
async fn a_shorter_interval_applies_at_once_and_the_stop_pushes_the_last_values() {
    let every = |interval| config("a", &format!("http/protobuf, metrics_interval: {interval}"));
    let mut rig = Rig::start(&every("1h"));
    rig.count(1, 1.0);
    pass(1).await;
    rig.reload(&every("10s"));
    pass(11).await;
    assert!(!rig.seen().is_empty());
    rig.count(1, 4.0);
    rig.sinks.flush(Duration::from_secs(5)).await;
    assert_eq!(rig.seen().pop().unwrap().things()[0].value, Some(number_data_point::Value::AsDouble(5.0)));
}
