//! One HTTP connection to another server.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{
    Request, Response, Uri,
    body::Incoming,
    client::conn::{http1, http2},
    header::{self, HeaderValue},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::oneshot,
    task::JoinHandle,
    time,
};

use super::tls;
use crate::config::export::ClientTls;

const USER_AGENT: &str = concat!("pilotlight/", env!("CARGO_PKG_VERSION"));
/// How long an address gets while there is another to try.
const ADDRESS_PATIENCE: Duration = Duration::from_secs(2);

/// Closed when dropped. The caller sets the deadlines.
pub struct Connection {
    sender: Sender,
    driver: JoinHandle<hyper::Result<()>>,
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

impl Connection {
    /// Connects to a URL's host, with TLS if its scheme says so.
    pub async fn open(url: &Uri, settings: &ClientTls, http2: bool) -> Result<Self> {
        let secure = url.scheme_str() == Some("https");
        let host = url.host().context("the URL has no host")?.trim_matches(['[', ']']).to_owned();
        let port = url.port_u16().unwrap_or(if secure { 443 } else { 80 });
        let name = settings.server_name.clone().unwrap_or_else(|| host.clone());
        let settings = settings.clone();
        let (addresses, connector) = on_own_thread(move || {
            let addresses =
                (&*host, port).to_socket_addrs().with_context(|| format!("cannot resolve {host}"))?;
            Ok((addresses.collect::<Vec<_>>(), secure.then(|| tls::connector(&settings, http2)).transpose()?))
        })
        .await?;
        let stream = connect(&addresses).await?;
        let Some(connector) = connector else { return Self::start(stream, http2).await };
        let name = ServerName::try_from(name).context("bad server name")?;
        Self::start(connector.connect(name, stream).await.context("TLS")?, http2).await
    }

    async fn start(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        http2: bool,
    ) -> Result<Self> {
        Ok(if http2 {
            let (sender, driver) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            Self { sender: Sender::Http2(sender), driver: tokio::spawn(driver) }
        } else {
            let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
            Self { sender: Sender::Http1(sender), driver: tokio::spawn(driver) }
        })
    }

    /// Whether it can take another request.
    pub async fn is_usable(&mut self) -> bool {
        match &mut self.sender {
            Sender::Http1(sender) => sender.ready().await.is_ok(),
            Sender::Http2(sender) => sender.ready().await.is_ok(),
        }
    }

    /// Sends a request whose URI is a whole URL.
    pub async fn send(&mut self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>> {
        request.headers_mut().entry(header::USER_AGENT).or_insert(HeaderValue::from_static(USER_AGENT));
        Ok(match &mut self.sender {
            Sender::Http2(sender) => sender.send_request(request).await?,
            Sender::Http1(sender) => {
                let url = request.uri().clone();
                let host = url.authority().map_or("", |authority| authority.as_str());
                request.headers_mut().entry(header::HOST).or_insert(host.parse()?);
                *request.uri_mut() = url.path_and_query().map_or("/", |path| path.as_str()).parse()?;
                sender.send_request(request).await?
            }
        })
    }
}

/// A resolver may hang for longer than any deadline of ours, so it gets none of the runtime's
/// threads, which scrapes need and an exit waits for.
async fn on_own_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    thread::Builder::new().name("resolve".into()).spawn(move || drop(sender.send(work())))?;
    receiver.await?
}

async fn connect(addresses: &[SocketAddr]) -> Result<TcpStream> {
    let (last, others) = addresses.split_last().context("the host has no address")?;
    let attempt = async |address: &SocketAddr| {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true).map(|()| stream)
    };
    for address in others {
        if let Ok(Ok(stream)) = time::timeout(ADDRESS_PATIENCE, attempt(address)).await {
            return Ok(stream);
        }
    }
    attempt(last).await.map_err(|error| anyhow!("cannot connect to {last}: {error}"))
}
