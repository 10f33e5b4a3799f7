//! The three protocols that carry a protobuf message, and each one's rules for trying again.

use std::{
    io::Read,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use bytes::Bytes;
use flate2::read::GzDecoder;
use hyper::{Response, StatusCode};
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use prost::Message;

use super::{causes, grpc};
use crate::export::gzip;

/// The most of an answer that is read.
pub const MAX_ANSWER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    OtlpHttp,
    Grpc,
    /// Pyroscope's.
    Connect,
}

/// A request that was not taken, or not in full.
#[derive(Clone, Debug)]
pub struct Failure {
    pub retry: Retry,
    pub message: String,
    /// The server has no such route or method.
    pub is_unserved: bool,
}

impl Failure {
    pub fn new(retry: Retry, message: String) -> Self {
        Self { retry, message, is_unserved: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// The fault may be the request's own, so it must not hold up the others for ever.
    FewTimes,
    /// With back-off, and no sooner than the server asked.
    After(Duration),
}

impl Retry {
    pub const SOON: Self = Self::After(Duration::ZERO);
}

/// A response. Trailers are among its headers.
pub type Answer = Response<Bytes>;

impl Wire {
    pub fn headers(self, gzip: bool) -> impl Iterator<Item = (&'static str, &'static str)> {
        let (always, encoding): (&[_], _) = match self {
            Self::OtlpHttp => (&[("content-type", "application/x-protobuf")], "content-encoding"),
            Self::Grpc => (&[("content-type", "application/grpc"), ("te", "trailers")], "grpc-encoding"),
            Self::Connect => (
                &[("content-type", "application/proto"), ("connect-protocol-version", "1")],
                "content-encoding",
            ),
        };
        always.iter().copied().chain(gzip.then_some((encoding, "gzip")))
    }

    /// The body of a request that carries `message`.
    pub fn body(self, message: Vec<u8>, gzip: bool) -> Result<Bytes> {
        match self {
            Self::Grpc => grpc::frame(message, gzip),
            Self::OtlpHttp | Self::Connect if gzip => Ok(gzip::compress(&message).into()),
            Self::OtlpHttp | Self::Connect => Ok(message.into()),
        }
    }

    /// Whether the request was taken in full.
    pub async fn judge(self, answer: &Answer) -> Result<(), Failure> {
        match (self, answer.status().as_u16()) {
            (Self::Grpc, 200) => partial_success(&grpc::response(answer).await?),
            (Self::OtlpHttp, 200..=299) => partial_success(&content(answer)),
            (Self::Connect, 200..=299) => Ok(()),
            _ => Err(self.failure(answer)),
        }
    }

    fn failure(self, answer: &Answer) -> Failure {
        let message = format!("{} {}", answer.status(), explanation(answer));
        let retry = match (self, answer.status().as_u16()) {
            _ if causes::is_final(&message) => Retry::Never,
            (_, 500) if causes::is_passing(&message) => Retry::After(retry_after(answer)),
            // A 407 is a proxy's, so the back end has not seen the request.
            (_, 407 | 429 | 502..=504) | (Self::Connect, 408) => Retry::After(retry_after(answer)),
            (Self::Connect, 500) => Retry::FewTimes,
            _ => Retry::Never,
        };
        Failure { retry, message, is_unserved: answer.status() == StatusCode::NOT_FOUND }
    }
}

fn header<'a>(answer: &'a Answer, name: &str) -> &'a str {
    answer.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn content(answer: &Answer) -> Bytes {
    if header(answer, "content-encoding") != "gzip" {
        return answer.body().clone();
    }
    let mut plain = Vec::new();
    // What could be read of a damaged answer still serves as an explanation.
    let _ = GzDecoder::new(&answer.body()[..]).take(MAX_ANSWER_BYTES as u64).read_to_end(&mut plain);
    plain.into()
}

fn retry_after(answer: &Answer) -> Duration {
    let text = header(answer, "retry-after");
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date).unwrap_or_default()
}

fn explanation(answer: &Answer) -> String {
    let content = content(answer);
    match tonic_types::Status::decode(&*content) {
        Ok(status) if header(answer, "content-type").contains("proto") => status.message,
        _ => String::from_utf8_lossy(&content).into_owned(),
    }
}

/// The response for profiles has the same shape as that for metrics.
fn partial_success(response: &[u8]) -> Result<(), Failure> {
    match ExportMetricsServiceResponse::decode(response).ok().and_then(|response| response.partial_success) {
        Some(part) if part.rejected_data_points > 0 => Err(Failure::new(
            Retry::Never,
            format!("partial success, {} rejected: {}", part.rejected_data_points, part.error_message),
        )),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn retry(wire: Wire, status: u16, retry_after: &str, body: &'static [u8]) -> Option<Retry> {
        let answer = Response::builder().status(status).header("retry-after", retry_after).body(body.into());
        wire.judge(&answer.unwrap()).await.err().map(|failure| failure.retry)
    }

    #[tokio::test]
    async fn only_what_the_protocol_calls_retryable_is_retried() {
        for status in [407, 429, 502, 503, 504] {
            assert_eq!(retry(Wire::OtlpHttp, status, "", b"").await, Some(Retry::SOON));
        }
        for status in [301, 400, 401, 404, 413, 500] {
            assert_eq!(retry(Wire::OtlpHttp, status, "5", b"").await, Some(Retry::Never));
        }
        assert_eq!(retry(Wire::Connect, 500, "", b"").await, Some(Retry::FewTimes));
    }

    #[tokio::test]
    async fn retry_after_is_read_as_seconds_or_as_a_date() {
        assert_eq!(retry(Wire::Connect, 429, "7", b"").await, Some(Retry::After(Duration::from_secs(7))));
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(1000));
        let Some(Retry::After(wait)) = retry(Wire::OtlpHttp, 503, &date, b"").await else {
            panic!("not retried")
        };
        assert!((500..=1000).contains(&wait.as_secs()), "{wait:?}");
    }

    #[tokio::test]
    async fn a_partial_success_is_a_loss_and_a_warning_is_not() {
        assert_eq!(retry(Wire::OtlpHttp, 200, "", b"\x0a\x02\x08\x03").await, Some(Retry::Never));
        assert_eq!(retry(Wire::OtlpHttp, 200, "", b"\x0a\x04\x12\x02hi").await, None);
    }
}
