//! The three protocols that carry a protobuf message, and each one's rules for trying again.

use std::{
    io::Read,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use flate2::read::GzDecoder;
use hyper::{HeaderMap, StatusCode};
use percent_encoding::percent_decode_str;
use prost::Message;

use crate::export::gzip;

/// The most of an answer that is read.
pub const MAX_ANSWER_BYTES: usize = 64 << 10;
/// A gRPC message follows a byte that says whether it is compressed, and four of its length.
const GRPC_PREFIX: usize = 5;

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
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
}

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
    pub fn body(self, message: Vec<u8>, gzip: bool) -> Bytes {
        let message = if gzip { gzip::compress(&message) } else { message };
        match self {
            Self::Grpc => {
                [&[u8::from(gzip)][..], &(message.len() as u32).to_be_bytes(), &message].concat().into()
            }
            Self::OtlpHttp | Self::Connect => message.into(),
        }
    }

    /// Whether the request was taken in full.
    pub fn judge(self, answer: &Answer) -> Result<(), Failure> {
        let retry = match (self, answer.status.as_u16()) {
            (Self::Grpc, 200) => return answer.grpc_outcome(),
            (Self::OtlpHttp, 200..=299) => return partial_success(&answer.content()),
            (Self::Connect, 200..=299) => return Ok(()),
            (_, 429 | 502..=504) | (Self::Connect, 408) => Retry::After(answer.retry_after()),
            (Self::Connect, 500) => Retry::FewTimes,
            _ => Retry::Never,
        };
        Err(Failure { retry, message: format!("{} {}", answer.status, answer.explanation()) })
    }
}

impl Answer {
    fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    }

    fn content(&self) -> Vec<u8> {
        decompressed(&self.body, self.header("content-encoding") == "gzip")
    }

    fn retry_after(&self) -> Duration {
        let text = self.header("retry-after");
        let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        text.parse().ok().map(Duration::from_secs).or_else(until_date).unwrap_or_default()
    }

    fn explanation(&self) -> String {
        let content = self.content();
        match Status::decode(&*content) {
            Ok(status) if self.header("content-type").contains("proto") => status.message,
            _ => String::from_utf8_lossy(&content).into_owned(),
        }
    }

    fn grpc_outcome(&self) -> Result<(), Failure> {
        let code = self.header("grpc-status");
        let retry = match code.parse() {
            Ok(0) => {
                let message = self.body.get(GRPC_PREFIX..).unwrap_or_default();
                return partial_success(&decompressed(message, self.body.first() == Some(&1)));
            }
            // CANCELLED, DEADLINE_EXCEEDED, ABORTED, OUT_OF_RANGE, UNAVAILABLE, DATA_LOSS.
            Ok(1 | 4 | 10 | 11 | 14 | 15) => Retry::After(self.grpc_retry_delay().unwrap_or_default()),
            // RESOURCE_EXHAUSTED, which without a delay means that the request is too large.
            Ok(8) => self.grpc_retry_delay().map_or(Retry::Never, Retry::After),
            Ok(_) => Retry::Never,
            Err(_) => {
                return Err(Failure {
                    retry: Retry::FewTimes,
                    message: "the answer has no gRPC status".into(),
                });
            }
        };
        let explanation = percent_decode_str(self.header("grpc-message")).decode_utf8_lossy();
        Err(Failure { retry, message: format!("gRPC status {code} {explanation}") })
    }

    fn grpc_retry_delay(&self) -> Option<Duration> {
        let status = BASE64_STANDARD_NO_PAD
            .decode(self.header("grpc-status-details-bin").trim_end_matches('='))
            .ok()?;
        let mut details = Status::decode(&*status).ok()?.details.into_iter();
        let info = details.find(|detail| detail.type_url.ends_with("/google.rpc.RetryInfo"))?;
        let delay = RetryInfo::decode(&*info.value).ok()?.delay.unwrap_or_default();
        Some(Duration::from_secs(delay.seconds).saturating_add(Duration::from_nanos(delay.nanos.into())))
    }
}

fn decompressed(bytes: &[u8], is_gzipped: bool) -> Vec<u8> {
    if !is_gzipped {
        return bytes.to_vec();
    }
    let mut plain = Vec::new();
    // What could be read of a damaged answer still serves as an explanation.
    let _ = GzDecoder::new(bytes).take(MAX_ANSWER_BYTES as u64).read_to_end(&mut plain);
    plain
}

/// The responses for profiles and for metrics have the same shape.
fn partial_success(response: &[u8]) -> Result<(), Failure> {
    match ExportResponse::decode(response).ok().and_then(|response| response.partial_success) {
        Some(PartialSuccess { rejected: rejected @ 1.., message }) => Err(Failure {
            retry: Retry::Never,
            message: format!("partial success, {rejected} rejected: {message}"),
        }),
        _ => Ok(()),
    }
}

#[derive(Message)]
struct ExportResponse {
    #[prost(message, optional, tag = 1)]
    partial_success: Option<PartialSuccess>,
}

#[derive(Message)]
struct PartialSuccess {
    #[prost(int64, tag = 1)]
    rejected: i64,
    #[prost(string, tag = 2)]
    message: String,
}

/// `google.rpc.Status`.
#[derive(Message)]
struct Status {
    #[prost(string, tag = 2)]
    message: String,
    #[prost(message, repeated, tag = 3)]
    details: Vec<Any>,
}

#[derive(Message)]
struct Any {
    #[prost(string, tag = 1)]
    type_url: String,
    #[prost(bytes, tag = 2)]
    value: Vec<u8>,
}

#[derive(Message)]
struct RetryInfo {
    #[prost(message, optional, tag = 1)]
    delay: Option<Delay>,
}

#[derive(Message)]
struct Delay {
    #[prost(uint64, tag = 1)]
    seconds: u64,
    #[prost(uint32, tag = 2)]
    nanos: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn retry(wire: Wire, status: u16, retry_after: &str, body: &'static [u8]) -> Option<Retry> {
        let headers = HeaderMap::from_iter([(hyper::header::RETRY_AFTER, retry_after.parse().unwrap())]);
        let answer = Answer { status: status.try_into().unwrap(), headers, body: Bytes::from_static(body) };
        wire.judge(&answer).err().map(|failure| failure.retry)
    }

    #[test]
    fn only_what_the_protocol_calls_retryable_is_retried() {
        for status in [429, 502, 503, 504] {
            assert_eq!(retry(Wire::OtlpHttp, status, "", b""), Some(Retry::SOON));
        }
        for status in [301, 400, 401, 404, 413, 500] {
            assert_eq!(retry(Wire::OtlpHttp, status, "5", b""), Some(Retry::Never));
        }
        assert_eq!(retry(Wire::Connect, 500, "", b""), Some(Retry::FewTimes));
    }

    #[test]
    fn retry_after_is_read_as_seconds_or_as_a_date() {
        assert_eq!(retry(Wire::Connect, 429, "7", b""), Some(Retry::After(Duration::from_secs(7))));
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(1000));
        let Some(Retry::After(wait)) = retry(Wire::OtlpHttp, 503, &date, b"") else { panic!("not retried") };
        assert!((500..=1000).contains(&wait.as_secs()), "{wait:?}");
    }

    #[test]
    fn a_partial_success_is_a_loss_and_a_warning_is_not() {
        assert_eq!(retry(Wire::OtlpHttp, 200, "", b"\x0a\x02\x08\x03"), Some(Retry::Never));
        assert_eq!(retry(Wire::OtlpHttp, 200, "", b"\x0a\x04\x12\x02hi"), None);
    }
}
