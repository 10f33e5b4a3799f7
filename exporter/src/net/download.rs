//! Fetching a file.

use std::{fs::File, io::Write, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{Request, StatusCode, Uri, body::Incoming, header};

use super::{client::Client, tls::Http};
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
        let client = Client::new(&url, &ClientTls::default(), Http::One)?;
        let response = client.send(Request::get(&url).body(Bytes::new())?).await?;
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

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader},
        net::TcpListener,
        thread,
    };

    use super::*;

    /// Downloads at most 8 bytes from a server that gives these answers, one to a connection.
    fn download_from(answers: &'static [&str]) -> Result<Option<String>> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://localhost:{}/buildid/ab/debuginfo", listener.local_addr()?.port());
        thread::spawn(move || {
            for answer in answers {
                let (mut stream, _) = listener.accept().unwrap();
                BufReader::new(&stream)
                    .lines()
                    .take_while(|line| line.as_ref().unwrap() != "")
                    .for_each(drop);
                write!(stream, "HTTP/1.1 {answer}").unwrap();
            }
        });
        let mut file = tempfile::NamedTempFile::new()?;
        let found = download(&url, file.as_file_mut(), 8, Duration::from_secs(120))?;
        Ok(found.then(|| std::fs::read_to_string(file.path()).unwrap()))
    }

    #[test]
    fn a_redirect_is_followed_and_a_missing_file_is_no_error() {
        let moved = &["302 Found\r\nLocation: /there\r\n\r\n", "200 OK\r\nContent-Length: 3\r\n\r\nELF"];
        assert_eq!(download_from(moved).unwrap().unwrap(), "ELF");
        assert_eq!(download_from(&["404 Not Found\r\n\r\n"]).unwrap(), None);
    }

    #[test]
    fn a_file_that_is_too_large_or_cut_short_is_an_error() {
        assert!(
            download_from(&["200 OK\r\n\r\n123456789"]).unwrap_err().to_string().contains("larger than 8")
        );
        assert!(download_from(&["200 OK\r\nContent-Length: 5\r\n\r\nELF"]).is_err());
    }

    #[test]
    fn a_server_that_never_answers_meets_the_deadline() {
        let silent = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/", silent.local_addr().unwrap());
        let outcome = download(&url, &mut tempfile::tempfile().unwrap(), 8, Duration::from_millis(100));
        assert!(outcome.unwrap_err().to_string().contains("not finished"));
    }
}
