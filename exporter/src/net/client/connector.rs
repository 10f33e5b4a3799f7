//! From a URL to an open stream: the resolver, TCP and TLS.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    thread,
    time::Duration,
    vec,
};

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, MaybeHttpsStream};
use hyper_util::{
    client::legacy::connect::{HttpConnector, dns::Name},
    rt::TokioIo,
};
use rustls::pki_types::ServerName;
use tokio::{
    net::TcpStream,
    sync::{Semaphore, oneshot},
};
use tower_service::Service;

use crate::{config::export::ClientTls, net::tls};

/// A host's addresses share this, so that one that never answers does not hide the others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A permit for each thread that may be waiting for the resolver.
static THREADS: Semaphore = Semaphore::const_new(32);

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;
type Pending<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// Reads the certificates for each connection, so that they can be renewed.
#[derive(Clone, Debug)]
pub struct Connector {
    tls: ClientTls,
    http2: bool,
}

impl Connector {
    pub fn new(tls: &ClientTls, http2: bool) -> Self {
        Self { tls: tls.clone(), http2 }
    }

    async fn connect(self, url: Uri) -> Result<Stream> {
        if url.scheme_str() != Some("https") {
            return Ok(MaybeHttpsStream::Http(tcp().call(url).await?));
        }
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = self.tls.server_name.as_deref().unwrap_or(host).to_owned();
        let name = FixedServerNameResolver::new(ServerName::try_from(name).context("bad server name")?);
        let config = on_own_thread(move || tls::client_config(&self.tls, self.http2)).await?;
        let mut https = HttpsConnector::new(tcp(), config, true, Arc::new(name));
        https.call(url).await.map_err(anyhow::Error::from_boxed)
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

/// What opens every outgoing connection, below TLS.
fn tcp() -> HttpConnector<Resolver> {
    let mut tcp = HttpConnector::new_with_resolver(Resolver);
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp
}

#[derive(Clone)]
struct Resolver;

impl Service<Name> for Resolver {
    type Response = vec::IntoIter<SocketAddr>;
    type Error = anyhow::Error;
    type Future = Pending<Self::Response>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, host: Name) -> Self::Future {
        Box::pin(on_own_thread(move || {
            (host.as_str(), 0).to_socket_addrs().with_context(|| format!("cannot resolve {host}"))
        }))
    }
}

/// A resolver may hang for longer than any deadline of ours, so it gets none of the runtime's
/// threads, which scrapes need and an exit waits for.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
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
