//! `pilotlight trace`, decoded fields and the presets of events, on this machine's kernel.

mod trace_anywhere;
