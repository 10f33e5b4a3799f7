//! Reading a request's body, within the limits.

use std::{io::Read, time::Duration};

use flate2::read::GzDecoder;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{Request, StatusCode, body::Incoming, header};
use tokio::time;

use super::{header_text, reply::Refusal};

/// The whole body, decompressed. The limit of `most` bytes holds both before and after that.
pub async fn read(request: Request<Incoming>, most: u64, timeout: Duration) -> Result<Vec<u8>, Refusal> {
    let too_large = || {
        let message = format!(
            "the request is larger than {most} bytes (server.max_request_size, or 1/128 of limits.memory)"
        );
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let is_gzipped = match header_text(&request, header::CONTENT_ENCODING) {
        "" | "identity" => false,
        "gzip" => true,
        _ => {
            return Err(Refusal::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "compress with gzip, or not at all",
            ));
        }
    };
    let reading = Limited::new(request.into_body(), most as usize).collect();
    let bytes = match time::timeout(timeout, reading).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(too_large()),
        Ok(Err(error)) => return Err(Refusal::bad_request(error.to_string())),
        Err(_) => {
            return Err(Refusal::new(
                StatusCode::REQUEST_TIMEOUT,
                "the request took longer than server.timeout",
            ));
        }
    };
    if !is_gzipped || bytes.is_empty() {
        return Ok(bytes.into());
    }
    let mut plain = Vec::new();
    match GzDecoder::new(&*bytes).take(most + 1).read_to_end(&mut plain) {
        Ok(length) if length as u64 > most => Err(too_large()),
        Ok(_) => Ok(plain),
        Err(error) => Err(Refusal::bad_request(format!("bad gzip: {error}"))),
    }
}
