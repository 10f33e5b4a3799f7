//! Clients that stall or come in crowds delay nobody else.

use tokio::{net::TcpSocket, time::timeout};

use super::*;

/// Far less than the `server.timeout` of these tests, and far more than anything takes.
const PATIENCE: Duration = Duration::from_secs(120);

#[tokio::test]
async fn clients_that_stop_reading_hold_up_neither_a_small_answer_nor_a_large_one() {
    let node = TestNode::start(&format!("{ANY_PORT}server: {{timeout: 10m}}"));
    let labels = |index| Labels::from([("pod", format!("{index:01000}"))]);
    node.close(100, (0..12_000).map(|index| ("drops_total", labels(index), 1.0)));
    node.close(200, (0..50).map(|index| ("drops_total", labels(index), 1.0)));
    let mut stalled = Vec::new();
    for _ in 0..3 {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(4096).unwrap();
        stalled.push(socket.connect(node.address()).await.unwrap());
        stalled.last_mut().unwrap().write_all(b"GET /windows HTTP/1.1\r\nhost: test\r\n\r\n").await.unwrap();
    }
    stalled[0].readable().await.unwrap();
    for (path, least) in [("/metrics", 50), ("/windows?from=200", 50_000), ("/windows", 12_000_000)] {
        let (status, body) = timeout(PATIENCE, node.get(path)).await.expect(path);
        assert!(status == 200 && body.len() > least, "{path}: {status}, {} bytes", body.len());
    }
    let mut received = Vec::new();
    let _ = timeout(PATIENCE, stalled[0].read_to_end(&mut received)).await.expect("it is cut off");
    assert!(received.len() < 12_000_000);
}

#[tokio::test]
async fn scrapes_and_health_checks_have_room_when_queries_have_none() {
    let node = TestNode::start(&format!("{ANY_PORT}server: {{max_requests: 2}}"));
    let _captures = [node.begin_capture().await, node.begin_capture().await];
    assert_eq!(node.get("/windows").await.0, 429);
    for path in ["/metrics", "/status", "/-/healthy", "/-/ready"] {
        assert_eq!(node.get(path).await.0, 200, "{path}");
    }
}

#[tokio::test]
async fn scrapes_past_their_own_room_wait_as_other_requests_do_up_to_the_same_limit() {
    let node = TestNode::start(&format!("{ANY_PORT}server: {{max_requests: 8, timeout: 10m}}"));
    let gate = node.scrape_gate.lock().await;
    let mut scrapes: task::JoinSet<_> = (0..50).map(|_| ask(node.address(), "GET /metrics", "")).collect();
    for _ in 32 + 8..50 {
        let (status, body) = timeout(PATIENCE, scrapes.join_next()).await.unwrap().unwrap().unwrap();
        assert!(status == 429 && body.contains("server.max_requests"), "{status}: {body}");
    }
    drop(gate);
    let statuses: Vec<_> = scrapes.join_all().await.into_iter().map(|(status, _)| status).collect();
    assert_eq!(statuses, [200; 32 + 8]);
}
