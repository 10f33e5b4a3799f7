//! The real pushers, history and cursors against a scripted back end, on tokio's paused clock.

mod metrics;
mod profiles;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;
use hyper::{Request, Response};
use opentelemetry_http::{HttpClient, HttpError};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{self, Instant},
};

use super::{Inputs, Sinks};
use crate::{
    config::Config,
    model::{Labels, Metrics, Value},
    record::History,
};

/// What the back end does with a request.
#[derive(Clone, Copy, Debug, Default)]
enum Reaction {
    #[default]
    Take,
    /// Takes it after so many seconds.
    TakeAfter(u64),
    Unreachable,
    Status(u16),
    /// A status with this explanation.
    Explain(u16, &'static str),
    /// 429, with these seconds in `Retry-After`.
    Throttle(u64),
    /// 200, with three items rejected.
    TakePart,
}

#[derive(Clone, Debug)]
struct Seen {
    at: Instant,
    host: String,
    request: Arc<Request<Bytes>>,
    is_taken: bool,
}

#[derive(Debug, Default)]
struct Receiver {
    /// The reactions to the next requests, and that to all after them.
    script: Mutex<(VecDeque<Reaction>, Reaction)>,
    seen: Mutex<Vec<Seen>>,
}

#[async_trait]
impl HttpClient for Receiver {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let reaction = {
            let (next, later) = &mut *self.script.lock();
            next.pop_front().unwrap_or(*later)
        };
        let is_taken = matches!(reaction, Reaction::Take | Reaction::TakeAfter(_));
        let host = request.uri().host().unwrap().to_owned();
        self.seen.lock().push(Seen { at: Instant::now(), host, request: Arc::new(request), is_taken });
        let answer = Response::builder().header("grpc-status", "0");
        Ok(match reaction {
            Reaction::Take => answer.body(Bytes::new()),
            Reaction::TakeAfter(seconds) => {
                pass(seconds).await;
                answer.body(Bytes::new())
            }
            Reaction::Unreachable => return Err("connection refused".into()),
            Reaction::Status(status) => answer.status(status).body("no".into()),
            Reaction::Explain(status, words) => answer.status(status).body(words.into()),
            Reaction::Throttle(seconds) => {
                answer.status(429).header("retry-after", seconds).body(Bytes::new())
            }
            Reaction::TakePart => answer.body(Bytes::from_static(b"\x0a\x02\x08\x03")),
        }?)
    }
}

struct Rig {
    sinks: Sinks,
    history: Arc<History>,
    metrics: Arc<Mutex<Metrics>>,
    receiver: Arc<Receiver>,
}

impl Rig {
    fn start(config: &str) -> Self {
        let (history, receiver) = (History::new(Duration::from_secs(3600)), Arc::new(Receiver::default()));
        let metrics = Arc::new(Mutex::new(Metrics::default()));
        let (read, shared) = (metrics.clone(), receiver.clone());
        let mut sinks = Sinks::new(Handle::current(), history.clone(), Arc::new(move || read.lock().clone()));
        sinks.connect = Box::new(move |_| shared.clone());
        sinks.started = SystemTime::UNIX_EPOCH + Duration::from_secs(77);
        let mut rig = Self { sinks, history, metrics, receiver };
        rig.reload(config);
        rig
    }

    fn reload(&mut self, config: &str) {
        let config = Config::parse("test.yaml", config.as_bytes()).unwrap();
        let inputs = Inputs { config: &config, node: "test-node", environment: &|_| None };
        self.sinks.commit(Sinks::prepare(&inputs).unwrap());
    }

    fn react(&self, next: &[Reaction], later: Reaction) {
        *self.receiver.script.lock() = (next.iter().copied().collect(), later);
    }

    fn seen(&self) -> Vec<Seen> {
        self.receiver.seen.lock().clone()
    }

    fn taken(&self) -> Vec<Seen> {
        self.seen().into_iter().filter(|seen| seen.is_taken).collect()
    }

    /// The seconds between each request and the next.
    fn gaps(&self) -> Vec<f64> {
        self.seen().windows(2).map(|pair| (pair[1].at - pair[0].at).as_secs_f64()).collect()
    }

    /// The sum of the sinks' series of that name and, if it is not empty, that `reason`.
    fn metric(&self, name: &str, reason: &str) -> f64 {
        let mut all = Metrics::default();
        self.sinks.list().iter().for_each(|sink| sink.metrics(&mut all));
        let number = |(labels, value): (&Labels, &Value)| match value {
            Value::Number(number) if labels.get("reason") == reason => *number,
            _ => 0.0,
        };
        all.family(name).unwrap().series.iter().map(number).sum()
    }

    fn lost(&self, reason: &str) -> f64 {
        self.metric("pilotlight_lost_total", reason)
    }
}

async fn pass(seconds: u64) {
    time::sleep(Duration::from_secs(seconds)).await;
}
