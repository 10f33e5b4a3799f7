//! Results, arguments, spans, USDT sites and readable names on this machine's kernel.

mod servers;
#[path = "../spans_anywhere/mod.rs"]
mod spans_anywhere;
