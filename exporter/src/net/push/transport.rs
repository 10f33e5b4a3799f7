//! A sink's connections.

use std::{mem, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Request;
use opentelemetry_http::{HttpClient, HttpError};
use parking_lot::Mutex;

use super::{
    backend::Backend,
    wire::{Answer, MAX_ANSWER_BYTES, Wire},
};
use crate::{
    config::export::ClientTls,
    net::{client::Client, tls::Http},
};

/// Makes what carries the requests to a back end.
pub type Connect = Box<dyn Fn(&Backend) -> Arc<dyn HttpClient> + Send + Sync>;

pub fn over_network(backend: &Backend) -> Arc<dyn HttpClient> {
    // HTTP/2 would send the URL's host in its place.
    let has_own_host = backend.access.headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("host"));
    let http = match backend.wire {
        Wire::Grpc => Http::Two,
        _ if has_own_host => Http::One,
        _ => Http::Either,
    };
    let tls = backend.access.tls.clone();
    Arc::new(Network { tls, http, client: Mutex::default() })
}

#[derive(Debug)]
struct Network {
    tls: ClientTls,
    http: Http,
    client: Mutex<Option<Arc<Client>>>,
}

/// Retires the client unless its request is answered in full. After a timeout the pool would go on using
/// an HTTP/2 connection whose peer may be gone, so the next request starts afresh.
struct Unanswered<'a>(&'a Network);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        *self.0.client.lock() = None;
    }
}

#[async_trait]
impl HttpClient for Network {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Answer, HttpError> {
        let client = match &mut *self.client.lock() {
            Some(client) => client.clone(),
            none => none.insert(Arc::new(Client::new(request.uri(), &self.tls, self.http)?)).clone(),
        };
        let unanswered = Unanswered(self);
        let (mut head, mut frames) = client.send(request).await?.into_parts();
        let mut body = Vec::new();
        while body.len() < MAX_ANSWER_BYTES {
            match frames.frame().await.transpose()?.map(|frame| frame.into_data()) {
                Some(Ok(data)) => body.extend_from_slice(&data),
                Some(Err(frame)) => head.headers.extend(frame.into_trailers().unwrap_or_default()),
                None => {
                    mem::forget(unanswered);
                    break;
                }
            }
        }
        Ok(Answer::from_parts(head, body.into()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpStream},
        task::JoinHandle,
    };

    use super::*;

    async fn start(http: Http) -> (TcpListener, impl Fn() -> JoinHandle<Result<Answer, HttpError>>) {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", server.local_addr().unwrap());
        let network = Arc::new(Network { tls: ClientTls::default(), http, client: Mutex::default() });
        (server, move || {
            let (network, request) = (network.clone(), Request::post(&url).body(Bytes::new()).unwrap());
            tokio::spawn(async move { network.send_bytes(request).await })
        })
    }

    async fn read_head(stream: &mut TcpStream) {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap());
        }
    }

    #[tokio::test]
    async fn a_connection_is_kept_until_an_answer_has_no_end() {
        let (server, send) = start(Http::Either).await;
        let (first, (mut stream, _)) = (send(), server.accept().await.unwrap());
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await.unwrap();
        assert_eq!(first.await.unwrap().unwrap().body(), "ok");

        let second = send();
        read_head(&mut stream).await;
        stream.write_all(b"HTTP/1.1 503 Busy\r\n\r\n").await.unwrap();
        while stream.write_all(&[b'x'; 4096]).await.is_ok() {}
        let answer = second.await.unwrap().unwrap();
        assert!(answer.status() == 503 && answer.body().len() < 1 << 20, "{} bytes", answer.body().len());
    }

    #[tokio::test]
    async fn a_request_that_is_given_up_closes_its_connection_and_the_next_opens_another() {
        for http in [Http::Either, Http::Two] {
            let (server, send) = start(http).await;
            for _ in 0..2 {
                let (request, (mut stream, _)) = (send(), server.accept().await.unwrap());
                read_head(&mut stream).await;
                request.abort();
                stream.read_to_end(&mut Vec::new()).await.unwrap();
            }
        }
    }
}
