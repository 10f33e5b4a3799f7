//! The causes of loss. Each module says when its cause holds, and how to tell it.

mod conntrack_full;
mod listen_backlog_small;
mod mtu_mismatch;
mod neighbour_table_full;
mod nic_allowance;
mod nic_ring_full;
mod qdisc_full;
mod reader_blocked;
mod reader_busy;
mod reader_starved;
mod reader_stopped;
mod reader_throttled;
mod rx_one_cpu;
mod rx_path_slow;
mod socket_buffer_small;
mod socket_memory;
mod unknown;

use super::{case::Case, reader::Reader, stacks::Stacks};
use crate::model::Evidence;

/// The first that holds is the cause. One that would also hold for an earlier one's case comes after it.
pub const ALL: [&Cause; 17] = [
    &reader_stopped::CAUSE,
    &reader_throttled::CAUSE,
    &socket_buffer_small::CAUSE,
    &listen_backlog_small::CAUSE,
    &rx_path_slow::CAUSE,
    &reader_starved::CAUSE,
    &reader_blocked::CAUSE,
    &reader_busy::CAUSE,
    &socket_memory::CAUSE,
    &rx_one_cpu::CAUSE,
    &conntrack_full::CAUSE,
    &neighbour_table_full::CAUSE,
    &qdisc_full::CAUSE,
    &mtu_mismatch::CAUSE,
    &nic_ring_full::CAUSE,
    &nic_allowance::CAUSE,
    &unknown::CAUSE,
];

pub struct Cause {
    pub name: &'static str,
    holds: fn(&Inquest) -> bool,
    /// Called only if it holds.
    pub tell: fn(&Inquest) -> Account,
}

/// All that is known of a case.
pub struct Inquest<'a> {
    pub case: &'a Case,
    pub stacks: &'a Stacks<'a>,
    /// `None` unless a socket was watched while it lost packets.
    pub reader: Option<Reader<'a>>,
}

/// Whole sentences.
#[derive(Default)]
pub struct Account {
    pub why: String,
    pub evidence: Vec<Evidence>,
    pub fix: String,
}

/// The cause of a case.
pub fn of(inquest: &Inquest) -> &'static Cause {
    ALL.into_iter().find(|cause| (cause.holds)(inquest)).unwrap_or(&unknown::CAUSE)
}

impl Cause {
    /// Whether it takes several bursts to show.
    pub fn is_of_bursts(&self) -> bool {
        [socket_buffer_small::CAUSE.name, listen_backlog_small::CAUSE.name].contains(&self.name)
    }
}

impl<'a> Inquest<'a> {
    pub fn new(case: &'a Case, stacks: &'a Stacks) -> Self {
        Self { case, stacks, reader: Reader::of(case, stacks) }
    }

    /// Whether there is a reader that was measured for long enough, and passes a test.
    fn reader_was(&self, test: impl Fn(&Reader) -> bool) -> bool {
        self.reader.as_ref().is_some_and(|reader| reader.is_measured() && test(reader))
    }

    /// An account of the reader, followed by the evidence that all such have.
    fn about_reader(&self, tell: impl Fn(&Reader) -> Account) -> Account {
        let Some(reader) = &self.reader else { return Account::default() };
        let mut account = tell(reader);
        account.evidence.extend(reader.evidence());
        account
    }
}

/// Says why a finding about a reader has no stack.
fn without_stack(reader: &Reader, otherwise: &str) -> Evidence {
    let is_target = reader.threads.iter().any(|thread| thread.is_target);
    Evidence::new(format!(
        "No stack of it was taken, since {}.",
        if is_target { otherwise } else { "it is not among the targets" }
    ))
}
