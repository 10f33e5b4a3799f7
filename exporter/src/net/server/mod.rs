//! The HTTP server's routes.

mod auth;
mod body;
mod connections;
mod frontend;
mod heft;
mod incidents;
mod listener;
mod page;
mod profiles;
mod querier;
mod query;
mod queue;
mod remarks;
mod reply;
mod scrapers;
mod series;
mod unsent;
mod view;
mod windows;

use std::{sync::Arc, time::Instant};

use hyper::{
    HeaderMap, Method, Request, Response, StatusCode,
    body::{Body, Incoming},
    header::{self, HeaderName},
};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

pub use self::frontend::{Change, Frontend};
use self::{
    query::Query,
    queue::Queue,
    reply::{Outcome, Refusal, Reply, TEXT},
    scrapers::{Client, Scrapers},
    unsent::Unsent,
    view::View,
};
use super::{Node, report::Report};
use crate::{
    config::{
        self, Config,
        plan::{CONNECTION_BYTES, Plan},
        server::Credential,
    },
    export::exposition::Format,
};

/// The most `?seconds=` profiles in progress. Each gathers stacks of its own.
const MAX_CAPTURES: usize = 16;
/// Room that only scrapes may use. Those past it count as other requests do.
const RESERVED_SCRAPES: usize = 32;
/// An answer may take this much even when memory is short: the plan sets it aside.
const LEAST_ANSWER_BYTES: usize = 2 << 20;
/// For the reader process, and for what the other threads take while an answer is built.
const HEADROOM_BYTES: usize = 5 << 20;

/// The routes, under one config.
struct Server {
    node: Arc<dyn Node>,
    report: Arc<Report>,
    scrapers: Arc<Mutex<Scrapers>>,
    view: View,
    settings: config::server::Server,
    credentials: Vec<Credential>,
    /// Each request in progress holds a permit, whatever config it began under.
    requests: Arc<Semaphore>,
    scraping: Arc<Semaphore>,
    captures: Arc<Semaphore>,
    /// A permit for each byte of the requests that wait for their answers.
    request_bytes: Arc<Semaphore>,
    plan: Plan,
    /// Scrapes have a queue of their own, so that no query delays them.
    scrapes: Queue,
    queries: Queue,
    reloads: Queue,
}

impl Server {
    /// At a reload, the work in progress `before` it counts towards the new limits.
    fn new(node: Arc<dyn Node>, report: Arc<Report>, config: &Config, before: Option<&Self>) -> Self {
        let (plan, settings) = (Plan::of(config), config.server.clone());
        let queue = |before| Queue::new(plan.unsent_answers, settings.timeout.0, before);
        let asked = node.clone();
        let permits = |count| Arc::new(Semaphore::new(count));
        Self {
            view: View::new(
                node.history().clone(),
                config.labels.iter().collect(),
                0,
                Arc::new(move |kind| asked.why_off(kind)),
            ),
            node,
            report,
            scrapers: before.map(|own| own.scrapers.clone()).unwrap_or_default(),
            credentials: settings.credentials(),
            requests: before.map_or_else(|| permits(Semaphore::MAX_PERMITS), |own| own.requests.clone()),
            captures: before.map_or_else(|| permits(MAX_CAPTURES), |own| own.captures.clone()),
            scraping: before.map_or_else(|| permits(RESERVED_SCRAPES), |own| own.scraping.clone()),
            request_bytes: (before.filter(|own| own.plan.request_bodies == plan.request_bodies))
                .map_or_else(|| permits(plan.request_bodies), |own| own.request_bytes.clone()),
            plan,
            scrapes: queue(before.map(|own| &own.scrapes)),
            queries: queue(before.map(|own| &own.queries)),
            reloads: queue(before.map(|own| &own.reloads)),
            settings,
        }
    }

    fn with_config(&self, config: &Config) -> Self {
        Self::new(self.node.clone(), self.report.clone(), config, Some(self))
    }

    async fn respond(self: &Arc<Self>, request: Request<Incoming>, client: &Arc<Client>) -> Response<Unsent> {
        let path = request.uri().path();
        let connect = querier::is_call(path) || path.starts_with(querier::RENDER);
        self.admit(request, client)
            .await
            .map_or_else(|refusal| refusal.into_response(connect), Reply::into_response)
    }

