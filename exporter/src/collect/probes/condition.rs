//! Whether a probe is attached, and if not, why.

use std::{fmt, io};

use nix::errno::Errno;
use pilotlight_bpf::libbpf_rs::{self, ErrorKind};

use crate::{
    config::probes::Probe as Entry,
    model::{Health, Verdict},
};

/// The kernel's own `ENOTSUPP`, which has no name in user space.
const NOT_SUPPORTED: i32 = 524;

/// What a probe is doing.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    /// The real symbols that are probed, or why none is.
    pub symbols: Result<Vec<String>, Down>,
    pub mechanism: &'static str,
    /// The attach methods that were tried first, and why each was refused.
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

impl Condition {
    pub fn down(down: Down) -> Self {
        Self { symbols: Err(down), mechanism: "none", refusals: Vec::new(), warnings: Vec::new() }
    }

    /// How a probe of `function` that is up is attached.
    pub fn describe(&self, function: &str) -> String {
        let mut text = format!("attached by {}", self.mechanism);
        if let Ok(symbols) = &self.symbols
            && *symbols != [function]
        {
            text += &format!(" to {}", symbols[..symbols.len().min(4)].join(", "));
        }
        if !self.refusals.is_empty() {
            text += &format!(" ({})", self.refusals.join("; "));
        }
        self.warnings.iter().fold(text, |text, warning| format!("{text}; {warning}"))
    }

    /// The probe's line of `pilotlight check`.
    pub fn health(&self, entry: &Entry) -> Health {
        let (verdict, detail) = match &self.symbols {
            Ok(_) if self.warnings.is_empty() => (Verdict::Works, self.describe(&entry.subject())),
            Ok(_) => (Verdict::Limited, self.describe(&entry.subject())),
            Err(down @ Down::Waiting(_)) => (Verdict::Limited, down.to_string()),
            Err(down) => (Verdict::Fails, down.to_string()),
        };
        Health::new(verdict, format!("probe {}", entry.name()), detail)
    }
}

/// Why a probe is not attached. Each text gives the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Down {
    /// Its module or binary is not there yet.
    Waiting(String),
    /// The other probes have taken the memory.
    OverMemory,
    Failed(String),
}

impl Down {
    pub(super) fn failed(cause: impl Into<String>) -> Self {
        Self::Failed(cause.into())
    }

    /// The same, saying which of a span's points it is about.
    pub(super) fn of(self, point: &str) -> Self {
        match self {
            Self::Waiting(cause) => Self::Waiting(format!("{point}: {cause}")),
            Self::Failed(cause) => Self::Failed(format!("{point}: {cause}")),
            Self::OverMemory => self,
        }
    }

    pub(super) fn waiting(cause: String) -> Self {
        Self::Waiting(cause)
    }
}

impl fmt::Display for Down {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Waiting(cause) | Self::Failed(cause) => cause,
            Self::OverMemory => "no memory is left for its histograms; raise limits.memory, or remove probes",
        })
    }
}

/// Why the kernel would not load or attach a probe's programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Refusal {
    NotPermitted,
    TooManyFiles,
    NotHere,
    Other,
}

impl Refusal {
    /// libbpf-rs hides the error's number, and its kinds do not tell `EPERM` from the verifier's `EACCES`.
    fn of(error: &anyhow::Error) -> Self {
        if let Some(error) = error.downcast_ref::<libbpf_rs::Error>() {
            return match error.kind() {
                ErrorKind::PermissionDenied => Self::NotPermitted,
                ErrorKind::InvalidInput | ErrorKind::Unsupported => Self::NotHere,
                _ => Self::Other,
            };
        }
        match error.downcast_ref().and_then(io::Error::raw_os_error).map(|code| (code, Errno::from_raw(code)))
        {
            Some((_, Errno::EPERM | Errno::EACCES)) => Self::NotPermitted,
            Some((_, Errno::EMFILE)) => Self::TooManyFiles,
            Some((NOT_SUPPORTED, _) | (_, Errno::EINVAL | Errno::EOPNOTSUPP | Errno::EBUSY)) => Self::NotHere,
            _ => Self::Other,
        }
    }
}

/// An error of loading or attaching, with what it means here.
pub fn explain(error: &anyhow::Error) -> String {
    match Refusal::of(error) {
        Refusal::NotPermitted => format!(
            "not permitted, by the kernel's policy or verifier or for want of CAP_BPF, CAP_PERFMON or \
             CAP_SYS_ADMIN (--log-level debug says more): {error:#}"
        ),
        Refusal::TooManyFiles => "too many open files; raise the limit (ulimit -n)".into(),
        Refusal::NotHere => format!("the kernel will not probe here: {error:#}"),
        Refusal::Other => format!("{error:#}"),
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Error;

    use super::*;

    #[test]
    fn a_refusal_is_told_by_the_error_beneath_its_context_and_never_by_its_text() {
        let own = |code| Error::from(io::Error::from_raw_os_error(code));
        let libbpf = |code| Error::from(libbpf_rs::Error::from_raw_os_error(code));
        for (error, expected) in [
            (own(libc::EMFILE), Refusal::TooManyFiles),
            (own(524), Refusal::NotHere),
            (own(libc::ENOENT), Refusal::Other),
            (libbpf(libc::EPERM), Refusal::NotPermitted),
            (libbpf(libc::EOPNOTSUPP), Refusal::NotHere),
            (Error::msg("no function called f (os error 1)"), Refusal::Other),
        ] {
            assert_eq!(Refusal::of(&error.context("cannot place a uprobe")), expected);
        }
    }
}
