use std::net::TcpListener;

use super::*;

fn no_stacks() -> Profile {
    let now = SystemTime::now();
    Profile { kind: KIND, start: now, end: now, period: 1, samples: Vec::new() }
}

#[tokio::test]
async fn a_reload_that_moves_the_server_is_answered_and_so_is_a_request_in_flight() {
    let node = TestNode::start(ANY_PORT);
    let (old, (in_flight, capture)) = (node.address(), node.begin_capture().await);
    let (mut idle, mut fresh) =
        (TcpStream::connect(old).await.unwrap(), TcpStream::connect(old).await.unwrap());
    assert_eq!(ask_on(&mut idle, "GET /status", "").await.0, 200);

    assert_eq!(node.post_reload("listen: 127.0.0.2:0").await.0, 200);
    let new = SocketAddr::from(([127, 0, 0, 2], node.address().port()));
    assert_eq!(ask(new, "GET /status", "").await.0, 200);
    assert_eq!(idle.read(&mut [0]).await.unwrap(), 0, "an idle connection to the old address is closed");
    assert_eq!(ask_on(&mut fresh, "GET /status", "").await.0, 200, "its request may have been on its way");
    assert!(TcpStream::connect(old).await.is_err());
    capture.send(no_stacks()).unwrap();
    assert_eq!(in_flight.await.unwrap().0, 200);
}

#[tokio::test]
async fn a_connection_that_the_old_socket_had_yet_to_accept_is_served() {
    let node = TestNode::start(ANY_PORT);
    // Nothing is awaited until after the reload, so the server has had no turn.
    let waiting = std::net::TcpStream::connect(node.address()).unwrap();
    *node.config.lock() = "listen: 127.0.0.2:0".into();
    node.reload().unwrap();
    waiting.set_nonblocking(true).unwrap();
    assert_eq!(ask_on(&mut TcpStream::from_std(waiting).unwrap(), "GET /status", "").await.0, 200);
}

#[tokio::test]
async fn the_address_can_widen_and_narrow_on_one_port() {
    let node = TestNode::start(ANY_PORT);
    let port = node.address().port();
    let other = SocketAddr::from(([127, 0, 0, 2], port));
    for _ in 0..2 {
        assert_eq!(node.post_reload(&format!("listen: 0.0.0.0:{port}")).await, (200, String::new()));
        assert_eq!(ask(other, "GET /status", "").await.0, 200);
        assert_eq!(node.post_reload(&format!("listen: 127.0.0.1:{port}")).await, (200, String::new()));
        assert_eq!(node.get("/status").await.0, 200);
        assert!(TcpStream::connect(other).await.is_err());
    }
}

#[tokio::test]
async fn port_zero_keeps_its_port_and_new_credentials_hold_on_open_connections() {
    let node = TestNode::start(ANY_PORT);
    let address = node.address();
    let mut open = TcpStream::connect(address).await.unwrap();
    *node.config.lock() = format!("{ANY_PORT}node: second\nserver: {{bearer_token: sesame}}");
    assert_eq!(ask_on(&mut open, "POST /-/reload", "").await.0, 200);
    assert_eq!(node.address(), address);
    assert_eq!(ask_on(&mut open, "GET /metrics", "").await.0, 401);
    let (_, metrics) = ask_on(&mut open, "GET /metrics", "authorization: Bearer sesame\r\n").await;
    assert!(metrics.contains(r#"pilotlight_node_info{nodename="second"} 1"#), "{metrics}");
}

#[tokio::test]
async fn requests_from_before_a_reload_count_towards_its_limit() {
    let node = TestNode::start(ANY_PORT);
    let (in_flight, capture) = node.begin_capture().await;
    assert_eq!(node.post_reload(&format!("{ANY_PORT}server: {{max_requests: 1}}")).await.0, 200);
    assert_eq!(node.get("/windows").await.0, 429);
    capture.send(no_stacks()).unwrap();
    assert_eq!((in_flight.await.unwrap().0, node.get("/windows").await.0), (200, 200));
}

#[tokio::test]
async fn a_reload_with_one_bad_key_changes_nothing() {
    let (node, taken) = (TestNode::start(ANY_PORT), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, taken) = (node.address(), taken.local_addr().unwrap());
    let elsewhere = SocketAddr::from(([127, 0, 0, 2], address.port()));
    let (sink, token) = (format!("url: 'http://{taken}'"), "bearer_token: sesame");
    for (listen, server, sink, cause) in [
        (taken, token, &*sink, "is in use"),
        (elsewhere, "bearer_token_file: /no/such/token", &sink, "cannot read /no/such/token"),
        (elsewhere, "tls: {cert_file: /dev/null, key_file: /dev/null}", &sink, "holds no certificate"),
        (elsewhere, token, &format!("{sink}, bearer_token_file: /no/such/key"), "sink pyroscope"),
    ] {
        let config = format!("listen: {listen}\nserver: {{{server}}}\nexport: {{pyroscope: {{{sink}}}}}");
        let (status, message) = node.post_reload(&config).await;
        assert!(status == 500 && message.contains(cause), "{message}");
        let (status, body) = ask(address, "GET /status", "").await;
        assert!(status == 200 && body.contains("\"sinks\":[]"), "{status} {body}");
    }
    drop(node.prepare(&format!("listen: {elsewhere}")).unwrap());
    assert!(TcpStream::connect(elsewhere).await.is_err());
}

#[tokio::test]
async fn a_reload_that_ends_after_the_stop_starts_nothing() {
    let node = TestNode::start(ANY_PORT);
    let change = node.prepare("listen: 127.0.0.2:0").unwrap();
    node.net.stop(|| {}).await;
    node.net.commit(change, node.clone());
    assert!(node.net.state.lock().running.is_none());
}
