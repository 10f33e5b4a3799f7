//! gRPC's framing and status, by tonic. Its channel is not used: a request is framed once, off the
//! runtime's thread, and every attempt sends those bytes through the client that all sinks use.

use anyhow::Result;
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD},
};
use bytes::{Buf, BufMut, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::HeaderMap;
use tokio::runtime::Handle;
use tonic::{
    Code, Status, Streaming,
    codec::{CompressionEncoding, DecodeBuf, Decoder, EncodeBody, EncodeBuf, Encoder},
    codegen::tokio_stream,
};
use tonic_types::StatusExt;

use super::{
    causes,
    wire::{Answer, Failure, MAX_ANSWER_BYTES, Retry},
};

const DETAILS: &str = "grpc-status-details-bin";

/// The codec of messages that are protobuf already.
struct Encoded;

impl Encoder for Encoded {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Encoded {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}

/// The body of a call with one message. It blocks, on one of the runtime's blocking threads.
pub fn frame(message: Vec<u8>, gzip: bool) -> Result<Bytes> {
    let encoding = gzip.then_some(CompressionEncoding::Gzip);
    let body = EncodeBody::new_client(Encoded, tokio_stream::once(Ok(message)), encoding, None);
    // Copied, because tonic's buffer is as large as the uncompressed message, and this may wait out an outage.
    Ok(Bytes::copy_from_slice(&Handle::current().block_on(body.collect())?.to_bytes()))
}

/// The response's message if the call succeeded. It is empty if none can be read, since the status
/// alone says that the request was taken.
pub async fn response(answer: &Answer) -> Result<Bytes, Failure> {
    let Some(status) = status(answer.headers()) else {
        return Err(Failure::new(Retry::FewTimes, "the answer has no gRPC status".into()));
    };
    let delay = status.get_details_retry_info().map(|info| info.retry_delay.unwrap_or_default());
    let retry = match status.code() {
        Code::Ok => {
            let (body, gzip) = (Full::new(answer.body().clone()), Some(CompressionEncoding::Gzip));
            let mut messages =
                Streaming::new_response(Encoded, body, answer.status(), gzip, Some(MAX_ANSWER_BYTES));
            return Ok(messages.message().await.ok().flatten().unwrap_or_default());
        }
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => Retry::After(delay.unwrap_or_default()),
        Code::Unknown | Code::Internal | Code::ResourceExhausted if causes::is_passing(status.message()) => {
            Retry::After(delay.unwrap_or_default())
        }
        // Without a delay it means that the request is too large.
        Code::ResourceExhausted => delay.map_or(Retry::Never, Retry::After),
        _ => Retry::Never,
    };
    let message = format!("gRPC status {} {}", status.code() as i32, status.message());
    Err(Failure { retry, message, is_unserved: status.code() == Code::Unimplemented })
}

fn status(headers: &HeaderMap) -> Option<Status> {
    let mut headers = headers.clone();
    // tonic panics on details that are not base64.
    let is_base64 =
        |text| BASE64_STANDARD_NO_PAD.decode(text).or_else(|_| BASE64_STANDARD.decode(text)).is_ok();
    if !headers.get(DETAILS).is_some_and(is_base64) {
        headers.remove(DETAILS);
    }
    Status::from_header_map(&headers)
}

#[cfg(test)]
mod tests {
    use std::{io::Read, time::Duration};

    use flate2::read::GzDecoder;
    use hyper::Response;
    use tokio::task;

    use super::{super::wire::Wire, *};

    async fn judge(headers: &[(&str, &str)], body: &'static [u8]) -> Result<(), Failure> {
        let answer =
            headers.iter().fold(Response::builder(), |answer, &(name, value)| answer.header(name, value));
        Wire::Grpc.judge(&answer.body(body.into()).unwrap()).await
    }

    async fn retry(code: &str, details: &str) -> Retry {
        judge(&[("grpc-status", code), (DETAILS, details)], b"").await.unwrap_err().retry
    }

    #[tokio::test]
    async fn a_message_follows_a_flag_for_compression_and_its_length() {
        let framed = |gzip| task::spawn_blocking(move || frame(b"abc".to_vec(), gzip).unwrap());
        assert_eq!(framed(false).await.unwrap(), b"\0\0\0\0\x03abc"[..]);
        let (packed, mut plain) = (framed(true).await.unwrap(), String::new());
        assert_eq!(packed[..5], [1, 0, 0, 0, packed.len() as u8 - 5]);
        GzDecoder::new(&packed[5..]).read_to_string(&mut plain).unwrap();
        assert_eq!(plain, "abc");
    }

    #[tokio::test]
    async fn only_the_codes_that_otlp_lists_are_retried() {
        for code in 1..=17 {
            let wanted = if [1, 4, 10, 11, 14, 15].contains(&code) { Retry::SOON } else { Retry::Never };
            assert_eq!(retry(&code.to_string(), "").await, wanted, "code {code}");
        }
        assert_eq!(judge(&[], b"").await.unwrap_err().retry, Retry::FewTimes);
    }

    #[tokio::test]
    async fn retry_info_sets_the_wait_and_damaged_details_are_ignored() {
        let three_seconds =
            b"\x1a\x30\x0a\x28type.googleapis.com/google.rpc.RetryInfo\x12\x04\x0a\x02\x08\x03";
        for details in [BASE64_STANDARD.encode(three_seconds), BASE64_STANDARD_NO_PAD.encode(three_seconds)] {
            assert_eq!(retry("8", &details).await, Retry::After(Duration::from_secs(3)));
        }
        assert_eq!(retry("14", "not base64!").await, Retry::SOON);
    }

    #[tokio::test]
    async fn the_servers_words_are_passed_on() {
        let refused = judge(&[("grpc-status", "16"), ("grpc-message", "who%20are%20you")], b"").await;
        assert_eq!(refused.unwrap_err().message, "gRPC status 16 who are you");
        let partial = judge(&[("grpc-status", "0")], b"\0\0\0\0\x09\x0a\x07\x08\x03\x12\x03old").await;
        assert_eq!(partial.unwrap_err().message, "partial success, 3 rejected: old");
        assert!(judge(&[("grpc-status", "0")], b"\0\0\0\0\0").await.is_ok());
    }
}