    /// The health checks need no credentials, and do not count as requests.
    async fn admit(self: &Arc<Self>, request: Request<Incoming>, client: &Arc<Client>) -> Outcome {
        match request.uri().path() {
            "/-/healthy" => return self.health().map(|()| Reply::new(TEXT, "pilotlight is healthy.\n")),
            "/-/ready" if self.node.is_ready() => return Ok(Reply::new(TEXT, "pilotlight is ready.\n")),
            "/-/ready" => {
                self.health()?;
                return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "pilotlight is starting."));
            }
            _ => {}
        }
        auth::check(&self.credentials, header_text(&request, header::AUTHORIZATION))?;
        if ["/metrics", "/status"].contains(&request.uri().path())
            && let Ok(_permit) = self.scraping.try_acquire()
        {
            return self.route(request, client).await;
        }
        let _permits = (self.count_request()?, self.weigh_request(&request)?);
        self.route(request, client).await
    }

    fn health(&self) -> Result<(), Refusal> {
        match self.node.failures().as_slice() {
            [] => Ok(()),
            failures => {
                let message = format!("pilotlight is not healthy: {}.", failures.join("; "));
                Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, message))
            }
        }
    }

    fn weigh_request(&self, request: &Request<Incoming>) -> Result<SemaphorePermit<'_>, Refusal> {
        let is_plain = !request.headers().contains_key(header::CONTENT_ENCODING);
        let body = request.body().size_hint().exact().filter(|_| is_plain).unwrap_or(u64::MAX) as usize;
        let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
        let head = request.uri().query().map_or(0, str::len) + headers.sum::<usize>();
        let bytes = CONNECTION_BYTES + 2 * head + body.min(self.largest_body());
        let held = self.plan.request_bodies - self.request_bytes.available_permits() + bytes;
        let fits = held <= LEAST_ANSWER_BYTES || held <= self.answer_room();
        self.request_bytes.try_acquire_many(bytes as u32).ok().filter(|_| fits).ok_or_else(|| {
            Refusal::busy("the requests in progress fill their part of limits.memory; try again")
        })
    }

    /// A decoded message can be over ten times as large.
    fn largest_body(&self) -> usize {
        (self.settings.max_request_size.0 as usize).min(self.plan.request_bodies / 16)
    }

    /// The memory that the answer which is being built may take.
    fn answer_room(&self) -> usize {
        self.node
            .spare_memory()
            .saturating_sub(HEADROOM_BYTES)
            .max(LEAST_ANSWER_BYTES)
            .min(self.plan.largest_answer)
    }

    /// Answers a query when its turn has come, with what the view has remarked on the way.
    async fn query(
        self: &Arc<Self>,
        work: impl Fn(&Self, &View) -> Outcome + Send + Sync + 'static,
    ) -> Outcome {
        let own = self.clone();
        let answer = move || {
            let view = own.view.anew((own.answer_room() / 2).max(LEAST_ANSWER_BYTES));
            work(&own, &view).map(|reply| view.remarks.lock().add_to(reply))
        };
        self.queries.run(answer).await
    }

    fn count_request(&self) -> Result<SemaphorePermit<'_>, Refusal> {
        let most = self.settings.max_requests.0 as usize;
        let in_progress = Semaphore::MAX_PERMITS - self.requests.available_permits();
        self.requests.try_acquire().ok().filter(|_| in_progress < most).ok_or_else(|| {
            Refusal::busy(format!("{most} requests are in progress (server.max_requests); try again"))
        })
    }

    async fn route(self: &Arc<Self>, request: Request<Incoming>, client: &Arc<Client>) -> Outcome {
        let path = request.uri().path();
        let gzip = accepts_gzip(header_text(&request, header::ACCEPT_ENCODING));
        let own = self.clone();
        if querier::is_call(path) {
            return self.call(path.to_owned(), request, gzip).await;
        }
        if path == "/-/reload" {
            allow(&request, &[Method::POST, Method::PUT], "POST, PUT")?;
            return self.reloads.run(move || own.reload()).await;
        }
        allow(&request, &[Method::GET, Method::HEAD], "GET, HEAD")?;
        let query = Query::unread(request.uri());
        if let Some(kind) = path.strip_prefix("/debug/pprof/").and_then(|name| self.view.kind_at(name)) {
            return profiles::answer(self, kind, query, gzip).await;
        }
        if let Some(name) = path.strip_prefix("/page/api/").map(str::to_owned) {
            return self
                .query(move |own, view| Ok(page::data(own, view, &name, query())?.compressed(gzip)))
                .await;
        }
        if let Some(route) = path.strip_prefix(querier::RENDER).map(str::to_owned) {
            return self
                .query(move |own, view| {
                    Ok(querier::render(view, &route, query(), own.answer_room())?.compressed(gzip))
                })
                .await;
        }
        if let Some(name) = path.strip_prefix("/incidents/").map(str::to_owned) {
            return self.query(move |own, view| incidents::bundle(own, view, &name)).await;
        }
        if let Some(file) = page::file(&self.view, path) {
            return Ok(file);
        }
        match path {
            "/metrics" => {
                let format = Format::negotiate(header_text(&request, header::ACCEPT));
                let (client, headers) = (client.clone(), request.into_parts().0.headers);
                self.scrapes.run(move || Ok(own.scrape(format, &client, &headers).compressed(gzip))).await
            }
            "/status" => {
                self.scrapes.run(move || Ok(Reply::json(&own.report.status()).compressed(gzip))).await
            }
            "/windows" => self.query(move |own, view| windows::answer(own, view, query(), gzip)).await,
            "/explain" => {
                self.query(move |own, view| Ok(incidents::report(own, view, query())?.compressed(gzip))).await
            }
            "/incidents" => {
                self.query(move |own, view| Ok(incidents::list(own, view, query())?.compressed(gzip))).await
            }
            _ => {
                let kinds = self.view.routes().join(",");
                let routes = format!(
                    "/, /metrics, /status, /explain, /incidents, /windows and /debug/pprof/{{{kinds}}}"
                );
                Err(Refusal::new(StatusCode::NOT_FOUND, format!("no such route; there are {routes}")))
            }
        }
    }

    fn scrape(&self, format: Format, client: &Client, headers: &HeaderMap) -> Reply {
        let mut metrics = self.report.metrics();
        self.scrapers.lock().hold_at_zero(client, headers, &mut metrics, Instant::now());
        Reply::new(format.content_type(), format.encode(&metrics))
    }

    async fn call(self: &Arc<Self>, path: String, request: Request<Incoming>, gzip: bool) -> Outcome {
        allow(&request, &[Method::POST], "POST")?;
        let codec = querier::Codec::of(header_text(&request, header::CONTENT_TYPE))?;
        let message = body::read(request, self.largest_body() as u64, self.settings.timeout.0).await?;
        self.query(move |own, view| {
            Ok(querier::call(view, &path, codec, &message, own.answer_room())?.compressed(gzip))
        })
        .await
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
