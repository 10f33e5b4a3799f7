//! What lies below TLS: the resolver, TCP and a proxy.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    pin::Pin,
    task::{self, Poll},
    time::Duration,
    vec,
};

use anyhow::{Context, Result};
use hyper::{
    Uri,
    rt::{Read, ReadBufCursor, Write},
};
use hyper_util::{
    client::{
        legacy::connect::{Connected, Connection, HttpConnector, dns::Name, proxy::Tunnel},
        proxy::matcher::Intercept,
    },
    rt::TokioIo,
};
use tokio::net::TcpStream;
use tower_service::Service;

use super::connector::{Pending, on_own_thread};

/// A host's addresses share this, so that one that never answers does not hide the others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How a server is reached.
#[derive(Clone, Debug)]
pub enum Route {
    Direct,
    /// By the proxy's `CONNECT`.
    Tunnel(Intercept),
    /// The proxy reads each request and passes it on. Many allow tunnels only to port 443.
    Forward(Intercept),
}

impl Route {
    async fn open(self, url: Uri) -> Result<Stream> {
        let through = |proxy: &Intercept| format!("through the proxy {}", proxy.uri());
        let tcp = match &self {
            Self::Direct => tcp().call(url).await?,
            Self::Forward(proxy) => tcp().call(proxy.uri().clone()).await.with_context(|| through(proxy))?,
            Self::Tunnel(proxy) => {
                let tunnel = Tunnel::new(proxy.uri().clone(), tcp());
                let mut tunnel = proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                tunnel.call(url).await.with_context(|| through(proxy))?
            }
        };
        Ok(Stream { tcp, is_forwarded: matches!(self, Self::Forward(_)) })
    }
}

impl Service<Uri> for Route {
    type Response = Stream;
    type Error = anyhow::Error;
    type Future = Pending<Stream>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        Box::pin(self.clone().open(url))
    }
}

/// A connection that tells hyper whether its requests must carry the whole URL.
pub struct Stream {
    tcp: TokioIo<TcpStream>,
    is_forwarded: bool,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        self.tcp.connected().proxy(self.is_forwarded)
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_read(context, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.tcp).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}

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
