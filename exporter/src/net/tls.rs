//! Certificates and keys from PEM files.

use std::{fs, path::Path, sync::Arc, time::SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio_rustls::TlsAcceptor;

use crate::config::{export::ClientTls, server::ServerTls};

/// The server's side of TLS, following a certificate that is renewed.
#[derive(Clone)]
pub struct Acceptor {
    files: ServerTls,
    modified: [Option<SystemTime>; 2],
    current: TlsAcceptor,
}

impl Acceptor {
    pub fn new(files: &ServerTls) -> Result<Self> {
        Ok(Self {
            files: files.clone(),
            modified: modified(files),
            current: load(files).context("server.tls")?,
        })
    }

    /// An acceptor with the newest pair of files that could be loaded.
    pub fn current(&mut self) -> TlsAcceptor {
        let modified = modified(&self.files);
        if modified != self.modified {
            self.modified = modified;
            match load(&self.files) {
                Ok(acceptor) => self.current = acceptor,
                Err(error) => tracing::warn!("server.tls: {error:#}; keeping the certificate in use"),
            }
        }
        self.current.clone()
    }
}

fn modified(files: &ServerTls) -> [Option<SystemTime>; 2] {
    [&files.cert_file, &files.key_file].map(|path| fs::metadata(path).and_then(|file| file.modified()).ok())
}

fn load(files: &ServerTls) -> Result<TlsAcceptor> {
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(&files.cert_file)?, private_key(&files.key_file)?)
        .with_context(|| {
            format!("{} does not fit {}", files.key_file.display(), files.cert_file.display())
        })?;
    Ok(Arc::new(config).into())
}

/// The versions of HTTP that a client speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Http {
    One,
    Two,
    /// HTTP/2 where TLS agrees on it.
    Either,
}

/// A client's side of TLS.
pub fn client_config(settings: &ClientTls, http: Http) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &settings.ca_file {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    ensure!(
        !roots.is_empty(),
        "no certificate authority to trust; install ca-certificates, or set tls.ca_file"
    );
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let builder = builder.with_root_certificates(roots);
    let mut config = match (&settings.cert_file, &settings.key_file) {
        (Some(chain), Some(key)) => builder.with_client_auth_cert(certificates(chain)?, private_key(key)?)?,
        (None, None) => builder.with_no_client_auth(),
        _ => bail!("a client certificate and its key go together; add the other"),
    };
    config.alpn_protocols = match http {
        Http::One => vec!["http/1.1".into()],
        Http::Two => vec!["h2".into()],
        Http::Either => vec!["h2".into(), "http/1.1".into()],
    };
    Ok(config)
}

#[allow(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and builds with only a C compiler"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&read(path)?).flatten().collect();
    ensure!(!chain.is_empty(), "{} holds no certificate in PEM", path.display());
    Ok(chain)
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    // The parser's error may quote the file.
    let key = PrivateKeyDer::from_pem_slice(&read(path)?).ok();
    key.with_context(|| format!("{} holds no unencrypted private key in PEM", path.display()))
}
