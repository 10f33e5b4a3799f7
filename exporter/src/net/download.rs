//! Fetching a file.

use std::{fs::File, io::Write, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http_body_util::{BodyExt, Full};
use hyper::{Request, StatusCode, Uri, body::Incoming, header};

use super::client::Connection;
use crate::config::export::{ClientTls, parse_url};

const MAX_REDIRECTS: usize = 5;

/// Fetches a URL into a file, for debuginfod; false for a 404. It blocks, on a thread outside the runtime.
pub fn download(url: &str, to: &mut File, most_bytes: u64, deadline: Duration) -> Result<bool> {
    let url = parse_url(url).map_err(|problem| anyhow!("the server's address {problem}"))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let fetched =
        runtime.block_on(async { tokio::time::timeout(deadline, fetch(url, to, most_bytes)).await });
    fetched.map_err(|_| anyhow!("not finished within {deadline:?}"))?
}

async fn fetch(mut url: Uri, to: &mut File, most_bytes: u64) -> Result<bool> {
    for _ in 0..=MAX_REDIRECTS {
        let mut connection = Connection::open(&url, &ClientTls::default(), false).await?;
        let response = connection.send(Request::get(&url).body(Full::default())?).await?;
        match response.status() {
            StatusCode::OK => return save(response.into_body(), to, most_bytes).await.map(|()| true),
            StatusCode::NOT_FOUND => return Ok(false),
            status if status.is_redirection() => {
                let location = response.headers().get(header::LOCATION).context("a redirect to nowhere")?;
                url = redirected(&url, location.to_str()?)?;
            }
            status => bail!("the server answered {status}"),
        }
    }
    bail!("more than {MAX_REDIRECTS} redirects")
}

fn redirected(from: &Uri, location: &str) -> Result<Uri> {
    let whole = match (from.scheme_str(), from.authority()) {
        (Some(scheme), Some(host)) if location.starts_with('/') => format!("{scheme}://{host}{location}"),
        _ => location.to_owned(),
    };
    let to = parse_url(&whole).map_err(|problem| anyhow!("a redirect's target {problem}"))?;
    ensure!(from.scheme_str() != Some("https") || to.scheme() == from.scheme(), "a redirect away from TLS");
    Ok(to)
}

async fn save(mut body: Incoming, to: &mut File, most_bytes: u64) -> Result<()> {
    let mut written = 0;
    while let Some(frame) = body.frame().await {
        if let Ok(bytes) = frame?.into_data() {
            written += bytes.len() as u64;
            ensure!(written <= most_bytes, "the file is larger than {most_bytes} bytes");
            to.write_all(&bytes)?;
        }
    }
    Ok(())
}
