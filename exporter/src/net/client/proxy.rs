//! The proxy that the environment names for a URL.

use std::net::IpAddr;

use anyhow::{Context, Result};
use hyper::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

/// `None` for a direct connection. An error does not quote the variable, which may hold a password.
pub fn for_url(url: &Uri, environment: impl Fn(&str) -> Option<String>) -> Result<Option<Intercept>> {
    let variable = |name: &str| {
        let values = [name, &name.to_lowercase()].map(&environment).into_iter().flatten();
        values.map(|value| value.trim().to_owned()).find(|value| !value.is_empty())
    };
    let name = if url.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let Some(proxy) = variable(name) else { return Ok(None) };
    let exempt = variable("NO_PROXY").unwrap_or_default();
    // The matcher takes `*` for all names, but not for addresses.
    let is_exempt =
        exempt == "*" || Matcher::builder().all("http://any").no(exempt).build().intercept(url).is_none();
    if is_exempt || is_loopback(url) {
        return Ok(None);
    }
    let found = Matcher::builder().all(&proxy).build().intercept(url).filter(|found| {
        // With a stray `@`, a part of the password has been taken for the address, which errors show.
        found.uri().scheme_str() == Some("http")
            && proxy.matches('@').count() == usize::from(found.basic_auth().is_some())
    });
    found.map(Some).with_context(|| {
        format!(
            "{name} is not of the form http://[user:password@]host:port, with the password percent-encoded"
        )
    })
}

fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.');
    match host.parse::<IpAddr>().map(|address| address.to_canonical()) {
        // A connection to 0.0.0.0 goes to this machine too.
        Ok(address) => address.is_loopback() || address.is_unspecified(),
        Err(_) => host.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy(url: &str, variables: &[(&str, &str)]) -> Result<Option<String>> {
        let environment =
            |name: &str| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| value.to_string());
        Ok(for_url(&url.parse()?, environment)?.map(|proxy| proxy.uri().to_string()))
    }

    #[test]
    fn each_scheme_has_its_variable_in_either_case() {
        let both = [("HTTPS_PROXY", " "), ("https_proxy", "secure:3128"), ("HTTP_PROXY", "http://plain/")];
        assert_eq!(proxy("https://a", &both).unwrap().unwrap(), "http://secure:3128/");
        assert_eq!(proxy("http://a", &both).unwrap().unwrap(), "http://plain/");
        assert_eq!(proxy("http://a", &both[..2]).unwrap(), None);
    }

    #[test]
    fn loopback_and_what_no_proxy_lists_go_direct() {
        let is_direct = |host: &str, exempt| {
            let variables = [("HTTPS_PROXY", "http://p"), ("no_proxy", exempt)];
            proxy(&format!("https://{host}:4040"), &variables).unwrap().is_none()
        };
        for host in ["localhost", "LOCALHOST.", "a.localhost", "127.3.2.1", "[::1]", "[::ffff:127.0.0.1]"] {
            assert!(is_direct(host, ""), "{host}");
        }
        let list = ".svc, example.com,10.0.0.0/8";
        for host in ["pyroscope.monitoring.svc", "example.com", "a.example.com", "10.1.2.3"] {
            assert!(is_direct(host, list), "{host}");
        }
        for host in ["localhost.example.org", "notexample.com", "11.1.2.3"] {
            assert!(!is_direct(host, list) && is_direct(host, "*"), "{host}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_an_error_only_where_it_applies() {
        for value in
            ["socks5://u:sesame@p", "https://p", "two words", "http://u:a@sesame@p", "http://u:sesame#1@p"]
        {
            let error = proxy("https://a", &[("HTTPS_PROXY", value)]).unwrap_err().to_string();
            assert!(error.starts_with("HTTPS_PROXY") && !error.contains("sesame"), "{error}");
            assert_eq!(proxy("https://a", &[("HTTPS_PROXY", value), ("NO_PROXY", "a")]).unwrap(), None);
        }
    }
}
