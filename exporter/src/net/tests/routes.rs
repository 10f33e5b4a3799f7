use serde_json::json;

use super::*;
use crate::model::{Window, WindowPart};

impl TestNode {
    /// Closes the window of 10 s that starts at that Unix second.
    pub(super) fn close(
        &self,
        second: u64,
        increases: impl IntoIterator<Item = (&'static str, Labels, f64)>,
    ) {
        let [start, end] =
            [second, second + 10].map(|time| SystemTime::UNIX_EPOCH + Duration::from_secs(time));
        let mut part = WindowPart::default();
        increases.into_iter().for_each(|(metric, labels, amount)| part.add_increase(metric, labels, amount));
        let (latencies, increases) = part.into_sums();
        self.history.push(Window { latencies, increases, ..Window::empty(start, end) });
    }

    async fn json(&self, path: &str) -> Value {
        let (status, body) = self.get(path).await;
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }
}

#[tokio::test]
async fn windows_says_what_each_counter_gained_in_a_range() {
    let node = TestNode::start(&format!("{ANY_PORT}labels: {{cluster: test}}"));
    let drops = |pod, amount| ("drops_total", Labels::from([("pod", pod)]), amount);
    node.close(100, [drops("web", 1.0)]);
    node.close(
        110,
        [drops("web", 2.0), drops("\"db\"", 3.0), ("busy_total", Labels::from([("cpu", "1")]), 0.5)],
    );
    node.close(120, [drops("\"db\"", 4.0)]);

    let web = json!({"metric": "drops_total", "labels": {"pod": "web"}, "amount": 2.0});
    let wanted = json!({"windows": [
        {"start": 110, "end": 120, "increases": [web]},
        {"start": 120, "end": 130, "increases": []},
    ]});
    assert_eq!(node.json("/windows?from=115&until=125&pod=web").await, wanted);
    let none = node.json("/windows?since=10m").await;
    assert_eq!((&none["windows"], &none["empty"]["reason"]), (&json!([]), &json!("nothing_kept")));
    for (filter, wanted) in [
        ("", 10.5),
        ("metric=drops_total", 10.0),
        ("metric=drops_total&metric=busy_total&cpu=1", 0.5),
        ("selector=drops_total%7Bpod!=%22web%22%7D", 7.0),
        ("cluster=test&node=first", 10.5),
        ("node=another", 0.0),
        ("name=opens", 0.0),
    ] {
        let answer = node.json(&format!("/windows?{filter}")).await;
        let increases =
            answer["windows"].as_array().unwrap().iter().flat_map(|one| one["increases"].as_array());
        let sum: f64 = increases.flatten().map(|one| one["amount"].as_f64().unwrap()).sum();
        assert_eq!(sum, wanted, "{filter}");
    }
    let (status, message) = node.get("/windows?metrc=drops_total").await;
    assert!(status == 400 && message.contains("did you mean metric"), "{message}");
    let (status, message) = node.get("/windows?metric=drop_total").await;
    assert!(status == 400 && message.contains("one of drops_total, busy_total"), "{message}");
}

#[tokio::test]
async fn windows_too_large_for_the_memory_limit_go_only_to_a_client_that_takes_gzip() {
    let node = TestNode::start(&format!("{ANY_PORT}limits: {{memory: 32MiB}}"));
    let labels = |index| Labels::from([("pod", format!("{index:01000}"))]);
    node.close(100, (0..9000).map(|index| ("drops_total", labels(index), 1.0)));
    let (status, message) = node.get("/windows").await;
    assert!(status == 400 && message.contains("limits.memory"), "{status}");
    assert_eq!(ask(node.address(), "GET /windows", "accept-encoding: gzip\r\n").await.0, 200);
}

#[tokio::test]
async fn a_new_series_of_losses_is_zero_to_a_scraper_once_and_true_to_curl_and_the_page() {
    let node = TestNode::start(ANY_PORT);
    assert_eq!(node.json("/page/api/drops").await["rows"][0]["packets"], 5.0);
    for (agent, shown) in [("curl/8.5.0", 5), ("Prometheus/2.42.0", 0), ("Prometheus/2.42.0", 5)] {
        let (_, metrics) = ask(node.address(), "GET /metrics", &format!("user-agent: {agent}\r\n")).await;
        assert!(
            metrics.contains(&format!("pilotlight_packet_drops_total{{class=\"loss\"}} {shown}\n")),
            "{metrics}"
        );
        assert_eq!(node.post_reload(ANY_PORT).await.0, 200);
    }
}

#[tokio::test]
async fn a_declared_kind_has_a_route_and_is_named_in_the_messages_and_on_the_page() {
    let node = TestNode::start(ANY_PORT);
    assert_eq!(node.get("/debug/pprof/waits?since=1m").await.0, 200);
    for (path, status, text) in [
        ("/debug/pprof/other", 404, "/debug/pprof/{waits}"),
        ("/page/api/flame?type=other", 400, "type is one of waits"),
        ("/", 200, r#""route":"waits""#),
    ] {
        let answer = node.get(path).await;
        assert!(answer.0 == status && answer.1.contains(text), "{answer:?}");
    }
}
