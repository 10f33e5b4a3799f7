//! Uprobes in the callers of a function that may leave by a jump, so that such a call is timed to its end.
//!
//! The calls that can be read from a file are found beforehand. Any other place is learnt from the first call that
//! returns to it, and the calls until then are timed up to their jump.

use std::collections::BTreeSet;

use anyhow::Result;
use pilotlight_bpf::{
    probe::{ReturnPlace, Timer, UserSite},
    process_log::Region,
};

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
    host::{Host, processes::parse_executable},
    model::SECOND,
};

/// The most times that uprobes are placed in callers; each time holds its file open.
const MAX_PLACINGS: usize = 64;
/// The most programs, and the most libraries, that are searched for calls.
const MAX_PROGRAMS: usize = 16;
const MAX_LIBRARIES: usize = 128;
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
    /// Finds the calls in the function's own file, in the program that is about to run, and in the programs and
    /// libraries of the processes that have the file mapped.
    pub fn foresee(&mut self, file: &Found, entries: &[u64], programs: &Programs, room: usize) {
        let (mut names, context) = (BTreeSet::new(), &programs.context);
        let host = &context.host;
        self.room = Some(room);
        self.place(file, programs, |elf| callers::in_own_file(elf, entries, &mut names));
        let (targets, command) = context.breakpoints.targets().unzip();
        let mut users = targets.unwrap_or_else(|| host.pids().collect());
        users.retain(|&pid| host.mapped_inodes(pid).any(|inode| inode == file.located.about.inode));

        let mut seen = BTreeSet::from([Identity::from(&file.located.about)]);
        let mut search = |files: &mut dyn Iterator<Item = Found>, most| {
            for file in files.filter(|file| seen.insert(Identity::from(&file.located.about))).take(most) {
                self.place(&file, programs, |elf| callers::in_importer(elf, &names));
            }
        };
        let running = users.iter().filter_map(|&pid| Roots::program_of(host, pid));
        let command = command.flatten().and_then(|program| Roots::in_own(&program));
        search(&mut command.into_iter().chain(running), MAX_PROGRAMS);
        let mut mapped = BTreeSet::new();
        let mut libraries = users
            .iter()
            .flat_map(|&pid| code_of(host, pid).map(move |region| (pid, region)))
            .filter(|(_, region)| mapped.insert((region.device, region.inode)))
            .filter_map(|(pid, region)| Roots::mapped_by(host, pid, &region));
        search(&mut libraries, MAX_LIBRARIES);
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
        let region =
            code_of(host, place.pid).find(|region| (region.start..region.end).contains(&place.address))?;
        let (file, offset) =
            (Roots::mapped_by(host, place.pid, &region)?, place.address - region.start + region.offset);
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

/// The code that a process has mapped from files.
fn code_of(host: &Host, pid: u32) -> impl Iterator<Item = Region> + use<> {
    let lines = host.maps(pid).into_iter().flatten().map_while(Result::ok);
    lines.filter_map(|line| parse_executable(&line)).filter(|region| region.inode != 0)
}
