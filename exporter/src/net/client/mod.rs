//! The HTTP client of the sinks and the downloads.

mod connector;

use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Request, Response,
    body::Incoming,
    header::{self, HeaderValue},
    rt::Executor,
};
use hyper_util::client::legacy;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use self::connector::Connector;
use crate::config::export::ClientTls;

const USER_AGENT: &str = concat!("pilotlight/", env!("CARGO_PKG_VERSION"));

/// Connects when it must, and closes its connections when it is dropped. The caller sets the deadlines.
#[derive(Debug)]
pub struct Client {
    pool: legacy::Client<Connector, Full<Bytes>>,
    tasks: Tasks,
}

impl Client {
    /// A client that speaks only HTTP/2 if `http2` is set, else only HTTP/1.1.
    pub fn new(tls: &ClientTls, http2: bool) -> Self {
        let tasks = Tasks::default();
        let pool = legacy::Client::builder(tasks.clone())
            .http2_only(http2)
            .pool_idle_timeout(None)
            .pool_max_idle_per_host(1)
            .build(Connector::new(tls, http2));
        Self { pool, tasks }
    }

    /// Sends a request whose URI is a whole URL.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Incoming>> {
        request.headers_mut().entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        Ok(self.pool.request(request.map(Full::new)).await?)
    }
}

impl Drop for Client {
    /// Left to itself, a connection would wait to write its last bytes to a peer that has stopped reading.
    fn drop(&mut self) {
        self.tasks.0.lock().abort_all();
    }
}

/// The tasks that drive one client's connections.
#[derive(Clone, Debug, Default)]
struct Tasks(Arc<Mutex<JoinSet<()>>>);

impl<F: Future<Output = ()> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let mut tasks = self.0.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }
}
