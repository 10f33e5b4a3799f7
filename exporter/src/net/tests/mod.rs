//! The server and its reloads, over loopback.

mod crowding;
mod reload;
mod routes;

use std::{net::SocketAddr, time::SystemTime};

use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task,
};

use super::*;
use crate::{
    export::tests::KIND,
    model::{Labels, Start},
};

/// An exporter without collectors.
struct TestNode {
    net: Arc<Net>,
    own: std::sync::Weak<Self>,
    history: Arc<History>,
    /// The text of its config file.
    config: Mutex<String>,
    captures: Mutex<Vec<oneshot::Sender<Profile>>>,
    /// Scrapes stay in progress while a test holds this.
    scrape_gate: tokio::sync::Mutex<()>,
}

impl Node for TestNode {
    fn metrics(&self) -> Metrics {
        drop(self.scrape_gate.blocking_lock());
        let (mut metrics, labels) = (Metrics::default(), Labels::from([("class", "loss")]));
        metrics.counter("pilotlight_packet_drops_total", "Drops.", labels.clone(), 5.0);
        let start = Start { time: 1, age: Duration::ZERO, zero_for: Duration::ZERO };
        metrics.start_at_zero("pilotlight_packet_drops_total", labels, start);
        metrics
    }

    fn status(&self) -> serde_json::Map<String, Value> {
        serde_json::Map::new()
    }

    fn history(&self) -> &Arc<History> {
        &self.history
    }

    fn watch_process(&self, _: ProfileKind, pid: u32) -> Result<Box<dyn Send>, String> {
        Err(format!("no process has the PID {pid}"))
    }

    fn capture(&self, _: ProfileKind, _: Duration) -> oneshot::Receiver<Profile> {
        let (sender, receiver) = oneshot::channel();
        self.captures.lock().push(sender);
        receiver
    }

    fn is_ready(&self) -> bool {
        true
    }

    fn failures(&self) -> Vec<String> {
        Vec::new()
    }

    fn spare_memory(&self) -> usize {
        usize::MAX
    }

    fn reload(&self) -> Result<(), String> {
        let change = self.prepare(&self.config.lock()).map_err(|error| format!("{error:#}"))?;
        self.net.commit(change, self.own.upgrade().unwrap());
        Ok(())
    }
}

impl TestNode {
    fn start(config: &str) -> Arc<Self> {
        let (net, history) = (Net::new(), History::new(Duration::from_secs(3600)));
        history.register(ProfileKind { route: "waits", ..KIND });
        history.register_counters(&["drops_total", "busy_total"]);
        let (config, captures) = (Mutex::new(config.to_owned()), Mutex::default());
        let scrape_gate = Default::default();
        let node =
            Arc::new_cyclic(|own| Self { net, own: own.clone(), history, config, captures, scrape_gate });
        node.reload().unwrap();
        node
    }

    fn prepare(&self, text: &str) -> Result<Change> {
        let config = Config::parse("test.yaml", text.as_bytes())?;
        self.net.prepare(&config, config.node.as_deref().unwrap_or("first"))
    }

    /// The port that it listens on, at 127.0.0.1.
    fn address(&self) -> SocketAddr {
        let origin = self.net.state.lock().running.as_ref().unwrap().frontend.origin();
        ([127, 0, 0, 1], origin.rsplit(':').next().unwrap().parse().unwrap()).into()
    }

    async fn post_reload(&self, config: &str) -> (u16, String) {
        *self.config.lock() = config.to_owned();
        ask(self.address(), "POST /-/reload", "").await
    }

    async fn get(&self, path: &str) -> (u16, String) {
        ask(self.address(), &format!("GET {path}"), "").await
    }

    async fn begin_capture(&self) -> (task::JoinHandle<(u16, String)>, oneshot::Sender<Profile>) {
        let answer = tokio::spawn(ask(self.address(), "GET /debug/pprof/waits?seconds=9&format=folded", ""));
        loop {
            if let Some(capture) = self.captures.lock().pop() {
                return (answer, capture);
            }
            task::yield_now().await;
        }
    }
}

const ANY_PORT: &str = "listen: 127.0.0.1:0\n";

async fn ask(address: SocketAddr, line: &str, headers: &str) -> (u16, String) {
    ask_on(&mut TcpStream::connect(address).await.unwrap(), line, headers).await
}

/// The status and the body. The connection stays open.
async fn ask_on(stream: &mut TcpStream, line: &str, headers: &str) -> (u16, String) {
    stream.write_all(format!("{line} HTTP/1.1\r\nhost: test\r\n{headers}\r\n").as_bytes()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap().into());
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    stream.read_exact(&mut body).await.unwrap();
    (head[9..12].parse().unwrap(), String::from_utf8_lossy(&body).into_owned())
}
