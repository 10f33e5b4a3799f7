//! Off-CPU profiles, delays and `tasks` on this machine's kernel.

mod waits_anywhere;
