//! Basic and bearer authentication.

use hyper::{StatusCode, header};
use subtle::ConstantTimeEq;

use super::reply::Refusal;
use crate::config::server::Credential;

/// Lets a request pass if its `Authorization` header shows one of the credentials, or none is needed.
pub fn check(credentials: &[Credential], authorization: &str) -> Result<(), Refusal> {
    let (scheme, shown) = authorization.split_once(' ').unwrap_or_default();
    // A secret's file that has gone missing admits nobody.
    let mut accepted = credentials.iter().filter_map(|credential| credential.read().ok());
    let is_shown = |(own_scheme, own): (&str, String)| {
        own_scheme.eq_ignore_ascii_case(scheme) && bool::from(own.as_bytes().ct_eq(shown.trim().as_bytes()))
    };
    let challenge = match credentials.first() {
        None => return Ok(()),
        Some(_) if accepted.any(is_shown) => return Ok(()),
        Some(Credential::Basic { .. }) => r#"Basic realm="pilotlight", charset="UTF-8""#,
        Some(Credential::Bearer(_)) => r#"Bearer realm="pilotlight""#,
    };
    let message = "send the credentials that the config's server section names";
    Err(Refusal::new(StatusCode::UNAUTHORIZED, message).with_header(header::WWW_AUTHENTICATE, challenge))
}
