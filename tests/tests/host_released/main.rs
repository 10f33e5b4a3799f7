//! Whatever a release offered, today's product still offers. Things may be added; nothing may go.
//!
//! Each folder beside this file holds one release, and is never edited afterwards. Most of its files
//! list facts, one to a line, and a test gathers the same facts from the real binary. To freeze
//! another release, copy the last folder, replace its configs, presets and Helm values, and empty a
//! list: the test then fails, and prints today's facts to fill it with. Leave out those that depend
//! on the machine.

mod commands;
mod configs;
mod frozen;
mod helm;
mod running;
mod stored;
