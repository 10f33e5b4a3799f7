//! Uprobes in the callers of a function that may leave by a jump, so that such a call is timed to its end.
//!
//! The calls that can be read from a file are found beforehand. Any other place is learnt from the first call that
//! returns to it, and the calls until then are timed up to their jump.

use std::collections::BTreeSet;

use anyhow::Result;
use pilotlight_bpf::probe::{ReturnPlace, Timer, UserSite};

use super::{
    callers,
    placed::{Identity, Placed},
    programs::Programs,
    roots::{Found, Roots},
    sites::Plan,
};
use crate::{
    binary::{Elf, unwind::Extents},
    collect::breakpoints::copies_its_code,
    host::{files::locate_mapped, processes::parse_executable},
    model::SECOND,
};

/// The most times that uprobes are placed in callers; each time holds its file open.
const MAX_PLACINGS: usize = 64;
/// The most programs that are searched for calls.
const MAX_SEARCHED: usize = 16;
/// A caller's file is let go once no process has had it mapped for this long.
const UNUSED: u64 = 300 * SECOND;

/// The callers of one probe's function.
#[derive(Default)]
pub struct Returns {
    placed: Placed,
    /// The memory for planning in one file; `None` while no function can jump.
    room: Option<usize>,
}

impl Returns {
    /// Finds the calls in the function's own file, and in the programs that have that mapped or are about to run.
    pub fn foresee(&mut self, file: &Found, entries: &[u64], programs: &Programs, room: usize) {
        let (mut names, context) = (BTreeSet::new(), &programs.context);
        self.room = Some(room);
        self.place(file, programs, |elf| callers::in_own_file(elf, entries, &mut names));
        let (targets, command) = context.breakpoints.targets().unzip();
        let pids = targets.unwrap_or_else(|| context.host.pids().collect()).into_iter();
        let users = pids
            .filter(|&pid| context.host.mapped_inodes(pid).any(|inode| inode == file.located.about.inode));
        let running = users.filter_map(|pid| Roots::program_of(&context.host, pid));
        let mut seen = BTreeSet::from([Identity::from(&file.located.about)]);
        let all = command.flatten().and_then(|program| Roots::in_own(&program)).into_iter().chain(running);
        for program in
            all.filter(|program| seen.insert(Identity::from(&program.located.about))).take(MAX_SEARCHED)
        {
            self.place(&program, programs, |elf| callers::in_importer(elf, &names));
        }
    }

    /// Guards the files, and probes the places that calls have made known.
    pub fn guard(&mut self, programs: &Programs) {
        if !self.placed.guard(programs).is_empty() {
            programs.with_timer(|timer| timer.forget_return_places());
        }
        let places = programs.with_timer(Timer::new_return_places).unwrap_or_default();
        for place in &places {
            let since = self.learn(place, programs);
            programs.with_timer(|timer| timer.settle_return(place, since));
        }
    }

    /// Lets go of the files that are being written; and with `in_full`, of those that nothing runs.
    pub fn release(&mut self, programs: &Programs, is_wanted: bool, in_full: bool) {
        let host = &programs.context.host;
        let now = host.clock.now();
        let released = self.placed.release(programs, |probed| {
            if in_full && now > probed.used + UNUSED / 10 && probed.is_mapped(host) {
                probed.used = now;
            }
            !is_wanted || probed.is_spoilt() || now > probed.used + UNUSED
        });
        if released {
            programs.with_timer(|timer| timer.forget_return_places());
        }
    }

    /// Since when a place has had a uprobe; `None` if it cannot have one.
    fn learn(&mut self, place: &ReturnPlace, programs: &Programs) -> Option<u64> {
        let host = &programs.context.host;
        let mut regions =
            host.maps(place.pid).ok()?.map_while(Result::ok).filter_map(|line| parse_executable(&line));
        let region = regions
            .find(|region| (region.start..region.end).contains(&place.address) && region.inode != 0)?;
        let (located, offset) =
            (locate_mapped(host, &region, place.pid)?, place.address - region.start + region.offset);
        let file = Found { path: located.path(), located, root: host.root_of(place.pid) };
        let since = |placed: &Placed| {
            placed
                .files()
                .find(|probed| probed.is(&file.located.about) && probed.offsets.contains(&offset))
                .map(|probed| probed.placed)
        };
        since(&self.placed).or_else(|| {
            let site = |elf: &Elf| callers::return_site(elf, &mut Extents::of(elf), elf.address_of(offset)?);
            self.place(&file, programs, |elf| Ok(site(elf).into_iter().collect()));
            since(&self.placed)
        })
    }

    /// Calls from a file that cannot be probed are counted as partial, which says all there is to say.
    fn place(&mut self, file: &Found, programs: &Programs, find: impl FnOnce(&Elf) -> Result<Vec<UserSite>>) {
        let same = self.placed.files().filter(|probed| probed.is(&file.located.about));
        let known: BTreeSet<_> = same.flat_map(|probed| probed.offsets.iter().copied()).collect();
        let plan = |elf: &Elf| {
            let mut sites = find(elf)?;
            sites.retain(|site| !known.contains(&site.offset));
            let copies_its_code = !sites.is_empty() && copies_its_code(elf, elf);
            Ok((Plan { sites, ..Plan::default() }, copies_its_code))
        };
        if let Some(room) = self.room.filter(|_| self.placed.files().len() < MAX_PLACINGS)
            && let Err(error) = self.placed.place(file, programs, room, plan)
        {
            tracing::debug!("no uprobes in the caller {}: {error:#}", file.path.display());
        }
    }
}
