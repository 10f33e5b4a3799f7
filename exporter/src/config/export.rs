//! The `export` section.

use std::{collections::BTreeMap, path::PathBuf};

use hyper::{
    Uri,
    header::{HeaderName, HeaderValue},
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Invalid,
    server::{BasicAuth, Credential, Secret, SecretSource, validate_wait},
    value::Span,
};

/// Where profiles and metrics are pushed.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Export {
    /// An OpenTelemetry receiver. What is left out comes from the `OTEL_*` environment variables.
    pub otlp: Option<Otlp>,
    /// A Pyroscope server's push API.
    pub pyroscope: Option<Pyroscope>,
    /// How long the sinks may take to deliver what is left when pilotlight stops.
    pub flush_timeout: Span,
}

impl Default for Export {
    fn default() -> Self {
        Self { otlp: None, pyroscope: None, flush_timeout: Span::seconds(5) }
    }
}

/// OTLP's transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub enum Protocol {
    #[serde(rename = "http/protobuf")]
    Http,
    #[serde(rename = "grpc")]
    Grpc,
}

/// How requests are compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    Gzip,
    None,
}

/// TLS to a back end. The files are read again for each connection.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClientTls {
    /// The authorities to trust, in PEM, instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// Our own certificate chain, for a server that asks for one.
    pub cert_file: Option<PathBuf>,
    /// The private key of `cert_file`.
    pub key_file: Option<PathBuf>,
    /// The name to expect in the server's certificate, if not the URL's host.
    pub server_name: Option<String>,
}

/// What every sink's section says about reaching its back end.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub headers: Vec<(String, SecretSource)>,
    pub credential: Option<Credential>,
    pub tls: ClientTls,
}

/// Declares a sink's section: its own keys, and those that all share. Serde's `flatten` would do
/// that only by letting unknown keys pass.
macro_rules! sink_section {
    ($(#[$doc:meta])* $name:ident { $($own:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($own)*
            /// The time allowed for one request; 10s by default.
            pub timeout: Option<Span>,
            /// `gzip` by default.
            pub compression: Option<Compression>,
            /// Headers of every request. Their values are treated as secrets.
            pub headers: BTreeMap<String, Secret>,
            /// Headers whose values are read from files, for each request.
            pub header_files: BTreeMap<String, PathBuf>,
            pub basic_auth: Option<BasicAuth>,
            pub bearer_token: Option<Secret>,
            /// A file that holds `bearer_token`.
            pub bearer_token_file: Option<PathBuf>,
            pub tls: ClientTls,
        }

        impl $name {
            /// The headers, credentials and TLS settings.
            pub fn access(&self) -> Access {
                let inline = self.headers.iter().map(|(name, value)| (name.clone(), SecretSource::Inline(value.clone())));
                let files = self.header_files.iter().map(|(name, path)| (name.clone(), SecretSource::File(path.clone())));
                Access {
                    headers: inline.chain(files).collect(),
                    credential: Credential::all(&self.basic_auth, &self.bearer_token, &self.bearer_token_file).pop(),
                    tls: self.tls.clone(),
                }
            }

            fn validate_shared(&self, section: &str) -> Result<(), Invalid> {
                Credential::validate(section, &self.basic_auth, &self.bearer_token, &self.bearer_token_file)?;
                if Credential::all(&self.basic_auth, &self.bearer_token, &self.bearer_token_file).len() > 1 {
                    return Err(Invalid::at(format!("{section}.basic_auth"), "a bearer token is set too; keep one of them"));
                }
                self.timeout.map_or(Ok(()), |timeout| validate_wait(format!("{section}.timeout"), timeout))?;
                self.access().validate(section)
            }
        }
    };
}

sink_section! {
    /// Pushing over OTLP.
    Otlp {
        /// The receiver's base URL, such as `http://127.0.0.1:4318`, or port 4317 for gRPC.
        pub endpoint: Option<String>,
        /// `http/protobuf` by default.
        pub protocol: Option<Protocol>,
        /// Whether profiles are pushed; they are by default.
        pub profiles: Option<bool>,
        /// Whether metrics are pushed. By default they are, unless the receiver takes only profiles.
        pub metrics: Option<bool>,
        /// The time between pushes of metrics; 1m by default.
        pub metrics_interval: Option<Span>,
    }
}

sink_section! {
    /// Pushing to Pyroscope.
    Pyroscope {
        /// The server's base URL, such as `http://127.0.0.1:4040`.
        pub url: String,
        /// Sent as `X-Scope-OrgID`.
        pub tenant: Option<String>,
    }
}

/// A back end's URL. The error never repeats it, since a mistaken one may hold a password.
pub fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let url =
        text.trim().parse::<Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    let url = url.ok_or("is not a URL; write it like http://host:port or https://host/path")?;
    let (authority, host) = (url.authority().map_or("", |own| own.as_str()), url.host().unwrap_or_default());
    if authority.contains('@') {
        return Err("has credentials in it; move them to basic_auth");
    }
    if host.is_empty() || (authority != host && url.port().is_none()) {
        return Err("has a bad host or port; write it like http://host:4318");
    }
    Ok(url)
}

impl Access {
    fn validate(&self, section: &str) -> Result<(), Invalid> {
        for (name, source) in &self.headers {
            let (key, value) = match source {
                SecretSource::Inline(value) => ("headers", value.0.as_str()),
                SecretSource::File(_) => ("header_files", ""),
            };
            if HeaderName::try_from(name).is_err() || HeaderValue::try_from(value).is_err() {
                let problem =
                    "a header's name is one word, and its value one line; write them as Name: value";
                return Err(Invalid::at(format!("{section}.{key}"), problem));
            }
        }
        if self.tls.cert_file.is_some() != self.tls.key_file.is_some() {
            return Err(Invalid::at(
                format!("{section}.tls"),
                "cert_file and key_file go together; add the other",
            ));
        }
        Ok(())
    }
}

impl Export {
    pub(super) fn validate(&self) -> Result<(), Invalid> {
        validate_wait("export.flush_timeout", self.flush_timeout)?;
        if let Some(otlp) = &self.otlp {
            let endpoint = otlp.endpoint.as_deref().map(parse_url).transpose();
            endpoint.map_err(|problem| Invalid::at("export.otlp.endpoint", problem))?;
            otlp.metrics_interval
                .map_or(Ok(()), |span| validate_wait("export.otlp.metrics_interval", span))?;
            otlp.validate_shared("export.otlp")?;
        }
        if let Some(pyroscope) = &self.pyroscope {
            if pyroscope.url.is_empty() {
                return Err(Invalid::at(
                    "export.pyroscope",
                    "has no url; add one, such as http://127.0.0.1:4040",
                ));
            }
            parse_url(&pyroscope.url).map_err(|problem| Invalid::at("export.pyroscope.url", problem))?;
            if pyroscope.tenant.as_ref().is_some_and(|tenant| HeaderValue::try_from(tenant).is_err()) {
                return Err(Invalid::at(
                    "export.pyroscope.tenant",
                    "has control characters; write it on one line",
                ));
            }
            pyroscope.validate_shared("export.pyroscope")?;
        }
        Ok(())
    }
}
