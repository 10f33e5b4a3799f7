//! The `server` section, and the credentials that it shares with `export`.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Invalid,
    value::{Count, Size, Span},
};

/// The HTTP server's protection and limits.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    /// Serve HTTPS with this certificate.
    pub tls: Option<ServerTls>,
    /// Require this user and password on every route but the health checks.
    pub basic_auth: Option<BasicAuth>,
    /// Require this bearer token; with `basic_auth`, either is accepted.
    pub bearer_token: Option<Secret>,
    /// A file that holds `bearer_token`.
    pub bearer_token_file: Option<PathBuf>,
    /// The time for a client to send a request or take an answer, and for a request to wait its turn.
    pub timeout: Span,
    /// The most requests in progress at once.
    pub max_requests: Count<1, 4096>,
    /// The largest request body.
    pub max_request_size: Size,
    /// The longest profile that `?seconds=` may ask for.
    pub max_profile_duration: Span,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            tls: None,
            basic_auth: None,
            bearer_token: None,
            bearer_token_file: None,
            timeout: Span::seconds(20),
            max_requests: Count(256),
            max_request_size: Size(32 << 10),
            max_profile_duration: Span::seconds(300),
        }
    }
}

/// The server's certificate. Both files are read again when the certificate's changes.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    /// The certificate chain, in PEM.
    pub cert_file: PathBuf,
    /// The private key, in PEM.
    pub key_file: PathBuf,
}

/// A user and a password.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BasicAuth {
    pub username: String,
    pub password: Option<Secret>,
    /// A file that holds `password`.
    pub password_file: Option<PathBuf>,
}

/// Text that is never shown.
#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("<secret>")
    }
}

/// Where a secret comes from. A file is read at each use, so that it can be rotated.
#[derive(Clone, Debug)]
pub enum SecretSource {
    Inline(Secret),
    File(PathBuf),
}

impl SecretSource {
    fn either(inline: &Option<Secret>, file: &Option<PathBuf>) -> Option<Self> {
        inline.clone().map(Self::Inline).or_else(|| file.clone().map(Self::File))
    }

    /// The secret, without the white space around a file's content.
    pub fn read(&self) -> Result<String, String> {
        match self {
            Self::Inline(secret) => Ok(secret.0.clone()),
            Self::File(path) => read_secret(path),
        }
    }
}

fn read_secret(path: &Path) -> Result<String, String> {
    let text =
        fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    match text.trim() {
        "" => Err(format!("{} is empty; put the secret in it", path.display())),
        secret => Ok(secret.to_owned()),
    }
}

/// One way to fill an `Authorization` header.
#[derive(Clone, Debug)]
pub enum Credential {
    Basic { username: String, password: SecretSource },
    Bearer(SecretSource),
}

impl Credential {
    /// Those that a section's `basic_auth`, `bearer_token` and `bearer_token_file` name.
    pub(super) fn all(
        basic: &Option<BasicAuth>,
        token: &Option<Secret>,
        file: &Option<PathBuf>,
    ) -> Vec<Self> {
        let basic = basic.as_ref().and_then(|basic| {
            let password = SecretSource::either(&basic.password, &basic.password_file)?;
            Some(Self::Basic { username: basic.username.clone(), password })
        });
        basic.into_iter().chain(SecretSource::either(token, file).map(Self::Bearer)).collect()
    }

    /// Checks those keys of `section`.
    pub(super) fn validate(
        section: &str,
        basic: &Option<BasicAuth>,
        token: &Option<Secret>,
        file: &Option<PathBuf>,
    ) -> Result<(), Invalid> {
        validate_secret(section, "bearer_token", token, file)?;
        let Some(basic) = basic else { return Ok(()) };
        let section = format!("{section}.basic_auth");
        if basic.username.is_empty() || basic.username.contains(':') {
            return Err(Invalid::at(format!("{section}.username"), "write a name without a colon"));
        }
        if basic.password.is_none() && basic.password_file.is_none() {
            return Err(Invalid::at(section, "has no password; add password or password_file"));
        }
        validate_secret(&section, "password", &basic.password, &basic.password_file)
    }

    /// The header's scheme, and what follows it.
    pub fn read(&self) -> Result<(&'static str, String), String> {
        Ok(match self {
            Self::Basic { username, password } => {
                ("Basic", BASE64_STANDARD.encode(format!("{username}:{}", password.read()?)))
            }
            Self::Bearer(token) => ("Bearer", token.read()?),
        })
    }
}

fn validate_secret(
    section: &str,
    key: &str,
    inline: &Option<Secret>,
    file: &Option<PathBuf>,
) -> Result<(), Invalid> {
    let problem = match inline {
        Some(_) if file.is_some() => format!("{key}_file is set too; keep one of them"),
        Some(secret) if secret.0.trim().is_empty() => {
            "is empty; write the secret, or remove the key".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Invalid::at(format!("{section}.{key}"), problem))
}

/// Checks that a duration lies between a tenth of a second and an hour.
pub(super) fn validate_wait(key: impl Into<String>, span: Span) -> Result<(), Invalid> {
    match span.0.as_millis() {
        100..=3_600_000 => Ok(()),
        _ => Err(Invalid::at(key, "is out of range; write a duration from 100ms to 1h")),
    }
}

impl Server {
    /// What a client may show; empty if it need show nothing.
    pub fn credentials(&self) -> Vec<Credential> {
        Credential::all(&self.basic_auth, &self.bearer_token, &self.bearer_token_file)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        Credential::validate("server", &self.basic_auth, &self.bearer_token, &self.bearer_token_file)?;
        validate_wait("server.timeout", self.timeout)?;
        validate_wait("server.max_profile_duration", self.max_profile_duration)?;
        match self.max_request_size.0 {
            1024..=1_048_576 => Ok(()),
            _ => {
                Err(Invalid::at("server.max_request_size", "is out of range; write a size from 1KiB to 1MiB"))
            }
        }
    }
}
