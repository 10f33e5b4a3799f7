//! The instructions of a user binary that carry a probe's uprobes.

use std::{collections::BTreeMap, os::fd::OwnedFd};

use anyhow::{Context, Result};
use libbpf_rs::{Link, ProgramMut};

use super::{
    attach::{self, Uprobe},
    scope::{HAS_UPROBE_MULTI, Scope, has_ended, is_gone},
    skel::types::site_role,
};

const CONDITION_SHIFT: u32 = 8;
pub(super) const READING_SHIFT: u32 = 32;

/// How an instruction affects the call in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// It ends the call.
    Leaves,
    /// It jumps to the entry, and the call goes on.
    Loops,
    /// It jumps to code that has no uprobes, and the call goes on until that returns.
    Jumps,
    /// It lies in a caller, where such a call comes back.
    Returned,
    /// It is a point by itself, which counts as a call that takes no time.
    Instant,
}

/// One instruction to probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UserSite {
    /// Its offset in the file.
    pub offset: u64,
    /// Whether a call starts here.
    pub enters: bool,
    pub departure: Option<Departure>,
    /// It departs only if this condition holds: the low four bits of its `Jcc` opcode.
    pub condition: Option<u8>,
    /// It lies in a function that the probed one jumps to.
    pub foreign: bool,
    /// It runs on a goroutine's stack.
    pub go: bool,
    /// The offset in the file of a counter that the kernel raises while the site is probed; 0 for none.
    pub semaphore: u64,
    /// Its index among the readings that come with its file.
    pub reading: u32,
}

impl UserSite {
    fn cookie(&self) -> u64 {
        let roles = [
            (self.enters, site_role::SITE_ENTERS),
            (self.departure == Some(Departure::Leaves), site_role::SITE_LEAVES),
            (self.departure == Some(Departure::Loops), site_role::SITE_LOOPS),
            (self.departure == Some(Departure::Jumps), site_role::SITE_JUMPS),
            (self.departure == Some(Departure::Returned), site_role::SITE_RETURNED),
            (self.departure == Some(Departure::Instant), site_role::SITE_INSTANT),
            (self.foreign, site_role::SITE_FOREIGN),
            (self.go, site_role::SITE_GO),
            (self.condition.is_some(), site_role::SITE_CONDITIONAL),
        ];
        let bits: u32 = roles.iter().filter(|(has, _)| *has).map(|(_, role)| role.0).sum();
        u64::from(bits)
            | u64::from(self.condition.unwrap_or(0)) << CONDITION_SHIFT
            | u64::from(self.reading) << READING_SHIFT
    }
}

/// The links of a probe. Exits are attached first and detached last, so that no call is seen to
/// start that could not be seen to end.
#[derive(Default)]
pub(super) struct Links {
    pub entries: Vec<Link>,
    pub exits: Vec<Link>,
}

/// The uprobes that a new scope leaves out.
pub struct Outside(pub(super) BTreeMap<Option<u32>, Links>);

impl Outside {
    /// Removes them, and says whether a process that still runs had any.
    pub fn detach(self) -> bool {
        let had_any = self.0.keys().any(|part| !part.is_some_and(is_gone));
        attach::close_together(self.0);
        had_any
    }
}

/// One file with the probed function in it.
pub(super) struct ProbedFile {
    /// By the part of the scope that they are for.
    pub links: BTreeMap<Option<u32>, Links>,
    pub file: OwnedFd,
    pub sites: Vec<UserSite>,
    pub scope: Scope,
}

impl ProbedFile {
    pub fn detach(&mut self) {
        attach::close_together(std::mem::take(&mut self.links));
    }

    /// Gives each part of the scope its uprobes, unless it has them.
    pub fn attach(&mut self, program: &ProgramMut<'_>) -> Result<()> {
        for part in self.scope.parts() {
            if !self.links.contains_key(&part) {
                let links = self.links_for(part, program);
                let ended = |error| if has_ended(part, &error) { Ok(Links::default()) } else { Err(error) };
                self.links.insert(part, links.or_else(ended)?);
            }
        }
        Ok(())
    }

    fn links_for(&self, part: Option<u32>, program: &ProgramMut<'_>) -> Result<Links> {
        let attach = |entries: bool| -> Result<Vec<Link>> {
            let chosen = self.sites.iter().filter(|site| site.enters == entries);
            let sites: Vec<_> = chosen
                .map(|site| Uprobe { offset: site.offset, semaphore: site.semaphore, cookie: site.cookie() })
                .collect();
            if *HAS_UPROBE_MULTI && !sites.is_empty() {
                return Ok(vec![attach::uprobes(program, &self.file, part, &sites)?]);
            }
            sites.iter().map(|&site| attach::uprobe(program, &self.file, part, site)).collect()
        };
        let exits = attach(false).context("cannot place a uprobe at an exit")?;
        Ok(Links { entries: attach(true).context("cannot place a uprobe at the entry")?, exits })
    }
}
