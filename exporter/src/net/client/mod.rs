//! The HTTP client of the sinks and the downloads.

mod connector;
mod proxy;
mod route;

use std::{env, sync::Arc};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Request, Response, Uri,
    body::Incoming,
    header::{self, HeaderValue},
    rt::Executor,
};
use hyper_util::client::legacy;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use self::{connector::Connector, route::Route};
use crate::{config::export::ClientTls, net::tls::Http};

const USER_AGENT: &str = concat!("pilotlight/", env!("CARGO_PKG_VERSION"));

/// Connects when it must, and closes its connections when it is dropped. The caller sets the deadlines, and
/// bounds the connections by the number of its requests in progress.
#[derive(Debug)]
pub struct Client {
    pool: legacy::Client<Connector, Full<Bytes>>,
    route: Route,
    tasks: Tasks,
}

impl Client {
    /// A client for the server of `url`.
    pub fn new(url: &Uri, tls: &ClientTls, http: Http) -> Result<Self> {
        let route = match proxy::for_url(url, |name| env::var(name).ok())? {
            None => Route::Direct,
            Some(proxy) if http == Http::Two || url.scheme_str() == Some("https") => Route::Tunnel(proxy),
            Some(proxy) => Route::Forward(proxy),
        };
        let tasks = Tasks::default();
        let connector = Connector::new(route.clone(), tls, http);
        let pool = legacy::Client::builder(tasks.clone())
            .http2_only(http == Http::Two)
            .pool_idle_timeout(None)
            .build(connector);
        Ok(Self { pool, route, tasks })
    }

    /// Sends a request whose URI is a whole URL.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Incoming>> {
        request.headers_mut().entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        let Route::Forward(proxy) = &self.route else {
            return Ok(self.pool.request(request.map(Full::new)).await?);
        };
        let credential = proxy.basic_auth().map(|value| (header::PROXY_AUTHORIZATION, value.clone()));
        request.headers_mut().extend(credential);
        let response = self.pool.request(request.map(Full::new)).await?;
        ensure!(!is_proxys_page(&response), "{}, through the proxy {}", response.status(), proxy.uri());
        Ok(response)
    }
}

/// A proxy that refuses us or cannot reach the server says so in HTML, which no back end speaks. That is a
/// failure to connect, as it is in a tunnel.
fn is_proxys_page(response: &Response<Incoming>) -> bool {
    let content_type = response.headers().get(header::CONTENT_TYPE);
    matches!(response.status().as_u16(), 401 | 403 | 407 | 500..)
        && content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/html"))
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
