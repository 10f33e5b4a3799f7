//! The HTTP server's routes.

mod auth;
mod body;
mod connections;
mod lane;
mod page;
mod profiles;
mod querier;
mod query;
mod reply;
mod series;
mod view;

use std::{convert::Infallible, future::Future, sync::Arc};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderName},
};
use tokio::{net::TcpListener, sync::Semaphore};

use self::{
    lane::Lane,
    query::Query,
    reply::{Outcome, Refusal, Reply, TEXT},
    view::View,
};
use super::{Node, push::Report, tls::Acceptor};
use crate::{
    config::{self, Config, server::Credential},
    export::exposition::Format,
};

/// The most `?seconds=` profiles in progress. Each gathers stacks of its own.
const MAX_CAPTURES: usize = 16;
/// Each lane's unsent answers may take this fraction of `limits.memory`.
const UNSENT_SHARE: u64 = 16;
/// One uncompressed answer may take this fraction of it.
const TEXT_SHARE: u64 = 4;

struct Server {
    node: Arc<dyn Node>,
    report: Report,
    view: View,
    settings: config::server::Server,
    credentials: Vec<Credential>,
    requests: Semaphore,
    captures: Semaphore,
    most_text: u64,
    /// Scrapes have a lane of their own, so that no query delays them.
    scrapes: Lane,
    queries: Lane,
    reloads: Lane,
}

/// Checks the certificate and the secrets, and returns the future that serves.
pub fn start(
    node: Arc<dyn Node>,
    report: Report,
    listener: std::net::TcpListener,
    config: &Config,
) -> Result<impl Future<Output = Infallible> + use<>> {
    let settings = config.server.clone();
    let tls = settings.tls.as_ref().map(Acceptor::new).transpose()?;
    let credentials = settings.credentials();
    for credential in &credentials {
        credential.read().map_err(|problem| anyhow!("server: {problem}"))?;
    }
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener).context("listening")?;
    let lane = || Lane::new(config.limits.memory.0 / UNSENT_SHARE, settings.timeout.0);
    let server = Server {
        view: View { history: node.history().clone(), common: config.labels.iter().collect() },
        node,
        report,
        credentials,
        requests: Semaphore::new(settings.max_requests.0 as usize),
        captures: Semaphore::new(MAX_CAPTURES),
        most_text: config.limits.memory.0 / TEXT_SHARE,
        scrapes: lane(),
        queries: lane(),
        reloads: lane(),
        settings,
    };
    Ok(connections::serve(Arc::new(server), listener, tls))
}

impl Server {
    async fn respond(self: &Arc<Self>, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let connect = request.uri().path().starts_with(querier::PREFIX);
        self.admit(request).await.map_or_else(|refusal| refusal.into_response(connect), Reply::into_response)
    }

    /// The health checks need neither credentials nor room.
    async fn admit(self: &Arc<Self>, request: Request<Incoming>) -> Outcome {
        match request.uri().path() {
            "/-/healthy" => return Ok(Reply::new(TEXT, "pilotlight is healthy.\n")),
            "/-/ready" if self.node.is_ready() => return Ok(Reply::new(TEXT, "pilotlight is ready.\n")),
            "/-/ready" => {
                return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "pilotlight is starting."));
            }
            _ => {}
        }
        auth::check(&self.credentials, header_text(&request, header::AUTHORIZATION))?;
        let _slot = self.requests.try_acquire().map_err(|_| {
            let most = self.settings.max_requests.0;
            Refusal::busy(format!("{most} requests are in progress (server.max_requests); try again"))
        })?;
        self.route(request).await
    }

    async fn route(self: &Arc<Self>, request: Request<Incoming>) -> Outcome {
        let path = request.uri().path();
        let gzip = accepts_gzip(header_text(&request, header::ACCEPT_ENCODING));
        let own = self.clone();
        if let Some(method) = path.strip_prefix(querier::PREFIX) {
            return self.query(method.to_owned(), request, gzip).await;
        }
        if path == "/-/reload" {
            allow(&request, &[Method::POST, Method::PUT], "POST, PUT")?;
            return self.reloads.run(move || own.reload()).await;
        }
        allow(&request, &[Method::GET, Method::HEAD], "GET, HEAD")?;
        let query = Query::parse(request.uri().query());
        if let Some(kind) =
            path.strip_prefix("/debug/pprof/").and_then(|name| profiles::kind_named(&self.view, name))
        {
            return profiles::answer(self, kind, query, gzip).await;
        }
        if let Some(name) = path.strip_prefix("/page/api/").map(str::to_owned) {
            return self.queries.run(move || Ok(page::data(&own, &name, query)?.compressed(gzip))).await;
        }
        if let Some(file) = page::file(path) {
            return Ok(file);
        }
        match path {
            "/metrics" => {
                let format = Format::negotiate(header_text(&request, header::ACCEPT));
                self.scrapes.run(move || Ok(own.scrape(format).compressed(gzip))).await
            }
            "/status" => {
                self.scrapes.run(move || Ok(Reply::json(&own.report.status()).compressed(gzip))).await
            }
            _ => Err(Refusal::new(
                StatusCode::NOT_FOUND,
                "no such route; there are /, /metrics, /status and /debug/pprof/{profile,slow,drops,events}",
            )),
        }
    }

    fn scrape(&self, format: Format) -> Reply {
        Reply::new(format.content_type(), format.encode(&self.report.metrics()))
    }

    async fn query(self: &Arc<Self>, method: String, request: Request<Incoming>, gzip: bool) -> Outcome {
        allow(&request, &[Method::POST], "POST")?;
        if header_text(&request, header::CONTENT_TYPE) != querier::CONTENT_TYPE {
            return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/proto"));
        }
        let (message, own) = (body::read(request, &self.settings).await?, self.clone());
        let work = move || {
            Ok(Reply::new(querier::CONTENT_TYPE, querier::call(&own.view, &method, &message)?)
                .compressed(gzip))
        };
        self.queries.run(work).await
    }

    fn reload(&self) -> Outcome {
        self.node
            .reload()
            .map_err(|problem| Refusal::internal(format!("failed to reload config: {problem}")))?;
        Ok(Reply::new(TEXT, ""))
    }
}

fn header_text(request: &Request<Incoming>, name: HeaderName) -> &str {
    request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn accepts_gzip(accept_encoding: &str) -> bool {
    accept_encoding.split(',').any(|coding| {
        let (name, weight) = coding.split_once(';').unwrap_or((coding, ""));
        name.trim() == "gzip"
            && weight.trim().strip_prefix("q=").is_none_or(|weight| weight.parse() != Ok(0.0))
    })
}

fn allow(request: &Request<Incoming>, methods: &[Method], names: &'static str) -> Result<(), Refusal> {
    if methods.contains(request.method()) {
        return Ok(());
    }
    let refusal = Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {names}"));
    Err(refusal.with_header(header::ALLOW, names))
}
