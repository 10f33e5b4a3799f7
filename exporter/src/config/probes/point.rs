//! Where a span begins or ends.

use std::{fmt, str::FromStr};

use serde::Deserialize;

/// One end of a span.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Point {
    /// The entry of a function: of the probe's `binary` if it has one, and else of the kernel.
    Function(String),
    /// `kernel:NAME`: that of a kernel function in any case.
    Kernel(String),
    /// `CATEGORY:NAME`.
    Tracepoint(String),
    /// `usdt:PROVIDER:NAME`.
    Usdt(Usdt),
}

/// `PROVIDER:NAME`, or a name of any provider. A `-` stands for `__`, as in DTrace.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Usdt {
    pub provider: Option<String>,
    pub name: String,
}

fn is_word(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || others.contains(c))
}

impl FromStr for Usdt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let body = text.trim().trim_start_matches("usdt:");
        let (provider, name) =
            body.split_once(':').map_or((None, body), |(provider, name)| (Some(provider), name));
        if provider.into_iter().chain([name]).all(|part| is_word(part, "-.*?")) {
            Ok(Self { provider: provider.map(str::to_owned), name: name.replace('-', "__") })
        } else {
            Err(format!(
                "{text:?} is no USDT site; write PROVIDER:NAME, as `pilotlight latency --list --binary` shows them"
            ))
        }
    }
}

impl FromStr for Point {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        Ok(match text.strip_prefix("tracepoint:").unwrap_or(text).split_once(':') {
            _ if text.is_empty() || text.contains(char::is_control) => {
                return Err("write a function, CATEGORY:TRACEPOINT or usdt:PROVIDER:NAME".into());
            }
            Some(("usdt", site)) if !site.starts_with(':') => Self::Usdt(site.parse()?),
            Some(("kernel", function)) if !function.starts_with(':') => Self::Kernel(function.into()),
            Some((category, name)) if is_word(category, "-") && is_word(name, "") => {
                Self::Tracepoint(format!("{category}:{name}"))
            }
            _ => Self::Function(text.into()),
        })
    }
}

impl TryFrom<String> for Point {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl TryFrom<String> for Usdt {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Usdt {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.provider.iter().try_for_each(|provider| write!(out, "{provider}:"))?;
        out.write_str(&self.name)
    }
}

impl fmt::Display for Point {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function(name) | Self::Tracepoint(name) => out.write_str(name),
            Self::Kernel(name) => write!(out, "kernel:{name}"),
            Self::Usdt(site) => write!(out, "usdt:{site}"),
        }
    }
}
