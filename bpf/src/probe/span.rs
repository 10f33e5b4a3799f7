//! The points of a span that lie in the kernel.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use libbpf_rs::Link;

use super::{
    attach::{self, KernelSite},
    sites::READING_SHIFT,
    skel::{OpenProbeSkel, ProbeSkel, types::site_role},
};
use crate::events::perf::Anchor;

/// Where a span begins or ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Point {
    /// By its id in tracefs.
    Tracepoint(u64),
    /// The entry of a kernel function, which may be written `module:name`.
    Fentry(String),
    Kprobe(Vec<KernelSite>),
    /// Sites in the files given to [`super::Timer::add_file`].
    User,
}

/// What a span runs between. The kernel's points use the first two of [`super::Options::readings`].
#[derive(Clone, Debug)]
pub struct Span {
    pub from: Point,
    pub to: Point,
    pub is_joined_by_key: bool,
}

/// What holds the programs at a span's points in the kernel.
#[derive(Default)]
pub(super) struct SpanLinks {
    links: Vec<Link>,
    perf_links: Vec<OwnedFd>,
    /// Releasing one waits for the kernel, so they are kept between attachments.
    anchors: Vec<(u64, Anchor)>,
}

impl Span {
    /// Each point with its cookie, the end first. Points that are the same have one program, which ends first.
    fn points(&self) -> Vec<(&Point, u64)> {
        let (enters, leaves) = (u64::from(site_role::SITE_ENTERS.0), u64::from(site_role::SITE_LEAVES.0));
        if self.from == self.to {
            vec![(&self.from, enters | leaves)]
        } else {
            vec![(&self.to, leaves | 1 << READING_SHIFT), (&self.from, enters)]
        }
    }

    pub(super) fn has(&self, is_wanted: impl Fn(&Point) -> bool) -> bool {
        is_wanted(&self.from) || is_wanted(&self.to)
    }

    pub(super) fn configure(&self, open: &mut OpenProbeSkel<'_>) -> Result<()> {
        let (programs, constants) =
            (&mut open.progs, open.maps.rodata_data.as_mut().context("the probe has no constants")?);
        (constants.is_span, constants.is_joined_by_key) = (true, self.is_joined_by_key);
        constants.key_is_of_process = !self.has(|point| *point != Point::User);
        let fentries = [
            (&mut programs.span_to, &mut constants.to_site),
            (&mut programs.span_from, &mut constants.from_site),
        ];
        for ((point, cookie), (program, site)) in self.points().into_iter().zip(fentries) {
            if let Point::Fentry(function) = point {
                program.set_autoload(true);
                program.set_attach_target(0, Some(function.clone())).context("not in the kernel's BTF")?;
                *site = cookie;
            }
        }
        programs.span_kprobe.set_autoload(self.has(|point| matches!(point, Point::Kprobe(_))));
        programs.span_tracepoint.set_autoload(self.has(|point| matches!(point, Point::Tracepoint(_))));
        Ok(())
    }
}

impl SpanLinks {
    pub fn attach(&mut self, span: &Span, skeleton: &ProbeSkel<'_>) -> Result<()> {
        let programs = &skeleton.progs;
        for ((point, cookie), fentry) in
            span.points().into_iter().zip([&programs.span_to, &programs.span_from])
        {
            match point {
                Point::User => {}
                Point::Fentry(_) => self.links.push(fentry.attach_trace()?),
                Point::Kprobe(sites) => {
                    for site in sites {
                        self.links.push(attach::kprobe(&programs.span_kprobe, site, cookie)?);
                    }
                }
                &Point::Tracepoint(id) => {
                    if !self.anchors.iter().any(|(own, _)| *own == id) {
                        self.anchors.push((id, Anchor::tracepoint(id)?));
                    }
                    for (_, anchor) in self.anchors.iter().filter(|(own, _)| *own == id) {
                        self.perf_links.push(anchor.link(&programs.span_tracepoint, cookie)?);
                    }
                }
            }
        }
        Ok(())
    }

    pub fn detach(&mut self) {
        while self.links.pop().is_some() || self.perf_links.pop().is_some() {}
    }
}
