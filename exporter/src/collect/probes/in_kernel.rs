//! The part of a probe that lies in the kernel, be it a function or the points of a span.

use anyhow::Result;
use pilotlight_bpf::probe::{Attachment, Reading};

use super::{
    Down,
    arguments::Parameters,
    format::Value,
    kernel::{KernelFunctions, Symbol},
    span::KernelSpan,
};
use crate::config::probes::{Mechanism, Probe as Entry};

/// What of a probe lies in the kernel.
pub enum InKernel {
    Function(Vec<Symbol>),
    Span(KernelSpan),
}

impl InKernel {
    /// Looks it up.
    pub fn find(entry: &Entry, functions: &KernelFunctions) -> Result<Self, Down> {
        match entry.span() {
            Some(points) => KernelSpan::find(entry, points, functions).map(Self::Span),
            None => functions.find(entry).map(Self::Function),
        }
    }

    /// The modules that hold its functions.
    pub fn modules(&self) -> Vec<String> {
        let module = |symbol: &Symbol| symbol.module.clone();
        match self {
            Self::Function(symbols) => symbols.iter().filter_map(module).collect(),
            Self::Span(span) => span.functions().filter_map(module).collect(),
        }
    }

    /// The names of all that is probed.
    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Function(symbols) => symbols.iter().map(Symbol::qualified).collect(),
            Self::Span(span) => span.names(),
        }
    }

    /// The attachment for one method, or why there is none.
    pub fn attachment(
        &self,
        method: Mechanism,
        entry: &Entry,
        functions: &KernelFunctions,
    ) -> Result<Attachment, String> {
        match self {
            Self::Function(symbols) => functions.attachment(method, entry, symbols),
            Self::Span(span) => span.attachment(method, entry, functions),
        }
    }

    /// What is read in the kernel, and the values of `by`.
    pub fn values(&self, entry: &Entry) -> Result<(Vec<Reading>, Vec<Value>)> {
        match self {
            Self::Function(_) if entry.operands().next().is_none() => Ok(Default::default()),
            Self::Function(symbols) => Parameters::of(symbols)?
                .reading(entry.operands())
                .map(|(reading, values)| (vec![reading], values)),
            Self::Span(span) => span.values(entry),
        }
    }
}
