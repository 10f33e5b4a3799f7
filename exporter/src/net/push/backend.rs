//! A back end's address and credentials, and the requests that go to it.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use hyper::{
    HeaderMap, Method, Request, Uri,
    header::{HeaderName, HeaderValue},
};

use super::wire::Wire;
use crate::{
    config::{
        export::{Access, parse_url},
        server::{Credential, Secret, SecretSource},
    },
    model::text::printable,
    net::tls,
};

/// The time allowed for one request, as in OpenTelemetry's specification.
pub const DEFAULT_TIMEOUT: Duration = opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT;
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

    /// Whether a failure of the other one, or its plea to wait, also holds for this one.
    pub fn is_same_server(&self, other: &Self) -> bool {
        self.url == other.url && self.access.tls == other.access.tls
    }

    /// Finds the mistakes that need no connection: missing files, and bad headers or certificates.
    pub fn check(&self) -> Result<()> {
        self.headers()?;
        if self.url.scheme_str() == Some("https") {
            tls::client_config(&self.access.tls, tls::Http::One)?;
        }
        Ok(())
    }

    /// The body of a request that carries `message`. It blocks, on one of the runtime's blocking threads.
    pub fn body(&self, message: Vec<u8>) -> Result<Bytes> {
        self.wire.body(message, self.gzip)
    }

    /// A request that still lacks its headers.
    pub fn request(&self, body: Bytes) -> Request<Bytes> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.url.clone());
        request
    }

    /// The headers of a request, with the secrets as their files hold them now.
    pub fn headers(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        let mut set = |name: &str, value: &str, is_secret: bool| {
            let name = HeaderName::try_from(name).context("a header's name must be one word")?;
            let mut value = HeaderValue::try_from(value)
                .with_context(|| format!("the header {name} must be one line"))?;
            value.set_sensitive(is_secret);
            headers.insert(name, value);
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
        Ok(headers)
    }

    /// One short line without our secrets, which some servers repeat in their errors.
    pub fn fit_to_show(&self, message: &str) -> String {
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

pub fn inline_header(name: &str, value: &str) -> (String, SecretSource) {
    (name.to_owned(), SecretSource::Inline(Secret(value.to_owned())))
}

/// A base URL with a path appended to its own, unless it ends in that already.
pub fn joined(base: &str, path: &str) -> Result<Uri> {
    let (base, query) = base.trim().split_at(base.trim().find('?').unwrap_or(base.trim().len()));
    let base = base.trim_end_matches('/');
    let url = format!("{}{path}{query}", base.strip_suffix(path).unwrap_or(base));
    parse_url(&url).map_err(|problem| anyhow!("the endpoint {problem}"))
}
