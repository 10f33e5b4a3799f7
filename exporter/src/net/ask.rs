//! Asking a running exporter.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::{Request, StatusCode, Uri, header};

use super::{client::Client, tls::Http};
use crate::{config::export::ClientTls, model::text::printable};

const DEADLINE: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: usize = 16 << 20;

/// The body of a GET. The credentials come from the environment, where other users cannot read them.
pub fn ask(url: &Uri, ca_file: Option<PathBuf>) -> Result<Bytes> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().enable_time().build()?;
    let answer = runtime.block_on(async { tokio::time::timeout(DEADLINE, get(url, ca_file)).await });
    answer.map_err(|_| anyhow!("no answer within {DEADLINE:?}"))?
}

async fn get(url: &Uri, ca_file: Option<PathBuf>) -> Result<Bytes> {
    let client = Client::new(url, &ClientTls { ca_file, ..ClientTls::default() }, Http::One)?;
    let bearer = env::var("PILOTLIGHT_TOKEN").map(|token| format!("Bearer {}", token.trim()));
    let basic =
        env::var("PILOTLIGHT_BASIC_AUTH").map(|pair| format!("Basic {}", BASE64_STANDARD.encode(pair)));
    let request = bearer
        .or(basic)
        .into_iter()
        .fold(Request::get(url), |own, value| own.header(header::AUTHORIZATION, value));
    let (head, body) = client
        .send(request.body(Bytes::new()).context("the credentials cannot be sent")?)
        .await?
        .into_parts();
    let body =
        Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
    match head.status {
        StatusCode::OK => Ok(body),
        StatusCode::UNAUTHORIZED => {
            bail!("it wants credentials; set PILOTLIGHT_TOKEN, or PILOTLIGHT_BASIC_AUTH to USER:PASSWORD")
        }
        StatusCode::NOT_FOUND => bail!("it has no /explain, so it is an older pilotlight or another server"),
        status => bail!("it answered {status}: {}", printable(body[..body.len().min(300)].trim_ascii())),
    }
}
