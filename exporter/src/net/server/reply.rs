//! Answers and refusals.

use bytes::Bytes;
use hyper::{
    Response, StatusCode,
    header::{self, HeaderName, HeaderValue},
};

use super::unsent::{Room, Unsent};
use crate::export::gzip::{self, Gzip};

pub const TEXT: &str = "text/plain; charset=utf-8";
pub const HTML: &str = "text/html; charset=utf-8";
pub const JSON: &str = "application/json";
/// Below this, setting up the compressor costs more than it saves.
const WORTH_COMPRESSING: usize = 4096;

/// A successful answer.
pub struct Reply {
    body: Bytes,
    room: Option<Room>,
    headers: Vec<(HeaderName, HeaderValue)>,
}

/// Why a request gets no answer, in words for the client.
#[derive(Debug)]
pub struct Refusal {
    pub status: StatusCode,
    pub message: String,
    header: Option<(HeaderName, &'static str)>,
}

pub type Outcome = Result<Reply, Refusal>;

impl Reply {
    pub fn new(content_type: &'static str, body: impl Into<Bytes>) -> Self {
        Self {
            body: body.into(),
            room: None,
            headers: vec![(header::CONTENT_TYPE, HeaderValue::from_static(content_type))],
        }
    }

    pub fn json(value: &serde_json::Value) -> Self {
        Self::new(JSON, format!("{value}\n"))
    }

    /// Text that may be larger than the whole history, because it repeats every name. It is compressed
    /// as it is made, if the client takes that. What is sent may be no larger than `most_bytes`.
    pub fn text(
        content_type: &'static str,
        pieces: impl Iterator<Item = String>,
        gzip: bool,
        most_bytes: usize,
    ) -> Outcome {
        if gzip {
            let mut stream = Gzip::default();
            for piece in pieces {
                stream.write(piece.as_bytes());
                if stream.written() > most_bytes {
                    return Err(Refusal::too_large());
                }
            }
            return Ok(Self::new(content_type, stream.finish()).with_header(header::CONTENT_ENCODING, "gzip"));
        }
        let mut text = String::new();
        for piece in pieces {
            text.push_str(&piece);
            if text.len() > most_bytes {
                return Err(Refusal::bad_request(
                    "the answer would not fit in limits.memory; accept gzip (curl --compressed), or ask for less",
                ));
            }
        }
        Ok(Self::new(content_type, text))
    }

    pub fn size(&self) -> usize {
        self.body.len()
    }

    /// The same, which waits for its client in `room`.
    pub fn held_in(self, room: Room) -> Self {
        Self { room: Some(room), ..self }
    }

    pub fn with_header(self, name: HeaderName, value: &'static str) -> Self {
        self.with_header_value(name, HeaderValue::from_static(value))
    }

    pub fn with_header_value(mut self, name: HeaderName, value: HeaderValue) -> Self {
        self.headers.push((name, value));
        self
    }

    /// The same, gzipped if the client takes that and it is worth it.
    pub fn compressed(mut self, accepted: bool) -> Self {
        if !accepted || self.body.len() < WORTH_COMPRESSING {
            return self;
        }
        self.body = gzip::compress(&self.body).into();
        self.with_header(header::CONTENT_ENCODING, "gzip")
    }

    pub fn into_response(self) -> Response<Unsent> {
        let always = [(header::X_CONTENT_TYPE_OPTIONS, "nosniff"), (header::CACHE_CONTROL, "no-store")];
        let headers = self
            .headers
            .into_iter()
            .chain(always.map(|(name, value)| (name, HeaderValue::from_static(value))));
        let mut response = Response::new(Unsent::new(self.body, self.room));
        response.headers_mut().extend(headers);
        response
    }
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), header: None }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn too_large() -> Self {
        Self::bad_request("the answer would not fit in limits.memory; ask for less")
    }

    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message).with_header(header::RETRY_AFTER, "1")
    }

    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn with_header(self, name: HeaderName, value: &'static str) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    /// A line of text, or for a client of the Connect protocol that protocol's JSON.
    pub fn into_response(self, connect: bool) -> Response<Unsent> {
        let mut reply = if connect {
            Reply::json(&serde_json::json!({"code": self.connect_code(), "message": self.message}))
        } else {
            Reply::new(TEXT, self.message + "\n")
        };
        reply.headers.extend(self.header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        let mut response = reply.into_response();
        *response.status_mut() = self.status;
        response
    }

    fn connect_code(&self) -> &'static str {
        match self.status.as_u16() {
            401 => "unauthenticated",
            408 => "deadline_exceeded",
            413 | 429 => "resource_exhausted",
            501 => "unimplemented",
            400..=499 => "invalid_argument",
            _ => "internal",
        }
    }
}
