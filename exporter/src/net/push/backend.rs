//! Sending one request to a back end.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Uri,
    header::{HeaderName, HeaderValue},
};
use tokio::time;

use super::wire::{Answer, Failure, MAX_ANSWER_BYTES, Retry, Wire};
use crate::{
    config::{export::Access, server::Credential},
    model::text::printable,
    net::{client::Connection, tls},
};

const MAX_MESSAGE_CHARACTERS: usize = 300;
/// A shorter value, such as a tenant `1`, would be found in any text.
const MIN_SECRET_BYTES: usize = 4;

/// Where and how a sink sends.
#[derive(Debug)]
pub struct Backend {
    pub url: Uri,
    pub wire: Wire,
    pub access: Access,
    pub timeout: Duration,
    pub gzip: bool,
}

impl Backend {
    /// The URL without its query, which may hold a key.
    pub fn address(&self) -> String {
        self.url.to_string().split('?').next().unwrap_or_default().to_owned()
    }

    /// Finds the mistakes that need no connection: missing files, and bad headers or certificates.
    pub fn check(&self) -> Result<()> {
        self.request(Bytes::new())?;
        if self.url.scheme_str() == Some("https") {
            tls::connector(&self.access.tls, false)?;
        }
        Ok(())
    }

    /// The body of a request that carries `message`.
    pub fn body(&self, message: Vec<u8>) -> Bytes {
        self.wire.body(message, self.gzip)
    }

    /// Tries once, over `connection` if that is still open, and leaves there the one to use next.
    pub async fn send(&self, connection: &mut Option<Connection>, body: Bytes) -> Result<(), Failure> {
        let answer = time::timeout(self.timeout, self.exchange(connection, body)).await;
        let outcome = match answer.unwrap_or_else(|_| Err(anyhow!("no answer within {:?}", self.timeout))) {
            Ok(answer) => self.wire.judge(&answer),
            Err(error) => Err(Failure { retry: Retry::SOON, message: format!("{error:#}") }),
        };
        outcome.map_err(|failure| Failure { message: self.fit_to_show(&failure.message), ..failure })
    }

    async fn exchange(&self, kept: &mut Option<Connection>, body: Bytes) -> Result<Answer> {
        let request = self.request(body)?;
        let mut open = kept.take();
        if let Some(connection) = &mut open
            && !connection.is_usable().await
        {
            open = None;
        }
        let mut connection = match open {
            Some(connection) => connection,
            None => Connection::open(&self.url, &self.access.tls, self.wire == Wire::Grpc).await?,
        };
        let (mut head, mut frames) = connection.send(request).await?.into_parts();
        let mut body = Vec::new();
        while body.len() < MAX_ANSWER_BYTES {
            match frames.frame().await.transpose()?.map(|frame| frame.into_data()) {
                Some(Ok(data)) => body.extend_from_slice(&data),
                Some(Err(frame)) => head.headers.extend(frame.into_trailers().unwrap_or_default()),
                None => {
                    *kept = Some(connection);
                    break;
                }
            }
        }
        Ok(Answer { status: head.status, headers: head.headers, body: body.into() })
    }

    fn request(&self, body: Bytes) -> Result<Request<Full<Bytes>>> {
        let mut request = Request::post(&self.url).body(Full::new(body))?;
        let mut set = |name: &str, value: &str, is_secret: bool| {
            let name = HeaderName::try_from(name).context("a header's name must be one word")?;
            let mut value = HeaderValue::try_from(value)
                .with_context(|| format!("the header {name} must be one line"))?;
            value.set_sensitive(is_secret);
            request.headers_mut().insert(name, value);
            anyhow::Ok(())
        };
        for (name, source) in &self.access.headers {
            set(name, &source.read().map_err(anyhow::Error::msg)?, true)?;
        }
        if let Some(credential) = &self.access.credential {
            let (scheme, token) = credential.read().map_err(anyhow::Error::msg)?;
            set("authorization", &format!("{scheme} {token}"), true)?;
        }
        self.wire.headers(self.gzip).try_for_each(|(name, value)| set(name, value, false))?;
        Ok(request)
    }

    /// One short line without our secrets, which some servers repeat in their errors.
    fn fit_to_show(&self, message: &str) -> String {
        let mut secrets: Vec<_> =
            self.access.headers.iter().filter_map(|(_, source)| source.read().ok()).collect();
        secrets
            .extend(self.access.credential.iter().filter_map(|credential| Some(credential.read().ok()?.1)));
        if let Some(Credential::Basic { password, .. }) = &self.access.credential {
            secrets.extend(password.read());
        }
        secrets.extend(self.url.query().map(str::to_owned));
        // A header's value may be a scheme and a token, of which a server repeats only the token.
        let words = secrets
            .iter()
            .flat_map(|secret| [secret.as_str(), secret.rsplit(' ').next().unwrap_or_default()]);
        let words = words.filter(|word| word.len() >= MIN_SECRET_BYTES);
        let clean = words.fold(message.to_owned(), |text, word| text.replace(word, "<secret>"));
        let line = clean.split_whitespace().collect::<Vec<_>>().join(" ");
        printable(line.as_bytes()).chars().take(MAX_MESSAGE_CHARACTERS).collect()
    }
}
