//! From a URL to an open stream, with TLS if it asks for that.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, MaybeHttpsStream};
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::sync::{Mutex, Semaphore, oneshot};
use tower_service::Service;

use super::route::{self, Route};
use crate::{
    config::export::ClientTls,
    net::tls::{self, Http},
};

/// Connections that are opened within this time share one reading of the certificates.
const CERTIFICATES_KEPT: Duration = Duration::from_secs(5);
/// A permit for each thread that may be waiting for the resolver.
static THREADS: Semaphore = Semaphore::const_new(32);

type Stream = MaybeHttpsStream<route::Stream>;
type Reading = (Instant, Arc<ClientConfig>);
pub type Pending<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// Reads the certificates anew for later connections, so that they can be renewed.
#[derive(Clone, Debug)]
pub struct Connector {
    route: Route,
    tls: ClientTls,
    http: Http,
    certificates: Arc<Mutex<Option<Reading>>>,
}

impl Connector {
    pub fn new(route: Route, tls: &ClientTls, http: Http) -> Self {
        Self { route, tls: tls.clone(), http, certificates: Arc::default() }
    }

    async fn connect(mut self, url: Uri) -> Result<Stream> {
        if url.scheme_str() != Some("https") {
            return Ok(MaybeHttpsStream::Http(self.route.call(url).await?));
        }
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = self.tls.server_name.as_deref().unwrap_or(host).to_owned();
        let name = FixedServerNameResolver::new(ServerName::try_from(name).context("bad server name")?);
        let config = self.tls_config().await?;
        let mut https = HttpsConnector::new(self.route, config, true, Arc::new(name));
        https.call(url).await.map_err(anyhow::Error::from_boxed)
    }

    async fn tls_config(&self) -> Result<Arc<ClientConfig>> {
        let mut last = self.certificates.lock().await;
        if let Some((_, config)) = last.as_ref().filter(|(read, _)| read.elapsed() < CERTIFICATES_KEPT) {
            return Ok(config.clone());
        }
        let (tls, http) = (self.tls.clone(), self.http);
        let config = Arc::new(on_own_thread(move || tls::client_config(&tls, http)).await?);
        Ok(last.insert((Instant::now(), config)).1.clone())
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = anyhow::Error;
    type Future = Pending<Stream>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        Box::pin(self.clone().connect(url))
    }
}

/// A resolver may hang for longer than any deadline of ours, so it gets none of the runtime's
/// threads, which scrapes need and an exit waits for.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (permit, (sender, receiver)) = (THREADS.acquire().await?, oneshot::channel());
    thread::Builder::new().name("resolve".into()).spawn(move || drop((sender.send(work()), permit)))?;
    receiver.await?
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use tokio::{runtime, task, time};

    use super::*;

    #[test]
    fn a_look_up_that_hangs_holds_up_neither_other_work_nor_the_exit() {
        let runtime = runtime::Builder::new_current_thread().enable_time().max_blocking_threads(1).build();
        let (runtime, (release, hang)) = (runtime.unwrap(), mpsc::channel::<()>());
        runtime.block_on(async {
            let look_up = on_own_thread(move || Ok(hang.recv()));
            assert!(time::timeout(Duration::from_millis(10), look_up).await.is_err());
            task::spawn_blocking(|| ()).await.unwrap();
        });
        drop(runtime);
        release.send(()).expect("the look-up was still waiting");
    }
}
